"""What the server finds and logs, as data for the `sageserve` command that has started it."""

import contextlib
import json
import logging
import os
import time

VARIABLE = "_SAGESERVE_EVENTS_FILE"  # Names a file that gets a line of JSON for each event.
PROFILE_VARIABLE = "_SAGESERVE_PROFILE_FILE"  # Names one for a profile of the worker's requests.


def write(event: str, **facts: object) -> None:
    if path := os.environ.get(VARIABLE):
        line = json.dumps([event, {**facts, "at": time.monotonic()}], default=str) + "\n"
        # One write, so that the lines of several processes do not mix.
        with contextlib.suppress(OSError), open(path, "ab", buffering=0) as file:
            file.write(line.encode())


class LogEvents(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        write(
            "log",
            level=record.levelno,
            message=record.getMessage(),
            exception=getattr(record, "exception", None),
            text=self.format(record),
            request=getattr(record, "request_id", None),
        )
