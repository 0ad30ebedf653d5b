"""Loading a torch.export program straight onto a worker's device."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

# Those that torch's releases call `deserialize_device` from.
_READERS = ("torch._export.serde.serialize", "torch.export.pt2_archive._package")


def load_exported(path: Path, device: torch.device) -> Any:
    from torch.export.passes import move_to_device_pass

    # Given a path, torch insists on the suffix .pt2.
    with path.open("rb") as file, _saved_cards_as(device):
        program = torch.export.load(file)
    # Unlike `to`, this also moves the devices that are written into the graph.
    return move_to_device_pass(program, device).module()


@contextlib.contextmanager
def _saved_cards_as(device: torch.device) -> Iterator[None]:
    """`torch.export.load` has no `map_location`, so every worker would fill card 0 first."""
    from unittest.mock import patch

    from torch._export.serde.serialize import deserialize_device

    with contextlib.suppress(ImportError):  # It is new in torch 2.8.
        importlib.import_module(_READERS[1])
    restore: Any = torch.serialization.default_restore_location

    def in_metadata(saved: Any) -> torch.device:
        return device if saved.type == "cuda" else deserialize_device(saved)

    def in_pickle(storage: Any, saved: str) -> Any:
        return restore(storage, str(device) if saved.startswith("cuda") else saved)

    with contextlib.ExitStack() as stack:
        stack.enter_context(patch("torch.serialization.default_restore_location", in_pickle))
        for module in filter(None, map(sys.modules.get, _READERS)):
            if hasattr(module, "deserialize_device"):
                stack.enter_context(patch.object(module, "deserialize_device", in_metadata))
        yield
