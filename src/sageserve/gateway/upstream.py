"""A slot: one connection to TorchServe, which carries one envelope at a time."""

import asyncio
from pathlib import Path
from typing import Protocol

import httptools

from sageserve import wire


class Owner(Protocol):
    def on_reply(self, slot: "Slot", seconds: float, replies: list[bytes | None]) -> None: ...

    def on_lost(self, slot: "Slot", reason: str) -> None: ...


class Slot(asyncio.Protocol):
    """After `close`, or once it has told its owner that it is lost, a slot is never used again.

    So a late answer on its connection cannot reach another caller.
    """

    def __init__(self, owner: Owner, row: int, socket_path: Path) -> None:
        self.row = row  # The first of its rows on the board.
        self.ticket = 0
        self.is_closed = False
        self._owner = owner
        self._socket_path = socket_path
        self._transport: asyncio.Transport | None = None
        self._connecting: asyncio.Task[None] | None = None
        self._parser = httptools.HttpResponseParser(self)
        self._body = b""

    def send(self, request: bytes) -> None:
        if self._transport:
            self._transport.write(request)
        else:
            self._connecting = asyncio.create_task(self._connect(request))

    def close(self) -> None:
        self.is_closed = True
        if self._transport:
            self._transport.abort()

    async def _connect(self, request: bytes) -> None:
        loop = asyncio.get_running_loop()
        try:
            transport, _ = await loop.create_unix_connection(lambda: self, str(self._socket_path))
        except OSError as error:
            self._lose(f"it cannot be reached ({error})")
            return
        self._transport = transport
        if self.is_closed:
            self.close()
        else:
            self._transport.write(request)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError:
            raise
        except httptools.HttpParserError as error:
            self._lose(f"its answer broke off ({error})")

    def on_body(self, chunk: bytes) -> None:
        self._body += chunk

    def on_message_complete(self) -> None:
        body, self._body = self._body, b""
        if self._parser.get_status_code() != 200:
            self._lose(f"it answered {' '.join(body.decode(errors='replace').split())}")
            return
        ticket, seconds, replies = wire.unpack(body)
        if ticket != self.ticket:
            self._lose("it answered another request")
        elif not self.is_closed:
            self._owner.on_reply(self, seconds, replies)

    def connection_lost(self, error: Exception | None) -> None:
        self._lose("it closed the connection")

    def _lose(self, reason: str) -> None:
        if not self.is_closed:
            self.close()
            self._owner.on_lost(self, reason)
