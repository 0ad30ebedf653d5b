"""A snapshot keeps a prediction's values when the model writes into its buffer again."""

import collections
import dataclasses
import datetime
import queue
import types

import numpy as np
import pytest
import torch

from sageserve.backends.snapshot import Snapshot

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    values: object


class Result:
    def __init__(self, values):
        self.values = values


class Frame:
    """Like a DataFrame, it keeps its array out of sight."""

    def __init__(self, values):
        self._blocks = [Result(values)]

    def __array__(self, dtype=None, copy=None):
        return self._blocks[0].values


def model_output(tensor):
    from transformers.modeling_outputs import BaseModelOutput

    return BaseModelOutput(last_hidden_state=tensor)


HOLDERS = {
    "tensor": (lambda t: t, lambda p: p),
    "with gradients": (lambda t: t.detach().requires_grad_()[:], lambda p: p),
    "array": (lambda t: t.numpy(), lambda p: p),
    "memoryview": (lambda t: t.numpy().data, lambda p: p),
    "nested": (lambda t: {"a": [0.5, Pair(None, (t,))]}, lambda p: p["a"][1].high[0]),
    "object array": (lambda t: np.array([{"a": t}]), lambda p: p[0]["a"]),
    "deque": (lambda t: collections.deque([t]), lambda p: p[0]),
    "UserDict": (lambda t: collections.UserDict(a=t), lambda p: p["a"]),
    "dataclass": (Frozen, lambda p: p.values),
    "namespace": (lambda t: types.SimpleNamespace(a=Frozen(t)), lambda p: p.a.values),
    "object": (lambda t: Result([t]), lambda p: p.values[0]),
    "array-like": (lambda t: Frame(t.numpy()), np.asarray),
    "torch's tuple": (lambda t: torch.return_types.max((t, t)), lambda p: p.values),
    "model output": (model_output, lambda p: p.last_hidden_state),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_values_and_types_are_kept(holder):
    (wrap, read), buffer = HOLDERS[holder], torch.ones(2)
    prediction = wrap(buffer)
    snapshot = Snapshot(prediction)
    buffer.zero_()
    assert read(prediction).tolist() == [0, 0]
    assert read(snapshot.value).tolist() == [1, 1]
    assert type(snapshot.value) is type(prediction)
    assert snapshot.is_complete


def test_a_container_that_holds_itself():
    prediction = [bytearray(b"a")]
    prediction.append(prediction)
    value = Snapshot(prediction).value
    prediction[0][:] = b"b"
    assert value[1] is value
    assert value[0] == b"a"


def words(text):
    yield from text.split()


def test_a_leaf_keeps_its_gradient():
    leaf = torch.ones(2, requires_grad=True)
    (leaf * 3).sum().backward()
    copied = Snapshot(leaf).value
    (copied * 2).sum().backward()
    assert copied.grad.tolist() == [5, 5]


@pytest.mark.parametrize(
    ("item", "is_complete"),
    [
        (torch.nn.Linear(1, 1), False),
        (zip("ab", torch.ones(2), strict=True), False),
        ((row for row in torch.ones(2)), False),
        (words("a b"), True),
        (datetime.date.min, True),
        (queue.Queue(), False),
        (Result(0.5), False),
    ],
)
def test_what_is_not_data_is_passed_on_as_it_is(item, is_complete):
    snapshot = Snapshot({"item": item})
    assert snapshot.value["item"] is item
    assert snapshot.is_complete is is_complete


class Span(tuple):
    def __new__(cls, start, end):
        return super().__new__(cls, (start, end))


@dataclasses.dataclass
class Unfinished:
    total: int = dataclasses.field(init=False)


@pytest.mark.parametrize("odd", [Span([1], [2]), Unfinished()], ids=["tuple", "dataclass"])
def test_an_object_that_cannot_be_copied_is_passed_on(odd):
    buffer = torch.zeros(1)
    snapshot = Snapshot([odd, buffer, odd])
    buffer += 1
    assert snapshot.value[0] is snapshot.value[2] is odd and not snapshot.is_complete
    assert snapshot.value[1].item() == 0
