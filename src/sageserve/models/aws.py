"""Call AWS with short timeouts and a few retries, so that start-up never hangs on it."""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any, TypeVar

import boto3
import retrying
from botocore import exceptions
from botocore.config import Config

from sageserve.errors import ModelError

log = logging.getLogger(__name__)

T = TypeVar("T")

# botocore's own retries are off: they do not cover a download that breaks half way.
_CONFIG = Config(connect_timeout=5, read_timeout=20, retries={"total_max_attempts": 1})
_ATTEMPTS = 4
_REGION_VARIABLES = ("AWS_REGION", "AWS_DEFAULT_REGION", "SAGEMAKER_REGION")
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
)


class AwsService:
    """One AWS service. Its client is kept, since making one takes longer than most calls."""

    def __init__(self, name: str, region: str | None = None) -> None:
        self._name = name
        # boto3 itself reads only AWS_DEFAULT_REGION, and SageMaker sets the other two.
        self._region = region or next(filter(None, map(os.environ.get, _REGION_VARIABLES)), None)

    @functools.cached_property
    def _client(self) -> Any:
        # boto3's default session is not safe to share between threads, so this makes a new one.
        return boto3.Session().client(self._name, region_name=self._region, config=_CONFIG)

    def call(self, work: Callable[[Any], T], *, doing: str, advice: str) -> T:
        """Run `work` on the client. `doing` completes the words "Could not"."""
        retrier = retrying.Retrying(
            retry_on_exception=functools.partial(_is_transient, doing),
            stop_max_attempt_number=_ATTEMPTS,
            wait_exponential_multiplier=100,
        )
        try:
            result: T = retrier.call(work, self._client)
        except (exceptions.BotoCoreError, exceptions.ClientError) as error:
            raise ModelError(f"Could not {doing}: {str(error).rstrip('.')}. {advice}") from error
        return result


def _is_transient(doing: str, error: BaseException) -> bool:
    """Return whether a failed call is worth retrying, and log the failure if so."""
    if isinstance(error, exceptions.ClientError):
        status: int = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        transient = status == 429 or status >= 500
    else:
        transient = isinstance(error, _NETWORK_ERRORS)
    if transient:
        log.info("An attempt to %s failed: %s", doing, error)
    return transient
