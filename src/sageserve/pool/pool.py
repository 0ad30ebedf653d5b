"""One model's requests and workers, with a method for each thing that can happen to them.

The pool does no I/O of its own. An engine decides which worker gets requests, and when.
"""

import functools
import itertools
import json
import logging
import math
import signal
from collections.abc import Callable, Iterable
from typing import Any

from sageserve import wire
from sageserve.errors import ModelError, OutOfResources, SageserveError, Unavailable
from sageserve.models.config import ModelConfig
from sageserve.pool import deadlines
from sageserve.pool.alarm import Alarm
from sageserve.pool.deadlines import HANDFUL_SECONDS
from sageserve.pool.health import Health
from sageserve.pool.queue import Caller, Job, Queue, as_messages
from sageserve.pool.stats import ModelStats
from sageserve.pool.worker import Fork, Frame, State, Worker

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.01
_LARGEST_HANDFUL = 16


class Pool:
    def __init__(self, name: str, config: ModelConfig, fork: Fork, alarm: Alarm) -> None:
        self.name = name
        self.config = config
        self.queue = Queue()
        self.jobs: dict[int, Job] = {}  # All that are unanswered, in the queue or with a worker.
        self.workers: list[Worker] = []
        self.health = Health(name, config.min_workers)
        self.stats = ModelStats()
        self.summary: dict[str, Any] = {}  # What a worker has found as it loaded.
        self.joins = False  # A batch is one call of the model, not one for each request.
        self.seconds_each = HANDFUL_SECONDS  # A running mean of what a message takes.
        self.seconds_by_size: dict[int, float] = {}  # The same, for each size of a joined batch.
        self.is_closing = False  # No more callers will come.
        # The engine's turn, after every event. It gets the time, and says when to call it again.
        self.dispatch: Callable[[float], float] = lambda _: math.inf
        alarm.callback = self._advance
        self.wake = alarm.soon  # Called after every event.
        self._fork = fork
        self._alarm = alarm
        self._numbers = itertools.count(1)
        self._warned: set[str] = set()
        # While every worker holds more than this, the engine's turn can wait and then do more.
        self._low_water = max(config.batch_size, _LARGEST_HANDFUL // 4)
        self._is_stocked = False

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
        return max(0, len(self.jobs) - workers * self.config.batch_size)

    @property
    def handful(self) -> int:
        """How many requests are quick enough to hand over together when batching is off."""
        return max(1, min(int(HANDFUL_SECONDS / (self.seconds_each + 1e-9)), _LARGEST_HANDFUL))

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
        if len(self.jobs) > self.config.queue_size and self.backlog >= self.config.queue_size:
            raise Unavailable(
                f"The queue is full: {self.config.queue_size} requests are waiting. "
                "Try again shortly, add workers or instances, or raise TS_JOB_QUEUE_SIZE."
            )

    def submit(self, caller: Caller) -> None:
        self.check_room()
        number = next(self._numbers)
        job = self.jobs[number] = self.queue[number] = Job(number, caller)
        caller.on_hangup = functools.partial(self._cancel, job)
        if not self._is_stocked:
            self.wake()

    def stop_admitting(self) -> None:
        self.is_closing = True
        self.wake()

    def cut_streams(self) -> int:
        streams = [job for job in self.jobs.values() if job.is_stream]
        for job in streams:
            self._fail(job, SageserveError("The stream was cut off."))
        return len(streams)

    def _cancel(self, job: Job) -> None:
        """After this, a request that has not begun never will, and a stream ends."""
        self.jobs.pop(job.number, None)
        if job.number not in self.queue:
            for worker in self.workers:
                if job.number in worker.held:
                    self._take_back(worker)
                if job.number in worker.held:
                    self._order(worker, wire.CANCEL, job)
        self.queue.pop(job.number, None)
        self.wake()

    def _fail(self, job: Job, error: SageserveError) -> None:
        self._cancel(job)
        job.caller.fail(error)

    def _on_backpressure(self, worker: Worker, job: Job, is_on: bool) -> None:
        if job.number in worker.held:
            self._order(worker, wire.PAUSE if is_on else wire.RESUME, job)

    def _order(self, worker: Worker, order: int, job: Job) -> None:
        if order == wire.PAUSE:
            worker.paused.add(job.number)
        elif job.number in worker.paused:
            worker.paused.remove(job.number)
            worker.since = self._alarm.now()  # The wait for a reader is not the hook's time.
        worker.process.order(order, job.number)

    # Engines.

    def start_worker(self, index: int, gpu: int | None) -> Worker | None:
        """None if that worker is no longer wanted."""
        if not self.health.wants(index):
            return None
        worker = Worker(index, gpu, self._alarm.now())
        self.workers.append(worker)
        self.wake()
        return worker

    def hand_over(self, worker: Worker, count: int, *, as_batch: bool) -> None:
        """Give a worker the oldest requests."""
        jobs = self.queue.take(count)
        if new := sum(not job.message for job in jobs):
            size = new if as_batch else 1
            self.stats.batch_size.observe(size, times=new // size)
        if jobs and not worker.held:
            worker.since = worker.busy_since = self._alarm.now()
        for message in as_messages(jobs, as_batch and self.joins):
            for job in message:
                job.message, job.batch = message[0].number, 0
                worker.held[job.number] = job
            message[0].batch = len(message)
            worker.process.send(message)

    def retire(self, worker: Worker) -> None:
        """Have a ready worker replaced, between requests."""
        worker.state = State.DRAINING  # Not `_move`, which would give its request more time.
        self._take_back(worker)
        self.wake()

    def stop_worker(
        self, worker: Worker, failure: SageserveError | None = None, show_stack: bool = False
    ) -> None:
        """Without a failure, this is a dismissal."""
        worker.is_dismissed |= failure is None
        if worker.state is State.WAITING:
            self._remove(worker)
        elif worker.state is State.LOADING or worker.is_loaded:
            worker.failure = worker.failure or failure
            self._move(worker, State.STOPPING)
            self._take_back(worker)
            worker.process.kill(show_stack)

    # Workers.

    def _launch(self, worker: Worker) -> None:
        self._move(worker, State.LOADING)
        on_frame = functools.partial(self._on_frame, worker)
        on_exit = functools.partial(self._on_exit, worker)
        try:
            worker.process = self._fork(worker.gpu, on_frame, on_exit)
        except OSError as error:
            on_exit(None, f"could not be forked: {error}")

    def _on_frame(self, worker: Worker, frame: Frame) -> None:
        if frame.kind == wire.REPORT:
            self._on_report(worker, json.loads(frame.body))
            return
        if not (job := worker.held.get(frame.number)):  # We have given up on this worker.
            return
        caller = job.caller
        worker.since, worker.ignored_seconds = self._alarm.now(), 0
        if frame.kind == wire.CHUNK:
            if frame.status:
                job.is_stream = True
                caller.on_backpressure = functools.partial(self._on_backpressure, worker, job)
                caller.begin_stream(frame.status, frame.lines)
            if frame.body:
                caller.send_chunk(frame.body)
        else:
            del worker.held[job.number]
            self.jobs.pop(job.number, None)
            worker.paused.discard(job.number)
            worker.has_answered, worker.busy_since = True, worker.since
            seconds = frame.sent - frame.began
            self.seconds_each += (seconds - self.seconds_each) / 8
            if self.joins and job.batch:
                known = self.seconds_by_size.get(job.batch, seconds)
                self.seconds_by_size[job.batch] = known + (seconds - known) / 8
            self.stats.queue_wait.observe(frame.began - caller.arrived)
            if len(worker.held) <= self._low_water:
                self.wake()
            if frame.kind == wire.REPLY:
                caller.respond(frame.status, frame.lines, frame.body)
            elif frame.kind == wire.END:
                caller.end_stream()
            else:
                caller.fail(SageserveError("The stream has failed."))

    def _on_report(self, worker: Worker, report: dict[str, Any]) -> None:
        for warning in report.get("warnings", ()):
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", warning)
        if report["event"] == "metrics":
            self.stats.record(report["samples"])
        elif report["event"] == "log":
            log.log(report["level"], "%s", report["text"], extra={"request": report["request"]})
        elif report["event"] == "failed":
            kind = OutOfResources if report["status"] == 507 else ModelError
            worker.failure = kind(report["message"][:4000])
            worker.failure.details = report["details"]
            self._run_again(worker, report.get("again", ()))
            self.stop_worker(worker, worker.failure)
        elif report["event"] == "warming":
            worker.warmup_file = report["file"]
        elif report["event"] == "unshared" and worker.state is State.LOADING:
            self._move(worker, State.LOADING)  # Its own load begins only now.
        elif report["event"] == "loaded" and worker.state is State.LOADING:
            self.summary, self.joins = report, report["joins"]
            worker.has_loaded, worker.size_at_load = True, report["size"]
            self.health.on_load(worker.index, self._alarm.now() - worker.since)
            self._move(worker, State.READY)

    def _run_again(self, worker: Worker, numbers: Iterable[int]) -> None:
        begun = [worker.held.pop(number) for number in numbers if number in worker.held]
        if jobs := [job for job in begun if job.number in self.jobs]:  # Some may have hung up.
            for job in jobs:
                job.is_retry = True
            self.queue.put_back(jobs)

    def _on_exit(self, worker: Worker, code: int | None, fate: str) -> None:
        if worker.state is State.ENDED:
            return
        self._take_back(worker)  # So what it still holds is exactly what it had begun.
        self._remove(worker)
        error = worker.failure or SageserveError(f"The worker that was running the request {fate}.")
        begun, worker.held = worker.held, {}
        if worker.has_loaded and not worker.is_dismissed:
            self.stats.restarts += 1
            cause = f"was stopped: {error}" if worker.failure else f"{fate}. It will be replaced."
            log.error("Worker %s of %r %s", worker.process.pid, self.name, cause)
            for job in self.queue.values():  # TorchServe drops the batch that it was gathering.
                job.is_due = True
        elif not worker.is_dismissed:
            self.health.on_failed_load(worker.index, worker.load_failure(code, fate))
        for job in begun.values():
            self._fail(job, error)

    def _move(self, worker: Worker, state: State) -> None:
        worker.state, worker.since = state, self._alarm.now()
        self.wake()

    def _remove(self, worker: Worker) -> None:
        self.workers.remove(worker)
        self._move(worker, State.ENDED)

    def _take_back(self, worker: Worker) -> None:
        worker.taken_back_at = self._alarm.now()
        if worker.held and (messages := worker.process.take_back()):
            jobs = [job for job in worker.held.values() if job.message in messages]
            for job in jobs:
                del worker.held[job.number]
            self.queue.put_back(jobs)
            if not worker.held:
                worker.ignored_seconds += worker.taken_back_at - worker.since

    # Time.

    def _advance(self) -> None:
        now = self._alarm.now()
        for worker in list(self.workers):
            self._check(worker, now)
        when = self.health.check(any(worker.is_loaded for worker in self.workers), now)
        self._refuse_waiting(now)
        when = min(when, self.dispatch(now))
        self._is_stocked = min([len(w.held) for w in self.workers] or [0]) > self._low_water
        if self.jobs or not all(worker.is_idle for worker in self.workers):
            when = min(when, now + _TICK_SECONDS)
        self._alarm.by(when)

    def _check(self, worker: Worker, now: float) -> None:
        if worker.state is State.WAITING:
            if self.health.may_load(worker.index):
                self._launch(worker)
        elif worker.state is State.STOPPING:
            if now - worker.since > deadlines.STOPPING_SECONDS:
                log.warning("Worker %s does not end, though it was killed.", worker.process.pid)
                self._on_exit(worker, -signal.SIGKILL, "was killed")
        elif worker.state is State.DRAINING and not worker.held:
            self.stop_worker(worker, SageserveError("It took too much memory."))
        elif error := deadlines.overrun(worker, self.config, now):
            since = worker.since
            worker.process.poll()  # If we were held up ourselves, its answer may be lying unread.
            if worker.since == since:
                self.stop_worker(worker, error, show_stack=True)
        elif worker.held and deadlines.should_take_back(
            worker, self.workers, bool(self.queue), self.config, now
        ):
            self._take_back(worker)
        if worker.ignored_seconds and (error := deadlines.freeze(worker, self.config)):
            self.stop_worker(worker, error, show_stack=True)

    def _refuse_waiting(self, now: float) -> None:
        queue, outage = self.queue, self.health.outage
        while queue and (outage or now - queue.oldest.caller.arrived > self.config.queue_timeout):
            # 503 promises that a request has never run.
            kind = SageserveError if queue.oldest.is_retry else Unavailable
            self._fail(queue.oldest, kind(outage or deadlines.waited_too_long(self.config)))
