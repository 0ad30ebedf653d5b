"""Forming batches inside a worker that runs many requests at once.

Each request is decoded and encoded on its own thread. In between it waits here, and the main thread
calls the model on whatever is ready. So the steps overlap, and there is one model call at a time.

A model may write each output into the same buffer. So a request's thread gets a copy of its
prediction, and where no complete copy can be made, the next call waits until it has been encoded.
"""

import functools
import math
import threading
import time
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any, NoReturn

from sageserve.backends.executor import Answers, Executor
from sageserve.backends.failures import error_reply
from sageserve.backends.request import Reply, Request
from sageserve.backends.snapshot import Snapshot
from sageserve.config.model import automatic_delay

_CANCELLED = object()  # A cancelled request gets this in place of an outcome.


class BatchQueue:
    """Decides which waiting requests form the next batch, and when. It has no thread or clock."""

    def __init__(self, size: int, delay_ms: int | None) -> None:
        """Take the batch's size and its delay. With no delay given, it is automatic."""
        self._size = size
        self._delay_ms = delay_ms
        self._waiting: dict[Request, tuple[Any, float]] = {}  # Each input, and when it was ready.
        self._decoding = 0  # How many requests are being decoded, and so will be ready soon.
        self._last_call_seconds = 0.0

    def __len__(self) -> int:
        return len(self._waiting)

    def begin_decoding(self) -> None:
        self._decoding += 1

    def end_decoding(self) -> None:
        self._decoding -= 1

    def add(self, request: Request, data: Any, now: float) -> None:
        self._waiting[request] = data, now

    def remove(self, request: Request) -> bool:
        """Take a request out, and return whether it was still waiting."""
        return self._waiting.pop(request, None) is not None

    def record_call(self, seconds: float) -> None:
        self._last_call_seconds = seconds

    def due_time(self, free_since: float) -> float:
        """Return when the next batch should start, for a model that is free since that time."""
        if not (batch := self._next_batch()):
            return math.inf
        if len(batch) == self._size or batch[0].session_id:
            return free_since
        if self._delay_ms is not None:
            delay = self._delay_ms / 1000
        elif self._decoding:
            delay = automatic_delay(self._last_call_seconds)
        else:
            return free_since
        _, ready_since = self._waiting[batch[0]]
        return max(ready_since, free_since) + delay

    def take(self) -> dict[Request, Any]:
        """Remove the next batch, and return its inputs."""
        return {request: self._waiting.pop(request)[0] for request in self._next_batch()}

    def _next_batch(self) -> list[Request]:
        """List the oldest requests. One of a session runs alone, as the context has one session."""
        if (oldest := next(iter(self._waiting), None)) and oldest.session_id:
            return [oldest]
        return [request for request in self._waiting if not request.session_id][: self._size]


class Batcher:
    """Passes inputs from the requests' threads to the main thread, and their outcomes back."""

    def __init__(
        self,
        executor: Executor,
        size: int,
        delay_ms: int | None,
        on_batch: Callable[[int], None],
    ) -> None:
        """`on_batch` gets the size of each batch as it begins."""
        self._executor = executor
        self._on_batch = on_batch
        self._queue = BatchQueue(size, delay_ms)
        self._changed = threading.Condition()
        # Where each request that waits or is in the running call gets its outcome.
        self._mailboxes: dict[Request, SimpleQueue[Any]] = {}
        self._blocking: Request | None = None  # The next call waits until this one is encoded.

    def run(self, requests: Iterable[Request]) -> Answers:
        """Do what `Executor.run` does, on a request's own thread."""
        for request in requests:
            try:
                outcome = self._decode_and_wait(request)
            except Exception as error:
                outcome = error_reply(request, error)
            yield request, self._encode(request, outcome)

    def call_the_model(self) -> NoReturn:
        """Run each batch as it becomes due. This is the main thread's work."""
        while True:
            inputs = self._wait_for_batch()
            self._on_batch(len(inputs))
            began = time.monotonic()
            for request, outcome in self._executor.predict(inputs):
                self._hand_over(request, outcome)
                del request, outcome  # The wait for the next batch must not keep this one.
            self._queue.record_call(time.monotonic() - began)
            del inputs

    def _decode_and_wait(self, request: Request) -> Any:
        """Decode a request, queue it, and return its outcome once its batch has run."""
        mailbox: SimpleQueue[Any] = SimpleQueue()
        with self._changed:
            self._queue.begin_decoding()
        try:
            data = self._executor.decode(request)
            with self._changed:
                self._queue.add(request, data, time.monotonic())
                self._mailboxes[request] = mailbox
            del data
        finally:
            with self._changed:
                self._queue.end_decoding()
                self._changed.notify()
        request.when_cancelled(functools.partial(self._on_cancel, request))
        if (outcome := mailbox.get()) is _CANCELLED:
            assert request.cancellation
            raise request.cancellation
        return outcome

    def _encode(self, request: Request, outcome: Any) -> Reply:
        try:
            return self._executor.encode(request, outcome)
        finally:
            if self._blocking is request:
                with self._changed:
                    self._blocking = None
                    self._changed.notify()

    def _wait_for_batch(self) -> dict[Request, Any]:
        with self._changed:
            free_since = time.monotonic()
            while (left := self._queue.due_time(free_since) - time.monotonic()) > 0:
                self._changed.wait(None if left == math.inf else left)
            return self._queue.take()

    def _hand_over(self, request: Request, outcome: Any) -> None:
        """Give a request its outcome, and return when the model may be called again."""
        outcome, is_safe = self._detach(request, outcome)
        with self._changed:
            if not is_safe and request in self._mailboxes:
                self._blocking = request
            self._post(request, outcome)
            while self._blocking:
                self._changed.wait()

    def _detach(self, request: Request, outcome: Any) -> tuple[Any, bool]:
        """Return a request's own copy of its outcome, and whether the next call leaves it alone."""
        if type(outcome) is Reply:
            return outcome, True
        if type(outcome) is not Snapshot:  # Otherwise the executor has made the copy already.
            try:
                outcome = self._executor.backend.snapshot(request, outcome)
            except Exception:  # Memory may be short. The original is then encoded while we wait.
                return outcome, False
        return outcome.value, outcome.is_complete

    def _on_cancel(self, request: Request) -> None:
        """Let a cancelled request leave.

        The last request of a running call stays, so that the pool sees if that call is stuck.
        """
        with self._changed:
            is_running = not self._queue.remove(request)
            is_last = is_running and len(self._mailboxes) - len(self._queue) == 1
            if not is_last:
                self._post(request, _CANCELLED)

    def _post(self, request: Request, outcome: Any) -> None:
        if mailbox := self._mailboxes.pop(request, None):
            mailbox.put(outcome)
