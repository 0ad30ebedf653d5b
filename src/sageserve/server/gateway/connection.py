"""One caller's HTTP/1.1 connection.

This is a bare protocol over httptools, because an ASGI server costs more than a small model does.
"""

import asyncio
import contextlib
import fcntl
import logging
import re
import sys
import termios
import time
from collections import deque
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, cast

import httptools

from sageserve.errors import BadRequest, HeadTooLarge, SageserveError, UnknownTransferCoding
from sageserve.protocol import frames
from sageserve.server.gateway.body import Body, BodyLimits
from sageserve.server.gateway.exchange import Exchange
from sageserve.server.gateway.intake import Intake

if TYPE_CHECKING:
    from sageserve.server.gateway.websocket import WebSocket

log = logging.getLogger(__name__)

_MAX_HEAD = 8192
_HEAD_TOO_LARGE = f"The request's URL and headers are over {_MAX_HEAD} bytes."
_MAX_UNPARSED = 2**20  # The parser keeps an unfinished header to itself, however long it grows.
_SLICE = 16 * 1024  # Bytes that are parsed in one step, at worst 900 requests or 2,700 chunks.
_NOTHING = memoryview(b"")
_IDLE_SECONDS = 3600  # Long, so that SageMaker's side is the one to close an idle connection.
_WRITE_BUFFER = 4 * 2**20  # Past this, a stream waits for its reader.
_SECONDS_UNDER_PRESSURE = 5  # Callers who stall must not get others refused for long.


class App(Protocol):
    def screen(self, exchange: Exchange, size: int) -> None:
        """Raise if a request can be refused before its body is read."""

    def handle(self, exchange: Exchange) -> None:
        """Answer a whole request, now or later, or raise."""

    def upgrade(self, exchange: Exchange) -> "WebSocket | None":
        """What is to be handled in place of a request that offers an upgrade, if it is taken."""

    def pause(self, is_paused: bool) -> None:
        """Begin no more of the requests that are waiting, or go on with them."""


@dataclass
class Site:
    """What all connections share."""

    app: App
    limits: BodyLimits
    client_timeout: float
    access_log: bool
    connections: set["Connection"] = field(default_factory=set)
    _unsent: int = 0  # An upper bound on the bytes of replies that await their readers.

    def count_unsent(self, size: int) -> None:
        """Note a reply that its caller has not taken at once."""
        self._unsent += size
        if self._unsent > self.limits.total and not self.limits.replies_are_backed_up:
            self.recount_unsent()

    def recount_unsent(self) -> None:
        """While unread replies are over their budget, requests must wait and add no more."""
        self._unsent = sum(c.transport.get_write_buffer_size() for c in self.connections)
        is_over = self._unsent > self.limits.total
        if is_over or self.limits.replies_are_backed_up:
            self.limits.replies_are_backed_up = is_over
            self.app.pause(is_over)


