"""A worker's life once its model is loaded: take requests, run them, and send their replies.

A worker has a number of slots, and each is a thread that reads the inbox and runs what it finds.
With one slot, that is the main thread.

TorchServe's own worker is not used, since it wastes most of a small request's time, and hides the
cause of a failed load.
"""

import asyncio
import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NoReturn

import torch

from sageserve.backends import cuda
from sageserve.backends.executor import Executor
from sageserve.backends.failures import error_reply, log_failure
from sageserve.backends.loader import LoadedModel
from sageserve.backends.replies import to_bytes, to_chunks
from sageserve.backends.request import WAIT, ErrorPolicy, Reply, Request
from sageserve.backends.thread_state import ThreadState
from sageserve.errors import CallerGone, SageserveError, TimedOut
from sageserve.protocol import frames, messages
from sageserve.protocol.frames import Control
from sageserve.protocol.spec import WorkerSpec
from sageserve.worker import setup
from sageserve.worker.batcher import Batcher
from sageserve.worker.channel import LocalEnd, WorkerEnd
from sageserve.worker.diagnostics.profiler import Profiler
from sageserve.worker.diagnostics.slow import SlowRequests
from sageserve.worker.intermediate import read_chunks
from sageserve.worker.invocation import Invocation, encode_head
from sageserve.worker.metrics import Metrics
from sageserve.worker.spawn import forking, shutdown

Bytes = bytes | bytearray
_BYTES = (bytes, bytearray)  # `isinstance` is quicker with a tuple than with a union.
# Control messages are read after this many batches, or those for unstreamed replies would pile up.
_BATCHES_BETWEEN_POLLS = 64
_WAIT_SAMPLE_SECONDS = 0.05


