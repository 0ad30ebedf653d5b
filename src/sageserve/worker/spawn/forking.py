"""The steps around a fork that the fork server and a model's template have in common."""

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

_PROBE_SECONDS, _CUDA_SECONDS = 5, 60
HAS_CUDA, LACKS_CUDA = 0, 1  # The exit codes of a trial fork that did not hang.


def exit_after(work: Callable[[], int | None]) -> NoReturn:
    """Run `work` and exit with its code, without waiting for threads or running exit hooks."""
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
    """Flush the standard streams. After a fork, each child would print their contents again."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # A script may have replaced or closed it.
            stream.flush()


def become_worker() -> None:
    """Give a new child of the fork server, forked or adopted, its own session, mark and seeds."""
    os.setsid()
    processes.die_with_parent()
    processes.mark_descendants()
    shutdown.disown_finalizers()
    reseed()


def reseed() -> None:
    """Seed the random generators anew, or all forks would draw the same numbers."""
    import numpy
    import torch

    torch.default_generator.seed()
    numpy.random.seed()  # Python's own `random` reseeds itself in a fork.


def probe(work: Callable[[], int | None], seconds: float) -> int:
    """Run `work` in a fork and return the exit code. The fork is killed after `seconds`."""
    flush_output()
    if (pid := os.fork()) == 0:
        exit_after(work)
    deadline = time.monotonic() + seconds
    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        if time.monotonic() > deadline:
            os.kill(pid, signal.SIGKILL)
        time.sleep(0.001)
    return os.waitstatus_to_exitcode(ended[1])


def try_as_worker() -> int:
    """Compute and start CUDA in a fork, as a worker will, and return the fork's exit code."""
    import torch

    def work() -> int:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PROBE_SECONDS)
        with contextlib.suppress(Exception):
            run_parallel_operation()
            signal.alarm(0)
            torch.cuda.init()  # type: ignore[no-untyped-call]
            return HAS_CUDA
        return LACKS_CUDA

    return probe(work, _PROBE_SECONDS + _CUDA_SECONDS)


def run_parallel_operation() -> None:
    """Compute on torch's threads, which hangs in the fork of a process that has done so."""
    import torch

    torch.ones(1_000_000).exp().sum()


def thread_ids() -> set[int]:
    """List our threads. Call it right after a fork, for which fork-aware libraries end theirs."""
    return set(map(int, os.listdir("/proc/self/task")))
