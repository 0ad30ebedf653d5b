"""Giving a script the process that it would find in a worker, and undoing that afterwards."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from unittest import mock

import torch

from sageserve.handler import script


@contextlib.contextmanager
def as_in_a_worker(import_paths: Sequence[str], env: Mapping[str, str]) -> Iterator[None]:
    path, modules = sys.path[:], dict(sys.modules)
    with (
        mock.patch.dict(os.environ, env),
        mock.patch.object(sys, "dont_write_bytecode", True),
        torch.set_grad_enabled(True),
    ):
        try:
            importlib.invalidate_caches()  # A test may just have written the script.
            script.put_first(import_paths)
            yield
        finally:
            folders = {*import_paths, *(entry for entry in sys.path if entry not in path)}
            # All are judged first, since a namespace package asks its parent for its path.
            for name in [name for name in [*sys.modules] if _is_from(name, folders)]:
                del sys.modules[name]
            sys.modules.update(modules)  # Those that the script's own had displaced.
            sys.path[:] = path


def _is_from(name: str, folders: set[str]) -> bool:
    """By its top-level package, so that a virtual environment inside a folder does not count.

    Libraries stay, as many cannot be imported twice.
    """
    top = sys.modules.get(name.partition(".")[0])
    attributes = vars(top) if isinstance(top, ModuleType) else {}
    places = [*attributes.get("__path__", ())] or [attributes.get("__file__") or ""]
    homes = {os.path.realpath(os.path.dirname(place)) for place in places if place}
    return bool(homes) and homes <= set(map(os.path.realpath, folders))
