"""Writing to the standard output that all of a server's processes share."""

import contextlib
import fcntl
import os
import select
from collections.abc import Iterator


@contextlib.contextmanager
def exclusive(fd: int) -> Iterator[None]:
    """Keep other processes out, since a pipe takes only 4 KB in one piece.

    The kernel lets go of this lock when its holder dies. It does not keep out other threads.
    """
    with contextlib.suppress(OSError):  # Not every kind of file can be locked.
        fcntl.lockf(fd, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.lockf(fd, fcntl.LOCK_UN)


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:  # Any process that shares the descriptor can set O_NONBLOCK.
            select.select([], [fd], [])
