"""What an exception from a user's code means for the caller and for the log."""

import errno
import logging
import os
import sys
import threading
import traceback
from types import FrameType
from typing import Any

import ts
from sagemaker_inference.errors import BaseInferenceToolkitError, UnsupportedFormatError
from ts.utils.util import PredictionException

import sageserve
from sageserve.errors import FAILED_ALLOCATION, SageserveError, error_body
from sageserve.handler import cuda
from sageserve.handler.context import WAIT, Reply, Request
from sageserve.handler.log import log

_LONGEST_MESSAGE = 2000
_PLUMBING = (
    os.path.dirname(sageserve.__file__) + os.sep,
    os.path.join(os.path.dirname(ts.__file__), "model_loader.py"),
    "<frozen importlib",
    os.path.join(os.path.dirname(os.__file__), "importlib"),
    os.path.join(os.path.dirname(os.__file__), "asyncio"),
    threading.__file__,
)
_export_log: Any = logging.getLogger("torch.export")
_hidden_by_export: list[BaseException] = []


def _warn_and_keep(*args: Any, **options: Any) -> None:
    """Not a filter or a handler, which a script's log level would switch off."""
    logging.Logger.warning(_export_log, *args, **options)
    if options.get("exc_info") and (error := sys.exc_info()[1]):
        _hidden_by_export[:] = [error.with_traceback(None)]  # Its frames hold the weights.


_export_log.warning = _warn_and_keep


def unhidden(error: BaseException) -> BaseException:
    """`torch.export.load` only logs why it failed, and then raises an error that says nothing."""
    is_mute = isinstance(error, RuntimeError) and "error when deserializing the saved" in str(error)
    return _hidden_by_export[0] if is_mute and _hidden_by_export else error


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error says so, or one that it was raised from."""
    seen = []
    while error is not None and error not in seen:
        seen.append(error)
        error = unhidden(error).__cause__
    return any(map(_is_failed_allocation, map(unhidden, seen)))


def _is_failed_allocation(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):
        named = type(error).__name__ == "OutOfMemoryError"
        return named or bool(FAILED_ALLOCATION.search(str(error)))
    return isinstance(error, MemoryError)


def describe(error: BaseException) -> tuple[int, str]:
    """The HTTP status and the message for the caller."""
    error = unhidden(error)
    if isinstance(error, SageserveError):
        return error.status, str(error)
    if isinstance(error, BaseInferenceToolkitError):
        return valid_status(getattr(error, "status_code", 0)), str(getattr(error, "message", error))
    if isinstance(error, PredictionException):
        return valid_status(error.error_code), str(error.message)
    if isinstance(error, UnsupportedFormatError):
        return 500, " ".join(str(error).split())
    text = str(error).strip()
    if "Traceback of TorchScript" in text:
        text = text.splitlines()[-1].removeprefix("RuntimeError: ")  # The rest is source code.
    message = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return 507 if is_out_of_memory(error) else 500, message


def valid_status(status: object) -> int:
    code = int(status) if isinstance(status, int) or str(status).isdecimal() else 0  # type: ignore[call-overload]
    return code if 200 <= code <= 599 else 500


def is_plumbing(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_PLUMBING)


def users_traceback(error: BaseException) -> str:
    """The traceback from the user's first frame on. Empty where the message says it all."""
    if isinstance(error, SageserveError):
        return users_traceback(error.__cause__) if error.__cause__ else ""
    frame = error.__traceback__
    while frame and is_plumbing(frame.tb_frame):
        frame = frame.tb_next
    frame = frame or error.__traceback__
    return "".join(traceback.format_exception(type(error), error, frame)).rstrip()


def log_failure(request: Request, error: BaseException) -> tuple[int, str]:
    request.begin(WAIT)
    request.cuda_damage = cuda.damage_from(error)
    status, message = describe(error)
    message = message[:_LONGEST_MESSAGE]
    level = logging.ERROR if status >= 500 else logging.WARNING
    details = users_traceback(error) if status >= 500 else ""
    fields = {**request.log_fields, "exception": details, "error": error}
    log.log(level, "Request %s failed with %d: %s", request.id, status, message, extra=fields)
    return status, message


def failure(request: Request, error: BaseException) -> Reply:
    """Log a request's failure, and make its reply."""
    status, message = log_failure(request, error)
    headers = request.get_response_headers()
    for name in [name for name in headers if str(name).lower().startswith("content-")]:
        del headers[name]  # They describe a body that was never made.
    headers["content-type"] = "application/json"
    return Reply(status, headers, error_body(status, message, request.id))
