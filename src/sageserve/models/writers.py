"""Stream files into a tarball or a zip. The same contents always give the same bytes.

Deflating float weights saves about 7% at some 25 MB a second, which is why ordinary archivers take
so long over a model. So only what shrinks is compressed, and a few small samples tell which.
"""

import calendar
import gzip
import io
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO

Contents = Mapping[str, Path | bytes]  # By name in the archive: a file, a folder or a file's bytes.
Progress = Callable[[int, int], None]  # Gets the bytes read so far, and their total.

DATE = (2000, 1, 1, 0, 0, 0)  # Of every entry. Zip knows none before 1980, and tar warns of 1970.

_CHUNK = 1 << 20
_LEVEL = 1
_SAMPLES, _SAMPLE_SIZE = 5, 2048
_WORTHWHILE = 0.7  # Compressed size over original size. bfloat16 weights reach about 0.8.


class _Item:
    def __init__(self, name: str, source: Path | bytes) -> None:
        self.name, self._source = name, source
        if isinstance(source, bytes):
            self.mode, self.size = stat.S_IFREG | 0o644, len(source)
        elif source.is_dir():
            self.mode, self.size, self._source = stat.S_IFDIR | 0o755, 0, b""
        else:
            facts = source.stat()
            self.mode = stat.S_IFREG | (0o755 if facts.st_mode & stat.S_IXUSR else 0o644)
            self.size = facts.st_size

    def open(self) -> IO[bytes]:
        source = self._source
        return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")

    def estimate_compressed(self) -> float:
        """Samples count one by one: tied weights repeat, but too far apart for deflate to gain."""
        share = max(self.size // _SAMPLES, _SAMPLE_SIZE)
        read = compressed = 0
        with self.open() as file:
            for start in range(0, self.size, share):
                file.seek(start + (share - _SAMPLE_SIZE) // 2)
                sample = file.read(_SAMPLE_SIZE)
                read += len(sample)
                compressed += len(zlib.compress(sample, _LEVEL))
        return self.size * compressed / max(read, 1)


class _Meter:
    """Count what is read from one file after another."""

    def __init__(self, items: list[_Item], progress: Progress | None) -> None:
        self._total = sum(item.size for item in items)
        self._done = 0
        self._progress = progress
        self._file: IO[bytes] = io.BytesIO()

    def over(self, file: IO[bytes]) -> "_Meter":
        self._file = file
        return self

    def read(self, size: int = -1, /) -> bytes:
        data = self._file.read(size)
        self._done += len(data)
        if self._progress:
            self._progress(self._done, self._total)
        return data


def write_tarball(contents: Contents, file: IO[bytes], progress: Progress | None) -> None:
    items = [_Item(*pair) for pair in sorted(contents.items())]
    meter = _Meter(items, progress)
    level = _LEVEL if _shrinks(*items) else 0
    with (
        gzip.GzipFile("", "wb", level, file, mtime=0) as gzipped,
        tarfile.TarFile(fileobj=gzipped, mode="w", copybufsize=_CHUNK) as tar,
    ):
        for item in items:
            info = tarfile.TarInfo(item.name)
            info.type = tarfile.DIRTYPE if stat.S_ISDIR(item.mode) else tarfile.REGTYPE
            info.mode, info.size = stat.S_IMODE(item.mode), item.size
            info.mtime = calendar.timegm(DATE)
            with item.open() as source:
                tar.addfile(info, meter.over(source))


def write_zip(contents: Contents, file: IO[bytes], progress: Progress | None) -> None:
    items = [_Item(*pair) for pair in sorted(contents.items())]
    meter = _Meter(items, progress)
    with zipfile.ZipFile(file, "w") as zipped:
        for item in items:
            info = zipfile.ZipInfo(item.name + ("/" if stat.S_ISDIR(item.mode) else ""), DATE)
            info.external_attr = item.mode << 16
            info.file_size = item.size  # From this, zipfile knows when to use Zip64.
            if _shrinks(item):
                info.compress_type = zipfile.ZIP_DEFLATED
                # It has a public name only from Python 3.13, which keeps this one too.
                info._compresslevel = _LEVEL  # type: ignore[attr-defined]
            with item.open() as source, zipped.open(info, "w") as target:
                shutil.copyfileobj(meter.over(source), target, _CHUNK)


def _shrinks(*items: _Item) -> bool:
    compressed = sum(item.estimate_compressed() for item in items)
    return compressed < _WORTHWHILE * sum(item.size for item in items)
