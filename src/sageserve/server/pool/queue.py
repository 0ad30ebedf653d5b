"""The requests that wait for a worker."""

from collections import OrderedDict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, cast

from sageserve.errors import SageserveError
from sageserve.protocol import frames

if TYPE_CHECKING:
    from sageserve.server.pool.sessions import Session
    from sageserve.server.pool.streams import Stream


class Caller(Protocol):
    """A request as the gateway offers it. Once it is answered, every further answer is ignored."""

    id: str
    arrived: float
    is_websocket: bool
    on_hangup: Callable[[], None] | None
    on_backpressure: Callable[[bool], None] | None

    @property
    def file(self) -> int | None:
        """The descriptor of a large body's memory file."""

    @property
    def log_fields(self) -> dict[str, Any]: ...

    def for_worker(self, number: int, session: str | None) -> frames.Request: ...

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
    """An admitted request."""

    message = 0  # The number of the inbox message that it was last sent in.
    batch = 0  # The size of that message, if this is the first request in it.
    since = 0.0  # Its last progress with a worker.
    session: "Session | None" = None
    stream: "Stream | None" = None
    is_due = False  # It has had its wait for a batch.
    is_retry = False  # Its joined batch broke a worker.
    is_stream = is_websocket = False
    is_paused = False  # It waits for its caller to read.
    is_listening = False  # It waits for its caller to write.

    def __init__(self, number: int, caller: Caller) -> None:
        self.number = number  # In order of arrival.
        self.caller = caller

    @property
    def runs_alone(self) -> bool:
        return self.is_retry or self.is_websocket or self.session is not None

    @property
    def waits_for_caller(self) -> bool:
        return self.is_paused or self.is_listening

    @property
    def websocket(self) -> DuplexCaller:
        return cast(DuplexCaller, self.caller)


class Queue(OrderedDict[int, Job]):
    """Jobs by number, the oldest first."""

    @property
    def oldest(self) -> Job:
        return next(iter(self.values()))

    def take(self, count: int) -> list[Job]:
        return [self.popitem(last=False)[1] for _ in range(min(count, len(self)))]

    def put_back(self, jobs: list[Job]) -> None:
        """Give jobs the places that they had."""
        jobs, newest = list(jobs), max(job.number for job in jobs)
        while self and self.oldest.number < newest:
            jobs += self.take(1)
        for job in sorted(jobs, key=lambda job: job.number, reverse=True):
            job.is_due = True
            self[job.number] = job
            self.move_to_end(job.number, last=False)


def as_messages(jobs: list[Job], fuses_batches: bool) -> list[list[Job]]:
    """A joined batch is one message, unless it has more large bodies than one can carry."""
    messages: list[list[Job]] = []
    files = frames.MAX_FILES
    for job in jobs:
        if (
            not fuses_batches
            or files == frames.MAX_FILES
            or job.runs_alone
            or messages[-1][0].runs_alone
        ):
            messages.append([])
            files = 0
        messages[-1].append(job)
        files += job.caller.file is not None
    return messages
