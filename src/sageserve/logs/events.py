"""What the server finds and logs, as data for the `sageserve` command that has started it.

Each event is a line of JSON: its name, and an object of facts with the monotonic time in `at`.
"""

import contextlib
import json
import logging
import os
import time

# The command sets these variables. The first names the file of events, and the second the file
# for a profile of the worker's requests.
VARIABLE = "_SAGESERVE_EVENTS_FILE"
PROFILE_VARIABLE = "_SAGESERVE_PROFILE_FILE"


def write(event: str, **facts: object) -> None:
    """Append an event to the file of events, if the command has asked for one."""
    if path := os.environ.get(VARIABLE):
        line = json.dumps([event, {**facts, "at": time.monotonic()}], default=str) + "\n"
        # A single write keeps the lines of several processes from mixing.
        with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
            file.write(line.encode())


class LogEvents(logging.Handler):
    """Writes each log record as a `log` event."""

    def __init__(self, formatter: logging.Formatter | None) -> None:
        super().__init__()
        self.setFormatter(formatter)

    def emit(self, record: logging.LogRecord) -> None:
        write(
            "log",
            level=record.levelno,
            message=record.getMessage(),
            exception=getattr(record, "exception", None),
            text=self.format(record),
            request=getattr(record, "request_id", None),
        )
