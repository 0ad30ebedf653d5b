"""Meeting the shim that the JVM starts when it wants a worker. See `torchserve/shim.py`."""

import asyncio
import contextlib
import os
import socket
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

_CONNECT_SECONDS = 60


@dataclass
class Seat:
    """TorchServe's place for one worker. A replacement gets a seat of the same name."""

    name: str
    engine: socket.socket  # The JVM's connection, for the worker.
    given_up: "asyncio.Task[object]"  # Done when the JVM has killed the shim.


Occupant = Callable[[Seat], Awaitable[None]]


async def meet_shim(
    occupants: Mapping[str, Occupant], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Take the JVM's connection, and offer the seat to the model staged in the shim's folder."""
    with contextlib.closing(writer):
        try:
            path, folder = [os.fsdecode((await reader.readuntil(b"\0"))[:-1]) for _ in range(2)]
            if folder not in occupants:  # The model has just been unloaded.
                return
            engine = await _accept_engine(path, writer)
        except (OSError, EOFError, asyncio.TimeoutError):
            return  # The JVM starts another shim.
        given_up = asyncio.create_task(_vanishing(reader))
        with engine:
            if occupy := occupants.get(folder):
                await occupy(Seat(path, engine, given_up))
        given_up.cancel()


async def _accept_engine(path: str, shim: asyncio.StreamWriter) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        try:
            listener.listen(1)
            listener.setblocking(False)
            shim.write(b"\n")
            accepting = asyncio.get_running_loop().sock_accept(listener)
            return (await asyncio.wait_for(accepting, _CONNECT_SECONDS))[0]
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)


async def _vanishing(shim: asyncio.StreamReader) -> None:
    with contextlib.suppress(ConnectionError):
        await shim.read()
