"""A worker's end of the channel to its pool, whose formats are in `sageserve.protocol`."""

import logging
import os
import select
import socket
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from sageserve.logs.formats import FIELDS
from sageserve.protocol import frames, messages
from sageserve.protocol.frames import Control, Frame

_ROOM_FOR_FILES = socket.CMSG_SPACE(4 * (frames.MAX_FILES + 1))
_CLOSE_ON_EXEC, _FILES_LOST = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC)

ControlMessage = tuple[Control, int, bytes]  # The number is that of a request.


class WorkerEnd:
    """The worker's two sockets.

    When the channel is of no more use it raises SystemExit, which no hook takes for its own error.
    """

    def __init__(self, inbox: int, stream: int) -> None:
        self.lock = threading.RLock()  # Intermediate responses may come from any thread.
        self._inbox, self._stream = socket.socket(fileno=inbox), socket.socket(fileno=stream)
        self._unsent = b""
        self._poller = select.poll()
        self._poller.register(stream, select.POLLIN)
        for each in (self._inbox, self._stream):
            each.set_inheritable(False)
            # A script's forked child must neither take requests nor write between our frames.
            os.register_at_fork(after_in_child=each.close)

    def receive(self) -> tuple[list[frames.Request], list[int]]:
        """Wait for a message, and return its requests and the descriptors of their large bodies."""
        data, files = self._receive()
        return frames.unpack(data[frames.NUMBER.size :] or read_file(files.pop(0))), files

    def receive_channel(self) -> tuple[int, list[int]]:
        """In a template, wait for the id and the two sockets of a worker to fork."""
        data, sockets = self._receive()
        return frames.NUMBER.unpack(data)[0], sockets

    def next_control(self, wait: bool) -> ControlMessage | None:
        """Read the pool's next control message. Without `wait`, there may be none."""
        if not self._poller.poll(None if wait else 0):
            return None
        control, number, size = frames.CONTROL.unpack(self._read(frames.CONTROL.size))
        return Control(control), number, self._read(size)

    def send(
        self,
        kind: int,
        number: int,
        began: float,
        status: int = 0,
        lines: bytes = b"",
        body: bytes | bytearray = b"",
        seconds: Sequence[float] = (0, 0, 0, 0),
        may_hold: bool = False,
    ) -> None:
        """Send a frame. With `may_hold` it can wait for the next, as each write wakes the pool."""
        now, (decode, predict, encode, _) = time.monotonic(), seconds
        head = frames.FRAME.pack(
            kind, number, status, began, now, len(lines), len(body), decode, predict, encode
        )
        try:
            with self.lock:
                data, self._unsent = self._unsent + head + lines, b""
                if len(body) > frames.INLINE_LIMIT:
                    self._stream.sendall(data)
                    self._stream.sendall(body)
                elif may_hold and len(data) < frames.INLINE_LIMIT:
                    self._unsent = data + body
                else:
                    self._stream.sendall(data + body)
        except Exception as error:  # A script's signal handler may raise, too.
            raise SystemExit(1) from error  # No frame may follow half of one.

    def report(self, report: messages.Report, may_hold: bool = False) -> None:
        self.send(frames.REPORT, 0, 0, body=messages.encode(report), may_hold=may_hold)

    def _receive(self) -> tuple[bytes, list[int]]:
        data, rights, flags, _ = self._inbox.recvmsg(
            frames.MAX_MESSAGE, _ROOM_FOR_FILES, _CLOSE_ON_EXEC
        )
        if not data:
            raise SystemExit
        if flags & _FILES_LOST:
            message = "The worker has too many open files to take a request. Close what hooks open."
            self.report(messages.Failed(message))
            raise SystemExit(1)
        return data, list(array("i", rights[0][2])) if rights else []

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:  # A signal cuts a read short.
            if not (part := self._stream.recv(size - len(data), socket.MSG_WAITALL)):
                raise SystemExit
            data += part
        return data


class LocalEnd:
    """Stands in for `WorkerEnd` where the requests come from the worker's own process."""

    def __init__(self, on_message: Callable[[Frame | messages.Report], None]) -> None:
        self.lock = threading.RLock()
        self._on_message = on_message
        self._controls: deque[ControlMessage] = deque()

    def add_control(self, message: ControlMessage) -> None:
        self._controls.append(message)

    def next_control(self, wait: bool) -> ControlMessage | None:
        return self._controls.popleft() if self._controls else None

    def send(
        self, kind: int, number: int, began: float, status: int, lines: bytes, body: Any, *_: object
    ) -> None:
        """Take what `WorkerEnd.send` takes, and pass on a frame without its times."""
        self._on_message(Frame(kind, number, status, 0, 0, lines, bytes(body)))

    def report(self, report: messages.Report, may_hold: bool = False) -> None:
        self._on_message(report)


class LogForwarder(logging.Handler):
    """Sends our log lines to the `serve` process, so that a full output cannot hold up a reply."""

    def __init__(self, channel: WorkerEnd) -> None:
        super().__init__()
        self._channel = channel

    def emit(self, record: logging.LogRecord) -> None:
        fields = {name: getattr(record, name, None) for name in FIELDS}
        self._channel.report(messages.LogLine(record.levelno, record.getMessage(), fields))


def read_file(fd: int, truncate: bool = False) -> bytes:
    """Read a memory file, and close it. With `truncate`, also empty it.

    The gateway keeps its descriptor until the reply, so only emptying the file frees its memory.
    """
    with open(fd, "r+b", buffering=0) as file:
        file.seek(0)
        data = file.readall()
        if truncate:
            file.truncate(0)
        return data
