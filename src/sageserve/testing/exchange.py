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
    status: int
    headers: http.client.HTTPMessage  # Names match in any letter case.
    body: bytes  # A stream's chunks are joined.
    exception: BaseException | None  # What the request failed with.

    def json(self) -> Any:
        """The parsed body. That of an error has its `message`."""
        return json.loads(self.body)


class LocalExchange(Exchange):
    """Its reply goes to memory."""

    method, url = b"POST", b"/invocations"
    exception: BaseException | None = None

    def __init__(self, body: Any, headers: Mapping[str, str | None]) -> None:
        self._written = io.BytesIO()
        peer: Any = SimpleNamespace(transport=self._written, on_answered=lambda *_: None)
        super().__init__(peer, cast(Body, _SmallBody(_as_bytes(body))))
        named = {**headers, "Content-Length": str(len(self.body.data))}
        self.headers = [(name.encode(), text.encode()) for name, text in named.items() if text]

    def fail(self, error: Exception) -> None:
        self.exception = self.exception or error
        super().fail(error)

    def reply(self) -> EndpointReply:
        """Raises the cause if a stream broke off, as its start could pass for the whole."""
        self._written.seek(0)
        socket: Any = SimpleNamespace(makefile=lambda _: self._written)
        reply = http.client.HTTPResponse(socket)
        reply.begin()
        if self.stream_status and self.exception:
            raise self.exception
        exception = self.exception if reply.status >= 300 else None
        return EndpointReply(reply.status, reply.headers, reply.read(), exception)


@dataclass
class _SmallBody:
    """A body of any size that stays in this process."""

    data: bytes
    file = None

    def release(self) -> None:
        pass


def _as_bytes(body: Any) -> bytes:
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body)
    return (body if isinstance(body, str) else json.dumps(body)).encode()
