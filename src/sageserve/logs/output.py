"""Writing log lines to standard output, each in one piece though several processes share it.

All of our own log is written by the `serve` process, which must never wait for a reader.
"""

import contextlib
import fcntl
import logging
import os
import select
import stat
import threading
from collections import deque
from collections.abc import Iterator

from sageserve.logs import events
from sageserve.logs.formats import JsonFormatter, TextFormatter

_MAX_WAITING = 2**20  # Bytes of lines that await the reader.
_FINISH_SECONDS = 1


class OutputHandler(logging.Handler):
    """Writes lines to a descriptor, and drops and counts them while its reader is far behind."""

    def __init__(self, fd: int, formatter: logging.Formatter | None) -> None:
        super().__init__()
        self.setFormatter(formatter)
        self.dropped = 0
        self._fd = fd
        # These are the lines to write. A number among them counts the lines dropped at that place.
        self._waiting: deque[bytes | int] = deque()
        self._size = 0  # The bytes that wait or are being written.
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
        """Wait briefly for the reader, write `last`, and return whether the reader got that too.

        Lines that are still waiting after the first wait are dropped, to make way for `last`.
        """
        with self._changed:
            if not self._changed.wait_for(lambda: not self._size, _FINISH_SECONDS):
                lines = [item for item in self._waiting if isinstance(item, bytes)]
                earlier = sum(item for item in self._waiting if isinstance(item, int))
                self._size -= sum(map(len, lines))
                self._waiting = deque([earlier + len(lines)] if earlier or lines else [])
            if last:
                self._put(last)
            return self._changed.wait_for(lambda: not self._size, _FINISH_SECONDS)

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
            with exclusive(self._fd) if self._writer else contextlib.nullcontext():
                write_all(self._fd, data)
        except OSError:
            self.dropped += 1


def start() -> OutputHandler:
    """Take over this process's logging, that of libraries included."""
    # The variable is read ahead of the settings, whose own errors must have this format too.
    is_json = os.environ.get("SAGESERVE_LOG_FORMAT", "").strip().lower() == "json"
    output = OutputHandler(1, JsonFormatter() if is_json else TextFormatter())
    ours = logging.getLogger("sageserve")
    ours.handlers, ours.propagate = [output], False
    if events.VARIABLE in os.environ:
        ours.addHandler(events.LogEvents(output.formatter))
    logging.getLogger().handlers = [output]
    logging.captureWarnings(True)
    set_level(logging.INFO)
    return output


def set_level(level: int) -> None:
    """Set the level of our log, but never so high that the cause of a failure is hidden."""
    logging.getLogger("sageserve").setLevel(min(level, logging.ERROR))


def dropped_lines() -> int:
    """Count the lines that standard output has not taken, for `/metrics`."""
    handlers = logging.getLogger("sageserve").handlers
    return sum(handler.dropped for handler in handlers if isinstance(handler, OutputHandler))


def finish_with_failure(output: OutputHandler, details: str, cause: str) -> None:
    """Log why the server has failed, as its last line.

    People read that line first, so it goes to standard error if standard output does not take it.
    """
    record = _record(logging.ERROR, cause)
    if isinstance(output.formatter, JsonFormatter):
        record.exception, details = details, ""
    line = output.format(record)
    events.write("log", level=logging.ERROR, message=cause, exception=None, text=line, request=None)
    events.write("failure", message=cause)
    if not output.finish(f"{details}\n{line}" if details else line):
        OutputHandler(2, output.formatter).finish(line)


def _record(level: int, message: str) -> logging.LogRecord:
    return logging.LogRecord("sageserve", level, "", 0, message, None, None)


@contextlib.contextmanager
def exclusive(fd: int) -> Iterator[None]:
    """Lock a descriptor against other processes, since a pipe takes only 4 KB in one piece.

    The kernel releases this lock when its holder dies. It does not keep out other threads.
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
