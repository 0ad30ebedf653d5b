"""What a pool knows of one worker."""

import enum
import signal
from collections.abc import Callable, Container, Iterable
from typing import Protocol

from sageserve.errors import ModelError, OutOfResources, SageserveError
from sageserve.protocol.frames import Control, Frame
from sageserve.protocol.messages import Report
from sageserve.server.pool.queue import Job
from sageserve.server.pool.sessions import Session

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


class Process(Protocol):
    """A worker's process, and the pool's end of its channel."""

    pid: int | None

    def send(self, jobs: list[Job]) -> None:
        """Put these in the inbox, as one message."""

    def take_back(self) -> Container[int]:
        """Empty the inbox, and return the numbers of the messages that were in it."""

    def send_control(self, order: Control, number: int, data: bytes = b"") -> None: ...

    def poll(self) -> None:
        """Deliver the frames that have arrived."""

    def stop(self) -> None:
        """Ask it to exit, and kill it if that takes too long."""

    def kill(self, show_stack: bool) -> None: ...


OnMessage = Callable[[Frame | Report], None]
OnExit = Callable[[int | None, str], None]  # The exit code, None if the fork failed, and in words.
Fork = Callable[[int | None, OnMessage, OnExit], Process]  # Starts a process on a card.


class Worker:
    process: Process  # From LOADING on.

    def __init__(self, index: int, gpu: int | None, now: float) -> None:
        self.index = index  # A replacement has the same.
        self.gpu = gpu
        self.state = State.WAITING
        self.since = now  # Its last progress: a new state, a frame, or work after none.
        self.busy_since = now  # The start of what it runs. A stream's chunks do not move this.
        self.held: dict[int, Job] = {}  # What it runs, and then what lies in its inbox.
        self.sessions: set[Session] = set()
        self.supports_cancel = False  # It reads orders at any time, so a request can be cancelled.
        self.timed_out: dict[int, float] = {}  # When, for such requests that it still holds.
        self.taken_back_at = self.scanned_at = self.retired_at = now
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
    def can_keep_state(self) -> bool:
        return self.state in (State.WAITING, State.LOADING, State.READY)

    @property
    def running(self) -> Job:
        return next(iter(self.held.values()))

    @property
    def has_backlog(self) -> bool:
        """Whether it holds more than the message that it runs."""
        held = self.held
        return bool(held) and self.running.message != next(reversed(held.values())).message

    def choose(self, waiting: Iterable[Job], count: int, is_concurrent: bool) -> list[Job]:
        """The first of these requests that it may be given now.

        It gets a session's requests one at a time, since taking back can reorder.
        Without concurrency, a WebSocket needs all of a worker.
        """
        jobs = list(self.held.values())
        held, busy = len(jobs), {job.session for job in jobs}
        for job in waiting:
            is_shared = bool(jobs) and not is_concurrent
            if len(jobs) - held >= count or (is_shared and jobs[0].is_websocket):
                break
            is_blocked = job.session and job.session in busy
            if not (is_blocked or (is_shared and job.is_websocket)):
                jobs.append(job)
        return jobs[held:]

    def send_control(self, order: Control, job: Job, now: float, data: bytes = b"") -> None:
        """Speak to a request that it holds."""
        if job.number not in self.held:
            return
        had_waited = job.waits_for_caller
        if order in (Control.TEXT, Control.BYTES, Control.NO_MORE):
            job.is_listening = False
        else:  # A cancellation ends a pause, too.
            job.is_paused = order == Control.PAUSE
        if had_waited:  # A wait for the caller is not the hook's time.
            job.since = self.since = now
        self.process.send_control(order, job.number, data)

    def load_failure(self, code: int | None, exit_reason: str) -> SageserveError:
        """Why it has ended before it had loaded."""
        kind = OutOfResources if code in (None, -signal.SIGKILL) else ModelError
        error = self.failure or kind(f"Its worker {exit_reason}.")
        if self.warmup_file:
            error.args = (f"The warm-up request {self.warmup_file} failed. {error}",)
        return error

    def is_slow(self, now: float) -> bool:
        return bool(self.held) and now - self.busy_since > SLOW_SECONDS
