"""Converts between nested lists, arrays, tensors and records."""

import dataclasses
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from sageserve.errors import SageserveError

Array = NDArray[Any]

MAX_DIMENSIONS = 32  # The limit of NumPy 1.
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)
_LISTS, _NUMBERS = {list}, {float, int, bool}


def as_numbers(value: object) -> Array | None:
    """Convert a number or evenly nested lists of numbers to an array. Anything else gives None.

    `np.array` alone will not do: it pads every string to the longest, so that a small body
    could take terabytes, and given a dtype it turns strings and nulls into numbers.
    """
    shape: list[int] = []
    level: list[Any] = [value]  # All the items at the current depth.
    while len(level) == 1 and type(level[0]) is list:
        level = level[0]
        shape.append(len(level))
    while (kinds := set(map(type, level))) == _LISTS:
        if len(set(map(len, level))) > 1:
            return None
        shape.append(len(level[0]))
        level = list(chain.from_iterable(level))
    if len(shape) > MAX_DIMENSIONS or not kinds <= _NUMBERS:
        return None
    exact: type = np.int64 if int in kinds else bool
    if float in kinds or not kinds:
        exact = float
    for dtype in (exact, float):
        try:
            return np.fromiter(level, dtype, len(level)).reshape(shape)
        except OverflowError:
            continue
    return None


def to_numpy(tensor: torch.Tensor) -> Array:
    """Convert any tensor to an array of the same dtype, or of float32 where NumPy lacks that."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS:
        tensor = tensor.float()
    return tensor.numpy(force=True)


def fields_of(value: object) -> dict[Any, Any] | None:
    """Return the entries of a mapping or a dataclass, or None. Hugging Face outputs are both."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def without_tensors(value: Any) -> Any:
    """Rebuild a value from dicts, lists and tuples, with an array in place of each tensor."""
    if isinstance(value, torch.Tensor):
        return to_numpy(value)
    if isinstance(value, list):
        return [without_tensors(item) for item in value]
    if isinstance(value, tuple):
        return tuple(without_tensors(item) for item in value)
    if (fields := fields_of(value)) is not None:
        return {name: without_tensors(item) for name, item in fields.items()}
    if isinstance(value, BaseException):  # Writing it would send its text, which may hold a secret.
        raise SageserveError(
            f"The prediction holds an exception, of type {type(value).__name__}. Raise it instead, "
            "or turn it into a value for callers."
        )
    return value


def to_records(prediction: Any) -> list[Any]:
    """Split a prediction into one item for each input row.

    A model with several outputs returns a dict or a tuple of them, each with a row for every
    input, so those are regrouped by row.
    """
    if (fields := fields_of(prediction)) is not None:
        if not _are_columns(list(fields.values()), (torch.Tensor, np.ndarray, list)):
            return [fields]
        rows = zip(*map(to_records, fields.values()), strict=True)
        return [dict(zip(fields, row, strict=True)) for row in rows]
    if isinstance(prediction, tuple) and _are_columns(prediction, (torch.Tensor, np.ndarray)):
        return list(zip(*map(to_records, prediction), strict=True))
    if isinstance(prediction, list | tuple):
        return list(prediction)
    if isinstance(prediction, torch.Tensor):
        prediction = to_numpy(prediction)
    if hasattr(prediction, "__array__"):
        return list(np.atleast_1d(prediction).tolist())
    return [prediction]


def _are_columns(values: Any, kinds: tuple[type, ...]) -> bool:
    """Whether all the values are of these types and have the same number of rows."""
    if not all(isinstance(value, kinds) and getattr(value, "ndim", 1) for value in values):
        return False
    return len(set(map(len, values))) == 1
