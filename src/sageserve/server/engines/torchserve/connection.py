"""The sockets between the JVM and a model's scheduler: tokens go in, and commands come out.

The commands are in TorchServe's wire protocol for workers. Its integers are signed, 32 bits and
big-endian. A field is its length and then its bytes, and a length of -1 ends a list.
"""

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, cast

from sageserve.server.engines.torchserve.management import ApiKeys

LOAD, BATCH = b"L", b"I"
_DONE = struct.pack("!iii", 200, 0, -1)  # Ends either command: status 200, no message, no replies.
_number_at = struct.Struct("!i").unpack_from

_CONNECT_SECONDS = 60
_NOTICE_SECONDS = 5  # For the JVM to act on a connection that we have closed.
_MAX_TOKENS_PER_CONNECTION = 10_000  # Netty remembers each unanswered request's method.


class TokenSocket:
    """Posts a model's tokens. None is ever answered, which lets them all share one connection."""

    def __init__(self, inference_socket: Path, keys: ApiKeys, model: str) -> None:
        self._path = str(inference_socket)
        self._keys = keys
        self._head = f"POST /predictions/{model} HTTP/1.1\r\n"
        self._connection: socket.socket | None = None
        self._sent = 0

    def connect(self) -> None:
        """Open a new connection. An idle model keeps it, or callers might take the descriptor."""
        self.close()
        with contextlib.suppress(OSError):
            self._connection = socket.socket(socket.AF_UNIX)
            self._connection.setblocking(False)
            self._connection.connect(self._path)

    def reconnect(self) -> None:
        if self._connection:
            self.connect()

    def post(self, count: int) -> int:
        """Send up to `count` tokens without waiting, and return how many were sent."""
        sent = 0
        if self._connection:
            token = f"{self._head}authorization: {self._keys.inference}\r\n\r\n".encode()
            with contextlib.suppress(OSError):
                sent = self._connection.send(token * count) // len(token)
        self._sent += sent
        if sent < count or self._sent > _MAX_TOKENS_PER_CONNECTION:
            self.connect()
        return sent

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._sent = None, 0


class Listener(Protocol):
    """Acts on what the JVM says on a model's connections. `TorchServeScheduler` is one."""

    def on_load(self, connection: "JvmConnection", gpu: int | None) -> None: ...

    def on_batch(self, connection: "JvmConnection", size: int) -> None: ...

    def on_disconnect(self, connection: "JvmConnection") -> None: ...


class JvmConnection(asyncio.Protocol):
    """The JVM's connection to what it takes for a worker. The real worker never sees it."""

    def __init__(self, index: int, shim: asyncio.StreamWriter, listener: Listener) -> None:
        self.index = index  # A replacement's connection has the same index.
        self.owes_reply = False  # The JVM waits for the end of a load or a batch.
        self.takes_batches = False  # The load is answered, so the JVM gathers batches for it.
        self.is_closed = False  # Our side is closed. The JVM kills the shim once it has noticed.
        self._shim = shim
        self._listener = listener
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if command := read_command(self._received):  # The JVM sends no other before our reply.
            self._received, self.owes_reply = b"", True
            kind, number = command
            if kind == BATCH:
                self._listener.on_batch(self, number)
            else:
                self._listener.on_load(self, number if number >= 0 else None)

    def reply(self) -> None:
        """Tell the JVM that the load or the batch is done, so that it sends the next batch."""
        self.owes_reply, self.takes_batches = False, True
        if not self._transport.is_closing():
            self._transport.write(_DONE)

    def close(self) -> None:
        """Tell the JVM that the worker has died. It asks for another a second later."""
        if not self.is_closed:
            self.is_closed = True
            self._transport.close()
            asyncio.get_running_loop().call_later(_NOTICE_SECONDS, self._shim.close)


async def serve_shim(
    listeners: Mapping[str, Listener], reader: asyncio.StreamReader, shim: asyncio.StreamWriter
) -> None:
    """Take the JVM's connection for the model staged in the shim's folder, until the shim ends."""
    with contextlib.closing(shim):
        try:
            path, folder = [os.fsdecode((await reader.readuntil(b"\0"))[:-1]) for _ in range(2)]
            listener = listeners[folder]
            connection = JvmConnection(int(path.rpartition(".")[2]), shim, listener)
            transport, _ = await asyncio.get_running_loop().create_unix_connection(
                lambda: connection, sock=await _accept(path, shim)
            )
        except (KeyError, OSError, EOFError, asyncio.TimeoutError):
            return  # The model has just been unloaded, or else the JVM starts another shim.
        with contextlib.closing(transport), contextlib.suppress(ConnectionError):
            await reader.read()
        listener.on_disconnect(connection)


async def _accept(path: str, shim: asyncio.StreamWriter) -> socket.socket:
    """Listen where the JVM expects its worker, have the shim say so, and accept the JVM."""
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(path)
        try:
            server.listen(1)
            server.setblocking(False)
            shim.write(b"\n")
            accepting = asyncio.get_running_loop().sock_accept(server)
            return (await asyncio.wait_for(accepting, _CONNECT_SECONDS))[0]
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


def read_command(data: bytes) -> tuple[bytes, int] | None:
    """Parse LOAD and its GPU (-1 for none), or BATCH and its size. None means incomplete."""
    at = 1

    def number() -> int:
        nonlocal at
        at += 4
        value: int = _number_at(data, at - 4)[0]
        return value

    def skip_field() -> bool:
        """Skip one field. Returns False at the end of a list."""
        nonlocal at
        length = number()
        at += max(length, 0)
        return length >= 0

    try:
        if data[:1] == LOAD:
            skip_field()  # The model's name.
            skip_field()  # Its path.
            number()  # The batch size.
            skip_field()  # The handler.
            gpu = number()
            skip_field()  # The envelope. One byte follows it.
            return (LOAD, gpu) if at < len(data) else None
        size = 0
        while skip_field():  # A job's id.
            size += 1
            while skip_field():  # A header's name, and then its value.
                skip_field()
            while skip_field():  # A parameter's name, and then its type and value.
                skip_field()
                skip_field()
        return BATCH, size
    except struct.error:
        return None
