"""Our own log. All of it is written by the `serve` process, which must never wait for a reader."""

import contextlib
import fcntl
import logging
import os
import select
import stat
import threading
from collections import deque
from collections.abc import Iterator

from sageserve.logs import events, output
from sageserve.logs.formats import JsonFormatter, TextFormatter

_MAX_WAITING = 2**20  # Bytes.
_LAST_SECONDS = 1


class Output(logging.Handler):
    """Lines for a descriptor. While its reader is too far behind, they are dropped and counted."""

    def __init__(self, fd: int, formatter: logging.Formatter | None) -> None:
        super().__init__()
        self.setFormatter(formatter)
        self.dropped = 0
        self._fd = fd
        self._waiting: deque[bytes | int] = deque()  # A number stands for so many dropped lines.
        self._size = 0  # Of what waits, and of what is being written.
        self._changed = threading.Condition()
        self._writer: threading.Thread | None = None
        if not stat.S_ISREG(os.fstat(fd).st_mode):  # A file has no reader to wait for.
            self._writer = threading.Thread(target=self._write_waiting, daemon=True)
            self._writer.start()

    def emit(self, record: logging.LogRecord) -> None:
        with self._changed:
            if self._size < _MAX_WAITING:
                self._put(self.format(record))
                return
            self.dropped += 1
            if self._waiting and isinstance(earlier := self._waiting[-1], int):
                self._waiting[-1] = earlier + 1
            else:
                self._waiting.append(1)

    def finish(self, last: str = "") -> bool:
        """Wait briefly for the reader, and return whether it got everything up to `last`."""
        with self._changed:
            if not self._changed.wait_for(lambda: not self._size, _LAST_SECONDS):
                lines = [item for item in self._waiting if isinstance(item, bytes)]
                earlier = sum(item for item in self._waiting if isinstance(item, int))
                self._size -= sum(map(len, lines))
                self._waiting = deque([earlier + len(lines)] if earlier or lines else [])
            if last:
                self._put(last)
            return self._changed.wait_for(lambda: not self._size, _LAST_SECONDS)

    def _put(self, text: str) -> None:
        line = f"{text}\n".encode(errors="backslashreplace")
        if self._writer is None:
            self._write(line)
            return
        self._waiting.append(line)
        self._size += len(line)
        self._changed.notify_all()

    def _write_waiting(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                item = self._waiting.popleft()
            if isinstance(item, int):
                notice = f"{item} log lines were dropped, because standard output was not read."
                self._write(f"{self.format(_record(logging.WARNING, notice))}\n".encode())
                continue
            self._write(item)
            with self._changed:
                self._size -= len(item)
                self._changed.notify_all()

    def _write(self, data: bytes) -> None:
        try:
            # A file takes any write in one piece, and the event loop must not wait for a lock.
            with output.exclusive(self._fd) if self._writer else contextlib.nullcontext():
                output.write_all(self._fd, data)
        except OSError:
            self.dropped += 1


def start() -> Output:
    """Take over this process's logging, that of libraries included."""
    # Ahead of the settings, whose own errors must have this format too.
    is_json = os.environ.get("SAGESERVE_LOG_FORMAT", "").strip().lower() == "json"
    output = Output(1, JsonFormatter() if is_json else TextFormatter())
    ours = logging.getLogger("sageserve")
    ours.handlers, ours.propagate = [output], False
    if events.VARIABLE in os.environ:
        ours.addHandler(events.LogEvents())
        ours.handlers[-1].setFormatter(output.formatter)
    logging.getLogger().handlers = [output]
    logging.captureWarnings(True)
    set_level(logging.INFO)
    return output


def set_level(level: int) -> None:
    # The cause of a failure is never hidden.
    logging.getLogger("sageserve").setLevel(min(level, logging.ERROR))


def dropped_lines() -> int:
    handlers = logging.getLogger("sageserve").handlers
    return sum(handler.dropped for handler in handlers if isinstance(handler, Output))


def finish_with_failure(output: Output, details: str, cause: str) -> None:
    """The last line is the one that people see first, so it must get out if anything can."""
    record = _record(logging.ERROR, cause)
    if isinstance(output.formatter, JsonFormatter):
        record.exception, details = details, ""
    line = output.format(record)
    events.write("log", level=logging.ERROR, message=cause, exception=None, text=line, request=None)
    events.write("failure", message=cause)
    if not output.finish(f"{details}\n{line}" if details else line):
        Output(2, output.formatter).finish(line)


def _record(level: int, message: str) -> logging.LogRecord:
    return logging.LogRecord("sageserve", level, "", 0, message, None, None)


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
