"""A request for the gateway's own code, and the reply that a client would read from it."""

import http.client
import io
import json
from collections.abc import Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, cast

from sageserve.server.gateway.body import Body
from sageserve.server.gateway.exchange import Exchange


@dataclass(frozen=True)
class EndpointReply:
    """What a caller of the endpoint would receive."""

    status: int
    headers: http.client.HTTPMessage  # Names match in any letter case.
    body: bytes  # A stream's chunks are joined.
    exception: BaseException | None  # The exception that failed the request, if one did.

    def json(self) -> Any:
        """Parse the body. An error's body has a `message`."""
        return json.loads(self.body)


class LocalExchange(Exchange):
    """The gateway's exchange, writing its reply to memory instead of a socket."""

    def __init__(self, body: Any, headers: Mapping[str, str | None]) -> None:
        self.exception: BaseException | None = None
        self._written = io.BytesIO()
        data = _as_bytes(body)
        named = {**headers, "Content-Length": str(len(data))}
        encoded = [(name.encode(), text.encode()) for name, text in named.items() if text]
        peer: Any = SimpleNamespace(transport=self._written, on_answered=lambda *_: None)
        super().__init__(peer, cast(Body, _InMemoryBody(data)), b"POST", b"/invocations", encoded)

    def record_exception(self, error: BaseException) -> None:
        """Keep the script's own exception, which the error that the caller gets only describes."""
        self.exception = error

    def fail(self, error: Exception) -> None:
        self.exception = self.exception or error
        super().fail(error)

    def reply(self) -> EndpointReply:
        """Parse the reply. A broken stream raises its cause, or it could pass for a whole one."""
        self._written.seek(0)
        socket: Any = SimpleNamespace(makefile=lambda _: self._written)
        reply = http.client.HTTPResponse(socket)
        reply.begin()
        if self.stream_status and self.exception:
            raise self.exception
        exception = self.exception if reply.status >= 300 else None
        return EndpointReply(reply.status, reply.headers, reply.read(), exception)


@dataclass
class _InMemoryBody:
    """Stands in for the gateway's `Body`, and never moves to a memory file."""

    data: bytes
    file = None

    @property
    def size(self) -> int:
        return len(self.data)

    def release(self) -> None:
        pass


def _as_bytes(body: Any) -> bytes:
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body)
    return (body if isinstance(body, str) else json.dumps(body)).encode()
