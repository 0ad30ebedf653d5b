"""One request and its reply."""

import asyncio
import itertools
import json
import logging
import time
import uuid
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Protocol

from sageserve.errors import CallerGone, SageserveError, error_body
from sageserve.logs.formats import inference_id
from sageserve.protocol import frames
from sageserve.server.gateway.body import Body
from sageserve.server.gateway.intake import Intake
from sageserve.server.gateway.refusals import log_refusal

log = logging.getLogger(__name__)

JSON = b"content-type: application/json\r\n"

_NO_BODY = (204, 304)
_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_STATUS_LINES = {
    code: f"HTTP/1.1 {code} {_PHRASES.get(code, 'Status')}\r\n".encode() for code in range(200, 600)
}
# Ids look like UUIDs, but counting is much cheaper than drawing.
_ID_PREFIX = str(uuid.uuid4())[:24]
_counter = itertools.count()


class Peer(Protocol):
    transport: asyncio.Transport
    intake: Intake

    def on_answered(self, exchange: "Exchange", status: int) -> None: ...


class Exchange:
    """Once it is `done`, every way of answering does nothing."""

    method = b""
    url = b""
    model: str | None = None  # The one that it invokes.
    keep_alive = True
    old_http = False
    begun = False
    done = False
    is_websocket = False
    success_lines = b""  # Header lines that only a reply of status 2xx gets.
    stream_status = 0  # Set once a streamed reply has begun.
    arrived = 0.0  # When the request was whole.
    on_hangup: Callable[[], None] | None = None
    on_done: Callable[[int, float], None] | None = None  # Gets the status and the seconds taken.
    on_backpressure: Callable[[bool], None] | None = None  # Gets whether a stream must wait.

    def __init__(self, peer: Peer, body: Body) -> None:
        self.peer = peer
        self.body = body
        self.headers: frames.Headers = []
        self.id = f"{_ID_PREFIX}{next(_counter):012x}"

    @property
    def file(self) -> int | None:
        return self.body.file

    @property
    def log_fields(self) -> dict[str, Any]:
        ids = {"request_id": self.id, "inference_id": inference_id(self.headers)}
        return {"model": self.model, **ids}

    def call_on_hangup(self, callback: Callable[[], None]) -> None:
        self.on_hangup = callback

    def call_on_backpressure(self, callback: Callable[[bool], None]) -> None:
        self.on_backpressure = callback

    def for_worker(self, number: int, session: str | None) -> frames.Request:
        body = self.body.data if self.body.file is None else None
        query = self.url.partition(b"?")[2]
        route = frames.WEBSOCKET if self.is_websocket else frames.INVOCATIONS
        return number, self.id, session, route, query, self.headers, body

    def respond(self, status: int, lines: bytes = b"", body: bytes = b"") -> None:
        if self.done:
            return
        head = self._head(status, b"%scontent-length: %d\r\n" % (lines, len(body)))
        if status in _NO_BODY or self.method == b"HEAD":
            self.peer.transport.write(self._head(status, lines))
        elif len(body) > frames.INLINE_LIMIT:
            self.peer.transport.writelines((head, body))
        else:
            self.peer.transport.write(head + body)
        self.finish(status)

    def respond_json(self, value: object) -> None:
        self.respond(200, JSON, json.dumps(value).encode())

    def fail(self, error: Exception) -> None:
        if not isinstance(error, SageserveError):
            fault = "Request %s met a fault in sageserve."
            log.error(fault, self.id, exc_info=error, extra=self.log_fields)
            error = SageserveError(f"A fault in sageserve: {error!r}")
        if not self.done:
            log_refusal(error, self.log_fields)
        if not self.stream_status:
            body = error_body(error.status, str(error), self.id)
            self.respond(error.status, JSON + error.header, body)
        elif not self.done:  # With no last chunk, a stream cannot pass for a whole answer.
            self.keep_alive = False
            if self.old_http:
                self.peer.transport.abort()
            self.finish(error.status)

    def begin_stream(self, status: int, lines: bytes) -> None:
        self.stream_status = status
        if self.old_http or status in _NO_BODY:  # HTTP/1.0 has no chunks, so it ends by closing.
            self.keep_alive = False
        else:
            lines += b"transfer-encoding: chunked\r\n"
        self._write(self._head(status, lines))

    def send_chunk(self, chunk: bytes) -> None:
        if self.stream_status not in _NO_BODY:
            self._write(chunk if self.old_http else b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def end_stream(self) -> None:
        self.send_chunk(b"")
        self.finish(self.stream_status)

    def set_backpressure(self, is_on: bool) -> None:
        if self.on_backpressure:
            self.on_backpressure(is_on)

    def hang_up(self) -> None:
        if not self.done and self.on_hangup:
            self.on_hangup()
        self.finish(CallerGone.status)

    def finish(self, status: int) -> None:
        if self.done:
            return
        self.done = True
        self.on_hangup = self.on_backpressure = None
        self.body.release()
        if self.on_done:
            self.on_done(status, time.monotonic() - self.arrived if self.arrived else 0.0)
        self.peer.on_answered(self, status)

    def _write(self, data: bytes) -> None:
        if not self.done:
            self.peer.transport.write(data)

    def _head(self, status: int, lines: bytes) -> bytes:
        if self.success_lines and status < 300:
            lines += self.success_lines
        if not self.keep_alive:
            lines += b"connection: close\r\n"
        elif self.old_http:
            lines += b"connection: keep-alive\r\n"
        return b"%s%sx-request-id: %s\r\n\r\n" % (_STATUS_LINES[status], lines, self.id.encode())
