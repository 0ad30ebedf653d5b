"""Admitted requests, and the queue in which they wait for a worker."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, Protocol, cast

from sageserve.errors import SageserveError
from sageserve.protocol import frames
from sageserve.protocol.frames import Control


class Caller(Protocol):
    """A request as the gateway's `Exchange` offers it. Only its first answer counts."""

    id: str
    arrived: float
    is_websocket: bool

    @property
    def file(self) -> int | None:
        """The descriptor of a large body's memory file."""

    @property
    def size(self) -> int:
        """The bytes of the body."""

    @property
    def log_fields(self) -> dict[str, Any]: ...

    def for_worker(self, number: int, session: str | None) -> frames.Request: ...

    def call_on_hangup(self, callback: Callable[[], None]) -> None: ...

    def call_on_backpressure(self, callback: Callable[[bool], None]) -> None: ...

    def respond(self, status: int, lines: bytes, body: bytes) -> None: ...

    def begin_stream(self, status: int, lines: bytes) -> None: ...

    def send_chunk(self, chunk: bytes) -> None: ...

    def end_stream(self) -> None: ...

    def fail(self, error: SageserveError) -> None: ...


class DuplexCaller(Caller, Protocol):
    """A WebSocket, which `begin_stream` accepts."""

    def next_message(self, listener: Callable[[str | bytes | None], None]) -> None: ...

    def send_message(self, data: bytes, is_text: bool) -> None: ...


class Job:
    """An admitted request. Its defaults are class attributes, which cost a request nothing."""

    message = 0  # The number of the inbox message that last carried the job, or 0 if none has.
    message_size = 0  # How many requests that message has. Only the first of them records this.
    progress_at = 0.0  # The job's last progress with a worker, from which its timeout counts.
    is_due = False  # The job has waited long enough for a batch to fill.
    is_retry = False  # The job had begun in a fused batch that broke its worker or timed out.
    _retried_at = 0.0
    is_websocket = False
    is_stream = False  # The reply has begun, and comes in pieces. An open WebSocket is a stream.
    has_sent_chunk = False
    is_paused = False  # The worker waits for the caller to read.
    awaits_message = False  # The worker waits for a WebSocket's caller to write.
    sequences = 0  # How many sequences of tokens are being generated for the job.

    def __init__(self, number: int, caller: Caller, session_id: str | None = None) -> None:
        self.number = number  # In order of arrival.
        self.caller = caller
        self.session_id = session_id
        if caller.is_websocket:
            self.is_websocket = self.is_due = True

    @property
    def runs_alone(self) -> bool:
        """Whether the job must be kept out of every batch."""
        return self.is_retry or self.is_websocket or self.session_id is not None

    @property
    def queued_at(self) -> float:
        """When the job's wait for a worker began. A run that has failed was no such wait."""
        return self._retried_at if self.is_retry else self.caller.arrived

    @property
    def waits_for_caller(self) -> bool:
        return self.is_paused or self.awaits_message

    def set_sequences(self, sequences: int) -> None:
        self.sequences = sequences

    def mark_due(self) -> None:
        self.is_due = True

    def mark_retry(self, now: float) -> None:
        self.is_retry, self._retried_at = True, now

    def mark_progress(self, now: float) -> None:
        self.progress_at = now

    def mark_sent(self, message: list["Job"], now: float) -> None:
        """Record that the job goes to a worker in one inbox message with these jobs."""
        self.message, self.progress_at = message[0].number, now
        self.message_size = len(message) if message[0] is self else 0

    def mark_control(self, control: Control) -> None:
        """Record which wait for the caller a control message to the worker begins or ends."""
        if control in (Control.TEXT, Control.BYTES, Control.NO_MORE):
            self.awaits_message = False
        else:  # A cancellation ends a pause, too.
            self.is_paused = control == Control.PAUSE

    def begin_stream(self, status: int, lines: bytes) -> None:
        self.is_stream = True
        self.caller.begin_stream(status, lines)

    def send_chunk(self, chunk: bytes) -> None:
        self.has_sent_chunk = True
        self.caller.send_chunk(chunk)

    def send_message(self, data: bytes, is_text: bool) -> None:
        cast(DuplexCaller, self.caller).send_message(data, is_text)

    def next_message(self, listener: Callable[[str | bytes | None], None]) -> None:
        """Ask a WebSocket's caller for one message. The listener gets None if no more will come."""
        self.awaits_message = True
        cast(DuplexCaller, self.caller).next_message(listener)


class Queue(OrderedDict[int, Job]):
    """Jobs by number, the oldest first."""

    @property
    def oldest(self) -> Job:
        return next(iter(self.values()))

    def take(self, count: int) -> list[Job]:
        """Remove and return up to `count` of the oldest jobs."""
        return [self.popitem(last=False)[1] for _ in range(min(count, len(self)))]

    def put_back(self, jobs: list[Job]) -> None:
        """Queue jobs again in their order of arrival. They do not wait for a batch twice."""
        jobs, newest = list(jobs), max(job.number for job in jobs)
        while self and self.oldest.number < newest:
            jobs += self.take(1)
        for job in sorted(jobs, key=lambda job: job.number, reverse=True):
            job.mark_due()
            self[job.number] = job
            self.move_to_end(job.number, last=False)


def count_batch(jobs: Iterable[Job], max_bytes: int) -> int:
    """Count the leading jobs that can share a message of so many bytes. The first always can."""
    count = size = 0
    for job in jobs:
        size += job.caller.size
        if job.runs_alone or size > max_bytes:
            return count or 1
        count += 1
    return count


def as_messages(jobs: list[Job], is_fused: bool) -> list[list[Job]]:
    """Group jobs into inbox messages: one for each job, or one for a whole fused batch.

    A fused batch is split around jobs that run alone, and where a message can carry no more files.
    """
    if not is_fused:
        return [[job] for job in jobs]
    messages: list[list[Job]] = []
    room = 0  # How many more files the last message can carry. At 0, it takes no further job.
    for job in jobs:
        runs_alone = job.runs_alone
        if runs_alone or not room:
            messages.append([])
            room = frames.MAX_FILES
        messages[-1].append(job)
        if runs_alone:
            room = 0
        elif job.caller.file is not None:
            room -= 1
    return messages
