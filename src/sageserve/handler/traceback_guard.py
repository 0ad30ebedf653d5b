"""Keep `sagemaker_inference`'s `Transformer` from sending tracebacks to callers.

Handler services are built on it. It catches every exception, and answers with the exception's text
and traceback, so the error never reaches our own handling.
"""

import os
import sys
from typing import Any

from sageserve.import_hooks import when_imported
from sageserve.settings import Settings


def install() -> None:
    """Guard the class in this process and its forks, whether it is imported already or later."""
    when_imported("sagemaker_inference.transformer", _patch)


def _patch(transformer: Any) -> None:
    transformer.Transformer.handle_error = staticmethod(_handle_error)


def _handle_error(context: Any, inference_exception: Exception, trace: str) -> list[str]:
    # These are imported late, so that nothing is ahead of a model's own `sagemaker_inference`.
    from sageserve.handler.context import ErrorPolicy, Headers, Request
    from sageserve.handler.failures import log_failure

    request = context.request_processor[0]
    if not isinstance(request, Request):  # This is TorchServe's own worker.
        headers = Headers(request.get_request_properties())
        request = Request(context.request_ids[0], headers, b"", None, None)
        request.error_policy = ErrorPolicy(Settings.read(os.environ).error_details)
    # `inference_exception` may be a wrapper around the text of the one that is being handled.
    status, message = log_failure(request, sys.exc_info()[1] or inference_exception)
    context.set_response_status(status, " ".join(message.split()))
    return [f"{message}\n{trace}" if request.error_policy.shows_details else message]
