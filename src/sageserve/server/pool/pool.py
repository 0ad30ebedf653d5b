"""One model's requests and workers, with a method for each thing that can happen to them.

The pool does no I/O of its own. An engine decides which worker gets requests, and when.
"""

import functools
import heapq
import itertools
import logging
import math
from collections.abc import Callable, Iterable

from sageserve.config.model import ModelConfig
from sageserve.errors import ModelError, OutOfResources, SageserveError, Unavailable
from sageserve.protocol import frames, messages
from sageserve.protocol.frames import Control, Frame
from sageserve.server.pool import deadlines, timekeeping
from sageserve.server.pool.health import Health
from sageserve.server.pool.latency import MAX_PREFETCH, LatencyEstimate
from sageserve.server.pool.queue import Caller, Job, Queue, as_messages
from sageserve.server.pool.reports import Reports
from sageserve.server.pool.sessions import Session, Sessions
from sageserve.server.pool.stats import ModelStats
from sageserve.server.pool.streams import Stream
from sageserve.server.pool.timer import Timer
from sageserve.server.pool.worker import Fork, State, Worker
from sageserve.system.tasks import report_fatal

_ENDS = (frames.REPLY, frames.END, frames.BREAK)


class Pool:
    def __init__(self, name: str, config: ModelConfig, fork: Fork, alarm: Timer) -> None:
        self.name = name
        self.config = config
        self.queue = Queue()  # The requests that wait, apart from those of sessions.
        self.sessions = Sessions(config)
        self.handshakes: set[Job] = set()  # The WebSockets that no hook has accepted yet.
        self.jobs: dict[int, Job] = {}  # All that are unanswered, in the queue or with a worker.
        self.workers: list[Worker] = []
        self.health = Health(name, config.min_workers)
        self.stats = ModelStats()
        self.reports = Reports(name, self.stats)
        self.capabilities = messages.Capabilities()  # As the latest worker has reported them.
        self.latency = LatencyEstimate()
        self.is_selective = False  # Since the first request that not any worker could take.
        self.is_closing = False  # No more callers will come.
        self.is_paused = False  # Waiting requests stay in the queue for now.
        self.on_retire: Callable[[], None] = lambda: None
        # The engine's turn, after every event. It gets the time, and says when to call it again.
        self.dispatch: Callable[[float], float] = lambda _: math.inf
        alarm.callback = self._advance
        self.wake = alarm.soon  # Called after every event.
        self._fork = fork
        self._timer = alarm
        self._numbers = itertools.count(1)
        # While every worker holds more than this, the engine's turn can wait and then do more.
        self._low_watermark = max(config.slots, MAX_PREFETCH // 4)
        self._above_low_watermark = False
        self._grow_until = -math.inf  # Set when a new session has found no worker with room.
        # Workers begin on so many requests, in whole batches, while the rest of a burst is read.
        self._head_start = math.ceil(MAX_PREFETCH / 2 / config.batch_size) * config.batch_size

    @property
    def ready(self) -> list[Worker]:
        return [worker for worker in self.workers if worker.state is State.READY]

    @property
    def pids(self) -> list[int]:
        return [w.process.pid for w in self.workers if w.is_loaded and w.process.pid]

    @property
    def backlog(self) -> int:
        """The requests beyond those that the workers can run at once."""
        workers = max(len(self.health.loaded), self.config.min_workers)
        return max(0, len(self.jobs) - workers * self.config.slots)

    @property
    def needs_worker(self) -> bool:
        """Whether requests are waiting that another worker could relieve."""
        if self.is_paused:
            return False
        if self._timer.now() < self._grow_until and self._are_all_full_of_websockets:
            return True
        return self.is_shut_out or self.backlog > self.sessions.blocked

    @property
    def is_shut_out(self) -> bool:
        """Whether requests are waiting while WebSockets fill every worker that takes work."""
        return bool(self.queue) and self._are_all_full_of_websockets

    @property
    def _are_all_full_of_websockets(self) -> bool:
        workers = [worker for worker in self.workers if worker.state is not State.DRAINING]
        return bool(workers) and all(map(self.is_full_of_websockets, workers))

    def is_full_of_websockets(self, worker: Worker) -> bool:
        """Whether it can run no request until a caller closes a connection, which may be never."""
        return len(worker.held) >= self.config.websockets_per_worker and all(
            job.is_websocket and job.is_stream and job.number in self.jobs
            for job in worker.held.values()
        )

    @property
    def is_due(self) -> bool:
        """Whether the oldest requests must not wait for their batch to fill."""
        return bool(self.queue) and (self.is_closing or self.queue.oldest.is_due)

    # Callers.

    def check_room(self) -> None:
        if self.is_closing:
            raise Unavailable("The server is stopping.")
        if self.health.trouble and (outage := self.health.outage):
            raise Unavailable(outage)
        size = self.config.queue_size
        if len(self.jobs) > size and self.backlog - self.sessions.waiting >= size:
            raise Unavailable(
                f"The queue is full: {self.config.queue_size} requests are waiting. "
                "Try again shortly, add workers or instances, or raise TS_JOB_QUEUE_SIZE.",
                limit="TS_JOB_QUEUE_SIZE",
            )

    def submit(self, caller: Caller, session: Session | None = None) -> None:
        self.check_room()
        number = next(self._numbers)
        job = Job(number, caller)
        if session:
            self.sessions.check_room(session)
            self.sessions.add(session, job)
            job.session, self.is_selective = session, True
        else:
            self.queue[number] = job
            if caller.is_websocket:
                job.is_websocket = job.is_due = self.is_selective = True
                self.handshakes.add(job)
        self.jobs[number] = job
        caller.on_hangup = functools.partial(self._cancel, job)
        if not self._above_low_watermark:
            self.wake()
            if len(self.queue) == self._head_start:
                try:
                    self.dispatch(self._timer.now())
                except Exception as error:  # The gateway would fail only this one request.
                    report_fatal(error)

    def pause(self, is_paused: bool) -> None:
        """Stop handing requests to workers, or go on. What they hold already still runs."""
        self.is_paused = is_paused
        self.wake()

    def stop_admitting(self) -> None:
        self.is_closing = True
        for job in [job for job in self.jobs.values() if job.is_websocket]:
            self.fail(job, Unavailable("The server is stopping."))
        self.wake()

    def cut_streams(self) -> int:
        streams = [job for job in self.jobs.values() if job.is_stream]
        for job in streams:
            self.fail(job, SageserveError("The stream was cut off."))
        return len(streams)

    def _cancel(self, job: Job) -> None:
        """After this, a request that has not begun never will, and a stream ends."""
        self.jobs.pop(job.number, None)
        if job.number not in self.queue:
            for worker in self.workers:
                if job.number in worker.held:
                    self.take_back(worker)
                    worker.send_control(Control.CANCEL, job, self._timer.now())
        self._dequeue(job)
        self.handshakes.discard(job)
        self.wake()

    def _dequeue(self, job: Job) -> None:
        if job.session:
            self.sessions.remove(job.session, job)
        else:
            self.queue.pop(job.number, None)

    def _put_back(self, jobs: list[Job]) -> None:
        for job in reversed(jobs):  # Each goes to the front.
            if job.session:
                self.sessions.add(job.session, job)
        if others := [job for job in jobs if not job.session]:
            self.queue.put_back(others)

    def fail(self, job: Job, error: SageserveError) -> None:
        self._cancel(job)
        job.caller.fail(error)

    # Sessions.

    def open_session(self) -> Session:
        self.check_room()
        self.wake()
        if self._are_all_full_of_websockets:
            self._grow_until = self._timer.now() + deadlines.GROWTH_SECONDS  # For its next try.
            raise deadlines.full_of_websockets()
        return self.sessions.open(self.workers, self._timer.now())

    def find_session(self, id: str) -> Session:
        return self.sessions.find(id, self._timer.now())

    def close_session(self, session: Session) -> None:
        self.sessions.close(session)
        self.wake()

    # Engines.

    def start_worker(self, index: int, gpu: int | None) -> Worker | None:
        """None if that worker is no longer wanted."""
        if not self.health.wants(index, {w.index for w in self.workers if not w.is_dismissed}):
            return None
        worker = Worker(index, gpu, self._timer.now())
        self.workers.append(worker)
        self.wake()
        return worker

    def hand_over(self, worker: Worker, count: int, *, as_batch: bool) -> int:
        """Give a worker the oldest requests that it may run, and return how many there were."""
        config, now = self.config, self._timer.now()
        if self.is_paused:
            return 0
        if self.is_selective:
            queues = self.queue.values(), self.sessions.next_requests(worker)
            oldest_first = heapq.merge(*queues, key=lambda job: job.number)
            jobs = worker.choose(oldest_first, count, config.is_concurrent)
            for job in jobs:
                self._dequeue(job)
        else:
            jobs = self.queue.take(count)
        has_own_batches = config.is_concurrent and config.batch_size > 1
        if not has_own_batches and (new := sum(not job.message for job in jobs)):
            size = new if as_batch else 1
            self.stats.batch_size.observe(size, times=new // size)
        if jobs and not worker.held:
            worker.since = worker.busy_since = now
        for message in as_messages(jobs, as_batch and self.capabilities.fuses_batches):
            for job in message:
                job.message, job.batch, job.since = message[0].number, 0, now
                worker.held[job.number] = job
            message[0].batch = len(message)
            worker.process.send(message)
        return len(jobs)

    def retire(self, worker: Worker, why: SageserveError) -> None:
        """Have a ready worker replaced, once it has finished what it has begun."""
        worker.state = State.DRAINING  # Not `_move`, which would give its request more time.
        worker.failure, worker.retired_at = why, self._timer.now()
        self.take_back(worker)
        self.on_retire()
        self.wake()

    def stop_worker(
        self, worker: Worker, failure: SageserveError | None = None, is_stuck: bool = False
    ) -> None:
        """Stop a worker. With no failure given, it is not replaced.

        It gets time to exit by itself, unless it is stuck or still loading.
        """
        worker.is_dismissed |= failure is None
        if worker.state is State.WAITING:
            self._remove(worker)
        elif worker.state is State.LOADING or worker.is_loaded:
            worker.failure = worker.failure or failure
            self._move(worker, State.STOPPING)
            self.take_back(worker)
            if worker.has_loaded and not is_stuck:
                worker.process.stop()
            else:
                worker.process.kill(show_stack=is_stuck)

    # Workers.

    def _launch(self, worker: Worker) -> None:
        self._move(worker, State.LOADING)
        on_message = functools.partial(self._on_frame, worker)
        on_exit = functools.partial(self.on_exit, worker)
        try:
            worker.process = self._fork(worker.gpu, on_message, on_exit)
        except OSError as error:
            on_exit(None, f"could not be forked: {error}")

    def _on_frame(self, worker: Worker, frame: Frame | messages.Report) -> None:
        if not isinstance(frame, Frame):
            self._on_report(worker, frame)
        elif job := worker.held.get(frame.number):  # Or we have given up on this worker.
            worker.since = job.since = self._timer.now()
            worker.ignored_seconds = 0
            if frame.kind in _ENDS:
                self._on_end(worker, job, frame)
            else:
                (job.stream or self._begin_stream(worker, job, frame)).pass_on(frame)

    def _begin_stream(self, worker: Worker, job: Job, frame: Frame) -> Stream:
        job.is_stream = True
        self.handshakes.discard(job)
        job.stream = Stream(job, worker, self._timer.now, self.stats.first_chunk)
        if job.number not in self.jobs:  # The first order to cancel may have overtaken it.
            worker.send_control(Control.CANCEL, job, self._timer.now())
        job.caller.begin_stream(frame.status, frame.lines)
        return job.stream

    def _on_end(self, worker: Worker, job: Job, frame: Frame) -> None:
        caller, job.stream = job.caller, None
        del worker.held[job.number]
        self.jobs.pop(job.number, None)
        worker.timed_out.pop(job.number, None)
        worker.has_answered, worker.busy_since = True, worker.since
        if not job.is_websocket:
            self.latency.observe(
                frame.sent - frame.began, self.capabilities.fuses_batches and job.batch
            )
            self.stats.count_steps(frame.seconds)
        else:
            self.handshakes.discard(job)
        self.stats.queue_wait.observe(frame.began - caller.arrived)
        if len(worker.held) <= self._low_watermark:
            self.wake()
        if frame.kind == frames.REPLY:
            caller.respond(frame.status, frame.lines, frame.body)
        elif frame.kind == frames.END:
            caller.end_stream()
        else:
            caller.fail(SageserveError(frame.body.decode() or "The stream has failed."))

    def _on_report(self, worker: Worker, report: messages.Report) -> None:
        self.reports.record(worker, report)
        match report:
            case messages.Failed():
                kind = OutOfResources if report.status == 507 else ModelError
                worker.failure = kind(report.message[:4000])
                worker.failure.details = report.details
                self._run_again(worker, report.retry)
                self.stop_worker(worker, worker.failure)
            case messages.BatchStarted():  # A wait for the model is not the hook's time.
                for number in worker.held.keys() & report.numbers:
                    worker.held[number].since = self._timer.now()
            case messages.WarmupStarted():
                worker.warmup_file = report.file
            case messages.Unshared() if worker.state is State.LOADING:
                self._move(worker, State.LOADING)  # Its own load begins only now.
            case messages.Loaded() if worker.state is State.LOADING:
                self.capabilities = report.capabilities
                worker.has_loaded, worker.size_at_load = True, report.size
                worker.supports_cancel = report.capabilities.supports_cancel
                self.health.on_load(worker.index, self._timer.now() - worker.since)
                self._move(worker, State.READY)

    def _run_again(self, worker: Worker, numbers: Iterable[int]) -> None:
        begun = [worker.held.pop(number) for number in numbers if number in worker.held]
        if jobs := [job for job in begun if job.number in self.jobs]:  # Some may have hung up.
            for job in jobs:
                job.is_retry = True
            self._put_back(jobs)

    def on_exit(self, worker: Worker, code: int | None, exit_reason: str) -> None:
        if worker.state is State.ENDED:
            return
        self.take_back(worker)  # So what it still holds is exactly what it had begun.
        self._remove(worker)
        error = worker.failure or SageserveError(
            f"The worker that was running the request {exit_reason}."
        )
        begun, worker.held = worker.held, {}
        if worker.has_loaded and not worker.is_dismissed:
            self.stats.restarts += 1
            cause = (
                f"was stopped: {error}"
                if worker.failure
                else f"{exit_reason}. It will be replaced."
            )
            text = f"Worker {worker.process.pid} of {self.name!r} {cause}"
            self.reports.log(worker, logging.ERROR, text)
            for job in self.queue.values():  # TorchServe drops the batch that it was gathering.
                job.is_due = True
        elif not worker.is_dismissed:
            self.health.on_failed_load(worker.index, worker.load_failure(code, exit_reason))
        for job in begun.values():
            if job.number in self.jobs:
                self.reports.log_failure(worker, job, error)
            self.fail(job, error)

    def _move(self, worker: Worker, state: State) -> None:
        worker.state, worker.since = state, self._timer.now()
        self.wake()

    def _remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self._move(worker, State.ENDED)

    def take_back(self, worker: Worker) -> None:
        worker.taken_back_at = self._timer.now()
        if worker.held and (messages := worker.process.take_back()):
            jobs = [job for job in worker.held.values() if job.message in messages]
            for job in jobs:
                del worker.held[job.number]
            self._put_back(jobs)
            if not worker.held:
                worker.ignored_seconds += worker.taken_back_at - worker.since

    # Time.

    def _advance(self) -> None:
        now = self._timer.now()
        for worker in list(self.workers):
            if worker.state is not State.WAITING:
                timekeeping.check_worker(self, worker, now)
            elif self.health.may_load(worker.index):
                self._launch(worker)
        when = self.health.check(any(worker.is_loaded for worker in self.workers), now)
        timekeeping.refuse_waiting(self, now)
        if self.config.max_sessions:
            when = min(when, self.sessions.expire(now))
            self.sessions.free_ended()
        when = min(when, self.dispatch(now))
        self._above_low_watermark = (
            min([len(w.held) for w in self.workers] or [0]) > self._low_watermark
        )
        self._timer.by(min(when, timekeeping.next_look(self, now)))
