"""What the fork server sets up for all workers, and the check that forking is still safe."""

import contextlib
import importlib
import signal
import traceback
from collections.abc import Sequence

from sageserve.errors import SageserveError, SettingError
from sageserve.worker.spawn import forking

_PROBE_SECONDS, _CUDA_SECONDS = 5, 60
_HAS_CUDA, _LACKS_CUDA = 0, 1
# `code` is here because a model's own code/ folder may be a package, and pdb needs the real one.
_ALWAYS = ("code", "numpy.random", "torch", "sageserve.worker.main")


def import_all(extra: Sequence[str]) -> list[str]:
    """Import what every worker needs, then the user's modules. Returns warnings."""
    for name in _ALWAYS:
        _import(name, SageserveError, f"Workers need {name}, which cannot be imported")
    _set_up_torchscript()
    warnings = []
    outcome = _probe() if extra else _LACKS_CUDA
    for name in extra:
        threads, had_cuda = forking.thread_ids(), outcome == _HAS_CUDA
        _import(name, SettingError, f"SAGESERVE_PRELOAD names {name}, which cannot be imported")
        outcome = _probe()
        if outcome not in (_HAS_CUDA, _LACKS_CUDA):
            _refuse(name, "runs a parallel tensor operation", "hang")
        if had_cuda and outcome == _LACKS_CUDA:
            _refuse(name, "starts CUDA, as even torch.cuda.is_available() does", "have no GPU")
        if forking.thread_ids() - threads:
            warnings.append(
                f"SAGESERVE_PRELOAD: importing {name} starts threads, which forked workers will "
                "lack. If they hang, take it out of the list."
            )
    return warnings


def _set_up_torchscript() -> None:
    """Its first call parses a library of operators, which would cost each worker 50 ms and 3 MB.

    A view computes nothing, so no thread starts. A build for GPUs might start CUDA, though.
    """
    import torch

    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        with contextlib.suppress(Exception):  # It is only a head start.
            unit = torch.jit.CompilationUnit("def flat(x):\n    return x.view(-1)\n")
            unit.flat(torch.empty(1))


def _import(name: str, failure: type[SageserveError], complaint: str) -> None:
    try:
        importlib.import_module(name)
    except BaseException as cause:
        error = failure(f"{complaint}: {type(cause).__name__}: {cause}")
        error.details = traceback.format_exc()
        raise error from None


def _refuse(name: str, deed: str, result: str) -> None:
    raise SettingError(
        f"SAGESERVE_PRELOAD names {name}, whose import {deed}. Workers forked after that would "
        f"{result}. Take it out of the list."
    )


def _probe() -> int:
    """Try in a fork what a worker will do. Returns its exit code."""
    import torch

    def work() -> int:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PROBE_SECONDS)
        with contextlib.suppress(Exception):
            forking.run_parallel_operation()
            signal.alarm(0)
            torch.cuda.init()  # type: ignore[no-untyped-call]
            return _HAS_CUDA
        return _LACKS_CUDA

    return forking.probe(work, _PROBE_SECONDS + _CUDA_SECONDS)
