"""The values of the five SAGEMAKER_TS_* variables."""

import os

from sageserve.config.settings import Settings

DEFAULT_TS_BATCH_SIZE = 1
DEFAULT_TS_MAX_BATCH_DELAY = 100
DEFAULT_TS_MIN_WORKERS = 1
DEFAULT_TS_MAX_WORKERS = 1
DEFAULT_TS_RESPONSE_TIMEOUT = 60


class TorchServeEnvironment:
    """Reads the variables, with the defaults above. The server also has other sources for them."""

    def __init__(self) -> None:
        settings = Settings.read(os.environ)
        delay = settings.max_batch_delay
        self.batch_size = settings.batch_size or DEFAULT_TS_BATCH_SIZE
        self.max_batch_delay = DEFAULT_TS_MAX_BATCH_DELAY if delay is None else delay
        self.min_workers = settings.min_workers or DEFAULT_TS_MIN_WORKERS
        self.max_workers = settings.max_workers or DEFAULT_TS_MAX_WORKERS
        self.response_timeout = settings.response_timeout or DEFAULT_TS_RESPONSE_TIMEOUT
        self._given = settings.sources.values()

    def is_env_set(self) -> bool:
        return any(name.startswith("SAGEMAKER_TS_") for name in self._given)
