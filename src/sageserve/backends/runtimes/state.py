"""What a module's `forward` reads beside its arguments, and whether any of that has changed.

An artifact has all of it built in: the weights, attributes such as a threshold, and the globals of
the user's code.
"""

import functools
import hashlib
import itertools
import os
import sys
import sysconfig
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from sageserve.backends.runtimes.calls import Unsupported
from sageserve.models.files import digest_of

WEIGHTS = "the weights"

_CONTENTS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_HARMLESS_HOOKS = ("sageserve.", "torch.export.")  # Their hooks only check or cancel a call.
_BOOKKEEPING = vars(torch.nn.Module()).keys() - {*_CONTENTS, *_HOOKS, "training"}
_MAX_COMPARED_BYTES = 4096  # An array up to this size is compared by value before each call.
_SETTINGS = (type(None), bool, int, float, str, np.number, torch.dtype)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep


class _Variable(NamedTuple):
    """One value that `forward` may read."""

    label: str  # What a message calls the value.
    read: Callable[[], Any]


class ModuleState:
    """The state of a module at one moment."""

    def __init__(self, module: torch.nn.Module, names: Collection[str] | None = None) -> None:
        """With `names`, attributes of other names are left out."""
        self._module = module
        self._variables = list(_StateWalker(module, names).variables())
        self._reads = [variable.read for variable in self._variables]
        self._values = [read() for read in self._reads]

    def change(self) -> str | None:
        """Name something that is no longer as it was. This is quick enough for each call."""
        try:
            if [read() for read in self._reads] == self._values:
                return None
        except (RuntimeError, ValueError):  # Two different arrays cannot be compared in this way.
            pass
        pairs = zip(self._variables, self._values, strict=True)
        return next((label for (label, read), old in pairs if not _is_same(read(), old)), None)

    def digests(self) -> dict[str, str]:
        """Sum up the state in a way that holds on another machine, by the labels of its parts."""
        hashes: dict[str, Any] = defaultdict(hashlib.sha256)
        for label, read in self._variables:
            value = read()
            if isinstance(value, torch.Tensor):
                hashes[WEIGHTS].update(f"{value.dtype}{list(value.shape)}".encode())
                hashes[WEIGHTS].update(_bytes_of(value))
            elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
                hashes[label].update(value.tobytes())
            elif isinstance(value, _SETTINGS) and not _differs_by_place(label, value):
                hashes[label].update(f"{value!a},".encode())
        digests = {label: each.hexdigest() for label, each in hashes.items()}
        for name in {type(each).__module__ for each in self._module.modules()}:
            file = getattr(sys.modules.get(name), "__file__", None)
            if file and name.partition(".")[0] != "torch" and os.path.isfile(file):
                digests[f"the code of {name}"] = digest_of(Path(file))
        return dict(sorted(digests.items()))


