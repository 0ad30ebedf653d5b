"""The worker's life once its model is loaded: take a batch, run it, deliver each reply."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from sageserve import wire
from sageserve.errors import SageserveError
from sageserve.handler.batching import Runner
from sageserve.handler.context import Headers, Reply, Request
from sageserve.handler.failures import failure, log_failure
from sageserve.worker import otf
from sageserve.worker.direct import DirectReply, pack_head

# A batch that has run this long restarts the timeout at its next reply or chunk.
_PROGRESS_SECONDS = 0.05


class CallerGone(SageserveError):
    """Stops a script that goes on sending intermediate responses to nobody."""

    status = 499


class Job(Request):
    """A request, with its place on the board and the state of its reply."""

    packed: bytes | None = None  # A small reply, which waits for the end of the batch.
    stream: DirectReply | None = None
    broken = False  # Its stream has ended early, so nothing more can reach the caller.

    def __init__(self, row: int, ticket: int, request: wire.Request) -> None:
        id, self.query, pairs, body = request
        self.row = row
        self.ticket = ticket
        self.body_path = body if isinstance(body, str) else None
        headers = {name.decode(): value.decode(errors="replace") for name, value in pairs}
        folded = {name.lower(): value for name, value in headers.items()}
        content = b"" if isinstance(body, str) else body
        super().__init__(
            id, Headers(headers), content, folded.get("content-type"), folded.get("accept")
        )

    def reset_reply(self) -> None:
        super().reset_reply()
        if self.stream:  # Running it again would repeat the chunks that the caller has.
            self.break_stream()

    def break_stream(self) -> None:
        self.broken = True
        if self.stream:
            self.stream.close()


class Loop:
    def __init__(self, spec: wire.WorkerSpec, engine: otf.Engine, context: Any) -> None:
        self._spec = spec
        self._engine = engine
        with open(spec.board, "r+b") as board:
            self._board = wire.Board(board.fileno())
        self._cells = self._board.cells
        self._pid = os.getpid()
        self._jobs: list[Job] = []
        self._last_envelope = b""  # TorchServe's id for it.
        self._last_progress = 0.0
        context.cl_socket = self

    def serve(self, runner: Runner, after_batch: Callable[[], None]) -> None:
        """Raises EOFError when the JVM hangs up."""
        while True:
            self._serve_batch(runner)
            after_batch()

    def _serve_batch(self, runner: Runner) -> None:
        envelopes = {id: self._open(envelope) for id, envelope in self._engine.read_batch()}
        self._last_envelope = next(reversed(envelopes))
        self._jobs = [job for jobs in envelopes.values() for job in jobs]
        began = self._last_progress = time.monotonic()
        wanted = [jobs[0] for jobs in envelopes.values() if any(map(self._is_wanted, jobs))]
        if wanted:
            self._cells[wanted[0].row + wire.BATCH] = len(wanted)
            self._run(runner)
        self._jobs = []
        seconds = time.monotonic() - began
        self._engine.answer(
            (id, wire.pack((jobs[0].ticket, seconds, [job.packed for job in jobs])))
            for id, jobs in envelopes.items()
        )

    def _open(self, envelope: bytes) -> list[Job]:
        row, ticket, requests = wire.unpack(envelope)
        if abs(self._cells[row + wire.TICKET]) == ticket:  # Or else the row has moved on.
            self._cells[row + wire.TAKEN] = time.monotonic_ns()
            self._cells[row + wire.TAKER] = self._pid
        return [Job(row + n * wire.CELLS, ticket + n, each) for n, each in enumerate(requests)]

    def _is_wanted(self, job: Job) -> bool:
        return self._cells[job.row + wire.TICKET] == job.ticket

    def _run(self, runner: Runner) -> None:
        left = len(self._jobs)
        started = self._started()
        # Requests that merely share an envelope are no batch.
        batches = [started] if self._spec.batch_size > 1 else ([job] for job in started)
        job: Any
        for batch in batches:
            for job, reply in runner(batch):
                self._deliver(job, reply)
                left -= 1
                if left:
                    # The JVM gets it only with the rest, which may be slow, or crash.
                    if job.packed and self._is_wanted(job):
                        self._board.post(job.row, job.packed)
                    self._keep_alive()

    def _started(self) -> Iterator[Job]:
        """The requests that are still wanted when their turn comes."""
        for job in self._jobs:
            if self._claim(job) and (job.body_path is None or self._read_body(job, job.body_path)):
                yield job

    def _claim(self, job: Job) -> bool:
        """Write, then read, as the gateway does to take a request back. So one sees the other."""
        if not self._is_wanted(job):
            return False
        self._cells[job.row + wire.STARTED] = time.monotonic_ns()
        if self._is_wanted(job):
            return True
        self._cells[job.row + wire.STARTED] = 0
        return False

    def _read_body(self, job: Job, path: str) -> bool:
        problem = None
        try:
            with open(path, "rb", buffering=0) as file:
                job.body = file.readall()
        except (OSError, MemoryError) as error:
            problem = error
        if not self._is_wanted(job):
            return False  # Withdrawn meanwhile, so the path may have been another request's.
        if problem:
            self._deliver(job, failure(job, problem))
        return not problem

    def _deliver(self, job: Job, reply: Reply) -> None:
        body = reply.body
        try:
            if not isinstance(body, bytes | bytearray):
                with contextlib.closing(body):  # type: ignore[type-var]
                    self._stream(job, reply, body)
            elif job.stream and reply.status >= 400:
                job.break_stream()
            elif job.stream:
                self._stream(job, reply, iter([body]))
            else:
                if reply.status == 200 or len(body) > wire.LARGE:  # An error needs to be read.
                    self._check_size(body)
                self._answer(job, reply, body)
        except Exception as error:
            if job.stream:
                log_failure(job, error)
                job.break_stream()
            else:
                job.reset_reply()
                self._deliver(job, failure(job, error))

    def _answer(self, job: Job, reply: Reply, body: bytes | bytearray) -> None:
        head = pack_head(job.ticket, reply)
        if len(body) > wire.LARGE:
            self._send_whole(head, body)
        else:
            job.packed = head + body

    def _stream(self, job: Job, reply: Reply, chunks: Iterator[bytes | bytearray]) -> None:
        for chunk in chunks:
            if not self._send_chunk(job, reply, chunk):
                return
        assert job.stream  # A stream has at least one chunk, though it may be empty.
        with contextlib.closing(job.stream), contextlib.suppress(ConnectionError):
            job.stream.end()

    def _send_chunk(self, job: Job, reply: Reply, chunk: bytes | bytearray) -> bool:
        """False if the caller is gone."""
        self._check_size(chunk)
        self._keep_alive()
        if job.broken or not self._is_wanted(job):
            job.break_stream()
            return False
        try:
            if not job.stream:
                head = pack_head(job.ticket, reply, wire.CHUNKED)
                job.stream = DirectReply(self._spec.reply_socket, head, self._keep_alive)
            job.stream.send(chunk)
        except ConnectionError:
            job.break_stream()
        return not job.broken

    def sendall(self, frame: bytes | bytearray) -> None:
        """Stands in for the socket that `send_intermediate_predict_response` writes to."""
        jobs = {job.id: job for job in self._jobs}
        chunks = [(jobs[chunk.request_id], chunk.body) for chunk in otf.read_chunks(frame)]
        delivered = [self._send_chunk(job, job.reply(b""), body) for job, body in chunks]
        if delivered and not any(delivered):
            raise CallerGone("The caller has hung up.")

    def _send_whole(self, head: bytes, body: bytes | bytearray) -> None:
        with contextlib.suppress(ConnectionError):
            direct = DirectReply(self._spec.reply_socket, head, self._keep_alive)
            with contextlib.closing(direct):
                direct.send(body)
                direct.end()

    def _check_size(self, body: bytes | bytearray) -> None:
        limit = self._spec.max_response_size
        if len(body) > limit:
            raise SageserveError(
                f"The reply is {len(body)} bytes, over the limit of {limit}. "
                "Send less, or raise TS_MAX_RESPONSE_SIZE."
            )

    def _keep_alive(self) -> None:
        now = time.monotonic()
        if now - self._last_progress > _PROGRESS_SECONDS:
            self._last_progress = now
            self._engine.keep_alive(self._last_envelope)
