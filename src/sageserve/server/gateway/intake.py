"""Working through a connection's input without holding up the event loop.

One read can bring tens of thousands of frames, chunks or pipelined requests. They are processed
in steps, for a short time in each turn of the loop, and no more is read until all are done.
"""

import asyncio
import logging
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

_TURN_SECONDS = 0.002


class Intake:
    """Processes a connection's input in turns. Nothing else may pause or resume its reading."""

    def __init__(self, transport: asyncio.Transport, step: Callable[[], bool]) -> None:
        """`step` does a small piece of work, and returns False if there was none to do."""
        self._transport = transport
        self._step = step
        self._is_paused = self._is_running = self._is_scheduled = False

    def run(self) -> None:
        """Work on the input for one turn, and leave the rest to later turns."""
        if self._is_running or self._is_scheduled:
            return
        self._is_running, deadline = True, time.monotonic() + _TURN_SECONDS
        try:
            while not self._is_paused and self._step():
                if time.monotonic() > deadline:
                    self._schedule()
                    break
        except Exception:
            self.abort()
        self._is_running = False
        self._set_reading(not (self._is_paused or self._is_scheduled))

    def pause(self) -> None:
        """Neither read nor work on input, until `resume`."""
        self._is_paused = True
        self._set_reading(False)

    def resume(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._schedule()

    def abort(self) -> None:
        """Drop the connection for the exception that is being handled.

        An exception in any other callback stops the server, which a caller's input must never do.
        """
        log.exception("A connection met a fault in sageserve, and is dropped.")
        self._transport.abort()

    def close(self) -> None:
        """Forget the work that is left, and the connection that it refers to."""
        self._step = lambda: False

    def _schedule(self) -> None:
        if not self._is_scheduled:
            self._is_scheduled = True
            asyncio.get_running_loop().call_soon(self._on_turn)

    def _on_turn(self) -> None:
        self._is_scheduled = False
        self.run()

    def _set_reading(self, is_on: bool) -> None:
        if self._transport.is_closing():
            return
        if is_on:
            self._transport.resume_reading()
        else:
            self._transport.pause_reading()
