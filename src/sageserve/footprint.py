"""How much memory processes take. This reads `/proc` for milliseconds, so call it in a thread."""

import os
import time
from collections.abc import Iterable

import psutil

from sageserve.processes import children, descendants, template_of

_REMEASURE_BYTES = 256 * 1024
_REMEASURE_SECONDS, _REMEASURE_IDLE_SECONDS = 2, 60
_MOST_REMEMBERED = 4096


class Footprint:
    def __init__(self) -> None:
        # For each pid: when it was measured, and its page faults, resident and own size then.
        self._known: dict[int, tuple[float, int, int, int]] = {}

    def of_server(self) -> int:
        """Our children in full, and the forks below them by what they do not share."""
        direct = children(os.getpid())
        forks = [pid for child in direct for pid in descendants(child)]
        whole = sum(_sizes(pid)[0] for pid in [os.getpid(), *direct])
        return whole + sum(map(self._own_size, forks))

    def of_workers(self, pids: Iterable[int]) -> int:
        return sum(self._own_size(each) for pid in pids for each in (pid, *descendants(pid)))

    def forget(self, pids: Iterable[int]) -> None:
        for pid in pids:
            self._known.pop(pid, None)

    def _own_size(self, pid: int) -> int:
        """Walking a process's pages is slow, so a figure is kept until its resident size moves.

        Writing to shared pages takes memory too, but shows only in the count of page faults.
        """
        if len(self._known) > _MOST_REMEMBERED:
            self._known.clear()
        now, faults, (resident, anonymous) = time.monotonic(), _page_faults(pid), _sizes(pid)
        if known := self._known.get(pid):
            when, faults_then, resident_then, size = known
            seconds = _REMEASURE_IDLE_SECONDS if faults == faults_then else _REMEASURE_SECONDS
            if now - when < seconds and abs(resident - resident_then) < _REMEASURE_BYTES:
                return size
        try:
            size = _measure(psutil.Process(pid), anonymous)
        except (psutil.Error, OSError):
            return 0
        self._known[pid] = now, faults, resident, size
        return size


def _measure(process: psutil.Process, anonymous: int) -> int:
    """What it holds beyond its parent, and beyond the template that it comes from, if any."""
    private, parent = int(process.memory_full_info().uss), process.ppid()
    inherited, sharers = _sizes(parent)[1], 1
    if template := template_of(process.pid):
        if templates_size := _sizes(template)[1]:
            inherited = max(inherited, templates_size)
        else:  # It has ended, so its workers divide the weights between them.
            sharers = [*map(template_of, children(parent))].count(template) or 1
    # What it shares with its own forks is private to none of them, and is counted here.
    return private + max(0, anonymous - inherited - private) // sharers


def _page_faults(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[7])
    except (OSError, IndexError):
        return 0


def _sizes(pid: int) -> tuple[int, int]:
    """Its resident bytes, and those of them that no file stands behind."""
    try:
        with open(f"/proc/{pid}/statm", "rb") as file:
            resident, from_files = map(int, file.read().split()[1:3])
    except (OSError, ValueError):
        return 0, 0
    page = os.sysconf("SC_PAGE_SIZE")
    return resident * page, (resident - from_files) * page
