"""One HTTP request, and the writing of its reply."""

import asyncio
import itertools
import json
import logging
import time
import uuid
from collections.abc import Callable
from http import HTTPStatus
from typing import Any, Protocol

from sageserve.config.media_types import HUGGINGFACE_WRITABLE, Format
from sageserve.errors import (
    CallerGone,
    QueueFull,
    Refusal,
    SageserveError,
    error_body,
    is_openai_path,
    openai_error,
)
from sageserve.logs.formats import inference_id
from sageserve.logs.loggers import Throttle
from sageserve.protocol import frames
from sageserve.protocol.messages import Capabilities
from sageserve.server.gateway.body import Body
from sageserve.server.gateway.intake import Intake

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
_REFUSAL_LOG_SECONDS = 60  # For each limit, since an overload refuses thousands a second.
_refusals = Throttle(_REFUSAL_LOG_SECONDS)
_ERROR_FRAMINGS = {Format.EVENT_STREAM: b"data: %s\n\n", Format.JSON_LINES: b"%s\n"}
_ERROR_EVENTS = {  # How an error is framed in a stream of generated text, by its header line.
    f"content-type: {name}\r\n".encode(): _ERROR_FRAMINGS[kind]
    for name, kind in HUGGINGFACE_WRITABLE.items()
    if kind in _ERROR_FRAMINGS
}


class Peer(Protocol):
    """The connection that a request has come on."""

    transport: asyncio.Transport
    intake: Intake

    def on_answered(self, exchange: "Exchange", status: int) -> None: ...


