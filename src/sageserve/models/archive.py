"""Unpacking and writing zip and tar archives.

Every entry is checked to be safe and to fit before any is unpacked.

Writing streams the files, and the same contents always give the same bytes. Deflating float weights
saves about 7% at some 25 MB a second, which is why ordinary archivers take so long over a model.
So only what shrinks is compressed, and a few small samples tell which.
"""

import calendar
import contextlib
import gzip
import io
import os
import posixpath
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import IO

from sageserve.errors import ModelError, OutOfResources
from sageserve.models.files import file_error

Contents = Mapping[str, Path | bytes]  # By name in the archive: a file, a folder or a file's bytes.
Progress = Callable[[int, int], None]  # Gets the bytes packed so far, and their total.
UnpackProgress = Callable[[int], None]  # Gets the size of each file written.

DATE = (2000, 1, 1, 0, 0, 0)  # Every entry's date. Zip has none before 1980, and tar warns of 1970.
_ZIP_UTF8_NAME = 0x800
_CORRUPTION_ERRORS = (zipfile.BadZipFile, tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)
_CHUNK = 1 << 20
_LEVEL = 1
_SAMPLES, _SAMPLE_SIZE = 5, 2048
_MAX_RATIO = 0.7  # A file that shrinks less is not compressed. bfloat16 weights reach 0.8.


def unpack(archive: Path, target: Path, progress: UnpackProgress | None = None) -> None:
    """Unpack a zip or tar archive into an empty or new folder."""
    try:
        target.mkdir(parents=True, exist_ok=True)
        with archive.open("rb") as file:
            # The first bytes decide: a name proves nothing, and a tar may end with a zip (a .pt).
            extract = _unzip if file.read(2) == b"PK" else _untar
        extract(archive, target, progress or (lambda _: None))
    except (*_CORRUPTION_ERRORS, UnicodeDecodeError) as error:
        reason = str(error).partition("\n")[0].rstrip(":") or "it ends too early"
        raise ModelError(
            f"{archive} is truncated or corrupt, or is not a zip or tar archive ({reason}). "
            "Build or upload it again."
        ) from error
    except RuntimeError as error:
        raise ModelError(
            f"{archive} uses a zip feature that cannot be read ({error}). "
            "Build it again with ordinary compression and no password."
        ) from error
    except OSError as error:
        raise file_error(f"unpack {archive} into {target}", error) from error


def _unzip(archive: Path, target: Path, progress: UnpackProgress) -> None:
    with zipfile.ZipFile(archive) as zipped:
        members = zipped.infolist()
        for info in members:
            if not info.flag_bits & _ZIP_UTF8_NAME:  # macOS writes UTF-8 without saying so.
                with contextlib.suppress(UnicodeError):
                    info.filename = info.filename.encode("cp437").decode()
            info.filename = info.filename.replace("\\", "/")  # PowerShell writes backslashes.
        _check(archive, target, [(info.filename, info.file_size) for info in members], set())
        for info in filter(lambda info: info.filename, members):
            os.chmod(zipped.extract(info, target), _mode(info.external_attr >> 16, info.is_dir()))
            progress(info.file_size)


def _untar(archive: Path, target: Path, progress: UnpackProgress) -> None:
    with tarfile.open(archive) as tar:
        members = tar.getmembers()
        # tarfile mistakes a bad header for the end and never reads gzip's checksum, so check both.
        assert tar.fileobj is not None
        tar.fileobj.seek(tar.offset)
        if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("its end marker is missing")
        while tar.fileobj.read(2**20):
            pass

        files = {PurePosixPath(info.name) for info in members if info.isfile()}
        links = {PurePosixPath(info.name) for info in members if info.issym()}
        _check(archive, target, [(info.name, info.size) for info in members], links)
        for info in members:
            if info.isdev() or (info.islnk() and PurePosixPath(info.linkname) not in files):
                raise _unsafe_entry(
                    archive, info.name, "is a device, a pipe or a link to no file in it"
                )
            linked = posixpath.normpath(PurePosixPath(info.name).parent / info.linkname)
            if info.issym() and linked.partition("/")[0] in ("", ".."):
                raise _unsafe_entry(archive, info.name)
        # Debian 12's Python has no filters, so the checks are ours, and tarfile makes no link.
        tar.extraction_filter = lambda info, _: info
        for info in members:
            if info.isfile() or info.isdir():
                tar.extract(info, target, set_attrs=False)
                (target / info.name).chmod(_mode(info.mode, info.isdir()))
                progress(info.size)
    _link(archive, target, [info for info in members if info.islnk() or info.issym()])


