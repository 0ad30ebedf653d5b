"""One model's requests and workers, with a method for each thing that can happen to them.

A request enters at `submit`, goes to a worker in `hand_over`, and is answered in `_on_frame`. The
pool does no I/O of its own. After every event it takes a turn, in which it acts on its deadlines
and lets the engine's scheduler decide which worker gets requests.
"""

import asyncio
import functools
import heapq
import itertools
import logging
import math
import signal
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from sageserve.config.model import ModelConfig
from sageserve.errors import BadRequest, QueueFull, SageserveError, Unavailable
from sageserve.logs.loggers import Throttle
from sageserve.protocol import frames, messages
from sageserve.protocol.frames import Control, Frame
from sageserve.server.pool import deadlines
from sageserve.server.pool.health import Health
from sageserve.server.pool.latency import MAX_PREFETCH, LatencyEstimate
from sageserve.server.pool.queue import Caller, Job, Queue, count_batch
from sageserve.server.pool.sessions import SESSION_LOST, Session, Sessions
from sageserve.server.pool.stats import ModelStats
from sageserve.server.pool.timer import LoopTimer, Timer
from sageserve.server.pool.worker import Fork, State, Worker
from sageserve.system.tasks import report_fatal

log = logging.getLogger(__name__)

_LAST_FRAMES = (frames.REPLY, frames.END, frames.BREAK)
# Timeouts count in seconds, and each turn takes the core and its caches from a model at work.
_TICK_SECONDS = 0.1
_STUCK = "One of the worker's requests ran past the timeout and cannot be cancelled."


class Dispatcher(Protocol):
    """The part of an engine's `Scheduler` that the pool calls."""

    @abstractmethod
    def dispatch(self, now: float) -> float:
        """Act on the pool's state, and return when to be called again should nothing happen."""


