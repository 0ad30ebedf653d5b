"""A worker that runs on the caller's thread, and so needs neither a process nor a channel."""

import json
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any

from sageserve import wire
from sageserve.pool.queue import Job
from sageserve.pool.worker import Frame, OnFrame
from sageserve.worker.loading import Loaded
from sageserve.worker.loop import Loop


class LocalWorker:
    """It is a `Process` to its pool."""

    pid: int | None = None

    def __init__(self, loaded: Loaded, limit: int, on_frame: OnFrame) -> None:
        self._runner = loaded.runner
        self._inbox: deque[list[Job]] = deque()
        self._end = _LoopsEnd(on_frame)
        self.loop = Loop(self._end, limit, loaded.context, loaded.context.metrics.pending)
        self.report = self._end.report

    def run(self) -> None:
        """Run all that it has been sent."""
        self.loop.orders.catch_up()
        while self._inbox:
            jobs = self._inbox.popleft()
            requests = [j.caller.for_worker(j.number, j.session and j.session.id) for j in jobs]
            self.loop.run(self._runner, requests, [])

    def send(self, jobs: list[Job]) -> None:
        self._inbox.append(jobs)

    def take_back(self) -> tuple[()]:
        return ()

    def order(self, order: int, number: int, data: bytes = b"") -> None:
        self._end.orders.append((order, number, data))

    def poll(self) -> None:
        pass

    def kill(self, show_stack: bool) -> None:
        pass


class _LoopsEnd:
    def __init__(self, on_frame: OnFrame) -> None:
        self.lock = threading.RLock()
        self.orders: deque[tuple[int, int, bytes]] = deque()
        self._on_frame = on_frame

    def next_order(self, wait: bool) -> tuple[int, int, bytes] | None:
        return self.orders.popleft() if self.orders else None

    def report(self, event: str, **facts: Any) -> None:
        self.send(wire.REPORT, 0, 0, body=json.dumps({"event": event, **facts}).encode())

    def send(
        self,
        kind: int,
        number: int,
        began: float,
        status: int = 0,
        lines: bytes = b"",
        body: bytes | bytearray = b"",
        seconds: Sequence[float] = (),
    ) -> None:
        self._on_frame(Frame(kind, number, status, began, began, lines, bytes(body)))
