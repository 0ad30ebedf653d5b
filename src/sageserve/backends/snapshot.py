"""Copying a prediction or an input that is used only after its hook has been called again.

A model may write every output into the same buffer, as CUDA graphs and ONNX Runtime's I/O binding
do. `copy.deepcopy` will not do for the copy: it refuses tensors that have gradients, it copies the
whole buffer behind a view, and a prediction may also carry a tokenizer, a queue or the model.
"""

import array
import contextlib
import copy
import dataclasses
import inspect
import io
from collections import UserDict, deque
from collections.abc import AsyncIterable, Iterable, Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_PASSED_ON = (Iterator, AsyncIterable, Exception, ModuleType)
_FLAT_BUFFERS = (np.ndarray, bytearray, array.array, io.BytesIO, set)


class Snapshot:
    """A prediction with its own copy of all the data in it. Functions and generators are kept."""

    def __init__(
        self, prediction: Any, keep: Iterable[Any] = (), model_state: Iterable[Any] = ()
    ) -> None:
        """Copy the prediction. Objects in `keep` and `model_state` are passed on as they are.

        The model's next call may change those in `model_state`, so they make the copy incomplete.
        """
        self.is_complete = True  # False if the model's next call could still change the value.
        self._model_state = {id(each) for each in model_state}
        # The key is the original's id. The original is held as well, so that its id is not reused.
        self._copies = {id(kept): (kept, kept) for kept in keep}
        self.value = self._copy(prediction)
        self._copies.clear()  # A snapshot that waits must not keep the originals in memory.

    def _copy(self, value: Any) -> Any:
        if type(value) in _SCALARS:
            return value
        if id(value) in self._copies:
            self.is_complete &= id(value) not in self._model_state
            return self._copies[id(value)][1]
        if isinstance(value, torch.Tensor):
            return _clone(value)
        if callable(value) or (isinstance(value, _PASSED_ON) and not isinstance(value, io.BytesIO)):
            self.is_complete &= not _may_read_arrays_later(value)
            return value
        if id(value) not in self._model_state or holds_arrays(value):
            # A script's own class may not allow a copy, which is no reason to fail its request.
            with contextlib.suppress(TypeError, AttributeError, ValueError):
                return self._copy_data(value)
        self._copies[id(value)] = value, value
        self.is_complete = False
        return value

    def _copy_data(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype == object:
            result = self._shallow_copy(value)
            for index, item in np.ndenumerate(value):
                result[index] = self._copy(item)
            return result
        if isinstance(value, _FLAT_BUFFERS):
            return copy.copy(value)
        if isinstance(value, memoryview):
            return np.array(value).data
        if isinstance(value, tuple):
            return self._copy_tuple(value)
        if isinstance(value, dict | UserDict | list | deque):
            return self._copy_container(value)
        return self._copy_object(value)

    def _copy_tuple(self, value: Any) -> Any:
        if _SCALARS.issuperset(map(type, value)):
            return value
        items = [self._copy(item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)

    def _copy_container(self, value: Any) -> Any:
        result = self._shallow_copy(value)
        is_mapping = isinstance(value, dict | UserDict)
        if not _SCALARS.issuperset(map(type, value.values() if is_mapping else value)):
            for key, item in value.items() if is_mapping else enumerate(value):
                if (own := self._copy(item)) is not item:
                    result[key] = own
        return result

    def _copy_object(self, value: Any) -> Any:
        if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
        elif isinstance(value, np.generic):
            return value.copy()
        elif hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
            return copy.deepcopy(value)  # A DataFrame or an image may wrap a buffer.
        elif isinstance(value, SimpleNamespace) or holds_arrays(getattr(value, "__dict__", None)):
            names = list(vars(value))
        else:
            # An object with a hash of its own, such as a date, is immutable and so safe to share.
            hash_method: object = type(value).__hash__
            self.is_complete &= hash_method not in (None, object.__hash__)
            return value
        result = self._shallow_copy(value)
        for name in names:  # A frozen dataclass refuses a plain `setattr`.
            object.__setattr__(result, name, self._copy(getattr(value, name)))
        return result

    def _shallow_copy(self, value: Any) -> Any:
        """Copy a container, and remember the copy now, since its items may refer back to it."""
        result = copy.copy(value)
        self._copies[id(value)] = value, result
        return result


def holds_arrays(value: Any) -> bool:
    """Whether this is a tensor or an array, or has one in its dicts, lists and tuples."""
    if isinstance(value, Mapping):
        return any(map(holds_arrays, value.values()))
    if isinstance(value, tuple | list):
        # A long list of numbers is not searched.
        return bool(value) and not isinstance(value[0], float) and any(map(holds_arrays, value))
    return isinstance(value, torch.Tensor | np.ndarray)


def is_dense(value: Any) -> bool:
    """Whether this is an ordinary tensor or array, and not a sparse or a nested one."""
    if isinstance(value, torch.Tensor):
        return value.layout is torch.strided and not value.is_nested
    return type(value) is np.ndarray


def _clone(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor. A leaf stays a leaf, so that a script can still read its gradient."""
    if not (tensor.requires_grad and tensor.is_leaf):
        return tensor.clone()
    leaf = tensor.detach().clone().requires_grad_()
    leaf.grad = None if tensor.grad is None else tensor.grad.clone()
    return leaf


def _may_read_arrays_later(value: Any) -> bool:
    """Whether a function or an iterator, such as a `zip`, may have the model's buffer inside."""
    if inspect.isgenerator(value):  # Other streams must not hold up the model as they wait.
        held = inspect.getgeneratorlocals(value).values()
        return any(isinstance(each, Iterator) or holds_arrays(each) for each in held)
    return not isinstance(value, AsyncIterable | Exception | ModuleType | type)
