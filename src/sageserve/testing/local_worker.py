"""A worker that runs on the caller's thread, and so needs neither a process nor a channel."""

from collections import deque

from sageserve.protocol import frames, messages
from sageserve.protocol.frames import Control, Frame
from sageserve.server.pool.queue import Job
from sageserve.server.pool.worker import OnMessage
from sageserve.worker.loading import Loaded
from sageserve.worker.local_end import LocalEnd
from sageserve.worker.loop import Loop


class LocalWorker:
    """It is a `Process` to its pool."""

    pid: int | None = None

    def __init__(self, loaded: Loaded, limit: int, on_message: OnMessage) -> None:
        def on_send(kind: int, number: int, status: int, lines: bytes, body: bytes) -> None:
            if kind == frames.REPORT:
                on_message(messages.decode(body))
            else:
                on_message(Frame(kind, number, status, 0, 0, lines, body))

        self._loaded = loaded
        self._inbox: deque[list[Job]] = deque()
        self._end = LocalEnd(on_send)
        self._loop = Loop(
            self._end, limit, loaded.context, loaded.context.metrics.pending, loaded.error_policy
        )

    def report_load(self) -> None:
        self._end.report(messages.Loaded(self._loaded.capabilities(False)))

    def run(self) -> None:
        """Run all that it has been sent."""
        self._loop.orders.catch_up()
        while self._inbox:
            jobs = self._inbox.popleft()
            requests = [job.caller.for_worker(job.number, job.session_id) for job in jobs]
            self._loop.run(self._loaded.runner, requests, [])

    def forget(self) -> None:
        """Drop what it was sent and has not answered."""
        self._inbox.clear()
        self._loop.orders.running.clear()

    def send(self, jobs: list[Job]) -> None:
        self._inbox.append(jobs)

    def take_back(self) -> tuple[()]:
        return ()

    def send_control(self, order: Control, number: int, data: bytes = b"") -> None:
        self._end.orders.append((order, number, data))

    def poll(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def kill(self, show_stack: bool) -> None:
        pass
