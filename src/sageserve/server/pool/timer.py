"""The pool's clock and its one timer. Tests put a fake one in its place."""

import asyncio
import math
import time
from collections.abc import Callable


class Timer:
    callback: Callable[[], None]

    def __init__(self) -> None:
        self.now = time.monotonic  # uvloop's own clock counts whole milliseconds.
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._time = math.inf
        self._is_imminent = False

    def soon(self) -> None:
        """Call back once, after all the events that have arrived together."""
        if not self._is_imminent:
            self._is_imminent = True
            self._loop.call_soon(self._on_soon)

    def by(self, when: float) -> None:
        """Call back at this time, unless an earlier one is set."""
        if when < self._time:
            if self._timer:
                self._timer.cancel()
            self._time = when
            self._timer = self._loop.call_later(max(when - self.now(), 0.001), self._on_time)

    def _on_soon(self) -> None:
        self._is_imminent = False
        self.callback()

    def _on_time(self) -> None:
        self._time = math.inf
        self.callback()
