"""Our own log: one format for every process, apart from the root logger, which is the user's."""

import contextlib
import logging
import sys


def configure(level: int) -> None:
    # A lone surrogate in a user's message must not turn a log line into a logging error.
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("sageserve")
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(min(level, logging.ERROR))  # The cause of a failure is never hidden.
