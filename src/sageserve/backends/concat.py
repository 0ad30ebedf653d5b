"""The concat batch mode, which joins inputs along their first axis and splits the output again.

Only the user can say that rows are independent, and comparing joined with single answers is no
proof. A predict that fills gaps with a column's mean agrees until one caller sends a gap.
"""

import copy
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from sageserve.backends.codecs.json_text import to_json
from sageserve.backends.interface import Backend, Failure, Tables
from sageserve.backends.request import ENCODE, WAIT, Reply, Request
from sageserve.backends.snapshot import Snapshot, holds_arrays, is_dense
from sageserve.logs.loggers import Throttle, log

_MAX_INPUT_SHAPES = 4096  # Callers choose the shapes, so only the latest are remembered.
_MAX_WARNINGS = 20


class NotJoinable(Exception):
    """The value is not made of rows. The message completes "because ..."."""


class Ambiguous(Exception):
    """An output could be shared out in two ways. Its requests run singly, and joining goes on."""


class _Rows(NamedTuple):
    """One request's input, with what decides whether it can be joined with another."""

    data: Any
    shape: Hashable  # What another input must match, or None if this one cannot be joined.
    length: int


_ByShape = dict[Hashable, list[tuple[Request, _Rows]]]


class ConcatBackend(Backend):
    """Makes one call of another backend's `predict` for inputs that agree in dtype and shape."""

    def __init__(self, inner: Backend) -> None:
        self.capabilities = replace(inner.capabilities, batch_mode="concat", fuses_batches=True)
        self.reuses_inputs = inner.reuses_inputs
        self.needs_own_predictions = inner.needs_own_predictions
        self._inner = inner
        self._row_axis = RowAxisCheck()
        self._gives_rows = True  # Once an output is not made of rows, nothing is joined again.
        self._warnings = Throttle(max_keys=_MAX_WARNINGS)

    def group(self, inputs: dict[Request, Any]) -> Iterator[dict[Request, Any]]:
        """Group inputs by shape, once `RowAxisCheck` can check their joined call.

        A new shape needs one lone call for that. It goes to the input with the fewest rows.
        """
        by_shape: _ByShape = defaultdict(list)
        for request in list(inputs):
            data = inputs.pop(request)
            if not self._add_by_shape(request, data, by_shape):
                yield {request: _Rows(data, None, 0)}
            del data  # The last input must not outlive its call.
        for shape in list(by_shape):
            alike = deque(sorted(by_shape.pop(shape), key=lambda pair: pair[1].length))
            while len(alike) > 1 and not self._may_join(shape, alike[0][1].length):
                yield dict([alike.popleft()])
            rest = dict(alike)
            alike.clear()
            yield rest

    def predict(self, inputs: list[_Rows]) -> Sequence[Any]:
        if len(inputs) == 1:
            return [self._predict_alone(inputs[0])]
        data, shapes, counts = zip(*inputs, strict=True)
        return split(self._predict_joined(join(data), shapes[0], sum(counts)), counts)

    def fast_path(self, requests: list[Request]) -> Callable[[], Sequence[Any]] | None:
        """Decode and encode a batch of JSON tables in one piece.

        For a small model, making a tensor for each request costs more than the model does.
        """
        if not (self._gives_rows and (tables := self._inner.decode_tables(requests))):
            return None
        shape, _ = shape_of(tables.data)
        if not self._may_join(shape, min(tables.rows)):
            Request.begin_all(requests, WAIT)
            return None
        return lambda: self._answer_tables(requests, tables, shape)

    def check_accept(self, request: Request) -> None:
        self._inner.check_accept(request)

    def decode(self, request: Request) -> Any:
        return self._inner.decode(request)

    def encode(self, request: Request, prediction: Any) -> Reply:
        return self._inner.encode(request, prediction)

    def snapshot(self, request: Request, value: Any) -> Snapshot:
        return self._inner.snapshot(request, value)

    def run_websocket(self, request: Request, messages: Iterator[str | bytes]) -> Iterator[Any]:
        return self._inner.run_websocket(request, messages)

    def close(self) -> None:
        self._inner.close()

    def _add_by_shape(self, request: Request, data: Any, by_shape: _ByShape) -> bool:
        """Put an input with the others of its shape, or return False if it must run alone."""
        try:
            rows = _Rows(data, *shape_of(data))
            by_shape[rows.shape].append((request, rows))  # Deep shapes may fail to compare.
        except Exception as reason:
            self._warn(reason)
            return False
        return True

    def _may_join(self, shape: Hashable, fewest_rows: int) -> bool:
        return self._gives_rows and self._row_axis.covers(shape, fewest_rows)

    def _predict_alone(self, rows: _Rows) -> Any:
        """Predict one input, and learn from its output how a joined one must look."""
        (output,) = self._inner.predict([rows.data])
        if self._gives_rows and rows.shape is not None and type(output) is not Failure:
            try:
                self._row_axis.record_alone(rows.shape, rows.length, output)
            except Exception as reason:
                self._stop_joining(reason)
        return output

    def _predict_joined(self, data: Any, shape: Hashable, rows: int) -> Any:
        """Predict joined inputs, and raise unless the output has one row for each of theirs."""
        (output,) = self._inner.predict([data])
        if type(output) is Failure:
            raise output.error
        try:
            self._row_axis.check_joined(shape, rows, output)
        except NotJoinable as reason:
            self._stop_joining(reason)
            raise
        return output

    def _answer_tables(self, requests: list[Request], tables: Tables, shape: Hashable) -> list[Any]:
        """Return the finished replies, or each request's prediction if the output is no table."""
        output = self._predict_joined(tables.data, shape, sum(tables.rows))
        if not _is_table(output):
            return split(output, tables.rows)
        Request.begin_all(requests, ENCODE)
        values, last = iter(output.tolist()), requests[-1]
        bodies = [to_json(list(itertools.islice(values, count))) for count in tables.rows]
        return [
            request.reply(body, tables.reply_type, is_followed=request is not last)
            for request, body in zip(requests, bodies, strict=True)
        ]

    def _stop_joining(self, reason: Exception) -> None:
        """Stop joining for good, since one day the output's size would match the rows by chance."""
        self._gives_rows = False
        self._warn(reason)

    def _warn(self, reason: Exception) -> None:
        if self._warnings.allow(str(reason)):
            log.warning("Some requests run one by one instead of joined, because %s.", reason)


