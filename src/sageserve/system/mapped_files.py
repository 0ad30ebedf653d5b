"""The data files that a process has mapped into memory, as transformers does with weights."""

import contextlib
import functools
import os
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

_MIN_BYTES = 2**20
# The line that describes a mapping, in /proc/PID/maps and /proc/PID/smaps.
_MAPPING = re.compile(
    r"(?P<start>[0-9a-f]+)-(?P<end>[0-9a-f]+) (?P<mode>\S+) \S+ (?P<id>\S+ \d+) *(?P<path>.*)"
)
_NEXT_MAPPING = re.compile(r"\n(?=[0-9a-f]+-)")
_FIGURE = re.compile(r"\n(Rss|Anonymous): +(\d+) kB")
_PRIVATE = re.compile(r"\nPrivate_\w+: +(\d+) kB")
_RANDOM_ACCESS = re.compile(r"\nVmFlags:.* rr\b")


class MappedFile(NamedTuple):
    """One file, with the sums of one process's mappings of it."""

    id: str  # The file's device and inode, which all its links have in common.
    path: str
    size: int  # The bytes that the process would hold in memory if it read all that it has mapped.
    resident: int  # The bytes that the process has read so far.
    private: int  # The resident bytes that no other process has read.
    is_random_access: bool  # The process has said so with `madvise`.
    proc_link: str  # An entry in /proc that lasts as long as one of the mappings.

    def is_still_mapped(self) -> bool:
        return os.path.lexists(self.proc_link)

    def is_on_disk(self) -> bool:
        """Whether the file is not on a tmpfs, which the kernel counts as used memory already."""
        major, minor = (int(number, 16) for number in self.id.split()[0].split(":"))
        return f"{major}:{minor}" not in _tmpfs_devices()

    def is_safetensors(self) -> bool:
        """Whether the file starts as safetensors does. The Hub's cache has no extensions."""
        with contextlib.suppress(OSError), open(self.path, "rb") as file:
            return file.read(10)[4:] == b'\0\0\0\0{"'  # A length of 8 bytes, and then JSON.
        return False


def by_id(files: Iterable[MappedFile]) -> dict[str, MappedFile]:
    """Keep one entry for each file: that of the process which has mapped or read most of it."""
    return {file.id: file for file in sorted(files, key=lambda file: (file.size, file.resident))}


def read_mappings(pid: int) -> tuple[int, list[MappedFile]] | None:
    """Return all of a process's private bytes and its data files, or None if it maps no such file.

    The figures come from one slow walk through its pages, so they agree with each other.
    """
    if not (mappings := _data_mappings(pid)):
        return None
    text = _read(pid, "smaps")
    totals = {id: Counter[str]() for id in mappings}
    for entry in _NEXT_MAPPING.split(text):
        if (mapping := _MAPPING.match(entry)) and mapping["id"] in totals:
            figures = totals[mapping["id"]]
            figures.update({name: int(kb) * 1024 for name, kb in _FIGURE.findall(entry)})
            figures["Private"] += _private_bytes(entry)
            figures["Size"] += _length(mapping)
            figures["Random"] += bool(_RANDOM_ACCESS.search(entry))
    return _private_bytes(text), [_mapped_file(pid, mappings[id], totals[id]) for id in mappings]


def _data_mappings(pid: int) -> dict[str, re.Match[str]]:
    """Return one large mapping of each file that holds data and not code, by the file's id."""
    mappings = list(_MAPPING.finditer(_read(pid, "maps")))
    code = {mapping["id"] for mapping in mappings if "x" in mapping["mode"]}
    return {
        mapping["id"]: mapping
        for mapping in mappings
        if mapping["id"] not in code
        and _is_data(mapping["path"])
        and _length(mapping) >= _MIN_BYTES
    }


def _is_data(path: str) -> bool:
    if path.startswith("/dev/shm/"):  # Without a name, it is memory that ends with its processes.
        return not path.endswith(" (deleted)")
    # Nearly every process maps the locales, which are not worth the slow walk.
    return path.startswith("/") and not path.startswith(("/dev/", "/usr/lib/locale/"))


def _mapped_file(pid: int, mapping: re.Match[str], figures: Counter[str]) -> MappedFile:
    copied = figures["Anonymous"]  # A page that was written to is no longer the file's.
    size = figures["Size"] - copied
    with contextlib.suppress(OSError):  # The file is deleted.
        # A file may be mapped twice, and a database maps far beyond its file's end.
        size = min(size, os.stat(mapping["path"]).st_size)
    start, end = int(mapping["start"], 16), int(mapping["end"], 16)
    return MappedFile(
        id=mapping["id"],
        path=mapping["path"],
        size=size,
        resident=min(figures["Rss"] - copied, size),
        private=max(0, figures["Private"] - copied),
        is_random_access=figures["Random"] > 0,
        proc_link=f"/proc/{pid}/map_files/{start:x}-{end:x}",
    )


def _private_bytes(smaps: str) -> int:
    return sum(map(int, _PRIVATE.findall(smaps))) * 1024


def _length(mapping: re.Match[str]) -> int:
    return int(mapping["end"], 16) - int(mapping["start"], 16)


@functools.cache
def _tmpfs_devices() -> set[str]:
    mounts = _read(os.getpid(), "mountinfo").split("\n")
    return {line.split()[2] for line in mounts if " - tmpfs " in line}


def _read(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", errors="surrogateescape") as file:
        return file.read()
