"""Takes the channel's place for a loop whose requests come from its own process."""

import threading
from collections import deque
from collections.abc import Callable, Sequence

from sageserve.protocol import frames, messages

OnSend = Callable[[int, int, int, bytes, bytes], None]  # Kind, number, status, header lines, body.


class LocalEnd:
    def __init__(self, on_send: OnSend) -> None:
        self.lock = threading.RLock()
        self.orders: deque[tuple[int, int, bytes]] = deque()
        self._on_send = on_send

    def next_order(self, wait: bool) -> tuple[int, int, bytes] | None:
        return self.orders.popleft() if self.orders else None

    def report(self, report: messages.Report) -> None:
        self.send(frames.REPORT, 0, 0, body=messages.encode(report))

    def send(
        self,
        kind: int,
        number: int,
        began: float,
        status: int = 0,
        lines: bytes = b"",
        body: bytes | bytearray = b"",
        seconds: Sequence[float] = (),
        may_hold: bool = False,
    ) -> None:
        self._on_send(kind, number, status, lines, bytes(body))