class _OutputShape(NamedTuple):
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
        # For each shape of input, the fewest rows that have run alone and the shape of that output.
        # Only a shape's hash is kept, since the shape may hold a caller's long keys.
        self._alone: dict[int, tuple[int, _OutputShape]] = {}

    def covers(self, shape: Hashable, rows: int) -> bool:
        """Whether a request of this shape, and of at most this many rows, has run alone.

        A larger one would not do, because `squeeze()` shows only in the output for a single row.
        """
        seen = self._alone.get(hash(shape))
        return seen is not None and seen[0] <= rows

    def record_alone(self, shape: Hashable, rows: int, output: Any) -> None:
        """Note the output for one request. Raises NotJoinable if it is not made of rows."""
        latest = _output_shape(output, rows)
        fewest_rows, earlier = self._alone.pop(hash(shape), (rows, latest))
        _check_same_structure(latest, earlier)
        self._alone[hash(shape)] = (rows, latest) if rows <= fewest_rows else (fewest_rows, earlier)
        if len(self._alone) > _MAX_INPUT_SHAPES:
            del self._alone[next(iter(self._alone))]

    def check_joined(self, shape: Hashable, rows: int, output: Any) -> None:
        """Raise unless the output for several requests, each of them covered, can be split."""
        joined, alone = _output_shape(output, rows), self._alone[hash(shape)][1]
        _check_same_structure(joined, alone)
        if joined != alone and None not in (joined.item_shape, alone.item_shape):
            raise Ambiguous("the length of a list's items may depend on the number of rows")


def shape_of(data: Any) -> tuple[Hashable, int]:
    """Return what another input must match to be joined with this one, and its number of rows."""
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


def split(output: Any, rows: Sequence[int]) -> list[Any]:
    """Return each request's share of an output that `RowAxisCheck` has passed."""
    if output is None:
        return [None] * len(rows)
    if is_dense(output) or _is_plain_list(output):
        ends = itertools.accumulate(rows)
        return [output[end - count : end] for count, end in zip(rows, ends, strict=True)]
    parts = {key: split(output[key], rows) for key in _keys(output)}
    return [_rebuild(output, lambda key, i=i: parts[key][i]) for i in range(len(rows))]  # type: ignore[misc]


def _is_table(value: Any) -> bool:
    """Whether this is a tensor whose `tolist` has an item of plain numbers for each row."""
    is_plain = type(value) is torch.Tensor and is_dense(value) and value.ndim > 0
    return is_plain and not (value.is_quantized or value.is_complex())


def _describe_input(value: Any, rows: set[int]) -> tuple[Any, ...]:
    """Describe an input's types and trailing shapes, and add its arrays' row counts to `rows`."""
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


def _output_shape(output: Any, rows: int) -> _OutputShape:
    """Describe an output, or raise NotJoinable unless each part of it has so many rows."""
    if is_dense(output):
        if (shape := tuple(output.shape))[:1] == (rows,):
            return _OutputShape(shape[1:])
    elif _is_plain_list(output):
        if len(output) == rows:
            shapes = set(map(_item_shape, output))
            return _OutputShape(list, shapes.pop() if len(shapes) == 1 else None)
    elif output is None:
        return _OutputShape(None)
    elif isinstance(output, Mapping | tuple | list):
        if any(_is_plain_list(output[key]) for key in _keys(output)):
            # Beside other outputs, a list is as likely to be class names as to be rows.
            raise NotJoinable("the output holds a plain list, which may or may not be rows")
        return _OutputShape({key: _output_shape(output[key], rows) for key in _keys(output)})
    else:
        raise NotJoinable(f"the output holds a {type(output).__name__}, which has no rows")
    raise NotJoinable("the output does not have one row for each input row")


def _item_shape(item: Any) -> tuple[Any, ...]:
    """Return the lengths of the lists within one row's item, judging each by its first element."""
    if isinstance(item, list | tuple):
        return (len(item), *_item_shape(item[0])) if item else (0,)
    return tuple(map(_item_shape, item.values())) if isinstance(item, dict) else ()


def _check_same_structure(one: _OutputShape, other: _OutputShape) -> None:
    if one.structure != other.structure:
        raise NotJoinable("the output's shape changes in more than its first axis")


def _is_plain_list(value: Any) -> bool:
    """Whether this is a list of rows, as from `tolist()`. A list of tensors is several outputs."""
    return isinstance(value, list) and not holds_arrays(value)


def _keys(container: Any) -> Any:
    return container.keys() if isinstance(container, Mapping) else range(len(container))


def _rebuild(container: Any, item: Callable[[Any], Any]) -> Any:
    """Make a container of the same type and keys, with other items."""
    if isinstance(container, MutableMapping):
        # A copy keeps what Hugging Face's containers hold beside their items.
        rebuilt = copy.copy(container)
        if not isinstance(container, dict):  # A copy must not share the dict that it wraps.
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
