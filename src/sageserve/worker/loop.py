"""Running one message from the inbox, and sending each reply. Several threads may do so at once."""

import asyncio
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch

from sageserve.backends import cuda
from sageserve.backends.executor import Answers
from sageserve.backends.failures import failure, log_failure
from sageserve.backends.pipeline import Pipeline
from sageserve.backends.replies import to_bytes
from sageserve.backends.request import BYTES, WAIT, ErrorPolicy, Reply, Request
from sageserve.errors import CallerGone, SageserveError
from sageserve.protocol import frames, messages
from sageserve.worker.channel import read_file
from sageserve.worker.headers import head_of
from sageserve.worker.intermediate import read_chunks
from sageserve.worker.invocation import Invocation
from sageserve.worker.orders import Orders, Outlet
from sageserve.worker.websocket import Messages

Run = Callable[[Iterable[Request]], Answers]
Bytes = bytes | bytearray

_UNREAD = (
    "Its caller has left over {} bytes unread, and to wait would hold up other requests. "
    "Yield the pieces instead of sending them, or raise TS_MAX_RESPONSE_SIZE."
)


class Loop:
    def __init__(
        self,
        channel: Outlet,
        limit: int,
        context: Any,
        samples: list[Any],
        error_policy: ErrorPolicy,
    ) -> None:
        """`limit` is for each reply or chunk, and `samples` fills with the script's metrics."""
        self.orders = Orders(channel)
        self.on_end: Callable[[Invocation], None] | None = None
        self.is_concurrent = False
        self._channel = channel
        self._limit = limit
        self._samples = samples
        self._error_policy = error_policy
        self._running = self.orders.running
        self._messages = itertools.count()
        self._lock = channel.lock
        context.cl_socket = self

    def run(self, run: Run, requests: list[frames.Request], files: list[int]) -> None:
        """Run one message to its end. `files` has the bodies that are large."""
        began = time.monotonic()
        calls = [self._admit(request, began) for request in requests]
        if next(self._messages) % 64 == 0:
            self.orders.catch_up()  # Or those for requests that never streamed would pile up.
        call: Any
        for call, reply in run(self._with_bodies(calls, files) if files else calls):
            self._deliver(call, reply)
            if reply.status != 200 and not call.cuda_damage:
                call.cuda_damage = cuda.damage_from(None)
            if call.cuda_damage:
                raise cuda.CudaUnusable(call.cuda_damage)

    def converse(self, pipeline: Pipeline, request: frames.Request) -> None:
        """Serve a WebSocket to its end."""
        call = self._admit(request, time.monotonic())
        ask = functools.partial(self._channel.send, frames.RECEIVE, call.number, call.began)
        call.error_policy = replace(call.error_policy, hooks={WAIT: "stream_fn"})
        call.messages, call.is_streaming = Messages(ask), True
        self._channel.send(frames.CHUNK, call.number, call.began, 101)
        try:
            outgoing: Any = pipeline.converse(call, call.messages)
            with contextlib.closing(outgoing):
                all(self._say(call, message) for message in outgoing)
        except Exception as error:
            reason = log_failure(call, error)[1]
            self._finish(call, frames.BREAK, 0, b"", reason.encode(errors="replace"))
        else:
            self._finish(call, frames.END)
        finally:
            call.messages.put(None)  # The hook may have left a task or a thread that reads them.
        if call.cuda_damage:
            raise cuda.CudaUnusable(call.cuda_damage)

    def _admit(self, request: frames.Request, began: float) -> Invocation:
        call = self._running[request[0]] = Invocation(request, began)
        call.error_policy = self._error_policy
        if call.session_id:
            call.session = self.orders.sessions.setdefault(call.session_id, {})
        return call

    def _with_bodies(self, calls: list[Invocation], files: list[int]) -> Iterator[Invocation]:
        for call in calls:
            try:
                if call.has_file:
                    call.body = read_file(files.pop(0), and_empty=len(calls) == 1)
            except (OSError, MemoryError) as error:
                self._deliver(call, failure(call, error))
            else:
                yield call

    def _deliver(self, call: Invocation, reply: Reply) -> None:
        body, step = reply.body, call.begin(WAIT)
        try:
            if not isinstance(body, BYTES):
                with contextlib.closing(body):  # type: ignore[type-var]
                    chunks = _timed(body, call, step)
                    is_whole = all(self._send_chunk(call, reply, chunk) for chunk in chunks)
            elif call.is_streaming:
                is_whole = reply.status < 400 and self._send_chunk(call, reply, body)
            else:
                if (
                    reply.status == 200 or len(body) > frames.INLINE_LIMIT
                ):  # An error needs to be read.
                    self._check_size(body)
                self._finish(call, frames.REPLY, *head_of(reply), body)
                return
        except Exception as error:
            if not call.is_streaming:
                call.reset_reply()
                self._deliver(call, failure(call, error))
                return
            if not isinstance(error, CallerGone):
                log_failure(call, error)
            is_whole = False
        self._finish(call, frames.END if is_whole else frames.BREAK)

    def _finish(
        self, call: Invocation, kind: int, status: int = 0, lines: bytes = b"", body: Bytes = b""
    ) -> None:
        with self._lock:
            if self.on_end:
                self.on_end(call)
            report_metrics(self._channel, self._samples)
            del self._running[call.number]
            call.on_cancel = ()  # They refer back to it.
            call.body = b""  # The context points at it until this thread's next request.
            may_hold = call.is_followed and not self.is_concurrent
            send = self._channel.send
            send(kind, call.number, call.began, status, lines, body, call.seconds, may_hold)

    def _send_chunk(
        self,
        call: Invocation,
        reply: Reply | None,
        chunk: Bytes,
        kind: int = frames.CHUNK,
        may_wait: bool = True,
    ) -> bool:
        """False if the caller is gone. An empty chunk only tells the pool of progress."""
        self._check_size(chunk)
        with self._lock:
            self.orders.catch_up(call if may_wait else None)
            call.unread = call.unread + len(chunk) if call.is_paused else 0
            if call.unread > self._limit and not call.is_over:
                call.is_over = True
                log_failure(call, SageserveError(_UNREAD.format(self._limit)))
            if call.is_over:
                return False
            head = head_of(reply) if reply and not call.is_streaming else (0, b"")
            call.is_streaming = True
            self._channel.send(kind, call.number, call.began, *head, chunk)
        return True

    def _say(self, call: Invocation, message: Any) -> bool:
        is_binary = isinstance(message, bytes | bytearray | memoryview | torch.Tensor)
        report_metrics(self._channel, self._samples)  # A connection may last half an hour.
        kind = frames.SEND_BYTES if is_binary else frames.SEND_TEXT
        return self._send_chunk(call, None, to_bytes(message), kind)

    def sendall(self, frame: Bytes) -> None:
        """Stands in for the socket that `send_intermediate_predict_response` writes to."""
        pieces = read_chunks(frame)
        may_wait = not (self.is_concurrent and _is_every_requests_thread())
        with self._lock:
            calls = {call.id: call for call in list(self._running.values())}
            # A request that was cancelled leaves its batch, and the others go on.
            chunks = [(calls[id], chunk) for id, chunk in pieces if id in calls]
            if any(call.is_websocket for call, _ in chunks):
                raise SageserveError(
                    "stream_fn cannot send intermediate responses. Yield each message."
                )
            sent = [
                self._send_chunk(call, call.reply(b""), chunk, may_wait=may_wait)
                for call, chunk in chunks
            ]
        if pieces and not any(sent):
            raise CallerGone("The caller has hung up.")

    def _check_size(self, body: Bytes) -> None:
        if len(body) > self._limit:
            raise SageserveError(
                f"The reply is {len(body)} bytes, over the limit of {self._limit}. "
                "Send less, or raise TS_MAX_RESPONSE_SIZE."
            )


def _is_every_requests_thread() -> bool:
    """Under concurrency, those are the event loop's and the one that calls the model."""
    return (
        bool(asyncio._get_running_loop()) or threading.current_thread() is threading.main_thread()
    )


def _timed(chunks: Iterator[Bytes], call: Invocation, step: int) -> Iterator[Bytes]:
    """Making a chunk is the hook's time. Waiting for the caller is not."""
    call.begin(step)
    for chunk in chunks:
        call.begin(WAIT)
        yield chunk
        call.begin(step)
    call.begin(WAIT)


def report_metrics(channel: Outlet, samples: list[Any]) -> None:
    if samples:
        with channel.lock:
            channel.report(messages.Samples(taken := samples[:]))
            del samples[: len(taken)]  # Other threads may have added more.
