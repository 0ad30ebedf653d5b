"""A request that a worker has begun, and the state of its reply on the channel."""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from sageserve.backends.failures import valid_status
from sageserve.backends.request import WAIT, ErrorPolicy, Headers, Reply, Request
from sageserve.errors import SageserveError
from sageserve.protocol import frames
from sageserve.protocol.frames import Control
from sageserve.protocol.messages import Generating
from sageserve.worker.channel import LocalEnd, WorkerEnd, read_file
from sageserve.worker.websocket import IncomingMessages

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
# The gateway writes these headers itself.
_RESERVED = {"connection", "content-length", "transfer-encoding", "ts_stream_next", "x-request-id"}


class Invocation(Request):
    """A request from the inbox, with what the pool has said about it and what it has sent."""

    is_streaming = False  # The head of the reply has gone out.
    is_paused = False  # The caller is behind with reading.
    incoming: IncomingMessages | None = None  # Only a WebSocket has incoming messages.
    _unread = 0  # The bytes that have been sent since the reply was paused.

    def __init__(
        self,
        packed: frames.Request,
        began: float,
        error_policy: ErrorPolicy,
        session: dict[Any, Any] | None,
        channel: WorkerEnd | LocalEnd,
    ) -> None:
        """Unpack a request. It skips `Request.__init__`, so as to decode headers only on demand."""
        self.number, self.id, self.session_id, self.route, self.query, pairs, body = packed
        self.began = began
        self.error_policy = error_policy
        self.session = session
        self._channel: WorkerEnd | LocalEnd | None = channel
        self.body, self.has_file = body or b"", body is None
        self.seconds = [0.0, 0.0, 0.0, 0.0]
        self.content_type = self.accept = None
        self._header_pairs = pairs
        for name, value in pairs:
            if (name := name.lower()) == b"content-type":
                self.content_type = value.decode(errors="replace")
            elif name == b"accept":
                self.accept = value.decode(errors="replace")
        super().reset_reply()

    @functools.cached_property
    def _request_header(self) -> Headers:  # type: ignore[override]
        pairs = self._header_pairs
        return Headers((name.decode(), text.decode(errors="replace")) for name, text in pairs)

    @property
    def is_websocket(self) -> bool:
        return self.route == frames.WEBSOCKET

    @property
    def is_waiting(self) -> bool:
        """Whether other requests hold this one up. A stream between steps waits for its caller."""
        return self._is_blocked or (self._step == WAIT and not self.is_streaming)

    def report(self, progress: Generating) -> None:
        if self._channel:
            self._channel.report(replace(progress, number=self.number))

    def release(self) -> None:
        super().release()
        self._channel = None  # In a test's own process, the channel would keep the model alive.

    def read_body(self, fd: int, truncate: bool) -> None:
        """Take a large body from its memory file."""
        self.body = read_file(fd, truncate)

    def accept_websocket(self, ask_for_message: Callable[[], None]) -> IncomingMessages:
        """Make this request an open WebSocket, and return the messages that will come in."""
        self.error_policy = replace(self.error_policy, steps={WAIT: "stream_fn"})
        self.incoming, self.is_streaming = IncomingMessages(ask_for_message), True
        return self.incoming

    def apply(self, control: Control) -> None:
        """Pause, resume or abandon the reply, as the pool says. Abandoning it ends a pause."""
        self.is_paused = control == Control.PAUSE
        if control in (Control.CANCEL, Control.ABORT):
            self.abandon()

    def abandon(self) -> None:
        self.is_abandoned = True

    def count_unread(self, size: int) -> int:
        """Count a chunk, and return the bytes that have been sent since the reply was paused."""
        self._unread = self._unread + size if self.is_paused else 0
        return self._unread

    def begin_stream(self, reply: Reply | None) -> tuple[int, bytes]:
        """Return the status and header lines for a chunk. Only the first chunk has them."""
        head = encode_head(reply) if reply and not self.is_streaming else (0, b"")
        self.is_streaming = True
        return head

    def reset_reply(self) -> None:
        super().reset_reply()
        if self.is_streaming:  # Running the request again would repeat the chunks already sent.
            self.abandon()


def encode_head(reply: Reply) -> tuple[int, bytes]:
    """Return a reply's status and header lines, made safe to put on the wire."""
    lines = b""
    for name, value in reply.headers.items():
        lines += _header_line(str(name), str(value))
    if len(lines) > frames.MAX_HEAD:
        raise SageserveError(f"The reply's headers are over the limit of {frames.MAX_HEAD} bytes.")
    return 200 if reply.status == 200 else valid_status(reply.status), lines


@functools.lru_cache(maxsize=64)
def _header_line(name: str, value: str) -> bytes:
    if not _TOKEN.fullmatch(name):
        raise SageserveError(f"{name!r} cannot be the name of a reply header.")
    if name.lower() in _RESERVED:
        return b""
    text = _CONTROL_CHARACTERS.sub(" ", value).strip()
    return f"{name}: {text}\r\n".encode(errors="replace")
