"""A pool's clock and its one timer. Tests and `sageserve.testing` bring their own."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Protocol


class Timer(Protocol):
    """Tells the time, and calls the one function that it was made with."""

    def now(self) -> float: ...

    def call_soon(self) -> None:
        """Call the function once, after all the events that have arrived together."""

    def call_by(self, when: float) -> None:
        """Call the function at this time, unless a call is set for an earlier one."""


class LoopTimer:
    """A `Timer` on the running event loop."""

    now = staticmethod(time.monotonic)  # uvloop's own clock counts whole milliseconds.

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._loop = asyncio.get_running_loop()
        self._handle: asyncio.Handle | None = None
        self._due_at = math.inf
        self._is_imminent = False

    def call_soon(self) -> None:
        if not self._is_imminent:
            self._is_imminent = True
            self._loop.call_soon(self._on_soon)

    def call_by(self, when: float) -> None:
        if when < self._due_at:
            if self._handle:
                self._handle.cancel()
            self._due_at = when
            self._handle = self._loop.call_later(max(when - self.now(), 0.001), self._on_time)

    def _on_soon(self) -> None:
        self._is_imminent = False
        self._callback()

    def _on_time(self) -> None:
        self._due_at = math.inf
        self._callback()
