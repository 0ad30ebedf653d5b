"""Carrying out what the pool says about running requests and ended sessions."""

import threading
from typing import Any, NoReturn, Protocol

from sageserve.errors import CallerGone, TimedOut
from sageserve.protocol import messages
from sageserve.protocol.frames import Control
from sageserve.worker.invocation import Invocation


class Outlet(Protocol):
    """Where replies go: the worker's channel, or nowhere during the warm-up."""

    lock: Any

    def send(self, kind: int, number: int, began: float, *reply: Any) -> None: ...

    def report(self, report: messages.Report) -> None: ...

    def next_order(self, wait: bool) -> tuple[int, int, bytes] | None: ...


class Orders:
    """A plain worker reads them between a stream's chunks. Any other has a thread `listen`."""

    def __init__(self, channel: Outlet) -> None:
        self.running: dict[int, Invocation] = {}
        self.sessions: dict[str, dict[Any, Any]] = {}
        self.has_listener = False
        self._channel = channel
        self._changed = threading.Condition(channel.lock)

    def catch_up(self, sender: Invocation | None = None) -> None:
        """Take in what the pool has said, and wait while `sender` is paused."""
        if not self.has_listener:
            while order := self._channel.next_order(wait=bool(sender and sender.is_paused)):
                self._obey(*order)
        elif sender and sender.is_paused:
            with self._changed:  # The wait lets go of the channel, for all other requests.
                self._changed.wait_for(lambda: not sender.is_paused)

    def listen(self) -> NoReturn:
        while True:
            if order := self._channel.next_order(wait=True):
                self._obey(*order)

    def _obey(self, order: int, number: int, data: bytes) -> None:
        if order == Control.END_SESSION:
            self.sessions.pop(data.decode(), {}).clear()  # The context may still point at it.
        elif not (call := self.running.get(number)):
            return
        elif order in (Control.TEXT, Control.BYTES, Control.NO_MORE):
            assert call.messages
            message = data.decode() if order == Control.TEXT else data
            call.messages.put(None if order == Control.NO_MORE else message)
        else:
            with self._changed:
                call.is_paused = order == Control.PAUSE
                call.is_over |= order in (Control.CANCEL, Control.ABORT)
                self._changed.notify_all()
            if order == Control.ABORT:
                call.cancel(TimedOut("Its time was up, so its hook was cancelled."))
            elif order == Control.CANCEL and call.is_streaming and not call.is_websocket:
                call.cancel(CallerGone("The caller has hung up."))
