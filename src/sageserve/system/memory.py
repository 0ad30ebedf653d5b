"""How much memory processes take. This reads `/proc` for milliseconds, so call it in a thread."""

import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import psutil

from sageserve.system.mapped_files import MappedFile, by_id, read_mappings
from sageserve.system.processes import children, descendants, mark_of

_REMEASURE_BYTES = 256 * 1024
_REMEASURE_SECONDS, _REMEASURE_IDLE_SECONDS = 2, 60
_MAX_CACHED = 4096


class _Pages(NamedTuple):
    """The figures that only a slow walk through a process's pages can give."""

    private: int  # The bytes that no other process shares, apart from those of `files`.
    files: list[MappedFile]


class Footprint:
    """Adds up the memory of processes, so that the pages which they share count once.

    A mapped file takes memory only as it is read. It counts as far as it has been, unless it holds
    a model's weights: requests will read those, so they count in full.
    """

    def __init__(self, templates: Mapping[int, int | None] | None = None) -> None:
        """`templates` has the pid of each worker's template, which may have ended, or None.

        The spawner keeps it up to date. Leave it out where no fork server starts the workers.
        """
        self._templates = templates
        # For each pid: when it was measured, and its page faults, resident size and pages then.
        self._cache: dict[int, tuple[float, int, int, _Pages]] = {}
        self._weights: dict[str, list[MappedFile]] = {}  # By the model's name.
        self._users = Counter[str]()  # How many models have each of those files, by its id.

    @classmethod
    def for_worker(cls, pid: int, template: int | None) -> "Footprint":
        """Let a worker measure itself, though only the server knows its siblings' templates.

        If its template has ended, all siblings count as sharers, so no later growth is understated.
        """
        return cls(dict.fromkeys([pid, *children(os.getppid())], template))

    def set_weights(self, model: str, files: list[MappedFile]) -> None:
        """Count these files in full, in place of the model's earlier ones."""
        # Threads may be reading both tables, so they are replaced and never changed.
        self._weights = {
            name: each for name, each in (self._weights | {model: files}).items() if each
        }
        self._users = Counter(file.id for each in self._weights.values() for file in each)

    def weights(self) -> list[MappedFile]:
        """List the files that count in full. One that several models map is listed once."""
        return list(by_id(file for files in self._weights.values() for file in files).values())

    def of_server(self) -> int:
        """Measure this process and its children in full, and their forks by what those add."""
        return self._of_server(self.weights())

    def in_use(self) -> int:
        """Measure as `of_server` does, but count weights only as far as they have been read."""
        return self._of_server([])

    def without_models(self) -> int:
        """Measure this process and its children, which remain when all models are unloaded."""
        return sum(_sizes(pid)[0] for pid in [os.getpid(), *children(os.getpid())])

    def of_libraries(self) -> int:
        """Measure the code that this process and its children have mapped, such as torch's."""
        sizes = map(_sizes, [os.getpid(), *children(os.getpid())])
        return sum(resident - anonymous for resident, anonymous in sizes)

    def of_model(self, model: str | None, pids: Iterable[int]) -> int:
        """Measure what the end of these workers would free, so without other models' weights."""
        total, files = self._measure(_with_helpers(pids))
        weights = self._weights.get(model, []) if model else []
        sizes, own_ids = _file_sizes(files, weights), {file.id for file in weights}
        for id, size in sizes.items():
            other_users = self._users[id] - 1 if id in own_ids else self._users[id]
            if other_users <= 0:
                total += size
        return total

    def of_workers(self, pids: Iterable[int]) -> int:
        """Measure workers without their mapped files, which another worker would share."""
        return self._measure(_with_helpers(pids))[0]

    def files_of(self, pids: Iterable[int]) -> list[MappedFile]:
        """List the data files that these workers have mapped."""
        _, files = self._measure(_with_helpers(pids))
        return list(by_id(files).values())

    def forget(self, pids: Iterable[int]) -> None:
        """Drop the cached figures of these processes, so that the next ones are fresh."""
        for pid in pids:
            self._cache.pop(pid, None)

    def _of_server(self, weights: list[MappedFile]) -> int:
        forks = [pid for child in children(os.getpid()) for pid in descendants(child)]
        own, files = self._measure(forks)
        return self.without_models() + own + sum(_file_sizes(files, weights).values())

    def _measure(self, pids: list[int]) -> tuple[int, list[MappedFile]]:
        """Return the bytes of processes apart from their mapped files, and each one's files."""
        total, files = 0, []
        for pid in pids:
            with contextlib.suppress(psutil.Error, OSError, ValueError):  # The process has ended.
                with open(f"/proc/{pid}/stat", "rb") as file:
                    _, parent, *_, faults = file.read().rpartition(b")")[2].split()[:8]
                resident, anonymous = _sizes(pid)
                pages = self._pages(pid, int(faults), resident)
                total += pages.private + self._share_of(pid, int(parent), anonymous - pages.private)
                files += pages.files
        return total, files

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
        pages = _walk(pid)
        self._cache[pid] = now, faults, resident, pages
        return pages


def _with_helpers(pids: Iterable[int]) -> list[int]:
    return [each for pid in pids for each in (pid, *descendants(pid))]


def _file_sizes(mapped: list[MappedFile], weights: list[MappedFile]) -> dict[str, int]:
    """Return the bytes that each file counts with, by its id. All who map it share its pages."""
    sizes = Counter[str]()
    for file in mapped:
        sizes[file.id] = max(sizes[file.id], file.resident)
    return dict(sizes) | {file.id: file.size for file in weights}


def _walk(pid: int) -> _Pages:
    if not (mappings := read_mappings(pid)):  # The kernel's own sum is quicker to get.
        return _Pages(psutil.Process(pid).memory_full_info().uss, [])
    private, files = mappings
    return _Pages(private - sum(file.private for file in files), files)


def _sizes(pid: int) -> tuple[int, int]:
    """Return a process's resident bytes and its anonymous ones, or zeros if it has ended."""
    try:
        with open(f"/proc/{pid}/statm", "rb") as file:
            resident, from_files = map(int, file.read().split()[1:3])
    except (OSError, ValueError):
        return 0, 0
    page = os.sysconf("SC_PAGE_SIZE")
    return resident * page, (resident - from_files) * page
