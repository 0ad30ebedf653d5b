"""What a pool knows of one worker: its state, the requests that it holds, and its deadlines."""

import enum
import signal
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Protocol

from sageserve.config.model import ModelConfig
from sageserve.errors import ModelError, OutOfResources, SageserveError
from sageserve.protocol import messages
from sageserve.protocol.frames import Control, Frame
from sageserve.server.pool import deadlines
from sageserve.server.pool.latency import PREFETCH_SECONDS
from sageserve.server.pool.queue import Job, as_messages
from sageserve.server.pool.timer import Timer

_SCAN_SECONDS = 0.05  # A worker may hold a thousand requests, too many to check at every turn.


class State(enum.Enum):
    """A worker's stage of life. It only moves down this list, and a crash skips to ENDED."""

    WAITING = enum.auto()  # Before the fork. After a failed first load, until another has loaded.
    LOADING = enum.auto()  # From the fork, until the worker reports that the model is loaded.
    READY = enum.auto()  # The worker takes requests.
    DRAINING = enum.auto()  # The worker finishes what it has begun, and is then replaced.
    STOPPING = enum.auto()  # From a failure or a dismissal, until the process is gone.
    ENDED = enum.auto()


class Process(Protocol):
    """A worker's process and the pool's end of its channel, such as `spawner.WorkerProcess`."""

    pid: int | None

    def send(self, jobs: list[Job]) -> None:
        """Put these jobs in the inbox, as one message."""

    def take_back(self) -> Container[int]:
        """Empty the inbox, and return the numbers of the messages that were in it."""

    def send_control(self, control: Control, number: int, data: bytes = b"", /) -> None: ...

    def poll(self) -> None:
        """Deliver the frames that have arrived."""

    def stop(self) -> None:
        """Ask the process to exit, and kill it if that takes too long."""

    def kill(self, show_stack: bool) -> None: ...


OnMessage = Callable[[Frame | messages.Report], None]
OnExit = Callable[[int | None, str], None]  # Gets the code (None if never forked) and the reason.
Fork = Callable[[int | None, OnMessage, OnExit], Process]  # Starts a process on the given GPU.


