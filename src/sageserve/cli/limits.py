"""SageMaker's limits on times and sizes, and the warnings for a model that exceeds them."""

from collections.abc import Iterator

from sageserve.cli.terminal import duration, size
from sageserve.config.settings import MIB

START_SECONDS = 480
SERVERLESS_START_SECONDS = 180
PING_SECONDS = 2
STOP_SECONDS = 30
INVOCATION_SECONDS = 60
STREAM_SECONDS = 480
PAYLOAD_BYTES = 25 * MIB
API_PAYLOAD_BYTES = 6 * MIB  # AWS's API reference gives this limit, and its FAQ the one above.
SERVERLESS_PAYLOAD_BYTES = 4 * MIB
JOB_PAYLOAD_MB = 100  # The largest request of a batch transform job.

_ASYNCHRONOUS = "or use an asynchronous endpoint"
# For each step, from the highest limit down: the limit, who enforces it, and the way out.
_TIME_LIMITS = {
    "The start": [
        (START_SECONDS, "SageMaker", "Raise ContainerStartupHealthCheckTimeoutInSeconds"),
        (SERVERLESS_START_SECONDS, "a serverless endpoint", "Use a real-time one, or load less"),
    ],
    "/ping": [(PING_SECONDS, "SageMaker", "Use fewer workers or threads")],
    "The request": [
        (INVOCATION_SECONDS, "SageMaker", f"Send less at a time, stream, {_ASYNCHRONOUS}")
    ],
}
_SIZE_LIMITS = {
    PAYLOAD_BYTES: "a real-time endpoint takes",
    API_PAYLOAD_BYTES: "SageMaker's InvokeEndpoint API documents",
    SERVERLESS_PAYLOAD_BYTES: "a serverless endpoint takes",
}


def time_warning(step: str, seconds: float) -> Iterator[str]:
    """Yield a warning about the highest time limit that a step has exceeded, if any."""
    for limit, who, advice in _TIME_LIMITS[step]:
        if seconds > limit:
            yield f"{step} took {duration(seconds)}, and {who} waits {limit} s. {advice}."
            return


def size_warning(what: str, count: int) -> Iterator[str]:
    """Yield a warning about the highest size limit that a request or a reply exceeds, if any."""
    for limit, whose in _SIZE_LIMITS.items():
        if count > limit:
            yield (
                f"The {what} is {size(count)}, over the limit of {limit // MIB} MiB that {whose}. "
                f"Make it smaller, {_ASYNCHRONOUS}."
            )
            return