class Exchange:
    """A request and its reply. Once it is `done`, every further answer is ignored.

    A connection creates it from a request's head, and the pool knows it as a `Caller`.
    """

    is_websocket = False
    _route = frames.INVOCATIONS  # The route that the worker is told.
    done = False
    arrived = 0.0  # When the whole request had been read.
    stream_status = 0  # Set once a streamed reply has begun.
    _model: str | None = None
    _success_lines = b""
    _capabilities = Capabilities()  # Those of the model that is invoked.
    _error_event: bytes | None = None  # The template for an error inside the stream, if any.
    _on_hangup: Callable[[], None] | None = None
    _on_backpressure: Callable[[bool], None] | None = None
    _on_done: Callable[[int, float], None] | None = None

    def __init__(
        self,
        peer: Peer,
        body: Body,
        method: bytes,
        url: bytes,
        headers: frames.Headers,
        keep_alive: bool = True,
        is_http_1_0: bool = False,
    ) -> None:
        self.peer = peer
        self.body = body
        self.method = method
        self.url = url
        self.headers = headers
        self.keep_alive = keep_alive
        self._is_http_1_0 = is_http_1_0
        self.id = f"{_ID_PREFIX}{next(_counter):012x}"

    @property
    def file(self) -> int | None:
        return self.body.file

    @property
    def size(self) -> int:
        return self.body.size

    @property
    def _path(self) -> str:
        return self.url.partition(b"?")[0].decode("latin-1")

    @property
    def log_fields(self) -> dict[str, Any]:
        ids = {"request_id": self.id, "inference_id": inference_id(self.headers)}
        return {"model": self._model, **ids}

    def mark_arrived(self) -> None:
        self.arrived = time.monotonic()

    def assign_to(
        self, model: str, capabilities: Capabilities, on_done: Callable[[int, float], None]
    ) -> None:
        """Name the model that is invoked. `on_done` gets the status and the seconds taken."""
        self._model = model
        self._capabilities = capabilities
        self._on_done = on_done

    def route_to(self, route: str) -> None:
        """Have the worker serve this route in place of /invocations."""
        self._route = route

    def call_on_hangup(self, callback: Callable[[], None]) -> None:
        self._on_hangup = callback

    def call_on_backpressure(self, callback: Callable[[bool], None]) -> None:
        """Have `callback` told when a stream must wait for its reader, and when it may go on."""
        self._on_backpressure = callback

    def send_on_success(self, lines: bytes) -> None:
        """Add these header lines to the reply if its status is 2xx."""
        self._success_lines = lines

    def close_after_reply(self) -> None:
        self.keep_alive = False

    def for_worker(self, number: int, session: str | None) -> frames.Request:
        """Return the request as a worker gets it. A large body travels apart, as `file`."""
        body = self.body.data if self.body.file is None else None
        query = self.url.partition(b"?")[2]
        return number, self.id, session, self._route, query, self.headers, body

    def respond(self, status: int, lines: bytes = b"", body: bytes = b"") -> None:
        """Send a whole reply. `lines` are header lines, each with its line end."""
        if self.done:
            return
        head = self._head(status, b"%scontent-length: %d\r\n" % (lines, len(body)))
        if status in _NO_BODY or self.method == b"HEAD":
            self.peer.transport.write(self._head(status, lines))
        elif len(body) > frames.INLINE_LIMIT:
            self.peer.transport.writelines((head, body))
        else:
            self.peer.transport.write(head + body)
        self._finish(status)

    def respond_json(self, value: object) -> None:
        self.respond(200, JSON, json.dumps(value).encode())

    def fail(self, error: Exception) -> None:
        """Answer with an error, or break off a stream that has begun."""
        if not isinstance(error, SageserveError):
            fault = "Request %s met a fault in sageserve."
            log.error(fault, self.id, exc_info=error, extra=self.log_fields)
            error = SageserveError(f"A fault in sageserve: {error!r}")
        status = self._status_of(error)
        if not self.done:
            self._log_refusal(error)
        if not self.stream_status:
            body = error_body(status, str(error), self.id, self._path)
            self.respond(status, JSON + error.header, body)
        elif not self.done:  # Without its last chunk, the stream cannot pass for a whole reply.
            self.keep_alive = False
            if self._error_event:
                self.send_chunk(self._error_event % openai_error(status, str(error)))
            if self._is_http_1_0:
                self.peer.transport.abort()
            self._finish(status)

    def begin_stream(self, status: int, lines: bytes) -> None:
        """Send the head of a reply whose body follows in chunks."""
        self.stream_status = status
        if self._capabilities.generates_text:
            events = (event for line, event in _ERROR_EVENTS.items() if line in lines)
            self._error_event = next(events, None)
        if self._is_http_1_0 or status in _NO_BODY:  # Without chunks, closing marks the end.
            self.keep_alive = False
        else:
            lines += b"transfer-encoding: chunked\r\n"
        self._write(self._head(status, lines))

    def send_chunk(self, chunk: bytes) -> None:
        if self.stream_status not in _NO_BODY:
            self._write(chunk if self._is_http_1_0 else b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def end_stream(self) -> None:
        self.send_chunk(b"")  # An empty chunk marks the end.
        self._finish(self.stream_status)

    def set_backpressure(self, is_on: bool) -> None:
        if self._on_backpressure:
            self._on_backpressure(is_on)

    def cancel_work(self) -> None:
        """Tell whoever works on the request that its caller is gone."""
        if self._on_hangup:
            self._on_hangup()

    def hang_up(self) -> None:
        """End the exchange without a reply, because its caller has left."""
        if not self.done:
            self.cancel_work()
        self._finish(CallerGone.status)

    def _finish(self, status: int) -> None:
        """Free the body, count the request, and let the connection go on to its next one."""
        if self.done:
            return
        self.done = True
        self._on_hangup = self._on_backpressure = None
        self.body.release()
        if self._on_done:
            self._on_done(status, time.monotonic() - self.arrived if self.arrived else 0.0)
        self.peer.on_answered(self, status)

    def _status_of(self, error: SageserveError) -> int:
        """Return an error's status. Clients of language models expect 429 for a full queue."""
        if not isinstance(error, QueueFull):
            return error.status
        is_language_model = self._capabilities.generates_text and not self._capabilities.hooks
        return 429 if is_language_model or is_openai_path(self._path) else error.status

    def _log_refusal(self, error: SageserveError) -> None:
        """Log an error whose cause is a limit, since whoever can raise the limit sees no reply."""
        if isinstance(error, Refusal) and error.limit and _refusals.allow(error.limit):
            text = f"Request {self.id} was refused with {self._status_of(error)}: {error}"
            if others := _refusals.take_suppressed(error.limit):
                text += f" Refusals like it since the last such line: {others}."
            log.warning("%s", text, extra=self.log_fields)

    def _write(self, data: bytes) -> None:
        if not self.done:
            self.peer.transport.write(data)

    def _head(self, status: int, lines: bytes) -> bytes:
        if self._success_lines and status < 300:
            lines += self._success_lines
        if not self.keep_alive:
            lines += b"connection: close\r\n"
        elif self._is_http_1_0:
            lines += b"connection: keep-alive\r\n"
        return b"%s%sx-request-id: %s\r\n\r\n" % (_STATUS_LINES[status], lines, self.id.encode())
