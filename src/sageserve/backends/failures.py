"""What an exception from a user's code means for the caller and for the log."""

import contextlib
import errno
import logging
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

import ts
from sagemaker_inference.errors import BaseInferenceToolkitError, UnsupportedFormatError
from ts.utils.util import PredictionException

import sageserve
from sageserve.backends import cuda
from sageserve.backends.request import WAIT, Reply, Request
from sageserve.errors import FAILED_ALLOCATION, SageserveError, error_body, text_of
from sageserve.logs.loggers import log
from sageserve.models.source import HOOKS

_MAX_MESSAGE = 2000
# These exceptions are written for callers. The text of any other may hold a secret.
_FOR_CALLERS = (
    SageserveError | BaseInferenceToolkitError | PredictionException | UnsupportedFormatError
)
_KNOWN_PACKAGES = sys.stdlib_module_names | {
    "sageserve", "torch", "torchaudio", "torchvision", "numpy", "pandas", "PIL", "transformers",
    "tokenizers", "sentencepiece", "jinja2", "huggingface_hub", "timm", "peft",
}  # fmt: skip
_INTERNAL_PATHS = (
    os.path.dirname(sageserve.__file__) + os.sep,
    os.path.join(os.path.dirname(ts.__file__), "model_loader.py"),
    "<frozen importlib",
    os.path.join(os.path.dirname(os.__file__), "importlib"),
    os.path.join(os.path.dirname(os.__file__), "asyncio"),
    contextlib.__file__,
    threading.__file__,
)
_VAGUE_EXPORT_ERROR = "when deserializing the saved"  # See `keep_export_errors`.
_hidden_by_export: list[BaseException] = []  # The latest error that torch.export has only logged.


def keep_export_errors() -> None:
    """Remember the error that `torch.export.load` only logs, so that `real_cause` finds it.

    torch raises an error that says nothing, and does not chain the real one. A log filter or
    handler would not see that once a script has raised the log level or disabled logging.
    """
    logger: Any = logging.getLogger("torch.export")

    def warn_and_keep(*args: Any, **options: Any) -> None:
        logging.Logger.warning(logger, *args, **options)
        if options.get("exc_info") and (error := sys.exc_info()[1]):
            _hidden_by_export[:] = [error.with_traceback(None)]  # The frames hold the weights.

    logger.warning = warn_and_keep


def _leaf_errors(error: BaseException) -> Iterator[BaseException]:
    """Yield the error itself, or the errors that it only stands for."""
    # Python 3.10 has exception groups only through a backport, so they are known by name.
    if any(kind.__name__ == "BaseExceptionGroup" for kind in type(error).__mro__):
        for member in error.exceptions:  # type: ignore[attr-defined]
            yield from _leaf_errors(member)
        return
    from_export = isinstance(error, RuntimeError) and _VAGUE_EXPORT_ERROR in text_of(error)
    yield _hidden_by_export[0] if from_export and _hidden_by_export else error


def real_cause(error: BaseException) -> BaseException:
    """Return the error to report. In a group, one that is meant for callers comes first."""
    return min(_leaf_errors(error), key=lambda each: not isinstance(each, _FOR_CALLERS))


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this error, or one that it was raised from, reports a failed allocation."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if any(map(_is_failed_allocation, _leaf_errors(error))):
            return True
        error = real_cause(error).__cause__
    return False


def _is_failed_allocation(error: BaseException) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    if isinstance(error, RuntimeError):
        named = type(error).__name__ == "OutOfMemoryError"
        return named or bool(FAILED_ALLOCATION.search(text_of(error)))
    return isinstance(error, MemoryError)


