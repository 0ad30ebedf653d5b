"""How a worker sets up its process: for the script, for the kernel and for the allocator."""

import contextlib
import ctypes
import faulthandler
import logging
import os
import sys
from pathlib import Path

from sageserve.backends.script import importer
from sageserve.logs.loggers import log
from sageserve.protocol import frames
from sageserve.protocol.spec import WorkerSpec
from sageserve.worker.diagnostics import prints, script_log

# If the kernel must kill, it takes a loading worker first. A template's end would free nothing.
OOM_SCORE_LOADING, OOM_SCORE_SERVING, OOM_SCORE_TEMPLATE = 1000, 500, 0

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_OMP_PAUSE_SOFT = 1
_MAX_KEPT_BLOCK = 32 * 2**20
_MALLOC_VARIABLES = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"}


def prepare_for_script(spec: WorkerSpec) -> None:
    """Make the process look to a script as sagemaker-pytorch-inference's worker would."""
    faulthandler.enable()
    faulthandler.register(frames.SHOW_STACK)
    log.setLevel(min(spec.settings.log_level, logging.ERROR))  # A failure's cause is never hidden.
    prints.set_up()
    script_log.set_up(spec)
    sys.argv[:] = [spec.script_file or "worker"]
    # python-dotenv takes a main module without a file for a prompt. A child that multiprocessing
    # spawns runs that file, so it must be one with no code.
    sys.modules["__main__"].__file__ = os.path.join(os.path.dirname(__file__), "__init__.py")
    sys.dont_write_bytecode = True  # The model's folder is not ours to write to.
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    os.chdir(spec.root)
    importer.put_first(spec.import_paths)


def export_import_paths(spec: WorkerSpec) -> None:
    """Let a Python that the script starts find the script's modules."""
    paths = [*importer.leading_paths(spec.import_paths), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def set_oom_score(score: int) -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(str(score))


def keep_freed_memory() -> None:
    """Have glibc keep freed memory, so that each call of a model need not fault it in again.

    These are the highest thresholds that glibc would reach by itself. They are set after the load,
    whose spare copy of the weights should go back to the kernel.
    """
    if _MALLOC_VARIABLES.isdisjoint(os.environ):
        with contextlib.suppress(AttributeError):  # musl has no such function.
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, _MAX_KEPT_BLOCK)
            mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_KEPT_BLOCK)


def release_openmp_threads() -> None:
    """End the threads that OpenMP keeps for this thread, which will compute no more.

    With more threads than cores, GNU's OpenMP has all of them sleep between two operations.
    """
    with contextlib.suppress(AttributeError):  # Not every build of torch shows this function.
        ctypes.CDLL(None).omp_pause_resource_all(_OMP_PAUSE_SOFT)