class Worker:
    """One worker of a pool. Only the pool calls the methods that change it."""

    process: Process  # From LOADING on.

    def __init__(self, index: int, gpu: int | None, config: ModelConfig, clock: Timer) -> None:
        now = clock.now()
        self.index = index  # A replacement has the same index.
        self.gpu = gpu
        self.state = State.WAITING
        self.created_at = now
        self.state_since = now
        self.progress_at = now  # The worker's last sign of life, from which its timeouts count.
        self.idle_since = now  # This time is valid only while `held` is empty.
        self.held: dict[int, Job] = {}  # The running requests, and then those in the inbox.
        self.timed_out: dict[int, float] = {}  # When each held request was given up, by number.
        self.sessions: set[str] = set()  # The ids of the sessions whose state is kept here.
        self.ignored_seconds = 0.0  # How long the worker has held requests without beginning any.
        self.size_at_load = 0
        self.supports_cancel = False  # The worker reads control messages while a request runs.
        self.has_loaded = self.has_answered = False
        self.has_successor = False  # A replacement was started while the worker drained.
        self.is_dismissed = False  # The worker's end is no failure, and it is not replaced.
        self.failure: SageserveError | None = None  # Why the worker ends, beyond its exit code.
        self._has_reported_failure = False
        self._config = config
        self._is_concurrent = config.is_concurrent
        self._clock = clock
        self._busy_since = now  # When the running request began. Its chunks do not move this time.
        self._taken_back_at = self._scanned_at = now
        self._warmup_file: str | None = None  # The warm-up request that was begun last.

    @property
    def pid(self) -> int | None:
        return self.process.pid if hasattr(self, "process") else None

    @property
    def is_loaded(self) -> bool:
        return self.state is State.READY or self.state is State.DRAINING

    @property
    def is_idle(self) -> bool:
        return self.state is State.READY and not self.held

    @property
    def can_exit_cleanly(self) -> bool:
        """Whether the worker's load is over, even by a failure, so that it can run exit hooks."""
        return self.has_loaded or self._has_reported_failure

    @property
    def can_keep_sessions(self) -> bool:
        return self.state in (State.WAITING, State.LOADING, State.READY)

    @property
    def _running(self) -> Job:
        return next(iter(self.held.values()))

    # The worker's life.

    def enter(self, state: State) -> None:
        """Move to a state, or begin the present one anew. Either counts as progress."""
        self.state = state
        self.state_since = self.progress_at = self._clock.now()

    def launch(self, fork: Fork, on_message: OnMessage, on_exit: OnExit) -> None:
        """Start the process. Raises OSError if it cannot be forked."""
        self.enter(State.LOADING)
        self.process = fork(self.gpu, on_message, on_exit)

    def begin_warmup(self, file: str) -> None:
        self._warmup_file = file

    def finish_load(self, report: messages.Loaded) -> None:
        self.has_loaded, self.size_at_load = True, report.size
        self.supports_cancel = report.capabilities.supports_cancel
        self.enter(State.READY)
        self.idle_since = self.state_since

    def begin_drain(self, reason: SageserveError) -> None:
        """Enter DRAINING. This is no progress, so the running request gets no more time."""
        self.state, self.state_since, self.failure = State.DRAINING, self._clock.now(), reason

    def mark_has_successor(self) -> None:
        self.has_successor = True

    def dismiss(self) -> None:
        self.is_dismissed = True

    def record_failure(self, report: messages.Failed) -> None:
        """Take the worker's own account of its failure, in place of any earlier one."""
        kind = OutOfResources if report.status == 507 else ModelError
        self.failure = kind(report.message[:4000], report.details)
        self._has_reported_failure = True

    def begin_stop(self, failure: SageserveError | None) -> None:
        self.failure = self.failure or failure
        self.enter(State.STOPPING)

    def load_failure(self, code: int | None, exit_reason: str) -> SageserveError:
        """Explain why the process has ended before its model had loaded."""
        kind = OutOfResources if code in (None, -signal.SIGKILL) else ModelError
        error = self.failure or kind(f"Its worker {exit_reason}.")
        if self._warmup_file:
            error.reword(f"The warm-up request {self._warmup_file} failed. {error}")
        return error

    # The worker's requests and sessions.

    def choose(self, waiting: Iterable[Job], count: int) -> list[Job]:
        """Pick the first `count` of these requests that the worker may be given now.

        A worker gets a session's requests one at a time, since taking back can reorder them.
        Without concurrency, a WebSocket needs a worker to itself.
        """
        jobs = list(self.held.values())
        held, busy_sessions = len(jobs), {job.session_id for job in jobs}
        for job in waiting:
            is_shared = bool(jobs) and not self._is_concurrent
            if len(jobs) - held >= count or (is_shared and jobs[0].is_websocket):
                break
            is_blocked = job.session_id and job.session_id in busy_sessions
            if not (is_blocked or (is_shared and job.is_websocket)):
                jobs.append(job)
        return jobs[held:]

    def send(self, jobs: list[Job], is_fused: bool) -> None:
        """Put jobs in the inbox, and hold them until they end or are taken back."""
        now = self._clock.now()
        if not self.held:
            self.progress_at = self._busy_since = now
        for message in as_messages(jobs, is_fused):
            for job in message:
                job.mark_sent(message, now)
                self.held[job.number] = job
            self.process.send(message)

    def take_back(self) -> list[Job]:
        """Empty the inbox, and return the jobs that were in it. None of them has begun."""
        self._taken_back_at = self._clock.now()
        if not self.held or not (unread := self.process.take_back()):
            return []
        jobs = self.release([job.number for job in self.held.values() if job.message in unread])
        if not self.held:
            self.ignored_seconds += self._taken_back_at - self.progress_at
            self.idle_since = self.progress_at
        return jobs

    def release(self, numbers: Iterable[int]) -> list[Job]:
        """Stop holding the jobs with these numbers, and return the ones that were held."""
        return [self.held.pop(number) for number in list(numbers) if number in self.held]

    def mark_progress(self, job: Job) -> None:
        """Record that a piece of this job's stream has arrived."""
        self.progress_at, self.ignored_seconds = self._clock.now(), 0
        job.mark_progress(self.progress_at)

    def extend_timeouts(self, report: messages.Waited) -> None:
        """Give requests back their time of waiting, unless they wait for a call that is stuck."""
        now = self._clock.now()
        if not self.is_stuck(now):
            for number in self.held.keys() & report.numbers:
                job = self.held[number]
                job.mark_progress(min(job.progress_at + report.seconds, now))
                if number in self.timed_out:  # It can end only once it has the model again.
                    self.timed_out[number] += report.seconds

    def finish(self, job: Job) -> None:
        """Record that this job's last frame has arrived."""
        del self.held[job.number]
        if self.timed_out:
            self.timed_out.pop(job.number, None)
        self.has_answered, self.ignored_seconds = True, 0
        self.progress_at = self._busy_since = self._clock.now()
        if not self.held:
            self.idle_since = self.progress_at

    def mark_timed_out(self, job: Job, now: float) -> None:
        self.timed_out[job.number] = now

    def send_control(self, control: Control, job: Job, data: bytes = b"") -> None:
        """Send a control message about a job, if the worker still holds that job."""
        if job.number not in self.held:
            return
        if job.waits_for_caller:  # A wait for the caller does not count against the hook.
            self.progress_at = self._clock.now()
            job.mark_progress(self.progress_at)
        job.mark_control(control)
        self.process.send_control(control, job.number, data)

    def set_paused(self, job: Job, is_paused: bool) -> None:
        self.send_control(Control.PAUSE if is_paused else Control.RESUME, job)

    def deliver_message(self, job: Job, message: str | bytes | None) -> None:
        """Pass on a WebSocket's message from its caller. None says that no more will come."""
        if message is None:
            self.send_control(Control.NO_MORE, job)
        elif isinstance(message, str):
            self.send_control(Control.TEXT, job, message.encode())
        else:
            self.send_control(Control.BYTES, job, message)

    def add_session(self, id: str) -> None:
        self.sessions.add(id)

    def end_session(self, id: str) -> None:
        self.sessions.remove(id)
        if self.is_loaded:
            self.process.send_control(Control.END_SESSION, 0, id.encode())

    # The worker's deadlines.

    def timeout_error(self, now: float) -> SageserveError | None:
        """The error for a load, or a request that cannot be cancelled, whose time has run out."""
        config, silence = self._config, now - self.progress_at
        if self.state is State.LOADING and silence > config.startup_timeout:
            return deadlines.still_loading(config)
        if silence > config.response_timeout and not self.supports_cancel and self.overdue(now):
            return deadlines.timed_out(config, "its worker was replaced")
        return None

    def frozen_error(self) -> SageserveError | None:
        """The error for a worker that begins nothing, whose requests thus never time out."""
        limit = min(deadlines.FROZEN_SECONDS, self._config.response_timeout)
        if not self.is_idle or self.ignored_seconds < limit:
            return None
        return SageserveError(f"It is frozen: it took no request for {self.ignored_seconds:.0f} s.")

    def begin_scan(self, now: float) -> bool:
        """Whether it is time to check each request's deadline. If so, the wait starts anew."""
        if now - self._scanned_at <= _SCAN_SECONDS:
            return False
        self._scanned_at = now
        return True

    def overdue(self, now: float) -> list[Job]:
        """The requests whose time has run out, and that have not been given up yet."""
        jobs, cutoff = self.held.values(), now - self._config.response_timeout
        if self._is_concurrent:
            late = [job for job in jobs if job.progress_at < cutoff and not job.waits_for_caller]
        elif self.progress_at < cutoff and not any(job.waits_for_caller for job in jobs):
            late = [job for job in jobs if job.message == self._running.message]
        else:
            return []
        return [job for job in late if job.number not in self.timed_out]

    def is_slow(self, now: float) -> bool:
        return bool(self.held) and now - self._busy_since > deadlines.SLOW_SECONDS

    def is_stuck(self, now: float) -> bool:
        """Whether a request that was given up has failed to end."""
        return any(now - then > deadlines.CANCEL_SECONDS for then in self.timed_out.values())

    def is_drained(self, is_last: bool, now: float) -> bool:
        """Whether a draining worker has finished all that it will.

        If it is the last, then WebSockets, which may never end, must not keep the model down.
        """
        rest = [job for job in self.held.values() if job.number not in self.timed_out]
        if all(is_last and job.is_websocket for job in rest):
            return True
        limit = max(self._config.response_timeout, deadlines.MIN_DRAIN_SECONDS)
        return self.supports_cancel and now - self.state_since > limit

    def is_stalled(self, max_load_seconds: float, now: float) -> bool:
        """Whether the worker's drain or load is taking longer than new callers should wait."""
        if self.state is State.DRAINING:
            return now - self.state_since > deadlines.SHORT_DRAIN_SECONDS
        return self.state is State.LOADING and now - self.state_since > max_load_seconds

    def take_back_time(self, workers: Sequence["Worker"], others_wait: bool) -> float:
        """When the requests in this busy worker's inbox would do better in the queue."""
        when = max(self._busy_since, self._taken_back_at) + deadlines.SILENT_SECONDS
        if self._is_concurrent:
            return when
        running, newest = self._running, next(reversed(self.held.values()))
        if newest.message == running.message:
            return when
        # The requests behind the running one may then be near a limit that only the queue enforces.
        when = min(when, running.caller.arrived + self._config.queue_timeout)
        if len(workers) > 1:
            has_idle_peer = not others_wait and any(other.is_idle for other in workers)
            limit = PREFETCH_SECONDS if has_idle_peer else deadlines.SLOW_SECONDS
            when = min(when, self._busy_since + limit)
        # Jobs can outlast a take-back, since the worker may have read them just before it.
        return max(when, self._taken_back_at + PREFETCH_SECONDS)
