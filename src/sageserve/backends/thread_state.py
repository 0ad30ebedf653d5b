"""The settings that torch keeps for each thread, and that a script makes once, as it loads."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sageserve.backends import cuda

_torch: Any = torch  # Few of these functions have annotations.

# How to read each mode, and how to set it.
_MODES: list[tuple[Any, Any]] = [
    (torch.is_grad_enabled, _torch._C._set_grad_enabled),
    (_torch._C._get_graph_executor_optimize, _torch._C._set_graph_executor_optimize),
]
if hasattr(torch, "get_autocast_dtype"):
    for _read, _write in [
        (_torch.is_autocast_enabled, _torch.set_autocast_enabled),
        (_torch.get_autocast_dtype, _torch.set_autocast_dtype),
    ]:
        _MODES += [(partial(_read, kind), partial(_write, kind)) for kind in ("cpu", "cuda")]
else:  # Before torch 2.4.
    _MODES += [
        (_torch.is_autocast_cpu_enabled, _torch.set_autocast_cpu_enabled),
        (_torch.get_autocast_cpu_dtype, _torch.set_autocast_cpu_dtype),
        (_torch.is_autocast_enabled, _torch.set_autocast_enabled),
        (_torch.get_autocast_gpu_dtype, _torch.set_autocast_gpu_dtype),
    ]


class Modes:
    """Torch's modes from `no_grad`, `inference_mode` and `autocast`, captured on one thread."""

    def __init__(self) -> None:
        self._is_inference = torch.is_inference_mode_enabled()
        self._values = [read() for read, _ in _MODES]

    def run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Run the work in these modes. The calling thread then gets its own modes back."""
        own = Modes()
        try:
            with torch.inference_mode(self._is_inference):  # This mode has no other setter.
                self._set()
                return work(*arguments)
        finally:
            own._set()

    def _set(self) -> None:
        for (_, write), value in zip(_MODES, self._values, strict=True):
            write(value)


class ThreadState:
    """Torch's modes and devices, captured on one thread to be applied on another."""

    def __init__(self) -> None:
        self._modes = Modes()
        self._gpu = _selected_gpu()
        self._device = torch.empty(0).device  # `get_default_device` is newer than torch 2.0.

    def run(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Run the work in that state, on another thread."""
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)
        # `set_default_device` is not safe to call from two threads.
        with contextlib.nullcontext() if self._device.type == "cpu" else self._device:
            return self._modes.run(work, *arguments)


def _selected_gpu() -> int | None:
    """Return this thread's GPU, unless that is GPU 0 only because every thread starts there.

    `set_device(0)` would then create a context on a GPU that belongs to another worker.
    """
    if not _torch.cuda.is_initialized():
        return None
    gpu = torch.cuda.current_device()
    return gpu if gpu != 0 or gpu in cuda.gpus_in_use() else None
