"""Keeping preloaded packages out of `sys.modules` until a worker imports one of them.

A script may set HF_HOME, extend `sys.path` or run pip before it imports transformers, and counts on
that import to see the change. The worker's first import of a held package is the moment to check
whether the preloaded copy is still what a real import would give.
"""

import contextlib
import copy
import importlib.abc
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from sageserve.backends.script.importer import own_modules

# Hugging Face's packages read these as they are imported, and so does torch's compiler, which they
# import. Tokens and the variables of AWS's toolkit are read at each use.
_READ_AT_IMPORT = re.compile(
    r"HF_(?!TASK$|MODEL_|(API_)?TOKEN$|TRUST_REMOTE_CODE$)\w+|(HUGGINGFACE|TRANSFORMERS)_\w+"
    r"|PYTORCH_\w+_CACHE|XDG_CACHE_HOME|HOME|USE_(TF|TORCH|FLAX|JAX|HUB_KERNELS)\w*"
    r"|DO_NOT_TRACK|DISABLE_TELEMETRY|TORCH(DYNAMO|INDUCTOR|_COMPILE)_(?!CACHE_DIR$)\w+"
)


class HeldModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Holds imported modules aside, and puts them all back when any one is imported."""

    def __init__(self) -> None:
        self._modules: dict[str, ModuleType] = {}
        self._are_held = False
        self._preloaded: set[str] = set()  # All that was imported with them, by top-level name.
        self._variables: set[tuple[str, str]] = set()
        self._path: list[str] = []
        self._distributions: set[str] = set()
        self._on_change: Callable[[str], None] | None = None
        self._watching_pid = 0

    @contextlib.contextmanager
    def holding(self, packages: Collection[str]) -> Iterator[None]:
        """Hold those of the packages that this block is the first to import."""
        before = _top_level(sys.modules)
        yield
        self._preloaded = _top_level(sys.modules) - before
        held = self._preloaded.intersection(packages)
        names = [name for name in sys.modules if name.partition(".")[0] in held]
        self._modules = {name: sys.modules.pop(name) for name in names}
        self._variables, self._path = _variables(), list(sys.path)
        self._distributions = _distributions()
        if self._modules:
            self._are_held = True
            sys.meta_path.insert(0, self)

    @contextlib.contextmanager
    def watching(self, on_change: Callable[[str], None]) -> Iterator[None]:
        """Within this block, let `check` call `on_change` with what has outdated the modules."""
        self._on_change, self._watching_pid = on_change, os.getpid()
        try:
            yield
        finally:
            self._on_change = None

    def check(self) -> None:
        """Tell the watcher if the modules are still held, and a real import would differ now."""
        if not (self._are_held and self._on_change and self._watching_pid == os.getpid()):
            return
        added_folders = [folder for folder in sys.path if folder not in self._path]
        if changed := dict(_variables() ^ self._variables):
            self._on_change(f"sets {', '.join(sorted(changed))}")
        elif shadowed := own_modules(added_folders) & self._preloaded:
            self._on_change(f"has its own {', '.join(sorted(shadowed))}")
        elif _distributions() != self._distributions:
            self._on_change("finds other packages than the server had at its start")

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        module = self._modules.get(name) if self._are_held else None
        if spec := copy.copy(getattr(module, "__spec__", None)):
            spec.loader = self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        """Put the modules back. The import returns the one that replaces `module` there."""
        self.check()
        if self._are_held:
            sys.modules.update(self._modules)
            self._are_held = False
        # Another thread may have put them back since this module's spec was found.
        sys.modules[module.__name__] = self._modules[module.__name__]

    def get_data(self, path: str) -> bytes:
        """Read a file of a held package, for `pkgutil.get_data`."""
        return Path(path).read_bytes()


def _top_level(names: Collection[str]) -> set[str]:
    return {name.partition(".")[0] for name in names}


def _variables() -> set[tuple[str, str]]:
    return {pair for pair in os.environ.items() if _READ_AT_IMPORT.fullmatch(pair[0])}


def _distributions() -> set[str]:
    """List the installed packages on the import path, by names that include their versions."""
    names: set[str] = set()
    for folder in sys.path:
        with contextlib.suppress(OSError):
            names.update(name for name in os.listdir(folder) if name.endswith(".dist-info"))
    return names
