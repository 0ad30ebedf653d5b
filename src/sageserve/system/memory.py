"""How much memory processes take. This reads `/proc` for milliseconds, so call it in a thread."""

import contextlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import psutil

from sageserve.system.processes import children, descendants, mark_of

_REMEASURE_BYTES = 256 * 1024
_REMEASURE_SECONDS, _REMEASURE_IDLE_SECONDS = 2, 60
_MAX_CACHED = 4096
_LARGE_FILE = 16 * 2**20
# A line of /proc/PID/maps for a file that is neither code nor a device.
_MAPPED_DATA = re.compile(r"(?m)^(\w+)-(\w+) r.-. \S+ \S+ \d+ +(/(?!dev/|.*\.so\b).*)")


class _Pages(NamedTuple):
    """The figures that only a slow walk through a process's pages can give."""

    private: int  # The bytes that it shares with no other process, apart from those of `files`.
    files: dict[str, int]  # The resident bytes of each large file that it has mapped.


class Footprint:
    """Adds up the memory of processes, so that the pages which they share count once."""

    def __init__(self, templates: Mapping[int, int | None] | None = None) -> None:
        """`templates` has the pid of each worker's template, which may have ended, or None.

        Its owner keeps it up to date. Leave it out where no fork server starts the workers.
        """
        self._templates = templates
        # For each pid: when it was measured, and its page faults, resident size and pages then.
        self._cache: dict[int, tuple[float, int, int, _Pages]] = {}

    @classmethod
    def for_worker(cls, pid: int, template: int | None) -> "Footprint":
        """Let a worker measure itself, though only the server knows its siblings' templates.

        If its own has ended, all siblings count as sharers, so its later growth is not understated.
        """
        return cls(dict.fromkeys([pid, *children(os.getppid())], template))

    def of_server(self) -> int:
        """Measure this process and its children in full, and their forks by what those add."""
        direct = children(os.getpid())
        forks = [pid for child in direct for pid in descendants(child)]
        return sum(_sizes(pid)[0] for pid in [os.getpid(), *direct]) + self._total(forks, True)

    def of_workers(self, pids: Iterable[int], *, with_files: bool = True) -> int:
        """Measure workers and their helpers. Leave out mapped files to predict another worker."""
        return self._total([each for pid in pids for each in (pid, *descendants(pid))], with_files)

    def forget(self, pids: Iterable[int]) -> None:
        """Drop the cached figures of these processes, so that the next ones are fresh."""
        for pid in pids:
            self._cache.pop(pid, None)

    def _total(self, pids: list[int], with_files: bool) -> int:
        total, files = 0, Counter[str]()
        for pid in pids:
            with contextlib.suppress(psutil.Error, OSError, ValueError):  # The process has ended.
                with open(f"/proc/{pid}/stat", "rb") as file:
                    _, parent, *_, faults = file.read().rpartition(b")")[2].split()[:8]
                resident, anonymous = _sizes(pid)
                pages = self._pages(pid, int(faults), resident)
                total += pages.private + self._share_of(pid, int(parent), anonymous - pages.private)
                files |= Counter(pages.files)  # All who map a file share its pages.
        return total + (files.total() if with_files else 0)

    def _share_of(self, pid: int, parent: int, shared: int) -> int:
        """Return how many of a process's shared bytes count as its own.

        What it has inherited counts with its parent or its template. What it shares with its own
        forks is private to none of them, and counts here.
        """
        inherited, sharers = _sizes(parent)[1], 1
        if (templates := self._templates) is not None:
            worker = mark_of(pid)
            if worker == pid and pid not in templates:
                return 0  # This fork is so new that it is not yet reported, so it has no forks.
            template = templates.get(worker or pid)
            if template and template != pid:
                if size := _sizes(template)[1]:
                    inherited = max(inherited, size)
                else:  # The template has ended, so its workers divide the weights between them.
                    origins = [templates.get(mark_of(each) or each) for each in children(parent)]
                    sharers = max(origins.count(template), 1)
        return max(0, shared - inherited) // sharers

    def _pages(self, pid: int, faults: int, resident: int) -> _Pages:
        """Walk a process's pages, or reuse the last walk if its resident size has not moved.

        Writing to shared pages takes memory too, but shows only in the count of page faults. So
        a walk expires sooner once that count has changed.
        """
        if len(self._cache) > _MAX_CACHED:
            self._cache.clear()
        now = time.monotonic()
        if cached := self._cache.get(pid):
            when, faults_then, resident_then, pages = cached
            seconds = _REMEASURE_IDLE_SECONDS if faults == faults_then else _REMEASURE_SECONDS
            if now - when < seconds and abs(resident - resident_then) < _REMEASURE_BYTES:
                return pages
        pages = _walk(psutil.Process(pid))
        self._cache[pid] = now, faults, resident, pages
        return pages


def _walk(process: psutil.Process) -> _Pages:
    private, files = process.memory_full_info().uss, {}
    # transformers, for one, leaves weights in their file. `memory_maps` is slower still than the
    # walk above, so it runs only if there is such a file.
    with open(f"/proc/{process.pid}/maps", errors="surrogateescape") as file:
        found = _MAPPED_DATA.findall(file.read())
    paths = {path for start, end, path in found if int(end, 16) - int(start, 16) > _LARGE_FILE}
    if paths:
        for each in process.memory_maps():
            if each.path in paths:
                files[each.path] = each.rss - each.anonymous
                private -= max(0, each.private_clean + each.private_dirty - each.anonymous)
    return _Pages(max(private, 0), files)


def _sizes(pid: int) -> tuple[int, int]:
    """Return a process's resident bytes and its anonymous ones, or zeros if it has ended."""
    try:
        with open(f"/proc/{pid}/statm", "rb") as file:
            resident, from_files = map(int, file.read().split()[1:3])
    except (OSError, ValueError):
        return 0, 0
    page = os.sysconf("SC_PAGE_SIZE")
    return resident * page, (resident - from_files) * page
