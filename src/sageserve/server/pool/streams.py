"""A reply that has begun and goes on: an HTTP stream, or a WebSocket."""

from collections.abc import Callable

from sageserve.protocol import frames
from sageserve.protocol.frames import Control, Frame
from sageserve.server.pool.queue import Job
from sageserve.server.pool.stats import Histogram
from sageserve.server.pool.worker import Worker


class Stream:
    """Carries its pieces, and its flow control both ways."""

    def __init__(
        self, job: Job, worker: Worker, now: Callable[[], float], first_chunks: Histogram
    ) -> None:
        self._job = job
        self._worker = worker
        self._now = now
        self._first_chunks: Histogram | None = first_chunks
        job.caller.on_backpressure = self._on_backpressure

    def pass_on(self, frame: Frame) -> None:
        caller = self._job.caller
        if frame.kind == frames.RECEIVE:
            self._job.is_listening = True
            self._job.websocket.next_message(self._on_message)
        elif frame.kind != frames.CHUNK:
            self._job.websocket.send_message(frame.body, is_text=frame.kind == frames.SEND_TEXT)
        elif frame.body:
            if self._first_chunks:
                self._first_chunks.observe(self._now() - caller.arrived)
                self._first_chunks = None
            caller.send_chunk(frame.body)

    def _on_backpressure(self, is_on: bool) -> None:
        self._worker.send_control(
            Control.PAUSE if is_on else Control.RESUME, self._job, self._now()
        )

    def _on_message(self, message: str | bytes | None) -> None:
        if isinstance(message, str):
            self._worker.send_control(Control.TEXT, self._job, self._now(), message.encode())
        else:
            order = Control.NO_MORE if message is None else Control.BYTES
            self._worker.send_control(order, self._job, self._now(), message or b"")
