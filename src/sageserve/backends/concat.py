"""Joining several requests' inputs along the first axis, and splitting the output again."""

import copy
import itertools
from collections.abc import Callable, Hashable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

_MAX_INPUT_SHAPES = 4096  # Callers choose the shapes, so only the latest are remembered.


class NotJoinable(Exception):
    """The value is not made of rows. The message completes "because ..."."""


class Ambiguous(Exception):
    """This one output could be read in two ways, though the next may be clear."""


def shape_of(data: Any) -> tuple[Hashable, int]:
    """What another input must match to be joined with this one, and this one's rows."""
    rows: set[int] = set()
    try:
        description = _describe_input(data, rows)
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


class _Layout(NamedTuple):
    """What must be the same in a model's outputs, however many rows it is given."""

    structure: object  # The containers, and each array's shape after its first axis.
    item_shape: object = None  # For a plain list whose items all have one shape, that shape.


class RowAxisCheck:
    """Tells whether the first axis of a model's outputs really is the rows.

    One output cannot show that: the state of a 2-layer LSTM has a first axis of 2, whatever the
    rows. So a joined call is compared with the call of one request, which has fewer rows. The first
    axis must match the rows in both, and nothing else may differ. Each shape of input needs its own
    comparison, since an output's axes may also follow the input's other axes.
    """

    def __init__(self) -> None:
        self._alone: dict[int, tuple[int, _Layout]] = {}  # By hash, as a shape can be large.

    def covers(self, shape: Hashable, rows: int) -> bool:
        """Whether a request of this shape, and of at most this many rows, has run alone.

        A larger one would not do, because `squeeze()` shows only in the output for a single row.
        """
        seen = self._alone.get(hash(shape))
        return seen is not None and seen[0] <= rows

    def record_alone(self, shape: Hashable, rows: int, output: Any) -> None:
        """Note the output for one request. Raises NotJoinable if it is not made of rows."""
        layout = _layout_of(output, rows)
        fewest_rows, earlier = self._alone.pop(hash(shape), (rows, layout))
        _check_same_structure(layout, earlier)
        self._alone[hash(shape)] = (rows, layout) if rows <= fewest_rows else (fewest_rows, earlier)
        if len(self._alone) > _MAX_INPUT_SHAPES:
            del self._alone[next(iter(self._alone))]

    def check_joined(self, shape: Hashable, rows: int, output: Any) -> None:
        """Raise unless the output for several requests, each of them covered, can be split."""
        layout, alone = _layout_of(output, rows), self._alone[hash(shape)][1]
        _check_same_structure(layout, alone)
        if layout != alone and None not in (layout.item_shape, alone.item_shape):
            raise Ambiguous("the length of a list's items may depend on the number of rows")


def split(output: Any, rows: Sequence[int]) -> list[Any]:
    """Each request's share of an output that `RowAxisCheck` has passed."""
    if output is None:
        return [None] * len(rows)
    if is_dense(output) or _is_plain_list(output):
        ends = itertools.accumulate(rows)
        return [output[end - count : end] for count, end in zip(rows, ends, strict=True)]
    parts = {key: split(output[key], rows) for key in _keys(output)}
    return [_rebuild(output, lambda key, i=i: parts[key][i]) for i in range(len(rows))]  # type: ignore[misc]


def is_table(value: Any) -> bool:
    """A tensor whose `tolist` has an item of plain numbers for each row."""
    is_plain = type(value) is torch.Tensor and is_dense(value) and value.ndim > 0
    return is_plain and not (value.is_quantized or value.is_complex())


def holds_arrays(value: Any) -> bool:
    """Whether this is a tensor or an array, or has one in its dicts, lists and tuples."""
    if isinstance(value, Mapping):
        return any(map(holds_arrays, value.values()))
    if isinstance(value, tuple | list):
        # A long list of numbers is not searched.
        return bool(value) and not isinstance(value[0], float) and any(map(holds_arrays, value))
    return isinstance(value, torch.Tensor | np.ndarray)


def _describe_input(value: Any, rows: set[int]) -> tuple[Any, ...]:
    """An input's types and trailing shapes. It adds each array's number of rows to `rows`."""
    if is_dense(value):
        if len(shape := tuple(value.shape)) < 2:
            raise NotJoinable("the input has fewer than two dimensions")
        if getattr(value, "requires_grad", False):
            raise NotJoinable("the input requires gradients")
        rows.add(shape[0])
        return type(value), value.dtype, shape[1:], getattr(value, "device", None)
    if isinstance(value, Mapping):
        return type(value), tuple((key, _describe_input(value[key], rows)) for key in value)
    if isinstance(value, tuple):
        return type(value), tuple(_describe_input(item, rows) for item in value)
    raise NotJoinable(f"the input holds a {type(value).__name__}, not a tensor or array")


def _layout_of(output: Any, rows: int) -> _Layout:
    if is_dense(output):
        if (shape := tuple(output.shape))[:1] == (rows,):
            return _Layout(shape[1:])
    elif _is_plain_list(output):
        if len(output) == rows:
            shapes = set(map(_item_shape, output))
            return _Layout(list, shapes.pop() if len(shapes) == 1 else None)
    elif output is None:
        return _Layout(None)
    elif isinstance(output, Mapping | tuple | list):
        if any(_is_plain_list(output[key]) for key in _keys(output)):
            # Beside other outputs, a list is as likely to be class names as to be rows.
            raise NotJoinable("the output holds a plain list, which may or may not be rows")
        return _Layout({key: _layout_of(output[key], rows) for key in _keys(output)})
    else:
        raise NotJoinable(f"the output holds a {type(output).__name__}, which has no rows")
    raise NotJoinable("the output does not have one row for each input row")


def _item_shape(item: Any) -> tuple[Any, ...]:
    """The lengths of the lists within one row's item, judging each list by its first element."""
    if isinstance(item, list | tuple):
        return (len(item), *_item_shape(item[0])) if item else (0,)
    return tuple(map(_item_shape, item.values())) if isinstance(item, dict) else ()


def _check_same_structure(one: _Layout, other: _Layout) -> None:
    if one.structure != other.structure:
        raise NotJoinable("the output's shape changes in more than its first axis")


def is_dense(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and not value.is_nested
    return type(value) is np.ndarray


def _is_plain_list(value: Any) -> bool:
    """Such a list has an item for each row, as from `tolist()`. Tensors are several outputs."""
    return isinstance(value, list) and not holds_arrays(value)


def _keys(container: Any) -> Any:
    return container.keys() if isinstance(container, Mapping) else range(len(container))


def _rebuild(container: Any, item: Callable[[Any], Any]) -> Any:
    """A container of the same type and keys, with other items."""
    if isinstance(container, MutableMapping):
        # A copy keeps what Hugging Face's containers hold beside their items.
        rebuilt = copy.copy(container)
        if not isinstance(container, dict):  # Its copies must not share the dict that it wraps.
            wrapped = {k: v for k, v in getattr(rebuilt, "__dict__", {}).items() if type(v) is dict}
            for name, items_by_key in wrapped.items():
                vars(rebuilt)[name] = dict(items_by_key)
        for key in container:
            rebuilt[key] = item(key)
        return rebuilt
    if isinstance(container, Mapping):
        return {key: item(key) for key in container}
    items = [item(index) for index in range(len(container))]
    return container._make(items) if hasattr(container, "_make") else type(container)(items)
