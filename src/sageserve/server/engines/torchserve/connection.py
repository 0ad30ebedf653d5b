"""The JVM's connection to what it takes for a worker. It ends here, beside the real one's pool."""

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import cast

from sageserve.server.engines.torchserve.api_keys import ApiKeys
from sageserve.server.pool.worker import Worker

_CONNECT_SECONDS = 60
_NOTICE_SECONDS = 5  # For the JVM to act on a connection that we have closed.


class JvmConnection(asyncio.Protocol):
    def __init__(self, index: int, shim: asyncio.StreamWriter, listener: "Listener") -> None:
        self.index = index  # A replacement's connection has the same.
        self.worker: Worker | None = None
        self.owes_reply = False  # The JVM waits for the end of a load or a batch.
        self.is_polled = False  # The load is done, so the JVM gathers batches for it.
        self.is_closed = False  # By us. The JVM has noticed once it kills the shim.
        self._shim = shim
        self._listener = listener
        self._received = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if command := read_command(self._received):  # It sends no other before our reply.
            self._received, self.owes_reply = b"", True
            self._listener(self, *command)

    def reply(self) -> None:
        self.owes_reply, self.is_polled = False, True
        if not self._transport.is_closing():
            self._transport.write(DONE)

    def close(self) -> None:
        """The JVM takes this for the worker's death, and asks for another a second later."""
        if not self.is_closed:
            self.is_closed = True
            self._transport.close()
            asyncio.get_running_loop().call_later(_NOTICE_SECONDS, self._shim.close)


# Gets each command with its number, and an empty one when the connection is gone.
Listener = Callable[[JvmConnection, bytes, int], None]


async def meet_shim(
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
        listener(connection, b"", 0)


async def _accept(path: str, shim: asyncio.StreamWriter) -> socket.socket:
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



LOAD, BATCH = b"L", b"I"
# Status 200, no message and no replies. It ends a load or a batch.
DONE = struct.pack("!iii", 200, 0, -1)

_number_at = struct.Struct("!i").unpack_from


def read_command(data: bytes) -> tuple[bytes, int] | None:
    """LOAD and the card's id (-1 for none), or BATCH and its size. None until it is whole."""
    at = 1

    def number() -> int:
        nonlocal at
        at += 4
        value: int = _number_at(data, at - 4)[0]
        return value

    def skip_field() -> bool:
        """False at the end of a list."""
        nonlocal at
        length = number()
        at += max(length, 0)
        return length >= 0

    try:
        if data[:1] == LOAD:
            skip_field(), skip_field(), number(), skip_field()  # Name, path, batch size, handler.
            gpu = number()
            skip_field()  # The envelope. One byte follows it.
            return (LOAD, gpu) if at < len(data) else None
        size = 0
        while skip_field():  # A job's id.
            size += 1
            while skip_field():  # A header's name, and then its value.
                skip_field()
            while skip_field():  # A parameter's name, and then its type and value.
                skip_field(), skip_field()
        return BATCH, size
    except struct.error:
        return None



_MAX_ON_A_CONNECTION = 10_000  # Netty remembers each unanswered request's method.


class Tokens:
    def __init__(self, inference_socket: Path, keys: ApiKeys, model: str) -> None:
        self.posted = 0  # Those that are believed to wait in the JVM.
        self._path = str(inference_socket)
        self._keys = keys
        self._head = f"POST /predictions/{model} HTTP/1.1\r\n"
        self._connection: socket.socket | None = None
        self._sent = 0

    def connect(self) -> None:
        """An idle model keeps its connection, since callers might take the descriptor."""
        self.close()
        with contextlib.suppress(OSError):
            self._connection = socket.socket(socket.AF_UNIX)
            self._connection.setblocking(False)
            self._connection.connect(self._path)

    def top_up(self, wanted: int) -> None:
        """What cannot be posted now is left for the next call."""
        if (count := wanted - self.posted) <= 0:
            return
        sent = 0
        if self._connection:
            token = f"{self._head}authorization: {self._keys.inference}\r\n\r\n".encode()
            with contextlib.suppress(OSError):
                sent = self._connection.send(token * count) // len(token)
        self.posted += sent
        self._sent += sent
        if sent < count or self._sent > _MAX_ON_A_CONNECTION:
            self.connect()

    def redeem(self, count: int) -> None:
        self.posted = max(0, self.posted - count)

    def count_all_as_lost(self) -> None:
        self.posted = 0
        if self._connection:  # The JVM closes one on which it has reported an error.
            self.connect()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._sent = None, 0
