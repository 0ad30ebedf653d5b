"""Asking a worker or a template to exit by itself, so that its script can save its work."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Collection

from sageserve.protocol import frames

log = logging.getLogger(__name__)

# Python misses a signal that arrives just before a blocking call, so the signal is repeated.
_REPEAT_SECONDS = 0.1


def ask_to_exit(live_pids: Callable[[], Collection[int]], kill: Callable[[], None]) -> None:
    """Signal these processes until they have ended, and call `kill` if their time runs out."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + frames.EXIT_SECONDS

    def ask() -> None:
        if not (pids := live_pids()):
            return
        if loop.time() > deadline:
            log.warning(
                "Process %d has not exited within %d s, so it is killed. Its exit hooks may not "
                "have finished.", min(pids), frames.EXIT_SECONDS,
            )  # fmt: skip
            kill()
            return
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, frames.STOP)
        loop.call_later(_REPEAT_SECONDS, ask)

    ask()
