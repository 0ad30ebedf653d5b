"""A worker's `sys.stdout` and `sys.stderr`, which keep each line in one piece."""

import io
import os
import sys
import threading

from sageserve.logs import output

_MAX_HELD = 2**20  # Characters of a line that has not ended.

_writing = threading.RLock()  # A signal handler may print, too.
os.register_at_fork(after_in_child=_writing._at_fork_reinit)  # type: ignore[attr-defined]


def set_up() -> None:
    # A script may replace `sys.stdout` with a new wrapper around its buffer. `sys.__stdout__` then
    # keeps ours alive, and so keeps that buffer open.
    sys.stdout = sys.__stdout__ = WholeLines(1, "<stdout>")  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = WholeLines(2, "<stderr>")  # type: ignore[misc]


def write_lines(fd: int, data: bytes) -> None:
    """Write in one piece, whatever other threads and processes are writing."""
    with _writing, output.exclusive(fd):
        output.write_all(fd, data)


class WholeLines(io.TextIOWrapper):
    """A text stream that holds each thread's text until its line ends.

    `print` writes the line's end separately, so the lines of two threads would otherwise mix.
    """

    mode = "w"

    def __init__(self, fd: int, name: str) -> None:
        file = io.FileIO(fd, "w", closefd=False)
        file.name = name
        buffer = file if os.getenv("PYTHONUNBUFFERED") else io.BufferedWriter(file)
        encoding = getattr(sys.__stdout__, "encoding", None)
        # A lone surrogate in a script's message must not turn its print into an error.
        super().__init__(buffer, encoding, "backslashreplace", line_buffering=True)
        self._fd = fd
        self._unfinished: dict[threading.Thread, str] = {}
        os.register_at_fork(after_in_child=self._unfinished.clear)  # The parent writes that text.

    def write(self, text: str) -> int:
        if not isinstance(text, str):  # Libraries try bytes, to tell what kind of stream this is.
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        thread = threading.current_thread()
        held = self._unfinished.pop(thread, "") + text
        is_due = "\r" in text or len(held) > _MAX_HELD
        end = len(held) if is_due else held.rfind("\n") + 1
        if end < len(held):
            self._unfinished[thread] = held[end:]
        if end:
            self._put(held[:end])
        return len(text)

    def flush(self) -> None:
        self._put(self._unfinished.pop(threading.current_thread(), ""))

    def _put(self, text: str) -> None:
        """Write text, after any unfinished lines of threads that have ended."""
        self.buffer.flush()  # Bytes that the script has written to the buffer come first.
        for ended in [thread for thread in [*self._unfinished] if not thread.is_alive()]:
            if left := self._unfinished.pop(ended, ""):
                text = f"{left}\n{text}"
        if text:
            write_lines(self._fd, text.encode(self.encoding, self.errors or "strict"))