class Connection(asyncio.Protocol):
    transport: asyncio.Transport
    intake: Intake
    _input = _NOTHING  # What has been read, and is yet to be parsed.
    _websocket: "WebSocket | None" = None

    def __init__(self, site: Site) -> None:
        self._site = site
        self._parser = httptools.HttpRequestParser(self)
        self._incoming: Exchange | None = None
        # Whole requests, with any refusal that awaits its turn. Only the first is being answered.
        self._requests: deque[tuple[Exchange, SageserveError | None]] = deque()
        self._head_size = self._unparsed = self._declared_size = self._unsent = 0
        self._in_body = self._expects_continue = False
        self._discarding = self._write_paused = self._read_paused = self._dispatching = False
        self._patience = site.client_timeout  # Seconds left for the caller's next step.
        self._unread_seconds = 0.0  # Since the caller last took any of its reply.
        self.active_at = time.monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.intake = Intake(self.transport, self._step)
        self.transport.set_write_buffer_limits(_WRITE_BUFFER)
        self._site.connections.add(self)
        self._site.limits.descriptors.for_callers += 1
        self._site.limits.descriptors.make_room()

    def connection_lost(self, error: Exception | None) -> None:
        self._leave_site()
        self._abandon()
        self._websocket = None
        self.intake.close()
        del self._parser  # The WebSocket, the intake and the parser each refer back to us.

    def drop(self) -> None:
        self._leave_site()
        self.transport.abort()

    def _leave_site(self) -> None:
        if self in self._site.connections:
            self._site.connections.remove(self)
            self._site.limits.descriptors.for_callers -= 1

    def eof_received(self) -> None:
        self._abandon()

    def data_received(self, data: bytes) -> None:
        try:
            if self._discarding:
                if self._websocket:
                    self._websocket.receive(data)
            elif len(data) <= _SLICE:
                self._parse(data)
            else:
                self._input = memoryview(data)
                self.intake.run()
        except Exception:
            self.intake.abort()

    def _step(self) -> bool:
        """Work on the next piece of input, if there is one."""
        if self._websocket:
            return self._websocket.step()
        if self._discarding or not self._input:
            self._input = _NOTHING
            return False
        # A body of known length costs one callback, however much of it is parsed at once.
        rest_of_body = self._declared_size - self._incoming.body.size if self._incoming else 0
        size = max(_SLICE, rest_of_body)
        piece, self._input = self._input[:size], self._input[size:]
        self._parse(piece)
        return True

    def _parse(self, data: bytes | memoryview) -> None:
        self._unparsed += len(data)
        self.active_at = time.monotonic()
        try:
            self._parser.feed_data(data)
            if self._unparsed > _MAX_UNPARSED:
                raise HeadTooLarge(_HEAD_TOO_LARGE)
        except httptools.HttpParserUpgrade as upgrade:
            rest, self._input = b"".join((data[upgrade.args[0] :], self._input)), _NOTHING
            self._on_upgrade(rest)
        except SageserveError as error:
            self._refuse(error)
        except httptools.HttpParserError as error:
            cause = error.__context__  # What one of the callbacks below has raised.
            if not isinstance(cause, SageserveError):
                cause = BadRequest(f"The request is not valid HTTP: {cause or error}.")
            self._refuse(cause)

    # The parser's callbacks, in order.

    def on_message_begin(self) -> None:
        self._incoming = Exchange(self, Body(self._site.limits))
        self._head_size = self._declared_size = 0
        self._in_body = self._expects_continue = False
        self._patience = self._site.client_timeout

    def on_url(self, part: bytes) -> None:
        assert self._incoming
        self._head_size += len(part)
        if self._head_size > _MAX_HEAD:
            raise HeadTooLarge(_HEAD_TOO_LARGE)
        self._incoming.url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        assert self._incoming
        self._head_size += len(name) + len(value) + 4
        if self._head_size > _MAX_HEAD:
            raise HeadTooLarge(_HEAD_TOO_LARGE)
        if self._in_body:  # A trailer.
            return
        self._incoming.headers.append((name, value.rstrip()))
        folded = name.lower()
        if folded == b"content-length":
            self._declared_size = int(value)
        elif folded == b"expect":
            self._expects_continue = value.lower() == b"100-continue"
        elif folded == b"transfer-encoding" and value.rstrip().lower() != b"chunked":
            raise UnknownTransferCoding("The only Transfer-Encoding that is known is chunked.")

    def on_headers_complete(self) -> None:
        exchange, parser = self._incoming, self._parser
        assert exchange
        self._in_body = True
        exchange.method = parser.get_method()
        if exchange.url[:1] != b"/":  # A client that takes us for a proxy sends the whole URL.
            exchange.url = re.sub(rb"(?i)^https?://[^/?]*/?", b"/", exchange.url)
        exchange.keep_alive = parser.should_keep_alive()
        exchange.old_http = parser.get_http_version() == "1.0"
        # A small body is read even if the request is then refused, which saves the connection.
        if (
            self._declared_size > min(frames.INLINE_LIMIT, self._site.limits.each)
            or self._expects_continue
        ):
            self._site.app.screen(exchange, self._declared_size)
            if self._expects_continue and not self._requests and not parser.should_upgrade():
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, chunk: bytes) -> None:
        assert self._incoming
        self._unparsed = 0
        self._patience = self._site.client_timeout
        try:
            self._incoming.body.append(chunk)
        except SageserveError:
            self._site.app.screen(self._incoming, 0)  # So that the refusal counts for its model.
            raise

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade() or self._discarding:
            return
        exchange, self._incoming = self._incoming, None
        assert exchange
        exchange.arrived = time.monotonic()
        self._unparsed = 0
        self._discarding = not exchange.keep_alive
        self._enqueue(exchange, None)

    # Answering, one request at a time.

    def on_answered(self, exchange: Exchange, status: int) -> None:
        if self._site.access_log:
            seconds = time.monotonic() - exchange.arrived if exchange.arrived else 0
            target = (exchange.method + b" " + exchange.url).decode("ascii", "backslashreplace")
            line = f"{target} {status} {seconds * 1000:.1f} ms {exchange.id}"
            log.info("%s", line, extra=exchange.log_fields)
        if not self._requests:  # The caller has left.
            return
        if (unsent := self.transport.get_write_buffer_size()) > frames.INLINE_LIMIT:
            self._site.count_unsent(unsent)
        self._requests.popleft()
        self.active_at = time.monotonic()
        if not exchange.keep_alive:
            self._linger()
            return
        if not self._incoming:
            self._patience = _IDLE_SECONDS
        if self._requests or self._read_paused:
            self._dispatch()

    def _enqueue(self, exchange: Exchange, refusal: SageserveError | None) -> None:
        self._requests.append((exchange, refusal))
        if len(self._requests) == 1 and not self._write_paused:
            self._begin(exchange, refusal)
        elif not self._read_paused:  # The caller is pipelining, or not reading its replies.
            self._read_paused = True
            self.intake.pause()

    def _dispatch(self) -> None:
        """Go on with pipelined requests. A loop, since each may be answered at once."""
        if self._dispatching:
            return
        self._dispatching = True
        while self.current and not self.current.begun and not self._write_paused:
            self._begin(*self._requests[0])
        self._dispatching = False
        if self._read_paused and len(self._requests) <= 1 and not self._write_paused:
            self._read_paused = False
            self.intake.resume()

    def _begin(self, exchange: Exchange, refusal: SageserveError | None) -> None:
        exchange.begun = True
        try:
            if refusal:
                raise refusal
            self._site.app.handle(exchange)
        except Exception as error:
            exchange.fail(error)

    def _refuse(self, error: SageserveError) -> None:
        """Answer a request that has not been read to its end, and read no other."""
        if self._discarding:
            return
        exchange = self._incoming or Exchange(self, Body(self._site.limits))
        self._incoming, self._discarding = None, True
        exchange.keep_alive = False
        self._enqueue(exchange, error)

    def _on_upgrade(self, rest: bytes) -> None:
        exchange = self._incoming
        if exchange is None or exchange.method == b"CONNECT":
            self._refuse(BadRequest("This server is not a proxy."))
            return
        if websocket := self._site.app.upgrade(exchange):
            self._websocket, self._incoming, self._discarding = websocket, None, True
            websocket.arrived = time.monotonic()
            websocket.receive(rest)
            self._enqueue(websocket, None)
            return
        # Some clients always offer HTTP/2. The parser then skips the body, so start over.
        lines = [b"%s: %s\r\n" % pair for pair in exchange.headers if pair[0].lower() != b"upgrade"]
        head = b"%s %s HTTP/1.1\r\n%s\r\n" % (exchange.method, exchange.url, b"".join(lines))
        self._parser = httptools.HttpRequestParser(self)
        self._input = memoryview(head + rest)
        self.intake.run()

    def _linger(self) -> None:
        """Close our side only. A full close on unread input resets, and loses the reply."""
        self._abandon()
        self._patience = self._site.client_timeout
        if not self.transport.is_closing():
            self.intake.resume()
            self.transport.write_eof()

    def _abandon(self) -> None:
        self._discarding = True
        requests, self._requests = self._requests, deque()
        for exchange, _ in requests:
            exchange.hang_up()
        if self._incoming:
            self._incoming.body.release()

    # Slow callers.

    def pause_writing(self) -> None:
        self._write_paused = True
        if self.current:
            self.current.set_backpressure(True)

    def resume_writing(self) -> None:
        self._write_paused = False
        if self.current:
            self.current.set_backpressure(False)
        if self._site.limits.replies_are_backed_up:
            self._site.recount_unsent()
        self._dispatch()

    @property
    def current(self) -> Exchange | None:
        return self._requests[0][0] if self._requests else None

    @property
    def is_busy(self) -> bool:
        return bool(self._requests or self.transport.get_write_buffer_size())

    @property
    def is_idle(self) -> bool:
        """Whether it may be closed to make room. A large upload has been given room already."""
        has_file = self._incoming is not None and self._incoming.body.file is not None
        is_uploading = has_file and time.monotonic() - self.active_at < _SECONDS_UNDER_PRESSURE
        return not (self.is_busy or is_uploading)

    def tick(self, seconds: float) -> None:
        """Drop a caller that has stalled."""
        site, before, self._unsent = self._site, self._unsent, self._count_unsent()
        is_stalled = self._unsent and self._unsent == before
        self._unread_seconds = self._unread_seconds + seconds if is_stalled else 0
        if not self.is_busy:
            self._patience -= seconds
        is_in_the_way = (
            site.limits.replies_are_backed_up and self._unread_seconds > _SECONDS_UNDER_PRESSURE
        )
        if self._patience < 0 or self._unread_seconds > site.client_timeout or is_in_the_way:
            self.drop()

    def _count_unsent(self) -> int:
        """The kernel takes more only once megabytes are read, so its own queue shows progress."""
        if unsent := self.transport.get_write_buffer_size():
            with contextlib.suppress(OSError, ValueError):
                fd = self.transport.get_extra_info("socket").fileno()
                unsent += int.from_bytes(fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        return unsent
