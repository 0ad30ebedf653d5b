"""Acting on a pool's deadlines, each time that it has a turn."""

import logging
import math
import signal
from typing import TYPE_CHECKING

from sageserve import wire
from sageserve.errors import BadRequest, SageserveError, Unavailable
from sageserve.pool import deadlines, sessions
from sageserve.pool.worker import State, Worker

if TYPE_CHECKING:
    from sageserve.pool.pool import Pool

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
        pool.stop_worker(worker, worker.failure, show_stack=bool(worker.timed_out))
    elif error := deadlines.overrun(worker, config, now):
        since = worker.since
        worker.process.poll()  # If we were held up ourselves, its answer may be lying unread.
        if worker.since == since:
            pool.stop_worker(worker, error, show_stack=True)
    elif worker.held:
        if now >= _take_back_time(pool, worker):
            pool.take_back(worker)
        if worker.listens and now - worker.scanned_at > _SCAN_SECONDS:
            worker.scanned_at = now
            _check_requests(pool, worker, now)
    if worker.ignored_seconds and (error := deadlines.freeze(worker, config)):
        pool.stop_worker(worker, error, show_stack=True)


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
            worker.order(wire.ABORT, job, now)  # Each time, as one may overtake its request.
    if worker.state is State.READY and deadlines.is_stuck(worker, now):
        pool.retire(worker, SageserveError(_STUCK))


def refuse_waiting(pool: "Pool", now: float) -> None:
    queue, outage, config = pool.queue, pool.health.outage, pool.config
    while queue and (outage or now - queue.oldest.caller.arrived > config.queue_timeout):
        refusal = Unavailable(outage) if outage else deadlines.waited_too_long(config)
        # 503 promises that a request has never run.
        pool.fail(queue.oldest, SageserveError(str(refusal)) if queue.oldest.is_retry else refusal)
    for job in list(queue.values()) if pool.is_selective else ():
        if job.session and not job.session.worker.can_keep_state:
            pool.fail(job, BadRequest(sessions.LOST))
        elif job.is_websocket and now - job.caller.arrived > deadlines.HANDSHAKE_SECONDS:
            pool.fail(job, deadlines.no_place())