class Pool:
    """A model's queue and workers, and the rules for them that are the same on every engine."""

    def __init__(
        self,
        name: str,
        config: ModelConfig,
        fork: Fork,
        make_timer: Callable[[Callable[[], None]], Timer] = LoopTimer,
        on_lost: Callable[[], None] | None = None,
    ) -> None:
        """Make a pool with no workers yet.

        `on_lost` is called when the model has no worker, and is not likely to get one.
        """
        self.name = name
        self.config = config
        self.queue = Queue()  # The requests that wait, apart from those of sessions.
        self.sessions = Sessions(config)
        self.handshakes: set[Job] = set()  # The WebSockets that no hook has accepted yet.
        self.jobs: dict[int, Job] = {}  # All unanswered requests, queued or with a worker.
        self.workers: list[Worker] = []
        self.health = Health(name, config.min_workers, on_lost)
        self.stats = ModelStats()
        self.capabilities = messages.Capabilities()  # As the latest worker has reported them.
        self.latency = LatencyEstimate()
        # From the first of these on, not every worker may run every request: see `Worker.choose`.
        self.has_sessions_or_websockets = False
        self.is_paused = False
        self._is_closing = False
        self._is_concurrent = config.is_concurrent
        self._fork = fork
        self._timer = make_timer(self.run_turn)
        self._dispatcher: Dispatcher | None = None
        self._numbers = itertools.count(1)
        self._warnings = Throttle()  # Every worker finds the same, so each is logged once.
        self._has_retired = asyncio.Event()
        # While every worker holds more requests than this, an arrival or an answer starts no turn.
        self._low_watermark = max(config.slots, MAX_PREFETCH // 4)
        self._above_low_watermark = False
        self._grow_until = -math.inf  # Set when a new session has found no worker with room.
        # Workers begin on this many requests, in whole batches, while the rest of a burst is read.
        self._burst_size = math.ceil(MAX_PREFETCH / 2 / config.batch_size) * config.batch_size

    @property
    def ready(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.state is State.READY]

    @property
    def pids(self) -> list[int]:
        """The pids of the workers that are loaded."""
        return [worker.pid for worker in self.workers if worker.is_loaded and worker.pid]

    @property
    def backlog(self) -> int:
        """How many requests there are beyond those that the workers can run at once."""
        slots = self._slots
        if self.batches_by_default:  # A worker then runs all that it holds.
            slots += sum(len(worker.held) - 1 for worker in self.workers if worker.held)
        return max(0, len(self.jobs) - slots)

    @property
    def _slots(self) -> int:
        """How many requests the workers can run at once, counting those that are still to load."""
        return max(len(self.health.loaded), self.config.min_workers) * self.config.slots

    @property
    def batches_by_default(self) -> bool:
        """Whether an engine must give requests to workers through `hand_over_share`."""
        return self.capabilities.batch_tokens > 0

    @property
    def needs_worker(self) -> bool:
        """Whether requests are waiting that another worker could relieve."""
        if self.is_paused:
            return False
        is_wanted = self.queue or self._timer.now() < self._grow_until
        if is_wanted and self._are_all_full_of_websockets():
            return True
        # This is not the backlog, since another worker would also shorten a default batch.
        return len(self.jobs) - self._slots > self.sessions.blocked

    @property
    def is_batch_due(self) -> bool:
        """Whether the oldest requests must not wait any longer for their batch to fill."""
        return bool(self.queue) and (self._is_closing or self.queue.oldest.is_due)

    def _are_all_full_of_websockets(self) -> bool:
        workers = [worker for worker in self.workers if worker.state is not State.DRAINING]
        return bool(workers) and all(map(self._is_full_of_websockets, workers))

    def _is_full_of_websockets(self, worker: Worker) -> bool:
        """Whether a worker can run nothing until a caller closes a connection, maybe never."""
        return len(worker.held) >= self.config.websockets_per_worker and all(
            job.is_websocket and job.is_stream and job.number in self.jobs
            for job in worker.held.values()
        )

    # What the gateway calls.

    def check_room(self) -> None:
        """Raise `Unavailable` if a new request would be refused."""
        if self._is_closing:
            raise Unavailable("The server is stopping.")
        # Every request comes by here, so the plain field is read before the property.
        if self.health.unhealthy_reason and (outage := self.health.outage):
            raise Unavailable(outage)
        size = self.config.queue_size
        if len(self.jobs) > size and self.backlog - self.sessions.waiting >= size:
            raise QueueFull(
                f"The queue is full: {size} requests are waiting. "
                "Try again shortly, add workers or instances, or raise TS_JOB_QUEUE_SIZE.",
                limit="TS_JOB_QUEUE_SIZE",
            )

    def submit(self, caller: Caller, session: Session | None = None) -> None:
        """Queue a request, or raise `Unavailable`."""
        self.check_room()
        number = next(self._numbers)
        if session:
            self.sessions.check_room(session)
            job = Job(number, caller, session.id)
            self.sessions.add(job)
            self.has_sessions_or_websockets = True
        else:
            job = self.queue[number] = Job(number, caller)
            if job.is_websocket:
                self.handshakes.add(job)
                self.has_sessions_or_websockets = True
        self.jobs[number] = job
        caller.call_on_hangup(functools.partial(self._cancel, job))
        if not self._above_low_watermark:
            self._timer.call_soon()
            is_burst = len(self.queue) == self._burst_size
            if is_burst and self._dispatcher and not self.batches_by_default:
                try:
                    self._dispatcher.dispatch(self._timer.now())
                except Exception as error:  # The gateway would fail only this one request.
                    report_fatal(error)

    def open_session(self) -> Session:
        """Open a session on a worker that has room for it, or raise `Unavailable`."""
        self.check_room()
        self.wake()
        if self._are_all_full_of_websockets():
            # Autoscaling may then add a worker in time for the caller's next try.
            self._grow_until = self._timer.now() + deadlines.GROWTH_SECONDS
            raise deadlines.full_of_websockets()
        return self.sessions.open(self.workers, self._timer.now())

    def find_session(self, id: str) -> Session:
        return self.sessions.find(id, self._timer.now())

    def close_session(self, session: Session) -> None:
        self.sessions.close(session)
        self.wake()

    def pause(self, is_paused: bool) -> None:
        """Stop handing requests to workers, or go on. What the workers already hold still runs."""
        self.is_paused = is_paused
        self.wake()

    def stop_admitting(self) -> None:
        """Refuse all new requests, and close the WebSockets, which might never end."""
        self._is_closing = True
        for job in [job for job in self.jobs.values() if job.is_websocket]:
            self._fail(job, Unavailable("The server is stopping."))
        self.wake()

    def cut_streams(self) -> int:
        """Fail the streams that are still open, and return how many there were."""
        streams = [job for job in self.jobs.values() if job.is_stream]
        for job in streams:
            self._fail(job, SageserveError("The stream was cut off."))
        return len(streams)

    # What an engine calls to move requests.

    def attach(self, dispatcher: Dispatcher) -> None:
        """Call this scheduler in every turn. A scheduler is made from its pool, so comes later."""
        self._dispatcher = dispatcher

    def wake(self) -> None:
        """Take a turn soon, since something has happened."""
        self._timer.call_soon()

    def hand_over(self, worker: Worker, count: int, *, as_batch: bool) -> int:
        """Give a worker up to `count` of the oldest requests that it may run. Returns how many."""
        if self.is_paused:
            return 0
        if self.has_sessions_or_websockets:
            jobs = worker.choose(self._waiting_for(worker), count)
            for job in jobs:
                self._dequeue(job)
        else:
            jobs = self.queue.take(count)
        if not jobs:
            return 0
        forms_own_batches = self.config.batch_size > 1 and self._is_concurrent
        if not forms_own_batches:
            new = len([job for job in jobs if not job.message])  # The others were counted before.
            if new and as_batch:
                self.stats.batch_size.observe(new)
            elif new:
                self.stats.batch_size.observe(1, times=new)
        worker.send(jobs, is_fused=as_batch and self.capabilities.fuses_batches)
        return len(jobs)

    def hand_over_share(self, worker: Worker) -> int:
        """Give a worker, if it is idle, its share of what waits as one batch. Returns its size.

        Idle workers divide the queue. No worker takes more than an equal part of all requests,
        the running ones included. Callers that are answered together come back together, so one
        large batch would recur, and leave the other workers to run the few others one by one.
        """
        if not worker.is_idle:
            return 0
        ready = self.ready
        idle = sum(each.is_idle for each in ready)
        share = math.ceil(min(len(self.queue) / idle, len(self.jobs) / len(ready)))
        # A session's request is in no share, and runs alone when it is the oldest.
        oldest = itertools.islice(self._waiting_for(worker), max(share, 1))
        count = count_batch(oldest, self.capabilities.batch_bytes)
        return self.hand_over(worker, count, as_batch=True)

    def _waiting_for(self, worker: Worker) -> Iterable[Job]:
        """The requests in the queue and the next ones of the worker's sessions, oldest first."""
        if not self.has_sessions_or_websockets:
            return self.queue.values()
        queues = self.queue.values(), self.sessions.next_requests(worker)
        return heapq.merge(*queues, key=lambda job: job.number)

    def take_queued(self) -> list[Job]:
        """Empty the queue, for an engine that runs requests itself and then calls `mark_done`."""
        return self.queue.take(len(self.queue))

    def mark_done(self, job: Job) -> None:
        """Forget a request that an engine has answered itself."""
        self.jobs.pop(job.number, None)
        self.wake()

    # Starting, stopping and replacing workers. Engines and endpoints ask for these, and the pool
    # decides whether a worker is wanted. An engine chooses only the moment and the GPU.

    def resize(self, size: int) -> None:
        """Set how many workers there should be. The engine must then be told to start them."""
        self.health.resize(size)

    def start_worker(self, index: int, gpu: int | None) -> Worker | None:
        """Add a worker, to be forked in the next turn. Returns None if it is no longer wanted."""
        if not self.health.wants(index, {w.index for w in self.workers if not w.is_dismissed}):
            return None
        for other in self.workers:
            if other.index == index and other.state is State.DRAINING:
                other.mark_has_successor()
        worker = Worker(index, gpu, self.config, self._timer)
        self.workers.append(worker)
        self.wake()
        return worker

    def needs_replacement(self, worker: Worker) -> bool:
        """Whether another worker should be started to take over from this one."""
        if worker.state is State.DRAINING:
            # A failed load is not repeated, since the draining worker may hold a port or a lock.
            return not worker.has_successor
        if worker.state is not State.ENDED or worker.is_dismissed:
            return False
        others = [other for other in self.workers if other.index == worker.index]
        if others and not worker.has_loaded:  # The next try comes at the predecessor's end.
            return False
        return all(other.created_at < worker.created_at for other in others)

    def retire(self, worker: Worker, reason: SageserveError) -> None:
        """Have a ready worker replaced, once it has finished what it has begun."""
        worker.begin_drain(reason)
        self._take_back(worker)
        self._has_retired.set()
        self.wake()

    async def wait_for_retirement(self) -> None:
        """Wait until a worker has been retired since the last call returned."""
        await self._has_retired.wait()
        self._has_retired.clear()

    def stop_worker(
        self, worker: Worker, failure: SageserveError | None = None, is_stuck: bool = False
    ) -> None:
        """Stop a worker. With no failure given, it is not replaced.

        The worker gets time to exit by itself, unless it is stuck or still loading.
        """
        if failure is None:
            worker.dismiss()
        if worker.state is State.WAITING:
            self._remove(worker)
        elif worker.state is State.LOADING or worker.is_loaded:
            worker.begin_stop(failure)
            self.wake()
            self._take_back(worker)
            if worker.can_exit_cleanly and not is_stuck:
                worker.process.stop()
            else:
                worker.process.kill(show_stack=is_stuck)

    def shrink(self, worker: Worker) -> None:
        """Stop a loaded worker, and want one worker fewer from now on."""
        self.stop_worker(worker)
        self.health.forget(worker.index)

    def stop_all_workers(self) -> None:
        """Stop every worker, and want none from now on."""
        self.health.close()
        for worker in list(self.workers):
            self.stop_worker(worker)

    def _launch(self, worker: Worker) -> None:
        self.wake()
        on_exit = functools.partial(self._on_exit, worker)
        try:
            worker.launch(self._fork, functools.partial(self._on_frame, worker), on_exit)
        except OSError as error:
            on_exit(None, f"could not be forked: {error}")

    def _remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        worker.enter(State.ENDED)
        self.wake()

    # What workers send.

    def _on_frame(self, worker: Worker, frame: Frame | messages.Report) -> None:
        """Act on what `PoolEnd._read` has read from this worker's stream."""
        if not isinstance(frame, Frame):
            self._on_report(worker, frame)
        elif job := worker.held.get(frame.number):  # A worker that was given up holds no job.
            if frame.kind in _LAST_FRAMES:
                self._on_last_frame(worker, job, frame)
            else:
                self._on_stream_frame(worker, job, frame)

    def _on_last_frame(self, worker: Worker, job: Job, frame: Frame) -> None:
        """Answer the caller with a whole reply, or end its stream."""
        caller = job.caller
        is_cut_short = frame.status != 200 and job.number in worker.timed_out
        worker.finish(job)
        if is_cut_short and job.number in self.jobs and not job.is_stream:
            # A request that has timed out is still unanswered only if it is to run again.
            self._retry([job])
            self.wake()
            return
        self.jobs.pop(job.number, None)
        if job.is_websocket:
            self.handshakes.discard(job)
        else:
            fused_size = job.message_size if self.capabilities.fuses_batches else 0
            self.latency.observe(frame.sent - frame.began, fused_size)
            self.stats.count_steps(frame.seconds)
        self.stats.queue_wait.observe(frame.began - caller.arrived)
        if len(worker.held) <= self._low_watermark:
            self._timer.call_soon()
        if frame.kind == frames.REPLY:
            caller.respond(frame.status, frame.lines, frame.body)
        elif frame.kind == frames.END:
            caller.end_stream()
        else:
            caller.fail(SageserveError(frame.body.decode() or "The stream has failed."))

    def _on_stream_frame(self, worker: Worker, job: Job, frame: Frame) -> None:
        """Pass on a piece of an HTTP stream or of a WebSocket. The first piece begins the reply."""
        worker.mark_progress(job)
        if not job.is_stream:
            self.handshakes.discard(job)
            job.caller.call_on_backpressure(functools.partial(worker.set_paused, job))
            if job.number not in self.jobs:  # The first CANCEL may have overtaken the request.
                worker.send_control(Control.CANCEL, job)
            job.begin_stream(frame.status, frame.lines)
        if frame.kind == frames.RECEIVE:
            job.next_message(functools.partial(worker.deliver_message, job))
        elif frame.kind != frames.CHUNK:
            job.send_message(frame.body, is_text=frame.kind == frames.SEND_TEXT)
        elif frame.body:
            if not job.has_sent_chunk:
                self.stats.first_chunk.observe(self._timer.now() - job.caller.arrived)
            job.send_chunk(frame.body)

    def _on_report(self, worker: Worker, report: messages.Report) -> None:
        match report:
            case messages.LogLine():
                self._log(worker, report.level, report.text, **report.fields)
            case messages.Warnings():
                for warning in report.lines:
                    if self._warnings.allow(warning):
                        log.warning("%s", warning, extra={"model": self.name})
            case messages.Samples():
                self.stats.record(report.samples)
            case messages.LoadTimes():
                for hook, seconds in report.seconds.items():
                    self.stats.hook(hook).observe(seconds)
            case messages.BatchStarted():
                self.stats.batch_size.observe(report.size)
            case messages.Waited():
                worker.extend_timeouts(report)
            case messages.Usage():
                self.stats.add_usage(report)
            case messages.Generating() if job := worker.held.get(report.number):
                job.set_sequences(report.sequences)
                self.stats.time_tokens(report, job.caller.arrived)
            case messages.Failed():
                worker.record_failure(report)
                self._retry(worker.release(report.retry))
                self.stop_worker(worker, worker.failure)
            case messages.WarmupStarted():
                worker.begin_warmup(report.file)
            case messages.Unshared() if worker.state is State.LOADING:
                worker.enter(State.LOADING)  # Its own load begins now, after its template's.
                self.wake()
            case messages.Loaded() if worker.state is State.LOADING:
                self.capabilities = report.capabilities
                self.stats.set_steps(report.capabilities.steps)
                self.health.on_load(worker.index, self._timer.now() - worker.state_since)
                worker.finish_load(report)
                self.wake()

    def _on_exit(self, worker: Worker, code: int | None, exit_reason: str) -> None:
        """Fail the requests that an ended worker had begun, and queue its others again."""
        if worker.state is State.ENDED:
            return
        self._take_back(worker)
        self._remove(worker)
        begun = worker.release(worker.held)
        error = worker.failure or SageserveError(
            f"The worker that was running the request {exit_reason}."
        )
        if worker.has_loaded and not worker.is_dismissed:
            self.stats.count_restart()
            cause = f"{exit_reason}. It will be replaced."
            if worker.failure:
                cause = f"was stopped: {error}"
            self._log(worker, logging.ERROR, f"Worker {worker.pid} of {self.name!r} {cause}")
            for job in self.queue.values():  # TorchServe drops the batch that it was gathering.
                job.mark_due()
        elif not worker.is_dismissed:
            self.health.on_failed_load(worker.index, worker.load_failure(code, exit_reason))
        retries = []
        if not worker.is_dismissed:
            retries = self._choose_retries(worker, begun, "has lost its worker")
        self._retry(retries)
        for job in begun:
            if job in retries:
                continue
            if job.number in self.jobs:
                self._log_failure(worker, job, error)
            self._fail(job, error)

    def _choose_retries(self, worker: Worker, jobs: list[Job], event: str) -> list[Job]:
        """Return those of a failed call's requests that are to run again, each by itself.

        Nobody has asked for a default batch, so it must fail no request that would succeed alone.
        """
        if not self.batches_by_default:
            return []
        if len(jobs) > 1:
            text = f"A batch of {len(jobs)} requests {event}. They are run again one by one."
            self._log(worker, logging.WARNING, text)
        elif not worker.timed_out:  # After a timeout, one request may be the rest of a batch.
            return []
        return [job for job in jobs if not job.is_stream]

    def _log(self, worker: Worker, level: int, text: str, /, **fields: Any) -> None:
        log.log(level, "%s", text, extra=fields | {"model": self.name, "worker": worker.pid})

    def _log_failure(self, worker: Worker, job: Job, error: SageserveError) -> None:
        """Log the failure of a request whose worker has begun it and cannot log it."""
        text = f"Request {job.caller.id} failed with {error.status}: {error}"
        self._log(worker, logging.ERROR, text, **job.caller.log_fields)

    # Taking requests back, and ending them early.

    def _cancel(self, job: Job) -> None:
        """Drop a request. If it has not begun then it never will, and a stream is told to end."""
        self.jobs.pop(job.number, None)
        if job.number not in self.queue:
            for worker in self.workers:
                if job.number in worker.held:
                    self._take_back(worker)
                    worker.send_control(Control.CANCEL, job)
        self._dequeue(job)
        self.handshakes.discard(job)
        self.wake()

    def _fail(self, job: Job, error: SageserveError) -> None:
        self._cancel(job)
        job.caller.fail(error)

    def _refuse(self, job: Job, reason: Unavailable) -> None:
        """Fail a waiting request. A retry gets 500, since 503 promises that it has never run."""
        self._fail(job, SageserveError(str(reason)) if job.is_retry else reason)

    def _take_back(self, worker: Worker) -> None:
        """Queue a worker's inbox again, so that it holds exactly the requests that it has begun."""
        self._put_back(worker.take_back())

    def _retry(self, begun: list[Job]) -> None:
        """Queue requests that have begun, to run alone, unless their callers have hung up."""
        jobs = [job for job in begun if job.number in self.jobs]
        for job in jobs:
            job.mark_retry(self._timer.now())
        self._put_back(jobs)

    def _put_back(self, jobs: list[Job]) -> None:
        """Return jobs to the queues that they came from, in their order of arrival."""
        for job in reversed(jobs):  # Each goes to the front of its session's queue.
            if job.session_id:
                self.sessions.add(job)
        if others := [job for job in jobs if not job.session_id]:
            self.queue.put_back(others)

    def _dequeue(self, job: Job) -> None:
        if job.session_id:
            self.sessions.remove(job)
        else:
            self.queue.pop(job.number, None)

    # A turn, and the deadlines that it enforces.

    def run_turn(self) -> None:
        """Fork new workers, act on deadlines, let the engine dispatch, and set the next turn."""
        now = self._timer.now()
        for worker in list(self.workers):
            if worker.state is not State.WAITING:
                self._check_worker(worker, now)
            elif self.health.may_load(worker.index):
                self._launch(worker)
        when = self.health.check(any(worker.is_loaded for worker in self.workers), now)
        if self.queue:
            self._refuse_queued(now)
        if self.has_sessions_or_websockets:
            self._refuse_handshakes(now)
            self._refuse_behind_websockets(now)
            self._refuse_session_requests(now)
        if self.config.max_sessions:
            when = min(when, self.sessions.expire(now))
            self.sessions.free_ended()
        if self._dispatcher:
            when = min(when, self._dispatcher.dispatch(now))
        fewest_held = min([len(worker.held) for worker in self.workers] or [0])
        # With default batches, an engine must hear of a next request for each worker in advance.
        is_supplied = not self.batches_by_default or len(self.queue) >= len(self.workers)
        self._above_low_watermark = fewest_held > self._low_watermark and is_supplied
        self._timer.call_by(min(when, self._next_check(now)))

    def _next_check(self, now: float) -> float:
        """When to check the deadlines again, should nothing happen."""
        if not self.jobs and all(worker.is_idle for worker in self.workers):
            return math.inf
        when = now + _TICK_SECONDS
        for worker in self.workers:
            if worker.held and worker.is_loaded:
                when = min(when, self._take_back_time(worker))
        return when

    def _take_back_time(self, worker: Worker) -> float:
        """When to empty a busy worker's inbox, so that another worker can run what lies in it.

        Part of a batch is no reason to leave an idle worker alone, since the inbox may hold a
        batch that is both older and full.
        """
        return worker.take_back_time(self.workers, len(self.queue) >= self.config.batch_size)

    def _check_worker(self, worker: Worker, now: float) -> None:
        """Stop a worker that has run out of time, and relieve one that is slow."""
        if worker.state is State.STOPPING:
            if now - worker.progress_at > deadlines.STOPPING_SECONDS:
                text = f"Worker {worker.pid} does not end, though it was killed."
                self._log(worker, logging.WARNING, text)
                self._on_exit(worker, -signal.SIGKILL, "was killed")
        elif worker.state is State.DRAINING and worker.is_drained(not self.ready, now):
            self.stop_worker(worker, worker.failure, is_stuck=bool(worker.timed_out))
        elif error := worker.timeout_error(now):
            progress_at = worker.progress_at
            worker.process.poll()  # If the server itself was held up, an answer may lie unread.
            if worker.progress_at == progress_at:
                self.stop_worker(worker, error, is_stuck=True)
        elif worker.held:
            if now >= self._take_back_time(worker):
                self._take_back(worker)
            if worker.supports_cancel and worker.begin_scan(now):
                self._cancel_overdue(worker, now)
        if worker.ignored_seconds and (error := worker.frozen_error()):
            self.stop_worker(worker, error, is_stuck=True)

    def _cancel_overdue(self, worker: Worker, now: float) -> None:
        """Give up a worker's overdue requests, and retire the worker only if they do not end."""
        if worker.overdue(now) or worker.is_stuck(now):
            worker.process.poll()
            self._take_back(worker)  # A request that has not begun is not to blame.
        overdue = worker.overdue(now)
        retries = self._choose_retries(worker, overdue, "has run past the timeout")
        for job in overdue:
            worker.mark_timed_out(job, now)
            if job in retries:  # The job is queued again once the worker has let go of it.
                continue
            error = deadlines.timed_out(self.config, "it was given up")
            self._log_failure(worker, job, error)
            self._fail(job, error)
        for job in worker.held.values():
            has_left = job.is_websocket and job.number not in self.jobs
            has_lingered = has_left and now - job.progress_at > deadlines.LINGER_SECONDS
            if job.number in worker.timed_out or has_lingered:
                # Sent at every scan, since a control message may overtake its request.
                worker.send_control(Control.ABORT, job)
        if worker.state is State.READY and worker.is_stuck(now):
            self.retire(worker, SageserveError(_STUCK))

    def _refuse_queued(self, now: float) -> None:
        """Refuse the requests that have waited too long, or all if no worker will take any soon."""
        queue, config = self.queue, self.config
        reason = None
        if outage := self.health.outage:
            reason = Unavailable(outage)
        # Without concurrency, callers wait for a worker's running request in any case.
        elif self._is_concurrent and self._is_held_up_by_drain(now):
            reason = deadlines.no_replacement_yet()
        while queue and (reason or now - queue.oldest.queued_at > config.queue_timeout):
            self._refuse(queue.oldest, reason or deadlines.waited_too_long(config))

    def _is_held_up_by_drain(self, now: float) -> bool:
        """Whether a long drain is what stands between callers and a ready worker."""
        if not any(worker.state is State.DRAINING for worker in self.workers):
            return False
        return all(worker.is_stalled(self.health.grace_seconds, now) for worker in self.workers)

    def _refuse_handshakes(self, now: float) -> None:
        """Refuse the WebSockets that have found no free slot in time."""
        for job in list(self.handshakes):
            if job.number in self.queue and now - job.caller.arrived > deadlines.HANDSHAKE_SECONDS:
                self._fail(job, deadlines.no_free_slot())

    def _refuse_behind_websockets(self, now: float) -> None:
        """Refuse the requests in the model's queue while WebSockets fill every worker."""
        if not self.queue or not self._are_all_full_of_websockets():
            return
        may_grow = len(self.ready) < self.config.max_workers  # The added worker may not exist yet.
        cutoff = now - deadlines.GROWTH_SECONDS if may_grow else math.inf
        late = itertools.takewhile(lambda job: job.caller.arrived < cutoff, self.queue.values())
        for job in list(late):
            if not job.is_websocket:  # A handshake has its own limit.
                self._refuse(job, deadlines.full_of_websockets())

    def _refuse_session_requests(self, now: float) -> None:
        """Fail sessions' requests that their worker cannot take, or that have waited too long."""
        for worker in self.sessions.workers:
            if not worker.can_keep_sessions:
                for job in self.sessions.all_requests(worker):
                    self._fail(job, BadRequest(SESSION_LOST))
            elif (outage := self.health.outage) or self._is_full_of_websockets(worker):
                for job in self.sessions.all_requests(worker):
                    reason = Unavailable(outage) if outage else deadlines.full_of_websockets()
                    self._refuse(job, reason)
        for job in self.sessions.arrived_before(now - self.config.queue_timeout):
            self._refuse(job, deadlines.waited_too_long(self.config))
