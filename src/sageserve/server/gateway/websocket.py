"""A request that becomes a WebSocket, for a script's `stream_fn`. wsproto does the framing."""

import contextlib
import socket
from collections import deque
from collections.abc import Callable

import h11
from wsproto import ConnectionType, WSConnection, events
from wsproto.connection import ConnectionState
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import RemoteProtocolError

from sageserve.errors import BadRequest, BodyTooLarge, SageserveError, Unavailable, UpgradeRequired
from sageserve.protocol import frames
from sageserve.server.gateway.exchange import Exchange

OPEN = 101  # The handshake's status, and in the metrics that of a connection that ended well.

_MAX_UNREAD = 2**20  # Bytes of messages that wait for the hook. Past this, the caller must wait.
_OVERHEAD = 100  # Bytes that are added for each message, so that empty ones count too.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 60, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}

Message = str | bytes


class WebSocket(Exchange):
    """An exchange that carries messages both ways.

    `begin_stream` accepts the handshake. Until then it can be refused like any other request.
    """

    is_websocket = True
    _route = frames.WEBSOCKET

    def __init__(self, request: Exchange, max_size: int) -> None:
        super().__init__(request.peer, request.body, request.method, request.url, request.headers)
        self.close_after_reply()
        self._max_size = max_size
        self._protocol = WSConnection(ConnectionType.SERVER)
        self._early = b""  # What a caller has sent without waiting for the handshake's reply.
        self._fragments = bytearray()
        self._unread: deque[Message] = deque()
        self._unread_size = 0
        self._listener: Callable[[Message | None], None] | None = None
        self._is_backed_up = False

    def check_handshake(self) -> None:
        """Raise unless the request's headers are a valid handshake."""
        try:
            self._protocol.initiate_upgrade_connection(self.headers, "/")
        except (RemoteProtocolError, h11.ProtocolError, UnicodeError) as error:
            kind = UpgradeRequired if "Version" in str(error) else BadRequest
            raise kind(f"The WebSocket handshake is not valid: {error}.") from None
        list(self._protocol.events())  # This discards the handshake's own event.

    def begin_stream(self, status: int, lines: bytes) -> None:
        if self.done:
            return
        self.stream_status = OPEN
        id = [(b"x-request-id", self.id.encode())]
        self._send(events.AcceptConnection(extra_headers=id))
        with contextlib.suppress(OSError):  # A caller that vanished silently would keep its slot.
            connection = self.peer.transport.get_extra_info("socket")
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                connection.setsockopt(socket.IPPROTO_TCP, option, value)
        early, self._early = self._early, b""
        self.receive(early)

    # From the caller.

    def receive(self, data: bytes) -> None:
        """Take bytes from the connection."""
        if not self.stream_status:
            self._early += data
        elif not self.done:
            self._protocol.receive_data(data)
        self._offer()
        self.peer.intake.run()

    def step(self) -> bool:
        """Act on the caller's next frame, and return whether there was one."""
        if self.done or not self.stream_status:
            return False
        if event := next(self._protocol.events(), None):
            self._on_event(event)
            self._offer()
        return event is not None

    def next_message(self, listener: Callable[[Message | None], None]) -> None:
        """Call `listener` once: with the next message, or None when no more will come."""
        self._listener = listener
        self._offer()

    def _on_event(self, event: events.Event) -> None:
        if isinstance(event, events.Ping):
            self._send(event.response())
        elif isinstance(event, events.CloseConnection):
            # wsproto also reports a protocol violation as a close.
            by_caller = self._protocol.state is ConnectionState.REMOTE_CLOSING
            self._close(event.code, event.reason or "", OPEN if by_caller else 400)
        elif isinstance(event, events.Message):
            data, is_text = event.data, isinstance(event, events.TextMessage)
            self._fragments += data.encode() if is_text else data
            if len(self._fragments) > self._max_size:
                reason = f"A message is over {self._max_size} bytes. Raise TS_MAX_REQUEST_SIZE."
                self._log_refusal(BodyTooLarge(reason, limit="TS_MAX_REQUEST_SIZE"))
                self._close(CloseReason.MESSAGE_TOO_BIG, reason, 413)
            elif event.message_finished:
                whole, self._fragments = self._fragments, bytearray()
                self._unread.append(whole.decode() if is_text else bytes(whole))
                self._unread_size += len(self._unread[-1]) + _OVERHEAD

    def _offer(self) -> None:
        """Give a waiting listener its message, and pause or resume reading to match."""
        if self._listener and (self._unread or self.done):
            listener, self._listener = self._listener, None
            message = self._unread.popleft() if self._unread else None
            if message is not None:
                self._unread_size -= len(message) + _OVERHEAD
            listener(message)
        if not self.done:
            # While the caller reads nothing, even the answers to its pings would pile up.
            if self._is_backed_up or self._unread_size + len(self._early) > _MAX_UNREAD:
                self.peer.intake.pause()
            else:
                self.peer.intake.resume()

    # To the caller.

    def send_message(self, data: bytes, is_text: bool) -> None:
        self._send(events.TextMessage(data.decode()) if is_text else events.BytesMessage(data))

    def set_backpressure(self, is_on: bool) -> None:
        super().set_backpressure(is_on)
        self._is_backed_up = is_on
        self._offer()

    def end_stream(self) -> None:
        self._close(CloseReason.NORMAL_CLOSURE, "", OPEN)

    def fail(self, error: Exception) -> None:
        """Refuse the handshake, or close an open connection with the error as the reason."""
        if not self.stream_status:
            super().fail(error)
        elif isinstance(error, Unavailable):
            self._close(CloseReason.GOING_AWAY, str(error), OPEN)
        else:
            status = error.status if isinstance(error, SageserveError) else 500
            self._close(CloseReason.INTERNAL_ERROR, str(error), status)

    def _finish(self, status: int) -> None:
        super()._finish(status)
        self._offer()

    def _close(self, code: int, reason: str, status: int) -> None:
        """Send a Close frame with this code, and count the connection under this status."""
        self._send(events.CloseConnection(code, reason.encode(errors="replace").decode()))
        self.cancel_work()
        self._finish(status)

    def _send(self, event: events.Event) -> None:
        if not self.done:
            self._write(self._protocol.send(event))
