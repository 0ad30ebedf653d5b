"""Give a script the process that it would find in a worker, without changing the test's.

The script's variables, import path, working folder and torch settings hold only while it runs. Any
number of endpoints can therefore be open at once, and close in any order.
"""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch

from sageserve.backends.script import importer

_torch: Any = torch  # Some of torch's functions have no annotations.
_lock = threading.RLock()
# The endpoint that ran last. Its modules stay in `sys.modules`, where a test can patch them.
_active: "Isolation | None" = None
_open: dict["Isolation", None] = {}  # All open endpoints, the most recently used last.


class Isolation:
    """One endpoint's process-wide state, which is in force only inside `running()`."""

    def __init__(self, root: str, import_paths: Sequence[str], env: Mapping[str, str]) -> None:
        self._import_paths = import_paths
        self._env: dict[str, str | None] = dict(env)  # None if the script has unset it.
        self._state = _read_state() | {"folder": root, "gradients": True, "no_bytecode": True}
        self._path: list[str] = []  # `sys.path` as the script has left it.
        self._packages: set[str] = set()  # The top-level names of the script's own modules.
        self._parked: dict[str, ModuleType] = {}  # The script's modules, while it is not active.
        self._displaced: dict[str, ModuleType] = {}  # Modules of the same names, while it is.
        importlib.invalidate_caches()  # A test may just have written the script.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with _lock, self._own_variables(), self._own_state(), self._own_imports():
            yield

    def close(self) -> None:
        with _lock:
            _open.pop(self, None)
            if _active is self:
                self._deactivate()
            self._parked = {}
            if _open:  # Activate the previous endpoint, since a test may patch it before using it.
                with next(reversed(_open))._own_imports():
                    pass

    @contextlib.contextmanager
    def _own_variables(self) -> Iterator[None]:
        outer = dict(os.environ)
        _set_variables(self._env)
        try:
            yield
        finally:
            inner = dict(os.environ)
            changed = {name for name, _ in inner.items() ^ outer.items()}
            self._env |= {name: inner.get(name) for name in {*changed, *self._env}}
            _set_variables({name: outer.get(name) for name in changed})

    @contextlib.contextmanager
    def _own_state(self) -> Iterator[None]:
        outer = _swap_state(self._state)
        try:
            yield
        finally:
            self._state = _swap_state(outer)

    @contextlib.contextmanager
    def _own_imports(self) -> Iterator[None]:
        """Use the script's import path, and note which modules it imports from its own folders."""
        outer = sys.path[:]
        if _active is not self:
            self._activate()
        if self._path:
            sys.path[:] = self._path
        path_before, modules_before = sys.path[:], dict(sys.modules)
        try:
            yield
        finally:
            # Libraries stay imported, as many cannot be imported twice, so their paths stay too.
            added = [each for each in sys.path if each not in path_before]
            outer += [each for each in added if "-packages" in str(each)]
            folders = {*self._import_paths, *(each for each in sys.path if each not in outer)}
            modules = dict(sys.modules)
            new = [name for name in modules if modules_before.get(name) is not modules[name]]
            self._packages |= {name for name in new if "." not in name and _lies_in(name, folders)}
            self._path, sys.path[:] = sys.path[:], outer

    def _activate(self) -> None:
        """Put the script's modules in `sys.modules`, in place of any with the same names."""
        global _active
        if _active:
            _active._deactivate()
        before = dict(sys.modules)
        importer.put_first(self._import_paths)
        _take_modules(self._packages)
        self._displaced = {name: before[name] for name in before.keys() - sys.modules.keys()}
        sys.modules.update(self._parked)
        self._parked = {}
        _active = self
        _open[self] = _open.pop(self, None)  # This moves the endpoint to the end.

    def _deactivate(self) -> None:
        """Take the script's modules out of `sys.modules`, and put back what they displaced."""
        global _active
        self._parked = _take_modules(self._packages)
        sys.modules.update(self._displaced)
        self._displaced = {}
        _active = None


def _take_modules(packages: set[str]) -> dict[str, ModuleType]:
    names = [name for name in [*sys.modules] if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


def _lies_in(name: str, folders: set[str]) -> bool:
    """Whether a module lies directly in one of the folders, and not in a venv below one."""
    attributes = getattr(sys.modules.get(name), "__dict__", {})
    paths = [*attributes.get("__path__", ())] or [attributes.get("__file__") or ""]
    parents = {os.path.realpath(os.path.dirname(path)) for path in paths if path}
    return bool(parents) and parents <= set(map(os.path.realpath, folders))


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _set_device(device: torch.device) -> None:
    _torch.set_default_device(None if device.type == "cpu" else device)


# Each piece of process-wide state, with its getter and its setter.
_STATE: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "folder": (os.getcwd, os.chdir),
    "no_bytecode": (lambda: sys.dont_write_bytecode, partial(setattr, sys, "dont_write_bytecode")),
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "device": (lambda: torch.empty(0).device, _set_device),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "determinism": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
}


def _read_state() -> dict[str, Any]:
    return {name: get() for name, (get, _) in _STATE.items()}


def _swap_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """Apply a state, and return the one that it replaces."""
    earlier = _read_state()
    for name, (_, change) in _STATE.items():
        if state[name] != earlier[name]:
            change(state[name])
    return earlier
