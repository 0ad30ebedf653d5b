"""The settings that torch keeps for each thread, and that a script makes once, as it loads."""

from typing import Any

import torch

_torch: Any = torch  # Few of these functions have annotations.


class ThreadState:
    """Those of the thread that makes it."""

    def __init__(self) -> None:
        self._has_gradients = torch.is_grad_enabled()
        self._optimizes = _torch._C._get_graph_executor_optimize()
        self._card = _torch.cuda.current_device() if _torch.cuda.is_initialized() else None
        self._device = torch.empty(0).device  # `get_default_device` is newer than torch 2.0.

    def apply(self) -> None:
        """Give them to the calling thread."""
        torch.set_grad_enabled(self._has_gradients)
        _torch._C._set_graph_executor_optimize(self._optimizes)
        if self._card is not None:
            torch.cuda.set_device(self._card)
        if self._device.type != "cpu":
            self._device.__enter__()  # `set_default_device` is not safe to call from two threads.
