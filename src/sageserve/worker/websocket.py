"""The messages that come in on a WebSocket, which `stream_fn` gets as its first argument."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable

from sageserve.errors import SageserveError


class IncomingMessages:
    """A WebSocket's incoming messages, for `for` and for `async for`.

    Each is fetched from the gateway when the hook asks. A wait that is cancelled, as by
    `asyncio.wait_for`, loses none.
    """

    def __init__(self, ask: Callable[[], None]) -> None:
        self._ask = ask
        self._arrived: deque[str | bytes] = deque()
        self._has_asked = self._has_ended = False
        self._changed = threading.Condition()
        self._waiting: set[asyncio.Event] = set()
        self._loop: asyncio.AbstractEventLoop | None = None

    def put(self, message: str | bytes) -> None:
        with self._changed:
            self._arrived.append(message)
            self._wake_readers()

    def end(self) -> None:
        with self._changed:
            self._has_ended = True
            self._wake_readers()

    def _wake_readers(self) -> None:
        self._has_asked = False
        self._changed.notify_all()
        if self._loop:
            with contextlib.suppress(RuntimeError):  # A plain hook's own loop may have closed.
                for event in self._waiting:
                    self._loop.call_soon_threadsafe(event.set)

    def __iter__(self) -> "IncomingMessages":
        return self

    def __next__(self) -> str | bytes:
        if asyncio._get_running_loop():
            raise SageserveError("An async stream_fn must read its messages with `async for`.")
        with self._changed:
            self._changed.wait_for(self._is_ready)
            if not self._arrived:
                raise StopIteration
            return self._arrived.popleft()

    def __aiter__(self) -> "IncomingMessages":
        return self

    async def __anext__(self) -> str | bytes:
        self._loop, event = asyncio.get_running_loop(), asyncio.Event()
        try:
            while True:
                with self._changed:
                    if self._is_ready():
                        if not self._arrived:
                            raise StopAsyncIteration
                        return self._arrived.popleft()
                    event.clear()
                    self._waiting.add(event)
                await event.wait()
        finally:
            with self._changed:
                self._waiting.discard(event)

    def _is_ready(self) -> bool:
        """Whether a read would not wait. If it would, the gateway is asked for a message."""
        if self._arrived or self._has_ended:
            return True
        if not self._has_asked:
            self._has_asked = True
            self._ask()
        return False
