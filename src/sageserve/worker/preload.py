"""What the fork server imports, and the check that forking is still safe afterwards."""

import importlib
import os
import signal
import traceback
from collections.abc import Sequence

from sageserve.errors import SageserveError, SettingError

_PROBE_SECONDS = 5
# `code` is here because a model's own code/ folder may be a package, and pdb needs the real one.
_ALWAYS = ("code", "numpy.random", "torch", "sageserve.worker.main")


def import_all(extra: Sequence[str]) -> list[str]:
    """Import what every worker needs, then the user's modules. Returns warnings."""
    for name in _ALWAYS:
        _import(name, SageserveError, f"Workers need {name}, which cannot be imported")
    warnings = []
    for name in extra:
        threads = _threads_after_fork(name)
        _import(name, SettingError, f"SAGESERVE_PRELOAD names {name}, which cannot be imported")
        if _threads_after_fork(name) > threads:
            warnings.append(
                f"SAGESERVE_PRELOAD: importing {name} starts threads, which forked workers will "
                "lack. If they hang, take it out of the list."
            )
    return warnings


def _import(name: str, failure: type[SageserveError], complaint: str) -> None:
    try:
        importlib.import_module(name)
    except BaseException as cause:
        error = failure(f"{complaint}: {type(cause).__name__}: {cause}")
        error.details = traceback.format_exc()
        raise error from None


def _threads_after_fork(name: str) -> int:
    """Try a parallel operation in a fork. Libraries that know about forks end their threads."""
    import torch

    pid = os.fork()
    if pid == 0:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(_PROBE_SECONDS)
            torch.ones(1_000_000).exp().sum()
        finally:
            os._exit(0)
    hung = os.waitpid(pid, 0)[1] != 0
    if hung or torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        deed = "runs a parallel tensor operation" if hung else "initialises CUDA"
        raise SettingError(
            f"SAGESERVE_PRELOAD names {name}, whose import {deed}. Workers forked after that "
            "would hang. Take it out of the list."
        )
    return len(os.listdir("/proc/self/task"))
