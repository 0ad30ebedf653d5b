"""Replies as they go on the wire, and the direct connection that large and streamed ones take."""

import contextlib
import functools
import re
import socket
from collections.abc import Callable

from sageserve import wire
from sageserve.handler.context import Reply
from sageserve.handler.failures import valid_status

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
# The gateway frames the reply itself.
_RESERVED = {"connection", "content-length", "transfer-encoding", "ts_stream_next", "x-request-id"}


def pack_head(ticket: int, reply: Reply, extra: bytes = b"") -> bytes:
    lines = b"".join([_header_line(str(name), str(value)) for name, value in reply.headers.items()])
    if len(lines) > wire.LONGEST_HEAD:
        raise ValueError(f"The reply's headers are over the limit of {wire.LONGEST_HEAD} bytes.")
    status = 200 if reply.status == 200 else valid_status(reply.status)
    return wire.REPLY.pack(ticket, status, len(lines) + len(extra)) + lines + extra


@functools.lru_cache(maxsize=64)
def _header_line(name: str, value: str) -> bytes:
    if not _TOKEN.fullmatch(name):
        raise ValueError(f"{name!r} cannot be the name of a reply header.")
    if name.lower() in _RESERVED:
        return b""
    text = _CONTROLS.sub(" ", value).strip()
    return f"{name}: {text}\r\n".encode(errors="replace")


class DirectReply:
    """A connection to the gateway. Closing it before `end` breaks the caller's too.

    `send` raises ConnectionError once the caller is gone. While a slow caller holds it up, it
    calls `on_wait` now and then.
    """

    def __init__(self, path: str, head: bytes, on_wait: Callable[[], None]) -> None:
        self._on_wait = on_wait
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self._socket.settimeout(0.25)
        self.send(head)

    def send(self, data: bytes | bytearray) -> None:
        if len(data) > wire.LARGE:
            self._write(wire.FRAME.pack(len(data)))
            self._write(data)
        elif data:
            self._write(wire.FRAME.pack(len(data)) + data)

    def end(self) -> None:
        self._write(wire.FRAME.pack(0))

    def close(self) -> None:
        self._socket.close()

    def _write(self, data: bytes | bytearray) -> None:
        rest = memoryview(data)
        while rest:
            with contextlib.suppress(TimeoutError):
                rest = rest[self._socket.send(rest, socket.MSG_NOSIGNAL) :]
            self._on_wait()
