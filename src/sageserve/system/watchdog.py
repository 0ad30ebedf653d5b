"""Noticing that a child which every request depends on has stopped answering."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from sageserve.errors import SageserveError

_PING_SECONDS = 5
_FROZEN_SECONDS = 20
BUSY_SECONDS = 300  # The limit for a child that is at work, or waits for a core or a disk.
Probe = Callable[[], Awaitable[object]]  # Pings a child, and returns once it has answered.


class LivenessCheck:
    """Judges a process that owes an answer, or with `start_seconds` one that is still starting.

    It counts polls and not time, so that a pause of the whole container counts for nothing.
    """

    def __init__(self, who: str, frozen_seconds: int, start_seconds: int | None = None) -> None:
        self._who = who
        self._max_frozen = frozen_seconds
        self._start_seconds = start_seconds
        self._silent = self._frozen = 0

    def count_second(self, states: set[str]) -> None:
        """Count a second with these `thread_states`. Raises once the process has had too long."""
        self._silent += 1
        # An import may well sleep, so a starting process counts as frozen only if it is stopped.
        signs_of_life = {"R", "D", "S"} if self._start_seconds else {"R", "D"}
        if states.isdisjoint(signs_of_life):
            self._frozen += 1
        no_answer = f"{self._who} has not answered for {self._silent} s."
        if self._frozen >= self._max_frozen:
            how = "was stopped by a signal or a debugger" if states & {"T", "t"} else "is stuck"
            raise SageserveError(f"{no_answer} It {how}.")
        if self._silent == self._start_seconds:
            raise SageserveError(f"{self._who} has not finished starting after {self._silent} s.")
        if self._silent >= BUSY_SECONDS and not self._start_seconds:
            raise SageserveError(f"{no_answer} It is busy without end.")


async def watch(
    name: str, pid: int, started: asyncio.Event, start_seconds: int, ping: Probe
) -> NoReturn:
    """Wait for a child to start, and then ping it. Raises when it is frozen, or silent too long."""
    who = f"{name} (process {pid})"
    await _wait_for(started.wait(), pid, LivenessCheck(who, _FROZEN_SECONDS, start_seconds))
    while True:
        await _wait_for(ping(), pid, LivenessCheck(who, _FROZEN_SECONDS))
        await asyncio.sleep(_PING_SECONDS)


async def _wait_for(answer: Awaitable[object], pid: int, check: LivenessCheck) -> None:
    task = asyncio.ensure_future(answer)
    while not (await asyncio.wait([task], timeout=1))[0]:
        check.count_second(thread_states(pid))


def thread_states(pid: int) -> set[str]:
    """Read the kernel's letters: R can run, D waits for a disk, S sleeps, and T is stopped."""
    states = set()
    try:
        for file in Path(f"/proc/{pid}/task").glob("*/stat"):
            states.add(file.read_bytes().rpartition(b")")[2].split()[0].decode())
    except OSError:  # A thread has just ended, which is a sign of life.
        states.add("R")
    return states
