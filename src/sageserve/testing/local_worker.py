"""A worker that runs on the caller's thread, and so needs neither a process nor a channel."""

from collections import deque
from dataclasses import replace

from sageserve.backends.loader import LoadedModel
from sageserve.protocol import messages
from sageserve.protocol.frames import Control
from sageserve.server.pool.queue import Job
from sageserve.server.pool.worker import OnMessage
from sageserve.worker.channel import LocalEnd
from sageserve.worker.loop import WorkerLoop


class LocalWorker:
    """It is a `Process` to its pool."""

    pid: int | None = None

    def __init__(self, model: LoadedModel, on_message: OnMessage) -> None:
        self._model = model
        self._inbox: deque[list[Job]] = deque()
        self._end = LocalEnd(on_message)
        self._loop = WorkerLoop(self._end, model, model.error_policy)

    def report_load(self) -> None:
        capabilities = replace(self._model.backend.capabilities, supports_cancel=False)
        self._end.report(messages.Warnings(self._model.warnings))
        self._end.report(messages.Loaded(capabilities))

    def run(self) -> None:
        """Run all that it has been sent."""
        self._loop.poll_controls()
        while self._inbox:
            jobs = self._inbox.popleft()
            requests = [job.caller.for_worker(job.number, job.session_id) for job in jobs]
            self._loop.run(requests, [])

    def forget(self) -> None:
        """Drop what it was sent and has not answered."""
        self._inbox.clear()
        self._loop.forget_running()

    def send(self, jobs: list[Job]) -> None:
        self._inbox.append(jobs)

    def take_back(self) -> tuple[()]:
        return ()

    def send_control(self, order: Control, number: int, data: bytes = b"") -> None:
        self._end.add_control((order, number, data))

    def poll(self) -> None:
        pass

    def stop(self) -> None:
        pass

    def kill(self, show_stack: bool) -> None:
        pass