def describe(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status and the whole message. `log_failure` decides what a caller sees."""
    cause = real_cause(error)
    if isinstance(cause, SageserveError):
        return cause.status, text_of(cause)
    if isinstance(cause, BaseInferenceToolkitError | PredictionException):
        # A subclass need not have called the constructor that sets these.
        status = getattr(cause, "status_code", None) or getattr(cause, "error_code", None)
        return valid_status(status), text_of(getattr(cause, "message", cause))
    if isinstance(cause, UnsupportedFormatError):
        return 500, " ".join(text_of(cause).split())
    text = text_without_source(cause)
    message = f"{type(cause).__name__}: {text}" if text else type(cause).__name__
    status = 507 if is_out_of_memory(error) else 500
    return status, message


def text_without_source(error: BaseException) -> str:
    """Return an exception's text, without the source code that TorchScript puts before it."""
    text = text_of(error).strip()
    if "Traceback of TorchScript" in text:
        return text.splitlines()[-1].removeprefix("RuntimeError: ")
    return text


def valid_status(status: object) -> int:
    """Return the status that a script has given, or 500 if no reply can have it."""
    code = int(status) if isinstance(status, int) or str(status).isdecimal() else 0  # type: ignore[call-overload]
    return code if 200 <= code <= 599 else 500


def is_internal_frame(frame: FrameType) -> bool:
    """Whether a frame is of the code that only calls a user's, and is left out of tracebacks."""
    return frame.f_code.co_filename.startswith(_INTERNAL_PATHS)


def is_from_libraries(error: BaseException) -> bool:
    """Whether only known libraries have run on the way to this error, so that it can be quoted."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    return packages <= _KNOWN_PACKAGES


def users_traceback(error: BaseException) -> str:
    """Format the traceback from the user's first frame on, unless the message says it all."""
    if isinstance(error, SageserveError):
        return "" if error.__cause__ is None else users_traceback(error.__cause__)
    frame = error.__traceback__
    if frame is None and error.__cause__ is None:  # A hook has returned it, and not raised it.
        return ""
    while frame and is_internal_frame(frame.tb_frame):
        frame = frame.tb_next
    frame = frame or error.__traceback__
    try:
        lines = traceback.format_exception(type(error), error, frame)
    except Exception:  # Formatting calls the exception's special methods, which may be broken.
        lines = ["Traceback (most recent call last):\n", *traceback.format_tb(frame)]
    return "".join(lines).rstrip()


def log_failure(request: Request, error: BaseException) -> tuple[int, str]:
    """Log a request's failure in full, and return the status and the message for its caller."""
    step = request.begin(WAIT)
    request.note_sticky_error(cuda.find_sticky_error(error))
    status, message = describe(error)
    message = message[:_MAX_MESSAGE]
    is_fault = status >= 500 or not all(isinstance(e, _FOR_CALLERS) for e in _leaf_errors(error))
    details = users_traceback(error) if is_fault else ""
    fields = {**request.log_fields, "exception": details, "error": error}
    level = logging.ERROR if is_fault else logging.WARNING
    log.log(level, "Request %s failed with %d: %s", request.id, status, message, extra=fields)

    cause, policy = real_cause(error), request.error_policy
    if policy.shows_details or isinstance(cause, _FOR_CALLERS):
        return status, message
    hook = _hook_in_traceback(error) or policy.steps.get(step) or "A hook"
    reason = ", for lack of memory" if status == 507 else ""
    # The summary is short enough for a WebSocket's reason, which takes 123 bytes.
    summary = f"{hook} raised {type(cause).__name__}{reason}. See the log for request {request.id}."
    return status, summary


def _hook_in_traceback(error: BaseException) -> str | None:
    """Name the innermost hook. The request's step can mislead, as a generator runs in the next."""
    names = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    return next((name for name in reversed(names) if name in HOOKS), None)


def error_reply(request: Request, error: BaseException) -> Reply:
    """Log a request's failure, and make its reply."""
    status, message = log_failure(request, error)
    headers = request.get_response_headers()
    for name in [name for name in headers if str(name).lower().startswith("content-")]:
        del headers[name]  # These headers describe a body that was never made.
    headers["content-type"] = "application/json"
    return Reply(status, headers, error_body(status, message, request.id, request.route, error))
