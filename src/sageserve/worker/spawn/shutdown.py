"""The orderly exit of a worker or a template, in which a script gets to save its work.

This module repeats the steps of Python's own exit, for which the standard library has no public
names. The real exit would also destroy objects that a fork has inherited and its siblings still
need, such as a temporary folder. It would copy torch's shared pages to do so, and yet skip any
file that a daemon thread holds.
"""

import _io
import atexit
import contextlib
import ctypes
import faulthandler
import gc
import inspect
import logging
import multiprocessing.util
import os
import signal
import threading
import traceback
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

from sageserve.protocol import frames

_THREAD_SECONDS = frames.EXIT_SECONDS / 2  # The other half is for the exit hooks.

# The files and log handlers that a parent froze before its fork. `gc.get_objects` omits them.
_frozen_buffers: list[weakref.ref[Any]] = []


class StopRequested(SystemExit):
    """Raised on the main thread when the pool asks this process to exit."""


@contextlib.contextmanager
def on_request() -> Iterator[None]:
    """Let the pool's signal interrupt this block, and then end the process in good order."""

    def interrupt(*_: object) -> NoReturn:
        signal.signal(frames.STOP, signal.SIG_IGN)  # The pool repeats the signal.
        raise StopRequested(0)

    signal.signal(frames.STOP, interrupt)
    try:
        yield
    except StopRequested:
        _run_exit_steps()
        os._exit(0)


def prepare_own_exit() -> None:
    """Take the same steps for an exit that the pool has not asked for, and so may not time."""
    signal.signal(frames.STOP, signal.SIG_IGN)
    try:
        # This timer needs no GIL, so it also ends a process that hangs in native code.
        faulthandler.dump_traceback_later(frames.EXIT_SECONDS, exit=True, file=2)
    except RuntimeError:  # The timer's thread cannot start, and nothing else would end a hang.
        return
    _run_exit_steps()


def wait_for_request() -> NoReturn:
    """Block until the pool asks this process to exit."""
    while True:
        threading.Event().wait()


def freeze_for_forks() -> None:
    """Prepare this process's objects to be inherited.

    Buffers are emptied, or each fork would write their contents again. The objects are frozen, or
    a fork's garbage collections would write to the page of every one.
    """
    _frozen_buffers.extend(map(weakref.ref, _own_buffers()))
    gc.freeze()
    _flush_buffers()  # After the freeze, this need not search all of torch's objects again.


def disown_finalizers() -> None:
    """In a fork, leave the clean-up of inherited objects to the process that made them."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def disown_exit_hooks() -> None:
    """In a template's fork, keep only the exit hooks that clean up after each process."""
    atexit._clear()
    atexit.register(logging.shutdown)
    atexit.register(weakref.finalize._exitfunc)  # type: ignore[attr-defined]
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]


def _run_exit_steps() -> None:
    _flush_buffers()  # Any later step may hang, and then this process is killed.
    _wait_for_threads()
    atexit._run_exitfuncs()
    _finalize_objects()


def _wait_for_threads() -> None:
    """Wait for executors and for threads that are not daemons, but not for an endless one."""

    def give_up(*_: object) -> NoReturn:
        raise TimeoutError

    signal.signal(signal.SIGALRM, give_up)
    with contextlib.suppress(TimeoutError):
        signal.setitimer(signal.ITIMER_REAL, _THREAD_SECONDS)
        threading._shutdown()  # type: ignore[attr-defined]
        signal.setitimer(signal.ITIMER_REAL, 0)


def _finalize_objects() -> None:
    """Run the `__del__` methods of this process's own objects, and finish its compressed files."""
    objects = gc.get_objects()
    with_del = {
        kind
        for kind in set(map(type, objects))
        if any(inspect.isfunction(vars(base).get("__del__")) for base in kind.__mro__)
    }
    for each in objects:
        if type(each) in with_del:
            try:
                each.__del__()
            except Exception:
                traceback.print_exc()
    _flush_buffers()
    # Close only wrappers such as GzipFile. The plain files that they write into must stay open.
    for each in objects:
        if issubclass(type(each), _io._IOBase) and type(each).__module__ != "_io":
            with contextlib.suppress(Exception):
                each.close()
    _flush_buffers()


def _own_buffers() -> list[Any]:
    """List the files and log handlers that this process has not inherited frozen."""
    # `io.IOBase` would be slower to check, and `isinstance` would wake lazy proxies.
    kinds = (_io._IOBase, logging.Handler)
    return [each for each in gc.get_objects() if issubclass(type(each), kinds)]


def _flush_buffers() -> None:
    """Flush every file and log handler, the inherited ones and those of C libraries too."""
    frozen: list[Any] = [reference() for reference in _frozen_buffers]
    for buffer in [*_own_buffers(), *frozen]:
        with contextlib.suppress(Exception):  # Many are closed or gone.
            buffer.flush()
    ctypes.CDLL(None).fflush(None)
