"""When a worker or a request has had too long, and what a caller is told then."""

from collections.abc import Sequence

from sageserve.config.model import ModelConfig
from sageserve.errors import ModelError, SageserveError, TimedOut, Unavailable
from sageserve.server.pool.latency import PREFETCH_SECONDS
from sageserve.server.pool.queue import Job
from sageserve.server.pool.worker import SLOW_SECONDS, State, Worker

HANDSHAKE_SECONDS = 0.5  # A caller that reconnects finds its own place not quite free.
STOPPING_SECONDS = 10  # A process that is stuck in a driver may never end.
_LOOK_SECONDS = 1  # How often to find out whether a silent worker has begun what it holds.
_IGNORING_SECONDS = 20
_CANCEL_SECONDS = 1  # For a hook to end once its time is up.
_LINGER_SECONDS = 2  # For an async stream_fn to end by itself once its caller has left.
_DRAIN_SECONDS = 60  # The least time that a retired worker's other requests get.
_SHORT_DRAIN_SECONDS = 5  # Callers wait this long for a retired worker to end, and then get 503.
GROWTH_SECONDS = 2  # For autoscaling to start a worker, when WebSockets fill all the others.


def overrun(worker: Worker, config: ModelConfig, now: float) -> SageserveError | None:
    """Why this worker must be stopped, if it must."""
    quiet = now - worker.since
    if worker.state is State.LOADING and quiet > config.startup_timeout:
        return still_loading(config)
    if (
        quiet > config.response_timeout
        and not worker.supports_cancel
        and overdue(worker, config, now)
    ):
        return timed_out(config, "its worker was replaced")
    return None


def overdue(worker: Worker, config: ModelConfig, now: float) -> list[Job]:
    """The requests whose time has just run out."""
    jobs, oldest = worker.held.values(), now - config.response_timeout
    if config.is_concurrent:
        late = [job for job in jobs if job.since < oldest and not job.waits_for_caller]
    elif worker.since < oldest and not any(job.waits_for_caller for job in jobs):
        late = [job for job in jobs if job.message == worker.running.message]
    else:
        return []
    return [job for job in late if job.number not in worker.timed_out]


def is_stuck(worker: Worker, now: float) -> bool:
    return any(now - then > _CANCEL_SECONDS for then in worker.timed_out.values())


def has_lingered(job: Job, now: float) -> bool:
    return now - job.since > _LINGER_SECONDS


def is_drained(worker: Worker, is_last: bool, config: ModelConfig, now: float) -> bool:
    """Whether a worker that is to be replaced has finished all that it will.

    If no other is ready, then WebSockets, which may never end, must not keep the model down.
    """
    rest = [job for job in worker.held.values() if job.number not in worker.timed_out]
    is_late = now - worker.retired_at > max(config.response_timeout, _DRAIN_SECONDS)
    return all(is_last and job.is_websocket for job in rest) or (is_late and worker.supports_cancel)


def is_stalled(worker: Worker, max_load_seconds: float, now: float) -> bool:
    """Whether its drain, or its load, is taking longer than new callers should wait."""
    if worker.state is State.DRAINING:
        return now - worker.retired_at > _SHORT_DRAIN_SECONDS
    return worker.state is State.LOADING and now - worker.since > max_load_seconds


def freeze(worker: Worker, config: ModelConfig) -> SageserveError | None:
    """A frozen worker never times out, since its requests are taken back before that."""
    patience = min(_IGNORING_SECONDS, config.response_timeout)
    if not worker.is_idle or worker.ignored_seconds < patience:
        return None
    return SageserveError(f"It is frozen: it took no request for {worker.ignored_seconds:.0f} s.")


def take_back_time(
    worker: Worker, workers: Sequence[Worker], others_wait: bool, config: ModelConfig
) -> float:
    """From when what lies in a busy worker's inbox would do better in the queue."""
    when = max(worker.busy_since, worker.taken_back_at) + _LOOK_SECONDS
    if config.is_concurrent or not worker.has_backlog:
        return when
    # Those behind it may then be near their limit, which only the queue enforces.
    when = min(when, worker.running.caller.arrived + config.queue_timeout)
    if len(workers) > 1:
        has_helper = not others_wait and any(other.is_idle for other in workers)
        when = min(when, worker.busy_since + (PREFETCH_SECONDS if has_helper else SLOW_SECONDS))
    # A backlog can outlast a take-back: the worker may have read it just before.
    return max(when, worker.taken_back_at + PREFETCH_SECONDS)


def still_loading(config: ModelConfig) -> ModelError:
    return ModelError(
        f"It was still loading after {config.startup_timeout} s. "
        "If it needs longer, raise SAGEMAKER_STARTUP_TIMEOUT."
    )


def timed_out(config: ModelConfig, result: str) -> TimedOut:
    return TimedOut(
        f"The request ran past the timeout of {config.response_timeout} s, so {result}. "
        "Make it quicker, or raise SAGEMAKER_TS_RESPONSE_TIMEOUT."
    )


def no_place() -> Unavailable:
    return Unavailable(
        "No worker has a place for another connection. Try again shortly, add workers or "
        "instances, or raise SAGESERVE_WORKER_CONCURRENCY.",
        limit="SAGESERVE_WORKER_CONCURRENCY",
    )


def no_replacement_yet() -> Unavailable:
    return Unavailable(
        "The model's worker is finishing its last requests, and no replacement could be loaded "
        "beside it. Try again shortly, add instances, or raise SAGEMAKER_TS_MIN_WORKERS.",
        limit="SAGEMAKER_TS_MIN_WORKERS",
    )


def full_of_websockets() -> Unavailable:
    return Unavailable(
        "Open WebSockets fill every worker that could run this request. Close some, add workers or "
        "instances, or raise SAGESERVE_WORKER_CONCURRENCY.",
        limit="SAGESERVE_WORKER_CONCURRENCY",
    )


def waited_too_long(config: ModelConfig) -> Unavailable:
    return Unavailable(
        f"The request waited {config.queue_timeout} s and no worker was free. "
        "Add workers or instances, or raise SAGESERVE_QUEUE_TIMEOUT.",
        limit="SAGESERVE_QUEUE_TIMEOUT",
    )