class WorkerLoop:
    """Runs the requests of one loaded model, and carries out the pool's control messages.

    A worker calls `start_threads` and then `serve`. The warm-up and `sageserve.testing` have no
    inbox, and call `run` themselves.
    """

    def __init__(
        self, channel: WorkerEnd | LocalEnd, model: LoadedModel, error_policy: ErrorPolicy
    ) -> None:
        self._channel = channel
        self._backend = model.backend
        self._executor = Executor(model.backend)
        self._metrics: Metrics = model.metrics
        self._error_policy = error_policy
        self._max_reply_size = model.settings.max_response_size
        self._running: dict[int, Invocation] = {}  # By the pool's number.
        self._sessions: dict[str, dict[Any, Any]] = {}
        self._batch_numbers = itertools.count()
        self._pause_changed = threading.Condition(channel.lock)
        # `start_threads` sets these.
        self._is_concurrent = self._has_control_thread = False
        self._batcher: Batcher | None = None
        self._slow_requests: SlowRequests | None = None
        self._profiler: Profiler | None = None
        self._metrics.call_when_full(self._report_samples)
        model.context.cl_socket = self  # See `sendall`.

    # Threads.

    def start_threads(self, spec: WorkerSpec, profiler: Profiler | None) -> messages.Capabilities:
        """Start every thread that the worker needs, and return what it can do with them.

        They all start now, so that a limit on threads fails the load and not some later request.
        """
        capabilities, state = self._backend.capabilities, ThreadState()
        self._is_concurrent, self._profiler = spec.slots > 1, profiler
        if limit_ms := spec.settings.slow_request_ms:
            self._slow_requests = SlowRequests(limit_ms, capabilities.steps)
            self._start("slow", functools.partial(self._slow_requests.watch, self._running), state)
        if capabilities.supports_cancel or self._is_concurrent or spec.settings.sessions:
            self._has_control_thread = True
            self._start("control", self._read_controls, state)
        if self._is_concurrent:
            if spec.batch_size > 1 and not capabilities.shares_steps:
                size = spec.batch_size if capabilities.fuses_batches else 1
                self._batcher = Batcher(self._executor, size, spec.batch_delay, self._report_batch)
            self._start("waits", self._report_waits, state)
            for number in range(spec.slots):
                self._start(f"request-{number}", self._read_inbox, state)
        return replace(capabilities, supports_cancel=self._has_control_thread)

    def serve(self) -> NoReturn:
        """Do the main thread's part until the worker ends."""
        if self._batcher:
            self._until_cuda_fails(self._batcher.call_the_model)
        elif self._is_concurrent:  # An idle main thread still runs a script's signal handlers.
            setup.release_openmp_threads()
            self._until_cuda_fails(threading.Event().wait)
        else:
            self._until_cuda_fails(self._read_inbox)

    def _start(self, name: str, work: Callable[[], object], state: ThreadState) -> None:
        """Start a thread whose end is the worker's end, as the main thread's would be."""
        run = functools.partial(state.run, self._until_cuda_fails, work)
        threading.Thread(target=forking.exit_after, args=[run], name=name, daemon=True).start()

    def _until_cuda_fails(self, work: Callable[[], object]) -> NoReturn:
        """Do the work. If it leaves CUDA unusable, tell the pool and wait to be replaced."""
        try:
            work()
        except cuda.CudaUnusable as error:
            # Another worker runs the rest of a fused batch again, unless it has sent chunks.
            rest = () if self._is_concurrent else self._running.values()
            retry = [request.number for request in rest if not request.is_streaming]
            self._channel.report(messages.Failed(str(error), retry=retry))
            shutdown.wait_for_request()
        raise SystemExit(1)

    def _read_inbox(self) -> NoReturn:
        """Be one slot: run each message that this thread gets from the inbox."""
        assert isinstance(self._channel, WorkerEnd)
        run = self._profiler.around(self.run) if self._profiler else self.run
        while True:
            batch, files = self._channel.receive()
            if batch[0][frames.ROUTE] == frames.WEBSOCKET:
                self._converse(batch[0])
            else:
                run(batch, files)
            del batch  # The wait for the next message must not keep these bodies.

    # Requests.

    def run(self, batch: list[frames.Request], files: list[int]) -> None:
        """Run the requests of one inbox message to their end. `files` holds the large bodies."""
        began = time.monotonic()
        admitted = [self._admit(packed, began) for packed in batch]
        if next(self._batch_numbers) % _BATCHES_BETWEEN_POLLS == 0:
            self.poll_controls()
        requests = self._with_bodies(admitted, files) if files else admitted
        request: Invocation
        for request, reply in (self._batcher or self._executor).run(requests):
            self._deliver(request, reply)
            if reply.status != 200 and not request.sticky_error:
                request.note_sticky_error(cuda.find_sticky_error(None))
            if request.sticky_error:
                raise cuda.CudaUnusable(request.sticky_error)

    def forget_running(self) -> None:
        """Drop the unanswered requests, after `run` has been left by an exception."""
        self._running.clear()

    def _admit(self, packed: frames.Request, began: float) -> Invocation:
        session_id = packed[frames.SESSION_ID]
        session = self._sessions.setdefault(session_id, {}) if session_id else None
        request = Invocation(packed, began, self._error_policy, session, self._channel)
        self._running[request.number] = request
        return request

    def _with_bodies(self, requests: list[Invocation], files: list[int]) -> Iterator[Invocation]:
        """Yield each request once its body is read, and answer those whose body cannot be."""
        for request in requests:
            try:
                if request.has_file:  # A batch's files are kept, since it may be sent again.
                    request.read_body(files.pop(0), truncate=len(requests) == 1)
            except (OSError, MemoryError) as error:
                self._deliver(request, error_reply(request, error))
            else:
                yield request

    def _converse(self, packed: frames.Request) -> None:
        """Serve a WebSocket to its end."""
        assert isinstance(self._channel, WorkerEnd)
        request = self._admit(packed, time.monotonic())
        ask = functools.partial(self._channel.send, frames.RECEIVE, request.number, request.began)
        incoming = request.accept_websocket(ask)
        self._channel.send(frames.CHUNK, request.number, request.began, 101)
        try:
            Request.begin_all([request], WAIT)
            outgoing: Any = self._backend.run_websocket(request, incoming)
            with contextlib.closing(outgoing):
                for message in outgoing:
                    if not self._send_message(request, message):
                        break
        except Exception as error:
            _, reason = log_failure(request, error)
            self._finish(request, frames.BREAK, body=reason.encode(errors="replace"))
        else:
            self._finish(request, frames.END)
        finally:
            incoming.end()  # The hook may have left a task or a thread that reads them.
        if request.sticky_error:
            raise cuda.CudaUnusable(request.sticky_error)

    # Replies.

    def _deliver(self, request: Invocation, reply: Reply) -> None:
        """Send a reply whole or chunk by chunk, and end its request."""
        body, step, reason = reply.body, request.begin(WAIT), ""
        try:
            if not isinstance(body, _BYTES):
                is_whole = self._send_stream(request, reply, body, step)
            elif request.is_streaming:  # The hook has sent intermediate responses before it.
                is_whole = reply.status < 400 and self._send_chunk(request, reply, body)
            else:
                # A small error is sent even over the limit, since it has to be read.
                if reply.status == 200 or len(body) > frames.INLINE_LIMIT:
                    self._check_size(body)
                self._finish(request, frames.REPLY, *encode_head(reply), body, reply.is_followed)
                return
        except Exception as error:
            if not request.is_streaming:
                request.reset_reply()
                self._deliver(request, error_reply(request, error))
                return
            if not isinstance(error, CallerGone):
                _, reason = log_failure(request, error)
            is_whole = False
        kind = frames.END if is_whole else frames.BREAK
        self._finish(request, kind, body=reason.encode(errors="replace"))

    def _send_stream(self, request: Invocation, reply: Reply, body: object, step: int) -> bool:
        """Send a stream's chunks, close it, and return whether its caller has got them all.

        Making a chunk counts towards `step`. Waiting for the caller does not.
        """
        if not isinstance(body, Iterator):
            kind = type(body).__name__
            raise SageserveError(f"The reply's body is a {kind}. Give bytes or an iterator.")
        with contextlib.closing(to_chunks(body)) as chunks:
            request.begin(step)
            for chunk in chunks:
                request.begin(WAIT)
                if not self._send_chunk(request, reply, chunk):
                    return False
                request.begin(step)
            request.begin(WAIT)
        # The head travels with the first chunk, so a stream with none needs an empty one.
        return request.is_streaming or self._send_chunk(request, reply, b"")

    def _send_chunk(
        self,
        request: Invocation,
        reply: Reply | None,
        chunk: Bytes,
        kind: int = frames.CHUNK,
        may_wait: bool = True,
    ) -> bool:
        """Send a chunk, or return False if the caller is gone. An empty one only shows progress."""
        self._check_size(chunk)
        with self._channel.lock:
            self.poll_controls(request if may_wait else None)
            if request.count_unread(len(chunk)) > self._max_reply_size and not request.is_abandoned:
                request.abandon()
                log_failure(request, _left_unread(self._max_reply_size))
            if request.is_abandoned:
                return False
            head = request.begin_stream(reply)
            self._channel.send(kind, request.number, request.began, *head, chunk)
        return True

    def _send_message(self, request: Invocation, message: Any) -> bool:
        """Send a WebSocket message, or return False if the caller is gone."""
        is_binary = isinstance(message, bytes | bytearray | memoryview | torch.Tensor)
        self._report_samples()  # A connection may last half an hour.
        kind = frames.SEND_BYTES if is_binary else frames.SEND_TEXT
        return self._send_chunk(request, None, to_bytes(message), kind)

    def sendall(self, frame: Bytes) -> None:
        """Stand in for the socket that `send_intermediate_predict_response` writes to."""
        pieces = read_chunks(frame)
        may_wait = not (self._is_concurrent and _is_shared_thread())
        with self._channel.lock:
            by_id = {request.id: request for request in list(self._running.values())}
            # A request that was cancelled leaves its batch, and the others go on.
            chunks = [(by_id[id], chunk) for id, chunk in pieces if id in by_id]
            if any(request.is_websocket for request, _ in chunks):
                raise SageserveError(
                    "stream_fn cannot send intermediate responses. Yield each message."
                )
            sent = [
                self._send_chunk(request, request.reply(b""), chunk, may_wait=may_wait)
                for request, chunk in chunks
            ]
        if pieces and not any(sent):
            raise CallerGone("The caller has hung up.")

    def _finish(
        self,
        request: Invocation,
        kind: int,
        status: int = 0,
        lines: bytes = b"",
        body: Bytes = b"",
        is_followed: bool = False,
    ) -> None:
        """Send a request's last frame, and forget the request."""
        channel, number, began = self._channel, request.number, request.began
        with channel.lock:
            if self._slow_requests:
                self._slow_requests.on_end(request)
            self._report_samples()
            if request.usage:
                channel.report(request.usage, may_hold=True)
            del self._running[number]
            request.release()
            may_hold = is_followed and not self._is_concurrent
            channel.send(kind, number, began, status, lines, body, request.seconds, may_hold)

    def _check_size(self, body: Bytes) -> None:
        if len(body) > self._max_reply_size:
            raise SageserveError(
                f"The reply is {len(body)} bytes, over the limit of {self._max_reply_size}. "
                "Send less, or raise TS_MAX_RESPONSE_SIZE."
            )

    def _report_samples(self) -> None:
        if self._metrics.pending:
            with self._channel.lock:
                self._channel.report(messages.Samples(self._metrics.take_pending()))

    def _report_batch(self, size: int) -> None:
        self._channel.report(messages.BatchStarted(size))

    def _report_waits(self) -> NoReturn:
        """Keep telling the pool which requests wait for the model, so that none times out for it.

        Without concurrency they would wait in the pool's queue, where no timeout runs. Sampling
        costs a request nothing, however often it takes turns with others.
        """
        before = time.monotonic()
        while True:
            time.sleep(_WAIT_SAMPLE_SECONDS)
            now, running = time.monotonic(), list(self._running.values())
            if numbers := [each.number for each in running if each.is_waiting]:
                self._channel.report(messages.Waited(numbers, now - before))
            before = now

    # Control messages.

    def poll_controls(self, sender: Invocation | None = None) -> None:
        """Carry out the control messages that have come, and wait while `sender` is paused."""
        if not self._has_control_thread:
            while message := self._channel.next_control(wait=bool(sender and sender.is_paused)):
                self._handle_control(*message)
        elif sender and sender.is_paused:
            with self._pause_changed:  # The wait releases the channel for all other requests.
                self._pause_changed.wait_for(lambda: not sender.is_paused)

    def _read_controls(self) -> NoReturn:
        """Carry out each control message as it comes, so that a running hook can be cancelled."""
        while True:
            if message := self._channel.next_control(wait=True):
                self._handle_control(*message)

    def _handle_control(self, control: Control, number: int, data: bytes) -> None:
        if control == Control.END_SESSION:
            self._sessions.pop(data.decode(), {}).clear()  # The context may still point at it.
        elif not (request := self._running.get(number)):
            return
        elif request.incoming and control == Control.NO_MORE:
            request.incoming.end()
        elif request.incoming and control in (Control.TEXT, Control.BYTES):
            request.incoming.put(data.decode() if control == Control.TEXT else data)
        else:
            with self._pause_changed:
                request.apply(control)
                self._pause_changed.notify_all()
            if control == Control.ABORT:
                request.cancel(TimedOut("Its time was up, so its hook was cancelled."))
            elif control == Control.CANCEL and request.is_streaming and not request.is_websocket:
                request.cancel(CallerGone("The caller has hung up."))


def _is_shared_thread() -> bool:
    """Whether, under concurrency, every request needs this thread: the event loop's or the main."""
    is_main = threading.current_thread() is threading.main_thread()
    return is_main or asyncio._get_running_loop() is not None


def _left_unread(limit: int) -> SageserveError:
    return SageserveError(
        f"Its caller has left over {limit} bytes unread, and to wait would hold up other requests. "
        "Yield the pieces instead of sending them, or raise TS_MAX_RESPONSE_SIZE."
    )
