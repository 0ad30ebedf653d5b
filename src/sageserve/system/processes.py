"""Starting, finding, signalling and killing processes on Linux."""

import contextlib
import ctypes
import os
import resource
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

# Signals that stop the server cleanly. A closed terminal sends SIGHUP, unless `nohup` ignores it.
STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
    STOP_SIGNALS.add(signal.SIGHUP)

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
# Linux has not enforced this limit since 2.4, and a process keeps it through fork, exec and setsid.
_RLIMIT_LOCKS = 10
_KILL_SECONDS = 3  # A process that is stuck in a driver may never end.
_libc = ctypes.CDLL(None, use_errno=True)
# prctl is looked up now, since after a fork a thread that is gone may hold the loader's lock.
_prctl = _libc.prctl


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that started it ends.

    Some sandboxes refuse this, which is no reason to fail: it only matters after the parent has
    been killed, and such a sandbox ends all its processes together.
    """
    _prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)


def adopt_orphans() -> bool:
    """Become the parent of any descendant that loses its own, so that none can slip away.

    Returns False if the system refuses, as AWS Lambda does.
    """
    return bool(_prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)


def use_batch_scheduling() -> None:
    """Keep this process and its children from preempting a running process when they wake.

    A request passes through a dozen threads. If each one preempts the last, caches never get warm.
    """
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def send_signal(pids: Iterable[int], number: int) -> None:
    """Signal those of these processes that still exist."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


@contextlib.contextmanager
def paused(pids: list[int]) -> Iterator[None]:
    """Stop these processes for the length of a block."""
    send_signal(pids, signal.SIGSTOP)
    try:
        yield
    finally:
        send_signal(pids, signal.SIGCONT)


def children(pid: int) -> list[int]:
    """List a process's children from the kernel's own list, where psutil would scan them all."""
    found: list[int] = []
    if not os.path.exists("/proc/thread-self/children"):
        import psutil

        with contextlib.suppress(OSError, psutil.Error):
            found = [child.pid for child in psutil.Process(pid).children()]
        return found
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):  # The thread has just ended.
                found += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_bytes().split())
    return found


def descendants(pid: int) -> list[int]:
    return [found for child in children(pid) for found in (child, *descendants(child))]


def mark_descendants() -> None:
    """Mark this process and all that come from it with its pid, in an unused resource limit.

    A helper that starts its own session and loses its parent has no other tie to its worker.
    """
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(_RLIMIT_LOCKS, (os.getpid(), resource.getrlimit(_RLIMIT_LOCKS)[1]))


def mark_of(pid: int) -> int | None:
    """Return the pid of the worker or template that this process is, or descends from."""
    with contextlib.suppress(OSError):
        if (mark := resource.prlimit(pid, _RLIMIT_LOCKS)[0]) > 0:
            return mark
    return None


def kill_orphans_of(pid: int) -> None:
    """Kill what a dead child had started, also in other sessions. This needs `adopt_orphans`."""

    def is_its_own(orphan: int) -> bool:
        with contextlib.suppress(OSError):
            return os.getpgid(orphan) == pid or mark_of(orphan) == pid
        return False

    kill_group(pid)
    _kill_children(is_its_own)


def kill_descendants() -> None:
    """Kill every process below this one. This needs `adopt_orphans`."""
    _kill_children(lambda _: True)


def _kill_children(is_chosen: Callable[[int], bool]) -> None:
    """Kill the chosen children and all below them, in rounds, since orphans become children."""
    deadline = time.monotonic() + _KILL_SECONDS
    while time.monotonic() < deadline:
        if not (pids := [pid for pid in children(os.getpid()) if is_chosen(pid)]):
            return
        for pid in pids:
            for each in (*descendants(pid), pid):
                with contextlib.suppress(OSError):
                    os.kill(each, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        time.sleep(0.001)


def describe_exit(code: int) -> str:
    """Put a return code, negative for a signal, into words."""
    if code >= 0:
        return f"exited with code {code}"
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL, which usually means that memory ran out"
    names = {known.value: known.name for known in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"


def memory_file(name: str) -> int:
    """Create a file in memory. conda's builds of Python lack `os.memfd_create`."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def descriptor_path(fd: int) -> str:
    """Return a short path by which this user's other processes can open one of our descriptors."""
    return f"/proc/{os.readlink('/proc/self')}/fd/{fd}"


def activated(environ: Mapping[str, str], python: str | Path | None) -> dict[str, str]:
    """Return the variables as `activate` would leave them for the environment of `python`."""
    if python is None:
        return dict(environ)
    commands = Path(python).parent
    path = f"{commands}{os.pathsep}{environ.get('PATH', os.defpath)}"
    return {**environ, "PATH": path, "VIRTUAL_ENV": str(commands.parent)}


def python_command(python: str, module: str, *arguments: str) -> list[str]:
    """Build a command for a module's `main`. With `-m`, the working folder could shadow it."""
    code = f"import sys; sys.path[:] = filter(None, sys.path); import {module} as m; m.main()"
    return [python, "-c", code, *arguments]
