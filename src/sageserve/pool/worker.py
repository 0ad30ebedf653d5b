"""What a pool knows of one worker."""

import enum
import signal
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Protocol

from sageserve.errors import ModelError, OutOfResources, SageserveError
from sageserve.pool.queue import Job

# After this long on one request, a worker gives up the requests that wait in its inbox.
SLOW_SECONDS = 0.05


class State(enum.Enum):
    """A worker only moves down this list. It goes straight to ENDED if its process dies."""

    WAITING = enum.auto()  # Its first load failed. It is forked again once another has loaded.
    LOADING = enum.auto()  # From its fork, until it reports that the model is loaded.
    READY = enum.auto()  # It takes requests.
    DRAINING = enum.auto()  # It finishes what it has begun, and is then replaced.
    STOPPING = enum.auto()  # From a failure or a dismissal, until its process is gone.
    ENDED = enum.auto()


@dataclass(slots=True)
class Frame:
    """See `wire.FRAME`."""

    kind: int
    number: int
    status: int
    began: float
    sent: float
    lines: bytes
    body: bytes


class Process(Protocol):
    """A worker's process, and the pool's end of its channel."""

    pid: int | None

    def send(self, jobs: list[Job]) -> None:
        """Put these in the inbox, as one message."""

    def take_back(self) -> Container[int]:
        """Empty the inbox, and return the numbers of the messages that were in it."""

    def order(self, order: int, number: int) -> None: ...

    def poll(self) -> None:
        """Deliver the frames that have arrived."""

    def kill(self, show_stack: bool) -> None: ...


OnFrame = Callable[[Frame], None]
OnExit = Callable[[int | None, str], None]  # The exit code, None if the fork failed, and in words.
Fork = Callable[[int | None, OnFrame, OnExit], Process]  # Starts a process on a card.


class Worker:
    process: Process  # From LOADING on.

    def __init__(self, index: int, gpu: int | None, now: float) -> None:
        self.index = index  # A replacement has the same.
        self.gpu = gpu
        self.state = State.WAITING
        self.since = now  # Its last progress: a new state, a frame, or work after none.
        self.busy_since = now  # The start of what it runs. A stream's chunks do not move this.
        self.held: dict[int, Job] = {}  # What it runs, and then what lies in its inbox.
        self.paused: set[int] = set()  # Streams that wait for their readers.
        self.taken_back_at = now
        self.ignored_seconds = 0.0  # How long it has held requests without beginning any.
        self.size_at_load = 0
        self.warmup_file: str | None = None  # The last one that it has begun.
        self.has_loaded = self.has_answered = False
        self.is_dismissed = False  # Its end is no failure, and it is not replaced.
        self.failure: SageserveError | None = None  # Why it ends, if more is known than its exit.

    @property
    def is_loaded(self) -> bool:
        return self.state is State.READY or self.state is State.DRAINING

    @property
    def is_idle(self) -> bool:
        return self.state is State.READY and not self.held

    @property
    def running(self) -> Job:
        return next(iter(self.held.values()))

    @property
    def has_backlog(self) -> bool:
        """Whether it holds more than the message that it runs."""
        held = self.held
        return bool(held) and self.running.message != next(reversed(held.values())).message

    def load_failure(self, code: int | None, fate: str) -> SageserveError:
        """Why it has ended before it had loaded."""
        kind = OutOfResources if code in (None, -signal.SIGKILL) else ModelError
        error = self.failure or kind(f"Its worker {fate}.")
        if self.warmup_file:
            error.args = (f"The warm-up request {self.warmup_file} failed. {error}",)
        return error

    def is_slow(self, now: float) -> bool:
        return bool(self.held) and now - self.busy_since > SLOW_SECONDS
