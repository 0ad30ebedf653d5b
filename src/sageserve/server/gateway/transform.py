"""What batch transform is told to send."""

from sageserve.config.model import ModelConfig
from sageserve.config.settings import MIB, Settings

_USUAL_PAYLOAD_MB = 6
_MAX_IN_FLIGHT_MB = 100  # SageMaker's limit on payload times concurrency.


def execution_parameters(settings: Settings, config: ModelConfig) -> dict[str, int | str]:
    """The job's own values where it has them, and otherwise enough to keep every worker busy."""
    concurrency, payload = settings.max_concurrent_transforms, settings.max_payload_mb
    if payload is None:
        fitting = min(settings.max_request_size // MIB, _MAX_IN_FLIGHT_MB // (concurrency or 1))
        payload = max(1, min(_USUAL_PAYLOAD_MB, fitting))
    if not concurrency:
        busy = config.max_workers * config.slots
        concurrency = max(1, min(busy, _MAX_IN_FLIGHT_MB // (payload or 1)))
    # The service and the SDK's local mode spell strategies differently, and each refuses the
    # other's. Both default to many records a request, so only the job's own word is repeated.
    strategy = {"BatchStrategy": settings.batch_strategy} if settings.batch_strategy else {}
    return {"MaxConcurrentTransforms": concurrency, "MaxPayloadInMB": payload, **strategy}
