"""A process that loads a model once, and forks workers that share its pages.

A worker is forked twice over, which makes it a child of the fork server like any other. So its end
is reported in the same way, and it outlives a template that is killed or frozen.
"""

import contextlib
import gc
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from sageserve.protocol import messages
from sageserve.system import processes
from sageserve.worker.channel import WorkerEnd
from sageserve.worker.spawn import forking, shutdown
from sageserve.worker.spawn.fork_safety import ForkSafety

_NAME = Path("/proc/self/comm")  # What `ps` and `top` show.


class TemplateProcess:
    def __init__(self, channel: WorkerEnd, births: int) -> None:
        """On `births`, the fork server hears of each new worker."""
        self._channel = channel
        self._births = socket.socket(fileno=births)
        self._births.set_inheritable(False)
        self._threads = torch.get_num_threads()  # For each worker.
        # The first call sizes the pool of QNNPACK and XNNPACK for good. A fork makes it anew.
        torch.set_num_threads(self._threads)
        self._holdings = ForkSafety()
        self._is_loading = False
        self._name = _rename("template")
        processes.mark_as_template()
        _make_progress_bars_safe()

    @contextlib.contextmanager
    def on_one_thread(self) -> Iterator[None]:
        """Torch's threads would be missing in a fork. A script sees and sets the workers' count."""
        get_threads, set_threads = torch.get_num_threads, torch.set_num_threads

        def get_num_threads() -> int:
            return self._threads if self._is_loading else get_threads()

        def set_num_threads(count: int) -> None:
            set_threads(count)
            if self._is_loading:
                self._threads = count
                set_threads(1)

        self._is_loading = True
        set_threads(1)
        torch.get_num_threads, torch.set_num_threads = get_num_threads, set_num_threads  # type: ignore[assignment]
        try:
            yield
        finally:
            self._is_loading = False  # For a script that has imported those two by name.
            torch.get_num_threads, torch.set_num_threads = get_threads, set_threads

    def unsafe_reason(self) -> str | None:
        """Why no worker can be forked from what the load has left, if none can."""
        gc.collect()  # What the load has dropped may hold sockets, or a second copy of the weights.
        return self._holdings.unsafe_reason(self._threads)

    def fork_workers(self) -> WorkerEnd:
        """Returns only in a new worker, with that worker's channel."""
        shutdown.freeze_for_forks()
        self._channel.report(messages.Shared())
        while True:
            try:
                id, fds = self._channel.receive_channel()
            except shutdown.StopRequested:
                gc.unfreeze()  # The exit must find the load's objects, to finalize them.
                raise
            if self._fork():
                break
            for fd in fds:
                os.close(fd)
        forking.become_worker()
        _rename(self._name)
        with self._births:
            self._births.send(json.dumps({"id": id, "pid": os.getpid()}).encode())
        self._holdings.reopen_files()
        torch.set_num_threads(self._threads)
        return WorkerEnd(*fds)

    def _fork(self) -> bool:
        """True in the worker, once the fork server has adopted it."""
        forking.reseed()  # For a script's own handlers, which run first in the fork.
        try:
            if middle := os.fork():
                with contextlib.suppress(ChildProcessError):  # The script may ignore SIGCHLD.
                    if code := os.waitstatus_to_exitcode(os.waitpid(middle, 0)[1]):
                        raise OSError(os.strerror(code) if code > 0 else "a fork was killed")
                return False
        except OSError as error:  # Workers that load for themselves need two processes fewer.
            self._channel.report(messages.Unshared(f"its template cannot fork ({error})"))
            shutdown.wait_for_request()
        middle = os.getpid()
        shutdown.disown_exit_hooks()  # A script's fork handlers can add their own in the next fork.
        try:
            if os.fork():
                os._exit(0)
        except OSError as error:
            os._exit(error.errno or 1)  # A fork has no channel to report on.
        while os.getppid() == middle:
            time.sleep(0.0005)
        return True


def _make_progress_bars_safe() -> None:
    """Many loaders show one, and tqdm's first would leave a thread and a shared semaphore."""
    if module := sys.modules.get("tqdm"):  # torch imports it, if it is installed.
        module.tqdm.monitor_interval = 0
        module.tqdm.set_lock(threading.RLock())


def _rename(name: str) -> str:
    """Returns the earlier name."""
    with contextlib.suppress(OSError):
        earlier = _NAME.read_text().strip()
        _NAME.write_text(name)
        return earlier
    return name
