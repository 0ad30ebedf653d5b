"""The private temp folder, which is the only place that we write to."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from sageserve.errors import SageserveError

_PREFIX = "sageserve-run-"


@contextlib.contextmanager
def workspace(environ: Mapping[str, str]) -> Iterator[Path]:
    chosen = (environ.get(name, "").strip() for name in ("TMPDIR", "TEMP", "TMP"))
    temp = Path(next(filter(None, chosen), "/tmp")).absolute()
    try:
        _remove_leftovers(temp)
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=temp))
    except OSError as error:
        raise SageserveError(
            f"Cannot write to the temp folder {temp}: {error.strerror}. "
            "Mount a writable folder there, or name one in TMPDIR."
        ) from None
    # The lock tells a live server's folder from a leftover, even from inside another container.
    fd = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_SH)
    try:
        yield folder
    finally:
        for _ in range(3):  # A thread may still be writing.
            shutil.rmtree(folder, ignore_errors=True)
        os.close(fd)


def _remove_leftovers(temp: Path) -> None:
    for folder in temp.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            status = folder.lstat()
            # A folder made a moment ago may not have its lock yet.
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > 1:
                fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
                finally:
                    os.close(fd)
