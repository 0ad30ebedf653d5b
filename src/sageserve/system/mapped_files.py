"""The data files that a process has mapped into memory, as transformers does with weights."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

_MIN_BYTES = 2**20
# The line that describes a mapping, in /proc/PID/maps and /proc/PID/smaps.
_MAPPING = re.compile(
    r"^(?P<start>[0-9a-f]+)-(?P<end>[0-9a-f]+) (?P<mode>\S+) \S+ (?P<id>\S+ \d+) *(?P<path>.*)",
    re.MULTILINE,
)
_DATA_PATH = re.compile(r"/(?!dev/|usr/lib/locale/)")
_FIGURE = re.compile(r"^(Rss|Anonymous|Private_Clean|Private_Dirty): +(\d+) kB", re.MULTILINE)
_RANDOM_ACCESS = re.compile(r"^VmFlags:.* rr\b", re.MULTILINE)


class MappedFile(NamedTuple):
    """One file, with the sums of one process's mappings of it."""

    id: str  # Its device and inode, which all its links have in common.
    path: str
    size: int  # The bytes that the process would hold in memory if it read all that it has mapped.
    resident: int  # The bytes that it has read so far.
    private: int  # Those of them that no other process has read.
    is_random_access: bool  # The process has said so with `madvise`.

    def is_safetensors(self) -> bool:
        """Tell the format by the file's start, since files in the Hub's cache have no extension."""
        with contextlib.suppress(OSError), open(self.path, "rb") as file:
            return file.read(10)[4:] == b'\0\0\0\0{"'  # A length of 8 bytes, and then JSON.
        return False


def read_mappings(pid: int) -> tuple[int, list[MappedFile]] | None:
    """Return all of a process's private bytes and its data files, or None if it maps no such file.

    The figures come from one slow walk through its pages, so they agree with each other.
    """
    if not (paths := _data_files(pid)):
        return None
    totals: dict[str, Counter[str]] = {id: Counter() for id in paths}
    text, private = _read(pid, "smaps"), 0
    mappings = list(_MAPPING.finditer(text))
    ends = [mapping.start() for mapping in mappings[1:]] + [len(text)]
    for mapping, end in zip(mappings, ends, strict=False):
        details = text[mapping.end() : end]
        figures = Counter({name: int(kb) * 1024 for name, kb in _FIGURE.findall(details)})
        private += figures["Private_Clean"] + figures["Private_Dirty"]
        if mapping["id"] in totals:
            figures["Size"] = _length(mapping)
            figures["Random"] = bool(_RANDOM_ACCESS.search(details))
            totals[mapping["id"]].update(figures)
    return private, [_summed_up(id, paths[id], totals[id]) for id in paths]


def on_disk(files: Iterable[MappedFile]) -> list[MappedFile]:
    """Leave out the files on a tmpfs, which the kernel counts as used memory already."""
    with open("/proc/self/mountinfo", errors="surrogateescape") as mounts:
        in_memory = {line.split()[2] for line in mounts if " - tmpfs " in line}

    def device(file: MappedFile) -> str:
        return ":".join(str(int(number, 16)) for number in file.id.split()[0].split(":"))

    return [file for file in files if device(file) not in in_memory]


def _data_files(pid: int) -> dict[str, str]:
    """Return the paths of the large mapped files that are neither code nor devices, by their id."""
    mappings = list(_MAPPING.finditer(_read(pid, "maps")))
    code = {mapping["id"] for mapping in mappings if "x" in mapping["mode"]}
    return {
        mapping["id"]: mapping["path"]
        for mapping in mappings
        if mapping["id"] not in code
        and _DATA_PATH.match(mapping["path"])
        and _length(mapping) >= _MIN_BYTES
    }


def _summed_up(id: str, path: str, figures: Counter[str]) -> MappedFile:
    copied = figures["Anonymous"]  # A page that was written to is no longer the file's.
    resident = figures["Rss"] - copied
    private = max(0, figures["Private_Clean"] + figures["Private_Dirty"] - copied)
    try:  # A file may be mapped twice, and a database maps far beyond its file's end.
        size = min(figures["Size"] - copied, os.stat(path).st_size)
    except OSError:
        size = resident
    return MappedFile(id, path, size, resident, private, figures["Random"] > 0)


def _length(mapping: re.Match[str]) -> int:
    return int(mapping["end"], 16) - int(mapping["start"], 16)


def _read(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", errors="surrogateescape") as file:
        return file.read()
