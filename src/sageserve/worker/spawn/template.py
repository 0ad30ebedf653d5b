"""A process that loads a model once, and forks workers that share its pages.

A worker is forked twice over, which makes it a child of the fork server like any other. So its end
is reported in the same way, and it outlives a template that is killed or frozen.
"""

import contextlib
import fcntl
import gc
import os
import socket
import stat
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from sageserve.protocol import lifecycle, messages
from sageserve.system import processes
from sageserve.worker.channel import WorkerEnd
from sageserve.worker.spawn import forking, shutdown

_NAME = Path("/proc/self/comm")  # The name that `ps` and `top` show.
_PROBE_SECONDS = 10
_ENDING_SECONDS = 0.5  # For threads that have been told to end.
_STATELESS_DEVICES = 1  # The major number of /dev/null, /dev/urandom and the like.
_COMPRESSED_FILES = ("GzipFile", "BZ2File", "LZMAFile", "ZstdFile")
# The flags of an open file that mean the same when it is opened again.
_LASTING_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC | os.O_DIRECT


class TemplateProcess:
    """The template's own side: it keeps the load fit for forking, and then forks the workers."""

    def __init__(self, channel: WorkerEnd, births: int) -> None:
        """`births` is the socket on which each new worker announces itself to the fork server."""
        self._pid = os.getpid()
        self._channel = channel
        self._births = socket.socket(fileno=births)
        self._births.set_inheritable(False)
        self._threads = torch.get_num_threads()  # The count that each worker will have.
        # The first call fixes the size of QNNPACK's and XNNPACK's thread pool, also for forks.
        torch.set_num_threads(self._threads)
        self._safety = ForkSafety()
        self._worker_name = _rename("template")
        # A loader's first progress bar would leave a thread and a shared semaphore behind.
        if module := sys.modules.get("tqdm"):  # torch imports it, if it is installed.
            module.tqdm.monitor_interval = 0
            module.tqdm.set_lock(threading.RLock())

    @contextlib.contextmanager
    def on_one_thread(self) -> Iterator[None]:
        """Compute on one thread during the load, since torch's threads would be missing in a fork.

        Scripts and libraries set the count themselves, and torch has no other way to overrule
        that. So its two functions are replaced meanwhile, and get and set the workers' count.
        """
        get_threads, set_threads = torch.get_num_threads, torch.set_num_threads

        def get_num_threads() -> int:
            return self._threads if is_loading else get_threads()

        def set_num_threads(count: int) -> None:
            set_threads(count)
            if is_loading:
                self._threads = count
                set_threads(1)

        is_loading = True
        set_threads(1)
        torch.get_num_threads, torch.set_num_threads = get_num_threads, set_num_threads  # type: ignore[assignment]
        try:
            yield
        finally:
            is_loading = False  # A script may have imported the two replacements by name.
            torch.get_num_threads, torch.set_num_threads = get_threads, set_threads

    def unsafe_reason(self) -> str | None:
        """Return why no worker can be forked after this load, or None if that is safe."""
        gc.collect()  # What the load has dropped may hold sockets, or a second copy of the weights.
        try:
            return next(self._safety.unsafe_reasons(self._threads), None)
        except OSError as error:
            return f"it could not be tried in a fork: {error}"

    def fork_workers(self) -> WorkerEnd:
        """Fork a worker for each channel that arrives. Only a worker returns, with its channel."""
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
        _rename(self._worker_name)
        with self._births:
            self._births.send(lifecycle.encode(lifecycle.Forked(id, os.getpid(), self._pid)))
        self._safety.reopen_files()
        torch.set_num_threads(self._threads)
        return WorkerEnd(*fds)

    def _fork(self) -> bool:
        """Fork twice. Returns True in the worker, once adopted, and False in the template."""
        forking.reseed()  # A script's fork handlers run before the worker's own reseeding.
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
            os._exit(error.errno or 1)  # This fork has no channel, so its code is the errno.
        while os.getppid() == middle:
            time.sleep(0.0005)
        return True


def _rename(name: str) -> str:
    """Set this process's name, and return the earlier one."""
    with contextlib.suppress(OSError):
        earlier = _NAME.read_text().strip()
        _NAME.write_text(name)
        return earlier
    return name


