"""Giving an idle worker's freed memory back to the kernel, for other models to use.

glibc keeps what a large request has freed, which can be more than all that an adapter needs.
Returning it after every request would make each one fault it in again.
"""

import ctypes
import threading
import time
from collections.abc import Callable

_IDLE_SECONDS = 2
_IDLE_CPU_SECONDS = 0.005  # A worker that has computed less in that time was idle.


def start_trimming() -> None:
    """Return what the load has freed, and from now on what each spell of requests frees."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # musl has no such function.
        trim(0)
        threading.Thread(target=_trim_when_idle, args=[trim], name="trim", daemon=True).start()


def _trim_when_idle(trim: Callable[[int], int]) -> None:
    was_busy = False
    while True:
        began = time.process_time()
        time.sleep(_IDLE_SECONDS)
        is_busy = time.process_time() - began > _IDLE_CPU_SECONDS
        if was_busy and not is_busy:
            trim(0)
        was_busy = is_busy
