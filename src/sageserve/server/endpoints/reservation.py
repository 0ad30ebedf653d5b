"""A name on a multi-model endpoint, from the start of its load until nothing of it is left."""

import asyncio
import contextlib
import time
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar

from sageserve.errors import Unavailable, shortage

T = TypeVar("T")

_YOUNG_SECONDS = 30  # An older load may be hanging, so nothing waits for it.
_MAX_WAIT = 60


class Reservation:
    def __init__(self, all_slots: Collection["Reservation"]) -> None:
        self.undo = contextlib.AsyncExitStack()  # The steps that take its model down again.
        self.gone = asyncio.Event()
        self.is_leaving = False
        self.had_company = False  # Another load ran at the same time as its own.
        self.taken = 0  # The memory that an attempt had taken when it was given up.
        self.attempt_began: float | None = None  # While it loads, or clears up after a failure.
        self._all_slots = all_slots
        self._step: asyncio.Task[Any] | None = None

    @property
    def other_attempts(self) -> list["Reservation"]:
        return [s for s in self._all_slots if s.attempt_began is not None and s is not self]

    def begin_attempt(self) -> None:
        self.attempt_began = time.monotonic()
        for other in self.other_attempts:
            other.had_company = self.had_company = True

    async def wait_for_turn(self) -> None:
        """Begin another attempt, once the other loads have ended."""
        self.attempt_began, deadline = None, time.monotonic() + _MAX_WAIT
        while (now := time.monotonic()) < deadline and any(
            now - (other.attempt_began or 0) < _YOUNG_SECONDS for other in self.other_attempts
        ):
            await asyncio.sleep(0.02)
        self.begin_attempt()

    async def run(self, step: Coroutine[Any, Any, T]) -> T:
        """Run a part of the load, which `leave` cancels. The clearing up is never cancelled."""
        self._step = task = asyncio.create_task(step)
        if self.is_leaving:
            task.cancel()
        await asyncio.wait([task])
        self._step = None
        if self.is_leaving:
            cause = None if task.cancelled() else task.exception()
            raise Unavailable("It was unloaded before its load had ended.") from cause
        if (error := task.exception()) and (lack := shortage(error)):
            raise lack from error
        return task.result()

    def leave(self) -> None:
        if self._step and not self.is_leaving:
            self._step.cancel()
        self.is_leaving = True
