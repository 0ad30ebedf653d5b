"""Batches in a worker that holds many requests.

Each request is decoded and encoded on its own thread. In between it waits here, and the main thread
calls the model on whatever is ready. So the steps overlap, and there is one model call at a time.

A model may write each output into the same buffer. So a request's thread gets a copy of its
prediction, and where no complete copy can be made, the next call waits until it has been encoded.
"""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterable
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn

from sageserve.backends.executor import Answers, Runner
from sageserve.backends.failures import failure
from sageserve.backends.request import Reply, Request
from sageserve.config.model import automatic_delay

_CANCELLED = object()  # In the place of an outcome.


class _Entry(NamedTuple):
    data: Any
    since: float


class Batcher:
    def __init__(
        self,
        runner: Runner,
        size: int,
        delay_ms: int | None,
        on_batch: Callable[[int, list[Request]], None],
    ) -> None:
        """`on_batch` gets a batch's size, and the requests that are in it or wait behind it."""
        self._runner = runner
        self._size = size
        self._delay_ms = delay_ms
        self._on_batch = on_batch
        self._changed = threading.Condition()
        self._decoding = 0
        self._waiting: dict[Request, _Entry] = {}  # The oldest first.
        self._outcomes: dict[Request, SimpleQueue[Any]] = {}  # Of those that wait or are running.
        self._last_seconds = 0.0
        self._blocking: Request | None = None  # The next call waits until this one is encoded.

    def __call__(self, requests: Iterable[Request]) -> Answers:
        for request in requests:
            try:
                outcome = self._predict(request)
            except Exception as error:
                outcome = failure(request, error)
            yield request, self._encode(request, outcome)

    def call_the_model(self) -> NoReturn:
        while True:
            inputs = self._next_batch()
            self._on_batch(len(inputs), list(self._outcomes))
            began = time.monotonic()
            for request, outcome in self._runner.predict(inputs):
                self._hand_over(request, outcome)
                del request, outcome  # A wait for the next batch must not keep this one.
            self._last_seconds = time.monotonic() - began
            del inputs

    def _predict(self, request: Request) -> Any:
        outcome: SimpleQueue[Any] = SimpleQueue()
        with self._changed:
            self._decoding += 1
        try:
            entry = _Entry(self._runner.decode(request), time.monotonic())
            with self._changed:
                self._waiting[request], self._outcomes[request] = entry, outcome
            del entry
        finally:
            with self._changed:
                self._decoding -= 1
                self._changed.notify()
        request.when_cancelled(functools.partial(self._leave, request))
        if (result := outcome.get()) is _CANCELLED:
            assert request.cancellation
            raise request.cancellation
        return result

    def _encode(self, request: Request, outcome: Any) -> Reply:
        try:
            return self._runner.reply(request, outcome)
        finally:
            if self._blocking is request:
                with self._changed:
                    self._blocking = None
                    self._changed.notify()

    def _hand_over(self, request: Request, outcome: Any) -> None:
        """Give a request its outcome, and return when the model may be called again."""
        is_safe = type(outcome) is Reply
        if not is_safe:
            # If the copy fails, as for want of memory, the original is encoded while we wait.
            with contextlib.suppress(Exception):
                snapshot = self._runner.snapshot(request, outcome)
                outcome, is_safe = snapshot.value, snapshot.is_complete
        with self._changed:
            if not is_safe and request in self._outcomes:
                self._blocking = request
            self._answer(request, outcome)
            while self._blocking:
                self._changed.wait()

    def _answer(self, request: Request, outcome: Any) -> None:
        with self._changed:
            if waiting := self._outcomes.pop(request, None):
                waiting.put(outcome)

    def _leave(self, request: Request) -> None:
        """The last request of a running call stays, so that the pool sees if that call is stuck."""
        with self._changed:
            is_running = self._waiting.pop(request, None) is None
            is_last = is_running and len(self._outcomes) - len(self._waiting) == 1
            if not is_last:
                self._answer(request, _CANCELLED)

    def _next_batch(self) -> dict[Request, Any]:
        with self._changed:
            free_since = time.monotonic()
            while not (batch := self._ready()) or (left := self._time_left(batch, free_since)) > 0:
                self._changed.wait(left if batch else None)
            return {request: self._waiting.pop(request).data for request in batch}

    def _ready(self) -> list[Request]:
        """A session's request runs alone, so that `context.session` has one meaning."""
        if (oldest := next(iter(self._waiting), None)) and oldest.session_id:
            return [oldest]
        return [request for request in self._waiting if not request.session_id][: self._size]

    def _time_left(self, batch: list[Request], free_since: float) -> float:
        if len(batch) == self._size or batch[0].session_id:
            return 0
        if self._delay_ms is not None:
            delay = self._delay_ms / 1000
        elif self._decoding:
            delay = automatic_delay(self._last_seconds)
        else:
            return 0
        return max(self._waiting[batch[0]].since, free_since) + delay - time.monotonic()
