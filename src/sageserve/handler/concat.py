"""Joining several requests' inputs along the first axis, and splitting the output again."""

import copy
import itertools
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch


class NotJoinable(Exception):
    """The value is not made of rows. The message completes "because ..."."""


class Ambiguous(Exception):
    """This one output could be read in two ways, though the next may be clear."""


def shape_of(data: Any) -> tuple[Hashable, int]:
    """What another input must match to be joined with this one, and this one's rows."""
    rows: set[int] = set()

    def describe(value: Any) -> object:
        if isinstance(value, Mapping):
            return type(value), tuple((key, describe(item)) for key, item in value.items())
        if isinstance(value, tuple):
            return type(value), tuple(map(describe, value))
        if not _is_dense(value):
            raise NotJoinable(f"the input holds a {type(value).__name__}, not a tensor or array")
        if value.ndim < 2:
            raise NotJoinable("the input has fewer than two dimensions")
        if getattr(value, "requires_grad", False):
            raise NotJoinable("the input requires gradients")
        rows.add(value.shape[0])
        return type(value), value.dtype, value.shape[1:], getattr(value, "device", None)

    try:
        description = describe(data)
    except RecursionError:
        raise NotJoinable("the input is nested too deeply") from None
    if len(rows) != 1 or 0 in rows:
        raise NotJoinable("the input is empty, or its parts differ in their number of rows")
    return description, rows.pop()


def join(inputs: Sequence[Any]) -> Any:
    """Join inputs of one `shape_of`. The result shares no memory with them."""
    first = inputs[0]
    if isinstance(first, Mapping | tuple):
        return _rebuild(first, lambda key: join([data[key] for data in inputs]))
    return torch.cat(list(inputs)) if isinstance(first, torch.Tensor) else np.concatenate(inputs)


def split(output: Any, rows: Sequence[int]) -> list[Any]:
    """Each request's share of the output of a joined call."""
    if output is None:
        return [None] * len(rows)
    # A list is one item for each row, as from `tolist()`, unless it holds tensors: those could
    # be several outputs, and that their number equals the number of rows would prove nothing.
    has_rows = _is_dense(output) or (isinstance(output, list) and not _holds_arrays(output))
    if has_rows:
        if getattr(output, "ndim", 1) == 0 or len(output) != sum(rows):
            raise NotJoinable("the output does not have one row for each input row")
        if isinstance(output, list) and len(rows) > 1 and _is_square(output):
            raise Ambiguous("a square list of lists could be rows or columns")
        ends = itertools.accumulate(rows)
        return [output[end - count : end] for count, end in zip(rows, ends, strict=True)]
    if not isinstance(output, Mapping | tuple | list):
        raise NotJoinable(f"the output holds a {type(output).__name__}, which has no rows")
    keys = output.keys() if isinstance(output, Mapping) else range(len(output))
    if any(isinstance(output[key], list) and not _holds_arrays(output[key]) for key in keys):
        # Beside other outputs, a list is as likely to be class names as to be rows.
        raise NotJoinable("the output holds a plain list, which may or may not be rows")
    parts = {key: split(output[key], rows) for key in keys}
    return [_rebuild(output, lambda key, i=i: parts[key][i]) for i in range(len(rows))]  # type: ignore[misc]


def is_table(value: Any) -> bool:
    """A tensor whose `tolist` has an item of plain numbers for each row."""
    is_plain = type(value) is torch.Tensor and _is_dense(value) and value.ndim > 0
    return is_plain and not (value.is_quantized or value.is_complex())


def unshare(value: Any) -> Any:
    """Copy tensors that are views: `torch.save` would send the other callers' rows with one."""
    if isinstance(value, torch.Tensor):
        own_size = value.numel() * value.element_size() if _is_dense(value) else None
        is_view = own_size is not None and value.untyped_storage().nbytes() > own_size
        return value.clone() if is_view else value
    return _rebuild(value, lambda key: unshare(value[key])) if _holds_arrays(value) else value


def _is_dense(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and not value.is_nested
    return type(value) is np.ndarray


def _is_square(items: list[Any]) -> bool:
    return all(isinstance(item, list | tuple) and len(item) == len(items) for item in items)


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_holds_arrays, value.values()))
    if isinstance(value, tuple | list):
        # A long list of numbers is not searched.
        return bool(value) and not isinstance(value[0], float) and any(map(_holds_arrays, value))
    return isinstance(value, torch.Tensor | np.ndarray)


def _rebuild(container: Any, item: Callable[[Any], Any]) -> Any:
    """A container of the same type and keys, with other items."""
    if isinstance(container, MutableMapping):
        # A copy keeps what Hugging Face's containers hold beside their items.
        rebuilt = copy.copy(container)
        for key in container:
            rebuilt[key] = item(key)
        return rebuilt
    if isinstance(container, Mapping):
        return {key: item(key) for key in container}
    items = [item(index) for index in range(len(container))]
    return container._make(items) if hasattr(container, "_make") else type(container)(items)
