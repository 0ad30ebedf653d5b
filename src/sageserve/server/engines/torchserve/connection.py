"""The JVM's connection to what it takes for a worker. It ends here, beside the real one's pool."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Callable, Mapping
from typing import cast

from sageserve.server.engines.torchserve import otf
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
        if command := otf.read_command(self._received):  # It sends no other before our reply.
            self._received, self.owes_reply = b"", True
            self._listener(self, *command)

    def reply(self) -> None:
        self.owes_reply, self.is_polled = False, True
        if not self._transport.is_closing():
            self._transport.write(otf.DONE)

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
