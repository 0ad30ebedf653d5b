"""Keep `sagemaker_inference`'s `Transformer` from sending tracebacks to callers.

Handler services are built on it. It catches every exception, and answers with the exception's text
and traceback, so the error never reaches our own handling.
"""

import os
import sys
from typing import Any

from sageserve.backends.guards.import_hooks import when_imported
from sageserve.config.settings import Settings
from sageserve.errors import text_of


def install() -> None:
    """Guard the class in this process and its forks, whether it is imported already or later."""
    when_imported("sagemaker_inference.transformer", _patch)


def _patch(transformer: Any) -> None:
    transformer.Transformer.handle_error = staticmethod(_handle_error)


def _original(given: Any) -> Any:
    """The exception that is being handled, if `given` only wraps its text in a 500."""
    handled = sys.exc_info()[1]
    if handled is not None and given.status_code == 500:
        # The wrapper puts "Invalid Request" in the place of an empty text.
        return handled if given.message == (text_of(handled) or "Invalid Request") else given
    return given


def _handle_error(context: Any, inference_exception: Exception, trace: str) -> list[str]:
    # These are imported late, so that nothing is ahead of a model's own `sagemaker_inference`.
    from sageserve.backends.failures import log_failure
    from sageserve.backends.request import ErrorPolicy, Headers, Request

    request = context.request_processor[0]
    if not isinstance(request, Request):  # This is TorchServe's own worker.
        headers = Headers(request.get_request_properties())
        request = Request(context.request_ids[0], headers, b"", None, None)
        request.error_policy = ErrorPolicy(Settings.read(os.environ).error_details)
    status, message = log_failure(request, _original(inference_exception))
    context.set_response_status(status, " ".join(message.split()))
    return [f"{message}\n{trace}" if request.error_policy.shows_details else message]