class ForkSafety:
    """Finds what a load has left in this process that forks of it could not live with.

    Create it before the load: what the process holds by then is the same in any worker.
    """

    def __init__(self) -> None:
        self._files = _open_files()
        self._mappings = _shared_mappings()
        self._threads = forking.thread_ids()
        self._offsets: dict[int, int] = {}  # By descriptor, for the files that forks must reopen.

    def reopen_files(self) -> None:
        """Open the load's files anew in a fork, which would otherwise share their offsets."""
        for fd, offset in self._offsets.items():
            flags = fcntl.fcntl(fd, fcntl.F_GETFL) & _LASTING_FLAGS
            own = os.open(f"/proc/self/fd/{fd}", flags)
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, fd, inheritable=os.get_inheritable(fd))
            os.close(own)

    def unsafe_reasons(self, threads: int) -> Iterator[str]:
        """Yield the reasons not to fork workers with this many threads. A trial fork comes last."""
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            yield "its load has started CUDA"
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if child.status() != psutil.STATUS_ZOMBIE:
                    yield f"its load has left a child process running ({child.name()})"
        yield from self._check_files()
        # Forks would each continue the one compressed stream, and so corrupt it.
        files = [each for each in gc.get_objects() if type(each).__name__ in _COMPRESSED_FILES]
        if any(not file.closed and file.writable() for file in files):
            yield "its load has left a compressed file open for writing"
        for _, name in _shared_mappings() - self._mappings:
            yield f"its load has left writable shared memory ({name})"
        if names := self._new_threads():
            yield f"its load has left threads running ({', '.join(names[:5])})"

        def work_as_a_worker() -> None:
            self.reopen_files()
            torch.set_num_threads(threads)
            forking.run_parallel_operation()

        began = time.monotonic()
        if code := forking.probe(work_as_a_worker, _PROBE_SECONDS):
            hung = time.monotonic() - began > _PROBE_SECONDS
            yield f"a trial fork after its load {'hung' if hung else processes.describe_exit(code)}"

    def _new_threads(self) -> list[str]:
        """Name the threads that the load has started, and that do not end by themselves."""
        if forking.thread_ids() - self._threads:
            forking.probe(lambda: None, _PROBE_SECONDS)  # A fork makes OpenBLAS end its threads.
        deadline = time.monotonic() + _ENDING_SECONDS
        while (new := forking.thread_ids() - self._threads) and time.monotonic() < deadline:
            time.sleep(0.005)
        known = {thread.native_id: thread.name for thread in threading.enumerate()}
        return sorted({known.get(id, "a library's own") for id in new})

    def _check_files(self) -> Iterator[str]:
        """Yield a reason for each new descriptor that cannot be reopened, and note the others."""
        for fd, file in _open_files().items():
            is_device = stat.S_ISCHR(file.st_mode) and os.major(file.st_rdev) == _STATELESS_DEVICES
            earlier = [self._files[each] for each in (fd, 1, 2) if each in self._files]
            if is_device or any(os.path.samestat(file, each) for each in earlier):
                continue
            name, flags = os.readlink(f"/proc/self/fd/{fd}"), fcntl.fcntl(fd, fcntl.F_GETFL)
            if not name.startswith("/"):  # Such as socket:[7] or anon_inode:[eventpoll].
                kind = name.removeprefix("anon_inode:").strip("[]").partition(":")[0]
                yield f"its load has left an open {kind.replace('eventpoll', 'event loop')}"
            elif not (stat.S_ISREG(file.st_mode) or stat.S_ISDIR(file.st_mode)):
                yield f"its load has left {name} open"
            elif flags & os.O_ACCMODE != os.O_RDONLY and not flags & os.O_APPEND:
                yield f"its load has left {name} open for writing"
            else:
                self._offsets[fd] = os.lseek(fd, 0, os.SEEK_CUR)


def _open_files() -> dict[int, os.stat_result]:
    files = {}
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):  # The listing's own descriptor is closed by now.
            files[fd] = os.fstat(fd)
    return files


def _shared_mappings() -> set[tuple[str, str]]:
    """List writable shared mappings by address and name. A write there reaches every fork."""
    lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    return {
        (address, rest[-1].removesuffix(" (deleted)"))
        for address, mode, *rest in (line.split(maxsplit=5) for line in lines)
        if "w" in mode and "s" in mode
    }
