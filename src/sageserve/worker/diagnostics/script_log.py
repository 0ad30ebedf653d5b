"""Where a script's own `logging` calls go, and how they look."""

import functools
import logging
import os
import sys
from collections.abc import Mapping
from typing import Any

from sageserve.backends.request import current_requests
from sageserve.logs.formats import JsonFormatter
from sageserve.protocol.spec import WorkerSpec
from sageserve.worker.diagnostics.prints import write_lines

# At DEBUG these libraries log whole requests, including the role's session token or other secrets.
_NETWORK_LIBRARIES = (
    "boto3", "botocore", "aiobotocore", "s3transfer", "s3fs", "urllib3", "requests_oauthlib",
    "httpx", "httpcore", "hpack", "aiohttp", "websockets",
)  # fmt: skip


def set_up(spec: WorkerSpec) -> None:
    """Send the root logger to stdout, and let a script's `basicConfig` still adjust it."""
    configure, root = logging.basicConfig, logging.getLogger()
    configure(stream=sys.stdout, force=True)
    (output,) = root.handlers
    output.setFormatter(_ScriptText())
    _set_root_level(spec.settings.log_level)
    if spec.settings.log_format == "json":
        _make_all_json(_ScriptJson(spec.name))

    @functools.wraps(configure)
    def configure_again(**options: Any) -> None:
        """Apply a format and a level, which the real `basicConfig` ignores on a second call.

        A log file is still ignored, since the model's folder is read-only.
        """
        if options.get("force") or output not in root.handlers:
            configure(**options)
            _set_root_level(root.level)
            return
        if "format" in options:
            layout = options["format"], options.get("datefmt"), options.get("style", "%")
            output.setFormatter(logging.Formatter(*layout))
        if options.get("level") is not None:
            _set_root_level(min(root.level, logging.Logger("", options["level"]).level))

    logging.basicConfig = configure_again


def _set_root_level(level: int) -> None:
    """Set the root logger's level, but keep the network libraries from inheriting DEBUG."""
    logging.getLogger().setLevel(level)
    if level < logging.INFO:
        for library in map(logging.getLogger, _NETWORK_LIBRARIES):
            library.setLevel(library.level or logging.INFO)


class _ScriptText(logging.Formatter):
    """Formats a script's record as text, with the ids of the requests that it is working on."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        ids = ", ".join(request.id for request in current_requests.get())
        prefix = f"{self.formatTime(record)} {record.levelname}"
        return f"{prefix} [{ids}] {record.message}" if ids else f"{prefix} {record.message}"


class _ScriptJson(JsonFormatter):
    """Formats a script's record as JSON, with its model, worker and requests."""

    def __init__(self, model: str) -> None:
        super().__init__()
        self._model = model

    def fields(self, record: logging.LogRecord) -> Mapping[str, Any]:
        fields, requests = {"model": self._model, "worker": os.getpid()}, current_requests.get()
        if len(requests) == 1:
            return fields | requests[0].log_fields
        return fields | {"request_ids": [request.id for request in requests]}


def _make_all_json(formatter: JsonFormatter) -> None:
    """Write each record that is bound for stdout or stderr once, as JSON.

    Scripts and libraries add stream handlers at any time, and each would repeat the record as text.
    `logging` has no hook for a new handler, so the method is replaced on the class.
    """
    emit = logging.StreamHandler.emit

    def emit_once(handler: "logging.StreamHandler[Any]", record: logging.LogRecord) -> None:
        if not _is_stdout_or_stderr(handler.stream):
            emit(handler, record)
        elif not hasattr(record, "_is_written"):
            record._is_written = True
            try:
                write_lines(1, f"{formatter.format(record)}\n".encode())
            except Exception:
                handler.handleError(record)

    logging.StreamHandler.emit = emit_once  # type: ignore[method-assign, assignment]
    logging.captureWarnings(True)


def _is_stdout_or_stderr(stream: Any) -> bool:
    try:
        return stream.fileno() in (1, 2)
    except (AttributeError, OSError, ValueError):
        return False