def refuse_hooks(module: torch.nn.Module) -> None:
    """Raise if a module has forward hooks, which an artifact would skip or have built in."""
    everywhere = torch.nn.modules.module
    hooked = {
        "every module": [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    }
    for name, layer in module.named_modules():
        hooked[name or "its top"] = [vars(layer).get(kind, {}) for kind in _HOOKS]
    for place, tables in hooked.items():
        for hook in (hook for table in tables for hook in table.values()):
            origin = str(getattr(getattr(hook, "func", hook), "__module__", ""))
            if not origin.startswith(_HARMLESS_HOOKS):
                raise Unsupported(f"it has a forward hook on {place}, which an artifact would skip")


def _is_same(new: Any, old: Any) -> bool:
    is_array = any(isinstance(each, torch.Tensor | np.ndarray) for each in (new, old))
    try:
        return new is old or (not is_array and bool(new == old))
    except (RuntimeError, ValueError):  # Containers of arrays raise these.
        return False


def _bytes_of(tensor: torch.Tensor) -> Any:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()


def _differs_by_place(label: str, value: Any) -> bool:
    """Whether a value tells where the model lies, or which mode it has until its first call."""
    is_place = isinstance(value, str) and ("/" in value or value.startswith("cuda"))
    return is_place or label.endswith(".training")


class _StateWalker:
    """Finds every place from which a module's `forward` could read a value."""

    def __init__(self, module: torch.nn.Module, names: Collection[str] | None) -> None:
        self._module = module
        self._names = None if names is None else {*names, *_CONTENTS, *_HOOKS, "training"}
        # The visited objects are kept alive, so that Python gives none of their ids to another.
        self._seen: dict[int, Any] = {}

    def variables(self) -> Iterator[_Variable]:
        return self._inside("the model", self._module)

    def _entries(self, owner: str, mapping: Any, names: Collection[str]) -> Iterator[_Variable]:
        for name in sorted(names):
            yield from self._variable(f"{owner}{name}", functools.partial(mapping.get, name))

    def _variable(self, label: str, read: Callable[[], Any]) -> Iterator[_Variable]:
        yield _Variable(label, read)
        yield from self._inside(label, read())

    def _inside(self, label: str, value: Any) -> Iterator[_Variable]:
        if isinstance(value, _SETTINGS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            yield _Variable(label, functools.partial(_stamp, value))
            if value.is_cpu and value.is_contiguous():  # An edit through `.data` leaves no stamp.
                yield from self._inside(label, _bytes_of(value))
        elif isinstance(value, np.ndarray):
            if value.nbytes <= _MAX_COMPARED_BYTES:
                yield _Variable(label, value.tobytes)
        elif isinstance(value, torch.nn.Module):
            yield from self._inside_module(value)
        elif isinstance(value, dict):
            yield _Variable(label, functools.partial(_keys, value))
            for key in value:
                yield from self._variable(label, functools.partial(value.get, key))
        elif isinstance(value, list | tuple):
            yield _Variable(label, functools.partial(_length, value))
            for index in range(len(value)):
                yield from self._variable(label, functools.partial(_item, value, index))
        elif isinstance(value, set):
            yield _Variable(label, functools.partial(frozenset, value))
        elif isinstance(value, types.MethodType | staticmethod | classmethod):
            yield from self._inside(label, value.__func__)
        elif isinstance(value, property):
            yield from self._inside(label, value.fget)
        elif isinstance(value, types.FunctionType):
            yield from self._inside_function(value)
        elif _holds_settings(value):
            names = [name for name in vars(value) if not name.startswith("__")]
            yield from self._entries(f"{label}.", vars(value), names)

    def _inside_module(self, module: torch.nn.Module) -> Iterator[_Variable]:
        own: dict[str, Any] = vars(module)
        if isinstance(module, torch.jit.ScriptModule):
            yield from self._inside_script(module)
            return
        owner = f"the attribute {type(module).__name__}."
        classes = [each for each in type(module).__mro__ if _is_users(each)]
        names = own.keys() - _BOOKKEEPING
        if self._names is None:
            yield _Variable(f"the set of {type(module).__name__}'s attributes", lambda: {*own})
        else:  # A user's class may have a default, which the instance could later hide.
            names = self._names - _BOOKKEEPING if classes else names & self._names
        for name in _CONTENTS:
            yield _Variable(
                f"a layer or weight of {type(module).__name__}", functools.partial(_keys, own[name])
            )
            yield from self._entries(owner, own[name], own[name])
        if module is self._module:
            names -= {"forward"}  # The artifact replaces this attribute.
        yield from self._entries(owner, own, names - {*_CONTENTS})
        for kind in classes:
            names = {name for name in vars(kind) if not name.startswith("__")}
            yield from self._entries(owner, vars(kind), names & (self._names or names))

    def _inside_script(self, module: Any) -> Iterator[_Variable]:
        """Walk a TorchScript module, whose attributes lie in C++."""
        owner = f"the attribute {module.original_name}."
        yield from self._entries(owner, vars(module), _HOOKS)
        for name, value in torch._C._jit_debug_module_iterators(module._c)["named_attributes"]:  # type: ignore[attr-defined]
            if not isinstance(value, torch._C.ScriptModule | torch._C.ScriptObject):
                yield from self._variable(owner + name, functools.partial(module._c.getattr, name))
        for child in module.children():
            yield from self._inside(owner, child)

    def _inside_function(self, function: types.FunctionType) -> Iterator[_Variable]:
        """Walk the globals that a user's function names, and the variables that it has captured."""
        yield from self._inside("", getattr(function, "__wrapped__", None))
        if not _is_users(function):
            return
        names = set(_names_in(function.__code__))
        yield from self._entries(
            "the global ", function.__globals__, names & {*function.__globals__}
        )
        for name in sorted(names):
            used = function.__globals__.get(name)
            if isinstance(used, types.ModuleType) and _is_users(used):
                yield from self._entries(f"the global {name}.", vars(used), names & {*vars(used)})
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            if name != "__class__":
                read = functools.partial(getattr, cell, "cell_contents")
                yield from self._variable(f"the variable {name}", read)


def _stamp(tensor: torch.Tensor) -> tuple[int, int]:
    """Return what changes when a tensor is replaced or edited in place."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


def _keys(mapping: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(mapping)


def _length(items: Collection[Any]) -> tuple[int]:
    return (len(items),)


def _item(items: Any, index: int) -> Any:
    return items[index] if index < len(items) else None


def _names_in(code: types.CodeType) -> Iterator[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return itertools.chain(code.co_names, *map(_names_in, inner))


def _holds_settings(value: Any) -> bool:
    """Whether an object's attributes may be a model's settings. A library's are mostly caches."""
    if isinstance(value, types.ModuleType) or not hasattr(value, "__dict__"):
        return False
    if isinstance(value, type):
        return _is_users(value) and not issubclass(value, torch.nn.Module)
    return type(value).__name__.endswith(("Config", "Namespace")) or _is_users(type(value))


def _is_users(definition: Any) -> bool:
    """Whether a class, a function or a Python module is the user's own, and not a library's."""
    name = getattr(definition, "__module__", None) or definition.__name__
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_installed = "-packages" + os.sep in file or file.startswith(_STANDARD_LIBRARY)
    return bool(file) and not is_installed and name.partition(".")[0] != "sageserve"
