"""Having glibc keep the memory of one request for the next."""

import contextlib
import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_KEPT_BLOCK = 32 * 2**20
_VARIABLES = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"}


def keep_freed_memory() -> None:
    """Or each call of a model may give its activations back, and fault them in again.

    These are the highest thresholds that glibc would reach by itself. They are set after the load,
    whose spare copy of the weights should go back.
    """
    if _VARIABLES.isdisjoint(os.environ):
        with contextlib.suppress(AttributeError):  # musl has no such function.
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, _MAX_KEPT_BLOCK)
            mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_KEPT_BLOCK)
