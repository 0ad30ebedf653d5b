"""Giving an idle worker's spare memory back to the kernel, for other models to use.

glibc, MKL and oneDNN all keep memory from earlier requests, which together is more than an adapter
needs in all. Returning it after every request would make each one fault it in again.
"""

import contextlib
import ctypes
import os
import threading
import time
from pathlib import Path

import torch

_IDLE_SECONDS = 2
_IDLE_CPU_SECONDS = 0.005  # A worker that has computed less in that time was idle.
_M_ARENA_MAX = -8
_CACHED_KERNELS = 32  # oneDNN would keep 1024 of 30 kB, and compiles one for each length of text.


def limit_kernel_cache() -> None:
    """Keep few of oneDNN's kernels. That suits a transformer, and would slow convolutions."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(_CACHED_KERNELS))


def prepare() -> None:
    """Keep what cannot be given back from growing. Call this before the model's load."""
    if "MALLOC_ARENA_MAX" not in os.environ:  # glibc trims the end of its first arena only.
        with contextlib.suppress(AttributeError):  # musl has no such function.
            ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def start() -> None:
    """Give back what the load has freed, and from now on what each burst of requests leaves."""
    _trim()
    threading.Thread(target=_trim_when_idle, name="trim", daemon=True).start()


def _trim_when_idle() -> None:
    was_busy = False
    while True:
        began = time.process_time()
        time.sleep(_IDLE_SECONDS)
        is_busy = time.process_time() - began > _IDLE_CPU_SECONDS
        if was_busy and not is_busy:
            _trim()
        was_busy = is_busy


def _trim() -> None:
    """Free only what is unused, so that a request may begin meanwhile."""
    with contextlib.suppress(OSError, AttributeError):  # Some builds of torch have no MKL.
        library = Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"
        ctypes.CDLL(str(library), os.RTLD_NOLOAD).mkl_serv_free_buffers()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
