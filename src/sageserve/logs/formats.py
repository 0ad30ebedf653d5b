"""How a log record becomes a line, in the `serve` process and in workers alike."""

import json
import logging
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from sageserve.protocol import frames

# Our own records carry these as attributes, where they apply. `exception` is a traceback's text.
FIELDS = ("model", "worker", "request_id", "inference_id", "exception")
_INFERENCE_ID = b"x-amzn-sagemaker-inference-id"


class TextFormatter(logging.Formatter):
    """Formats a record as text, followed by the traceback that a worker has sent with it."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(message)s")

    def format(self, record: logging.LogRecord) -> str:
        text, exception = super().format(record), getattr(record, "exception", None)
        return f"{text}\n{exception}" if exception else text


class JsonFormatter(logging.Formatter):
    """Formats a record as one line of JSON."""

    def fields(self, record: logging.LogRecord) -> Mapping[str, Any]:
        return {name: getattr(record, name, None) for name in FIELDS}

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, timezone.utc)
        line = {
            "time": time.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "level": record.levelname,
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name, value in self.fields(record).items() if value},
        }
        if record.exc_info and record.exc_info[0]:
            line["exception"] = self.formatException(record.exc_info)
        if record.stack_info:
            line["stack"] = record.stack_info
        return json.dumps(line)


def inference_id(headers: frames.Headers) -> str | None:
    """Return the id that a caller has given SageMaker, and that data capture records."""
    values = (value for name, value in headers if name.lower() == _INFERENCE_ID)
    return next(values, b"").decode(errors="replace") or None
