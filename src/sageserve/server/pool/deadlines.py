"""The pool's fixed time limits, and the errors that callers get when a limit is reached."""

from sageserve.config.model import ModelConfig
from sageserve.errors import ModelError, TimedOut, Unavailable

# For a request that waits in the queue.
HANDSHAKE_SECONDS = 0.5  # A WebSocket that reconnects may find its old slot not quite free.
GROWTH_SECONDS = 2  # For autoscaling to start a worker, when WebSockets fill all the others.
SHORT_DRAIN_SECONDS = 5  # Callers wait this long for a retired worker to end, and then get 503.

# For a worker.
SLOW_SECONDS = 0.05  # After this long on one request, a worker loses the others in its inbox.
SILENT_SECONDS = 1  # Between two checks of whether a silent worker has begun what it holds.
FROZEN_SECONDS = 20  # For a worker to begin any of the requests that it is handed.
CANCEL_SECONDS = 1  # For a hook to end once its time is up.
LINGER_SECONDS = 2  # For an async stream_fn to end by itself once its caller has left.
MIN_DRAIN_SECONDS = 60  # For a retired worker to finish the requests that have not timed out.
STOPPING_SECONDS = 10  # For a killed process to end. One that is stuck in a driver may never end.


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


def no_free_slot() -> Unavailable:
    return Unavailable(
        "No worker has a slot for another connection. Try again shortly, add workers or "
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
