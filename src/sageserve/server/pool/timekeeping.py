"""Acting on a pool's deadlines, each time that it has a turn."""

import logging
import math
import signal
from itertools import takewhile
from typing import TYPE_CHECKING

from sageserve.errors import BadRequest, SageserveError, Unavailable
from sageserve.protocol.frames import Control
from sageserve.server.pool import deadlines, sessions
from sageserve.server.pool.queue import Job
from sageserve.server.pool.worker import State, Worker

if TYPE_CHECKING:
    from sageserve.server.pool.pool import Pool

# Limits count in seconds. Each look takes the core, and its caches, from a model that is at work.
_TICK_SECONDS = 0.1
_SCAN_SECONDS = 0.05  # A worker may hold a thousand requests, so they are not read at every turn.
_STUCK = "One of the worker's requests ran past the timeout and cannot be cancelled."


def next_look(pool: "Pool", now: float) -> float:
    """When the pool needs another turn, should nothing happen."""
    if not pool.jobs and all(worker.is_idle for worker in pool.workers):
        return math.inf
    busy = [worker for worker in pool.workers if worker.held and worker.is_loaded]
    return min([now + _TICK_SECONDS, *(_take_back_time(pool, worker) for worker in busy)])


def _take_back_time(pool: "Pool", worker: Worker) -> float:
    return deadlines.take_back_time(worker, pool.workers, bool(pool.queue), pool.config)


def check_worker(pool: "Pool", worker: Worker, now: float) -> None:
    config, is_draining = pool.config, worker.state is State.DRAINING
    if worker.state is State.STOPPING:
        if now - worker.since > deadlines.STOPPING_SECONDS:
            text = f"Worker {worker.process.pid} does not end, though it was killed."
            pool.reports.log(worker, logging.WARNING, text)
            pool.on_exit(worker, -signal.SIGKILL, "was killed")
    elif is_draining and deadlines.is_drained(worker, not pool.ready, config, now):
        pool.stop_worker(worker, worker.failure, is_stuck=bool(worker.timed_out))
    elif error := deadlines.overrun(worker, config, now):
        since = worker.since
        worker.process.poll()  # If we were held up ourselves, its answer may be lying unread.
        if worker.since == since:
            pool.stop_worker(worker, error, is_stuck=True)
    elif worker.held:
        if now >= _take_back_time(pool, worker):
            pool.take_back(worker)
        if worker.supports_cancel and now - worker.scanned_at > _SCAN_SECONDS:
            worker.scanned_at = now
            _check_requests(pool, worker, now)
    if worker.ignored_seconds and (error := deadlines.freeze(worker, config)):
        pool.stop_worker(worker, error, is_stuck=True)


def _check_requests(pool: "Pool", worker: Worker, now: float) -> None:
    """This worker can cancel a request, so it is replaced only if that does not work."""
    config = pool.config
    if deadlines.overdue(worker, config, now) or deadlines.is_stuck(worker, now):
        worker.process.poll()
        pool.take_back(worker)  # What has not begun is not to blame.
    for job in deadlines.overdue(worker, config, now):
        worker.timed_out[job.number] = now
        error = deadlines.timed_out(config, "it was given up")
        pool.reports.log_failure(worker, job, error)
        pool.fail(job, error)
    for job in worker.held.values():
        has_left = job.is_websocket and job.number not in pool.jobs
        if job.number in worker.timed_out or (has_left and deadlines.has_lingered(job, now)):
            worker.send_control(
                Control.ABORT, job, now
            )  # Each time, as one may overtake its request.
    if worker.state is State.READY and deadlines.is_stuck(worker, now):
        pool.retire(worker, SageserveError(_STUCK))


def refuse_waiting(pool: "Pool", now: float) -> None:
    """Fail the requests that have waited too long, or that no worker can take any time soon."""
    if queue := pool.queue:
        reason = _outage(pool) or _why_no_worker(pool, now)
        while queue and (reason or now - queue.oldest.caller.arrived > pool.config.queue_timeout):
            _refuse(pool, queue.oldest, reason or deadlines.waited_too_long(pool.config))
    if pool.is_selective:
        _refuse_handshakes(pool, now)
        _refuse_shut_out(pool, now)
        _refuse_session_requests(pool, now)


def _refuse(pool: "Pool", job: Job, reason: Unavailable) -> None:
    # 503 promises that a request has never run.
    pool.fail(job, SageserveError(str(reason)) if job.is_retry else reason)


def _outage(pool: "Pool") -> Unavailable | None:
    return Unavailable(outage) if (outage := pool.health.outage) else None


def _why_no_worker(pool: "Pool", now: float) -> Unavailable | None:
    """Explain why callers should not wait, if only a long drain stands between them and a worker.

    A worker without concurrency is exempt, since callers wait for its request in any case.
    """
    if not pool.config.is_concurrent or not pool.workers:
        return None
    is_stalled = (deadlines.is_stalled(w, pool.health.patience, now) for w in pool.workers)
    if all(is_stalled) and any(worker.state is State.DRAINING for worker in pool.workers):
        return deadlines.no_replacement_yet()
    return None


def _refuse_handshakes(pool: "Pool", now: float) -> None:
    for job in list(pool.handshakes):
        if job.number in pool.queue and now - job.caller.arrived > deadlines.HANDSHAKE_SECONDS:
            pool.fail(job, deadlines.no_place())


def _refuse_shut_out(pool: "Pool", now: float) -> None:
    """Refuse the requests in the model's queue while WebSockets fill every worker."""
    if pool.is_shut_out:
        may_grow = len(pool.ready) < pool.config.max_workers  # An added one may not be started yet.
        latest = now - deadlines.GROWTH_SECONDS if may_grow else math.inf
        for job in list(takewhile(lambda job: job.caller.arrived < latest, pool.queue.values())):
            if not job.is_websocket:  # A handshake has its own limit.
                _refuse(pool, job, deadlines.full_of_websockets())


def _refuse_session_requests(pool: "Pool", now: float) -> None:
    for worker in pool.sessions.workers:
        if not worker.can_keep_state:
            for job in pool.sessions.all_requests(worker):
                pool.fail(job, BadRequest(sessions.LOST))
        elif pool.health.outage or pool.is_full_of_websockets(worker):
            for job in pool.sessions.all_requests(worker):
                _refuse(pool, job, _outage(pool) or deadlines.full_of_websockets())
    for job in pool.sessions.arrived_before(now - pool.config.queue_timeout):
        _refuse(pool, job, deadlines.waited_too_long(pool.config))
