"""The worker's life once its model is loaded: take a message, run it, send each reply."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol

from sageserve import wire
from sageserve.errors import SageserveError
from sageserve.handler import cuda
from sageserve.handler.batching import Runner
from sageserve.handler.context import BYTES, Headers, Reply, Request
from sageserve.handler.failures import failure, log_failure
from sageserve.worker.channel import read_file
from sageserve.worker.headers import head_of
from sageserve.worker.intermediate import read_chunks

Message = tuple[list[wire.Request], list[int]]


class CallerGone(SageserveError):
    """Stops a script that goes on sending intermediate responses to nobody."""

    status = 499


class Outlet(Protocol):
    """Where replies go: the worker's channel, or nowhere during the warm-up."""

    lock: Any

    def send(self, kind: int, number: int, began: float, *reply: Any) -> None: ...

    def report(self, event: str, **facts: Any) -> None: ...

    def next_order(self, wait: bool) -> tuple[int, int] | None: ...


class Invocation(Request):
    """A request, with the state of its reply."""

    is_streaming = is_paused = False
    is_over = False  # Nothing more can reach its caller.

    def __init__(self, request: wire.Request) -> None:
        self.number, self.id, self.query, self._pairs, body = request
        self.body, self.has_file = body or b"", body is None
        self.content_type = self.accept = None
        for name, value in self._pairs:
            if (name := name.lower()) == b"content-type":
                self.content_type = value.decode(errors="replace")
            elif name == b"accept":
                self.accept = value.decode(errors="replace")
        super().reset_reply()

    @functools.cached_property
    def _request_header(self) -> Headers:  # type: ignore[override]
        """Few hooks ask for them."""
        return Headers((name.decode(), text.decode(errors="replace")) for name, text in self._pairs)

    def reset_reply(self) -> None:
        super().reset_reply()
        self.is_over |= self.is_streaming  # Running it again would repeat the chunks sent.


class Loop:
    def __init__(self, channel: Outlet, limit: int, context: Any, samples: list[Any]) -> None:
        """`limit` is for each reply or chunk, and `samples` fills with the script's metrics."""
        self._channel = channel
        self._limit = limit
        self._samples = samples
        self._running: dict[int, Invocation] = {}
        self._began = 0.0
        self._messages = itertools.count()
        self._lock = channel.lock
        context.cl_socket = self

    def serve(self, runner: Runner, receive: Callable[[], Message]) -> NoReturn:
        try:
            while True:
                self.run(runner, *receive())
        except cuda.CudaUnusable as error:
            # The rest of a joined batch is run again by another worker, unless it has sent chunks.
            again = [call.number for call in self._running.values() if not call.is_streaming]
            self._channel.report("failed", status=500, message=str(error), details="", again=again)
        raise SystemExit(1)

    def run(self, runner: Runner, requests: list[wire.Request], files: list[int]) -> None:
        """Run one message to its end. `files` has the bodies that are large."""
        self._began = time.monotonic()
        self._running = {request[0]: Invocation(request) for request in requests}
        if next(self._messages) % 64 == 0:
            self._obey_orders()  # Or those for requests that never streamed would pile up.
        call: Any
        for call, reply in runner(self._with_bodies(files) if files else [*self._running.values()]):
            self._deliver(call, reply)
            if reply.status != 200 and not call.cuda_damage:
                call.cuda_damage = cuda.damage_from(None)
            if call.cuda_damage:
                raise cuda.CudaUnusable(call.cuda_damage)

    def _with_bodies(self, files: list[int]) -> Iterator[Invocation]:
        for call in list(self._running.values()):
            try:
                if call.has_file:
                    call.body = read_file(files.pop(0))
            except (OSError, MemoryError) as error:
                self._deliver(call, failure(call, error))
            else:
                yield call

    def _deliver(self, call: Invocation, reply: Reply) -> None:
        body = reply.body
        try:
            if not isinstance(body, BYTES):
                with contextlib.closing(body):  # type: ignore[type-var]
                    is_whole = all(self._send_chunk(call, reply, chunk) for chunk in body)
            elif call.is_streaming:
                is_whole = reply.status < 400 and self._send_chunk(call, reply, body)
            else:
                if reply.status == 200 or len(body) > wire.LARGE:  # An error needs to be read.
                    self._check_size(body)
                self._finish(call, wire.REPLY, *head_of(reply), body)
                return
        except Exception as error:
            if not call.is_streaming:
                call.reset_reply()
                self._deliver(call, failure(call, error))
                return
            log_failure(call, error)
            is_whole = False
        self._finish(call, wire.END if is_whole else wire.BREAK)

    def _finish(self, call: Invocation, kind: int, *reply: Any) -> None:
        with self._lock:
            report_metrics(self._channel, self._samples)
            del self._running[call.number]
            self._channel.send(kind, call.number, self._began, *reply)

    def _send_chunk(self, call: Invocation, reply: Reply, chunk: bytes | bytearray) -> bool:
        """False if the caller is gone. An empty chunk only tells the pool of progress."""
        self._check_size(chunk)
        with self._lock:
            self._obey_orders(call)
            if call.is_over:
                return False
            head = (0, b"") if call.is_streaming else head_of(reply)
            call.is_streaming = True
            self._channel.send(wire.CHUNK, call.number, self._began, *head, chunk)
        return True

    def _obey_orders(self, sender: Invocation | None = None) -> None:
        """Take in what the pool has said, and wait while `sender` is paused."""
        while order := self._channel.next_order(wait=bool(sender and sender.is_paused)):
            if call := self._running.get(order[1]):
                call.is_paused = order[0] == wire.PAUSE
                call.is_over |= order[0] == wire.CANCEL

    def sendall(self, frame: bytes | bytearray) -> None:
        """Stands in for the socket that `send_intermediate_predict_response` writes to."""
        with self._lock:
            calls = {call.id: call for call in self._running.values()}
            chunks = [(calls[id], chunk) for id, chunk in read_chunks(frame)]
            sent = [self._send_chunk(call, call.reply(b""), chunk) for call, chunk in chunks]
        if sent and not any(sent):
            raise CallerGone("The caller has hung up.")

    def _check_size(self, body: bytes | bytearray) -> None:
        if len(body) > self._limit:
            raise SageserveError(
                f"The reply is {len(body)} bytes, over the limit of {self._limit}. "
                "Send less, or raise TS_MAX_RESPONSE_SIZE."
            )


def report_metrics(channel: Outlet, samples: list[Any]) -> None:
    if samples:
        channel.report("metrics", samples=samples)
        samples.clear()