def _link(archive: Path, target: Path, links: list[tarfile.TarInfo]) -> None:
    """Make the links after the files, symbolic ones last, so nothing is written through one."""
    for info in sorted(links, key=tarfile.TarInfo.issym):
        path = target / info.name
        path.parent.mkdir(parents=True, exist_ok=True)
        if info.issym():
            path.symlink_to(info.linkname)
        elif not path.exists():  # GNU tar stores a file that was named twice as a link to itself.
            os.link(target / info.linkname, path)
    # Links that each look harmless can still lead out by way of one another.
    for info in links:
        if not Path(os.path.realpath(target / info.name)).is_relative_to(target.resolve()):
            (target / info.name).unlink()
            raise _unsafe_entry(archive, info.name)


def _check(
    archive: Path, target: Path, sizes: list[tuple[str, int]], links: set[PurePosixPath]
) -> None:
    """Raise if an entry's name leads outside the target, or the entries do not fit on the disk."""
    for name, _ in sizes:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not links.isdisjoint(path.parents):
            raise _unsafe_entry(archive, name)
    needed, free = sum(size for _, size in sizes), shutil.disk_usage(target).free
    if needed > free:
        raise OutOfResources(
            f"{archive} would not fit on the disk: it unpacks to {needed / 1e6:,.0f} MB, and "
            f"{target} has {free / 1e6:,.0f} MB free. Use a larger volume, point TMPDIR at one, "
            "or ship the model unpacked."
        )


def _mode(stored: int, is_folder: bool) -> int:
    return 0o755 if is_folder or stored & 0o100 else 0o644


def _unsafe_entry(archive: Path, name: str, fault: str = "leads outside its folder") -> ModelError:
    return ModelError(
        f"{archive} is refused: its entry {name!r} {fault}. Build it again from ordinary files, "
        "with relative paths and no links."
    )


class _Entry:
    """One entry of an archive that is being written."""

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
        """Estimate the compressed size from a few samples.

        Each is compressed alone: tied weights repeat, but too far apart for deflate to gain.
        """
        share = max(self.size // _SAMPLES, _SAMPLE_SIZE)
        read = compressed = 0
        with self.open() as file:
            for start in range(0, self.size, share):
                file.seek(start + (share - _SAMPLE_SIZE) // 2)
                sample = file.read(_SAMPLE_SIZE)
                read += len(sample)
                compressed += len(zlib.compress(sample, _LEVEL))
        return self.size * compressed / max(read, 1)


class _ProgressReader:
    """Reads from one file after another, and reports the progress over all of them."""

    def __init__(self, entries: list[_Entry], progress: Progress | None) -> None:
        self._total = sum(entry.size for entry in entries)
        self._done = 0
        self._progress = progress
        self._file: IO[bytes] = io.BytesIO()

    def switch_to(self, file: IO[bytes]) -> "_ProgressReader":
        """Go on to the next file."""
        self._file = file
        return self

    def read(self, size: int = -1, /) -> bytes:
        data = self._file.read(size)
        self._done += len(data)
        if self._progress:
            self._progress(self._done, self._total)
        return data


def write_tarball(contents: Contents, file: IO[bytes], progress: Progress | None) -> None:
    entries = [_Entry(*pair) for pair in sorted(contents.items())]
    reader = _ProgressReader(entries, progress)
    level = _LEVEL if _shrinks(*entries) else 0
    with (
        gzip.GzipFile("", "wb", level, file, mtime=0) as gzipped,
        tarfile.TarFile(fileobj=gzipped, mode="w", copybufsize=_CHUNK) as tar,
    ):
        for entry in entries:
            info = tarfile.TarInfo(entry.name)
            info.type = tarfile.DIRTYPE if stat.S_ISDIR(entry.mode) else tarfile.REGTYPE
            info.mode, info.size = stat.S_IMODE(entry.mode), entry.size
            info.mtime = calendar.timegm(DATE)
            with entry.open() as source:
                tar.addfile(info, reader.switch_to(source))


def write_zip(contents: Contents, file: IO[bytes], progress: Progress | None) -> None:
    entries = [_Entry(*pair) for pair in sorted(contents.items())]
    reader = _ProgressReader(entries, progress)
    with zipfile.ZipFile(file, "w") as zipped:
        for entry in entries:
            info = zipfile.ZipInfo(entry.name + ("/" if stat.S_ISDIR(entry.mode) else ""), DATE)
            info.external_attr = entry.mode << 16
            info.file_size = entry.size  # From this, zipfile knows when to use Zip64.
            if _shrinks(entry):
                info.compress_type = zipfile.ZIP_DEFLATED
                # This field is public only from Python 3.13, where this name works too.
                info._compresslevel = _LEVEL  # type: ignore[attr-defined]
            with entry.open() as source, zipped.open(info, "w") as target:
                shutil.copyfileobj(reader.switch_to(source), target, _CHUNK)


def _shrinks(*entries: _Entry) -> bool:
    """Return whether these entries together are worth compressing."""
    compressed = sum(entry.estimate_compressed() for entry in entries)
    return compressed < _MAX_RATIO * sum(entry.size for entry in entries)
