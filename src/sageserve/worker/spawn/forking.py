"""What the fork server and a model's template both do in their forks."""

import contextlib
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from sageserve.system import processes
from sageserve.worker.spawn import shutdown


def exit_after(work: Callable[[], int | None]) -> NoReturn:
    """End this process with the work's exit code, whatever threads and exit hooks there are."""
    code = 1
    try:
        code = work() or 0
    except SystemExit as exit:
        code = exit.code if isinstance(exit.code, int) else 1
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        os._exit(code)


def flush_output() -> None:
    """Also before a fork, or each child would print it again."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # A script may have replaced or closed it.
            stream.flush()


def become_worker() -> None:
    """For a new child of the fork server, be it forked or adopted."""
    os.setsid()
    processes.die_with_parent()
    processes.mark_descendants()
    shutdown.disown_finalizers()
    reseed()


def reseed() -> None:
    import numpy
    import torch

    torch.default_generator.seed()
    numpy.random.seed()  # Python's own `random` reseeds itself in a fork.


def probe(work: Callable[[], int | None], seconds: float) -> int:
    """Try something in a fork, and return its exit code. One that hangs is killed."""
    flush_output()
    if (pid := os.fork()) == 0:
        exit_after(work)
    deadline = time.monotonic() + seconds
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.001)
    return os.waitstatus_to_exitcode(ended[1])


def run_parallel_operation() -> None:
    """This hangs in the fork of a process that has run one."""
    import torch

    torch.ones(1_000_000).exp().sum()


def thread_ids() -> set[int]:
    """Ask right after a fork, since libraries that know about forks end their threads for one."""
    return set(map(int, os.listdir("/proc/self/task")))
