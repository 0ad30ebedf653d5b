"""A worker's `sys.stdout`, which keeps each line in one piece."""

import io
import os
import sys
import threading

from sageserve import stdout

_LONGEST_HELD = 2**20  # Characters of a line that has not ended.


class _Unfinished(threading.local):
    text = ""


class WholeLines(io.TextIOWrapper):
    """`print` writes its line's end apart, so each thread's text is held until then."""

    def __init__(self) -> None:
        buffer = open(1, "wb", closefd=False)  # noqa: SIM115
        encoding = getattr(sys.__stdout__, "encoding", None)
        # A lone surrogate in a script's message must not turn its print into an error.
        super().__init__(buffer, encoding, "backslashreplace", line_buffering=True)
        self._unfinished = _Unfinished()

    def write(self, text: str) -> int:
        held = self._unfinished.text + text
        is_due = "\r" in text or len(held) > _LONGEST_HELD
        end = len(held) if is_due else held.rfind("\n") + 1
        self._unfinished.text = held[end:]
        if end:
            self._put(held[:end])
        return len(text)

    def flush(self) -> None:
        held, self._unfinished.text = self._unfinished.text, ""
        self._put(held)

    def _put(self, text: str) -> None:
        self.buffer.flush()  # What the script has written there comes first.
        if text:
            write_lines(text.encode(self.encoding, self.errors or "strict"))


_writing = threading.RLock()  # A signal handler may print, too.
os.register_at_fork(after_in_child=_writing._at_fork_reinit)  # type: ignore[attr-defined]


def write_lines(data: bytes) -> None:
    with _writing, stdout.exclusive(1):
        stdout.write_all(1, data)
