"""One caller's HTTP/1.1 connection.

This is a bare asyncio protocol over httptools, because ASGI costs more than a small model does.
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
from typing import TYPE_CHECKING, cast

import httptools

from sageserve.errors import BadRequest, HeadTooLarge, SageserveError, UnknownTransferCoding
from sageserve.protocol import frames
from sageserve.server.gateway.body import Body, BodyLimits
from sageserve.server.gateway.exchange import Exchange
from sageserve.server.gateway.intake import Intake
from sageserve.server.gateway.routes import Routes

if TYPE_CHECKING:  # wsproto is imported with the first WebSocket.
    from sageserve.server.gateway.websocket import WebSocket

log = logging.getLogger(__name__)

_MAX_HEAD = 8192
_HEAD_TOO_LARGE = f"The request's URL and headers are over {_MAX_HEAD} bytes."
_MAX_UNPARSED = 2**20  # The parser buffers an unfinished header, however long it grows.
_SLICE = 16 * 1024  # Bytes that are parsed in one step, at worst 900 requests or 2,700 chunks.
_NOTHING = memoryview(b"")
_IDLE_SECONDS = 3600  # Long, so that SageMaker's side is the one to close an idle connection.
_WRITE_BUFFER = 4 * 2**20  # With more than this unsent, a stream waits for its reader.
_SECONDS_UNDER_PRESSURE = 5  # How long a caller may stall while that gets others refused.


class GatewayState:
    """The open connections, and what they share: routes, limits and a budget for unread replies."""

    def __init__(self, routes: Routes, limits: BodyLimits, client_timeout: float, access_log: bool):
        self.routes = routes
        self.limits = limits
        self.client_timeout = client_timeout
        self.access_log = access_log
        self.connections: set[Connection] = set()
        self.is_backed_up = False  # Replies that await their readers exceed `limits.total`.
        self._unsent = 0  # An upper bound on the bytes of those replies.

    def add(self, connection: "Connection") -> None:
        self.connections.add(connection)
        self.limits.descriptors.take()
        self.limits.descriptors.make_room()

    def discard(self, connection: "Connection") -> None:
        if connection in self.connections:
            self.connections.remove(connection)
            self.limits.descriptors.release()

    def count_unsent(self, size: int) -> None:
        """Note a reply that its caller has not read at once."""
        self._unsent += size
        if self._unsent > self.limits.total and not self.is_backed_up:
            self.recount_unsent()

    def recount_unsent(self) -> None:
        """Measure the unread replies, and hold requests back while those exceed their budget."""
        self._unsent = sum(c.transport.get_write_buffer_size() for c in self.connections)
        is_over = self._unsent > self.limits.total
        if is_over or self.is_backed_up:
            self.is_backed_up = is_over
            self.routes.pause(is_over)


class Connection(asyncio.Protocol):
    """Parses a caller's requests into exchanges, and gives them to the routes one at a time."""

    transport: asyncio.Transport
    intake: Intake
    _input = _NOTHING  # What has been read, and is yet to be parsed.
    _websocket: "WebSocket | None" = None

    def __init__(self, state: GatewayState) -> None:
        self._state = state
        self._parser = httptools.HttpRequestParser(self)
        # These fields hold the request that is being read, until its head is whole.
        self._is_reading_request = self._expects_continue = False
        self._url = b""
        self._headers: frames.Headers = []
        self._incoming: Exchange | None = None
        self._head_size = self._declared_size = 0
        self._unparsed = 0  # Bytes since the parser last finished a request or a piece of a body.
        # Whole requests, each with its refusal if it has one. Only the first can have begun.
        self._requests: deque[tuple[Exchange, SageserveError | None]] = deque()
        self._has_begun = self._dispatching = self._write_paused = self._read_paused = False
        self._discarding = False  # No further input is parsed as HTTP.
        self._seconds_left = state.client_timeout  # For the caller to send its next piece.
        self._unsent = 0  # Bytes of replies, at the last tick.
        self._unread_seconds = 0.0  # Since the caller last read any of its reply.
        self.active_at = time.monotonic()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.intake = Intake(self.transport, self._step)
        self.transport.set_write_buffer_limits(_WRITE_BUFFER)
        self._state.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self._state.discard(self)
        self._abandon()
        self._websocket = None
        self.intake.close()
        del self._parser  # The WebSocket, the intake and the parser each refer back to this object.

    def drop(self) -> None:
        """Close at once, and discard whatever has not been sent."""
        self._state.discard(self)
        self.transport.abort()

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
        """Work on the next piece of input, and return whether there was one."""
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
        """Feed the parser, which calls the `on_` methods below, and refuse what it rejects."""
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
            cause = error.__context__  # The parser wraps what one of its callbacks raises.
            if not isinstance(cause, SageserveError):
                cause = BadRequest(f"The request is not valid HTTP: {cause or error}.")
            self._refuse(cause)

    # The parser's callbacks, in order.

    def on_message_begin(self) -> None:
        self._incoming = None
        self._is_reading_request = True
        self._head_size = self._declared_size = 0
        self._expects_continue = False
        self._seconds_left = self._state.client_timeout

    def on_url(self, part: bytes) -> None:
        self._head_size += len(part)
        if self._head_size > _MAX_HEAD:
            raise HeadTooLarge(_HEAD_TOO_LARGE)
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._head_size += len(name) + len(value) + 4
        if self._head_size > _MAX_HEAD:
            raise HeadTooLarge(_HEAD_TOO_LARGE)
        if self._incoming:  # The head is over, so this is a trailer.
            return
        self._headers.append((name, value.rstrip()))
        folded = name.lower()
        if folded == b"content-length":
            self._declared_size = int(value)
        elif folded == b"expect":
            self._expects_continue = value.lower() == b"100-continue"
        elif folded == b"transfer-encoding" and value.rstrip().lower() != b"chunked":
            raise UnknownTransferCoding("The only Transfer-Encoding that is known is chunked.")

    def on_headers_complete(self) -> None:
        parser, url, headers = self._parser, self._url, self._headers
        self._url, self._headers = b"", []
        if url[:1] != b"/":  # A client that takes this server for a proxy sends the whole URL.
            url = re.sub(rb"(?i)^https?://[^/?]*/?", b"/", url)
        method, keep_alive = parser.get_method(), parser.should_keep_alive()
        body, is_http_1_0 = Body(self._state.limits), parser.get_http_version() == "1.0"
        self._incoming = Exchange(self, body, method, url, headers, keep_alive, is_http_1_0)
        # A small body is read even if the request is then refused, to keep the connection open.
        if (
            self._declared_size > min(frames.INLINE_LIMIT, self._state.limits.each)
            or self._expects_continue
        ):
            self._state.routes.check_before_body(self._incoming, self._declared_size)
            if self._expects_continue and not self._requests and not parser.should_upgrade():
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, chunk: bytes) -> None:
        assert self._incoming
        self._unparsed = 0
        self._seconds_left = self._state.client_timeout
        try:
            self._incoming.body.append(chunk)
        except SageserveError:
            # The check assigns the request to its model, whose metrics then count the refusal.
            self._state.routes.check_before_body(self._incoming, 0)
            raise

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade() or self._discarding:
            return
        exchange, self._incoming = self._incoming, None
        assert exchange
        exchange.mark_arrived()
        self._is_reading_request = False
        self._unparsed = 0
        self._discarding = not exchange.keep_alive
        self._enqueue(exchange, None)

    # Answering, one request at a time.

    def on_answered(self, exchange: Exchange, status: int) -> None:
        """Go on to the next request, or close, now that an exchange is done."""
        if self._state.access_log:
            seconds = time.monotonic() - exchange.arrived if exchange.arrived else 0
            target = (exchange.method + b" " + exchange.url).decode("ascii", "backslashreplace")
            line = f"{target} {status} {seconds * 1000:.1f} ms {exchange.id}"
            log.info("%s", line, extra=exchange.log_fields)
        if not self._requests:  # The caller has left.
            return
        if (unsent := self.transport.get_write_buffer_size()) > frames.INLINE_LIMIT:
            self._state.count_unsent(unsent)
        self._requests.popleft()
        self._has_begun = False
        self.active_at = time.monotonic()
        if not exchange.keep_alive:
            self._linger()
            return
        if not self._is_reading_request:
            self._seconds_left = _IDLE_SECONDS
        if self._requests or self._read_paused:
            self._dispatch()

    def _enqueue(self, exchange: Exchange, refusal: SageserveError | None) -> None:
        """Begin a whole request, or stop reading if it has to wait for an earlier one."""
        self._requests.append((exchange, refusal))
        if len(self._requests) == 1 and not self._write_paused:
            self._begin(exchange, refusal)
        elif not self._read_paused:  # The caller is pipelining, or not reading its replies.
            self._read_paused = True
            self.intake.pause()

    def _dispatch(self) -> None:
        """Begin pipelined requests. This loops, since each may be answered at once."""
        if self._dispatching:
            return
        self._dispatching = True
        while self._requests and not self._has_begun and not self._write_paused:
            self._begin(*self._requests[0])
        self._dispatching = False
        if self._read_paused and len(self._requests) <= 1 and not self._write_paused:
            self._read_paused = False
            self.intake.resume()

    def _begin(self, exchange: Exchange, refusal: SageserveError | None) -> None:
        self._has_begun = True
        try:
            if refusal:
                raise refusal
            self._state.routes.handle(exchange)
        except Exception as error:
            exchange.fail(error)

    def _refuse(self, error: SageserveError) -> None:
        """Answer a request that has not been read to its end, and read no other."""
        if self._discarding:
            return
        body = Body(self._state.limits)
        exchange = self._incoming or Exchange(self, body, b"", self._url, self._headers)
        self._incoming, self._is_reading_request, self._discarding = None, False, True
        exchange.close_after_reply()
        self._enqueue(exchange, error)

    def _on_upgrade(self, rest: bytes) -> None:
        """Take up or decline an offer to switch protocols. `rest` is the input after the head."""
        exchange = self._incoming
        if exchange is None or exchange.method == b"CONNECT":
            self._refuse(BadRequest("This server is not a proxy."))
            return
        if websocket := self._state.routes.upgrade(exchange):
            self._websocket, self._incoming, self._discarding = websocket, None, True
            self._is_reading_request = False
            websocket.mark_arrived()
            websocket.receive(rest)
            self._enqueue(websocket, None)
            return
        # Some clients always offer HTTP/2. The parser then skips the body, so the request is
        # parsed again without the offer.
        lines = [b"%s: %s\r\n" % pair for pair in exchange.headers if pair[0].lower() != b"upgrade"]
        head = b"%s %s HTTP/1.1\r\n%s\r\n" % (exchange.method, exchange.url, b"".join(lines))
        self._parser = httptools.HttpRequestParser(self)
        self._input = memoryview(head + rest)
        self.intake.run()

    def _linger(self) -> None:
        """Half-close, since a full close with unread input sends a reset that loses the reply."""
        self._abandon()
        self._seconds_left = self._state.client_timeout
        if not self.transport.is_closing():
            self.intake.resume()
            self.transport.write_eof()

    def _abandon(self) -> None:
        """Hang up every request that has not been answered, and read no more."""
        self._discarding, self._has_begun = True, False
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
        if self._state.is_backed_up:
            self._state.recount_unsent()
        self._dispatch()

    @property
    def current(self) -> Exchange | None:
        """The request that is being answered, or is next."""
        return self._requests[0][0] if self._requests else None

    @property
    def is_busy(self) -> bool:
        return bool(self._requests or self.transport.get_write_buffer_size())

    @property
    def is_idle(self) -> bool:
        """Whether the connection may be closed to free a descriptor. A large upload may not."""
        has_file = self._incoming is not None and self._incoming.body.file is not None
        is_uploading = has_file and time.monotonic() - self.active_at < _SECONDS_UNDER_PRESSURE
        return not (self.is_busy or is_uploading)

    def tick(self, seconds: float) -> None:
        """Count the time since the last tick, and drop the caller if it has stalled too long.

        Only a stall is limited. A whole upload or download takes as long as its size needs.
        """
        state, before = self._state, self._unsent
        self._unsent = self._count_unsent()
        is_stalled = self._unsent and self._unsent == before
        self._unread_seconds = self._unread_seconds + seconds if is_stalled else 0
        if not self.is_busy:
            self._seconds_left -= seconds
        blocks_others = state.is_backed_up and self._unread_seconds > _SECONDS_UNDER_PRESSURE
        if self._seconds_left < 0 or self._unread_seconds > state.client_timeout or blocks_others:
            self.drop()

    def _count_unsent(self) -> int:
        """Count the bytes that await the caller, in the transport and in the kernel.

        The transport's buffer shrinks only after megabytes are read, which would hide progress.
        """
        if unsent := self.transport.get_write_buffer_size():
            with contextlib.suppress(OSError, ValueError):
                fd = self.transport.get_extra_info("socket").fileno()
                unsent += int.from_bytes(fcntl.ioctl(fd, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
        return unsent
