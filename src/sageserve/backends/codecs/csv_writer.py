"""Writes a prediction as CSV: one line for each record, with everything in it side by side."""

import csv
import io
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from sageserve.backends.codecs.values import fields_of, to_numpy, to_records, without_tensors
from sageserve.errors import SageserveError


def to_csv(prediction: Any, *, batch_transform: bool) -> bytes:
    if isinstance(prediction, torch.Tensor):
        rows = _rows_of(to_numpy(prediction)).tolist()
        return "".join([",".join(map(repr, row)) + "\n" for row in rows]).encode()
    prediction = without_tensors(prediction)
    # Existing clients get a tuple of vectors as one line each, which a batch job cannot join.
    by_record = batch_transform and isinstance(prediction, tuple)
    table = None if by_record else _as_table(prediction)
    if table is None:
        table = [_cells(record) for record in to_records(prediction)]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(table)
    return text.getvalue().encode(errors="backslashreplace")


def _rows_of(array: Any) -> Any:
    """Flatten all axes but the first."""
    array = np.atleast_1d(array)
    return array.reshape(len(array), -1 if array.size else 0)


def _as_table(prediction: Any) -> Any:
    """Return rows of text if the prediction is an array of numbers, and otherwise None."""
    try:
        array = np.asarray(prediction)
    except ValueError:
        return None
    if array.dtype.kind not in "biuf" or (array.ndim > 2 and isinstance(prediction, tuple)):
        return None
    return (map(str, row) for row in _rows_of(array))  # `tolist` would add digits to float32.


def _cells(value: Any) -> Iterator[Any]:
    """Flatten one record into the texts of its cells. A NumPy scalar keeps its short digits."""
    if hasattr(value, "__array__") and not isinstance(value, np.generic):
        value = np.asarray(value).tolist()
    elif (fields := fields_of(value)) is not None:
        value = list(fields.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _cells(item)
        return
    text = str(value)
    is_plain = isinstance(value, str | numbers.Number | np.bool_ | None)
    # A date or a path has a text of its own. Most other objects only describe themselves.
    is_repr = isinstance(value, bytes) or text == repr(value) or text.startswith("<")
    if not is_plain and (is_repr or "\n" in text):
        raise SageserveError(
            f"The prediction cannot be written as CSV: it holds a value of type "
            f"{type(value).__name__}. Return tensors, arrays, numbers, strings, or lists and "
            "dicts of them, or serialize it yourself in output_fn."
        )
    yield text
