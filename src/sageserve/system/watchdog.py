"""Noticing that a child which every request depends on has stopped answering."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from sageserve.errors import SageserveError

_PING_SECONDS = 5
_FROZEN_SECONDS = 20
BUSY_SECONDS = 300  # For a child that is at work, or waits for a core or a disk.


async def watch(
    name: str,
    pid: int,
    started: asyncio.Event,
    start_seconds: int,
    ping: Callable[[], Awaitable[object]],
) -> NoReturn:
    """Raises when the child is frozen, or has been silent for too long."""
    who = f"{name} (process {pid})"
    # An import may well sleep, so until the child has started only a stop counts as frozen.
    if not await _comes(started.wait(), who, pid, start_seconds, _FROZEN_SECONDS, working="RDS"):
        raise SageserveError(f"{who} has not finished starting after {start_seconds} s.")
    while True:
        await wait_for(ping(), who, pid, _FROZEN_SECONDS)
        await asyncio.sleep(_PING_SECONDS)


async def wait_for(answer: Awaitable[object], who: str, pid: int, frozen_seconds: int) -> None:
    """Raises if the process that owes this answer is frozen, or is silent for too long."""
    if not await _comes(answer, who, pid, BUSY_SECONDS, frozen_seconds, working="RD"):
        raise SageserveError(
            f"{who} has not answered for {BUSY_SECONDS} s. It is busy without end."
        )


async def _comes(
    answer: Awaitable[object], who: str, pid: int, seconds: int, frozen_seconds: int, working: str
) -> bool:
    """Counts looks, not time, so that a pause of the whole container counts for nothing."""
    task, frozen = asyncio.ensure_future(answer), 0
    for silent in range(1, seconds + 1):
        if (await asyncio.wait([task], timeout=1))[0]:
            return True
        states = _thread_states(pid)
        frozen += states.isdisjoint(working)
        if frozen >= frozen_seconds:
            how = "was stopped by a signal or a debugger" if states & {"T", "t"} else "is stuck"
            raise SageserveError(f"{who} has not answered for {silent} s. It {how}.")
    return False


def _thread_states(pid: int) -> set[str]:
    """The kernel's letters: R runs or could run, D waits for a disk, S sleeps, T is stopped."""
    states = set()
    try:
        for file in Path(f"/proc/{pid}/task").glob("*/stat"):
            states.add(file.read_bytes().rpartition(b")")[2].split()[0].decode())
    except OSError:  # A thread has just ended, which is a sign of life.
        states.add("R")
    return states
