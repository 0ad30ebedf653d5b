"""Imports torch once, and forks a worker or a template whenever the supervisor asks.

It computes nothing: one parallel tensor operation here, or a touch of CUDA, would hang every child.
It also outlives a killed supervisor, just long enough to clean up after it.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from sageserve.errors import SageserveError, SettingError, shortage
from sageserve.protocol import messages
from sageserve.system import processes
from sageserve.worker.channel import WorkerEnd
from sageserve.worker.spawn import forking, shutdown


class ForkServer:
    def __init__(self, control: socket.socket, adopts_orphans: bool) -> None:
        self._control = control
        self._adopts_orphans = adopts_orphans
        self._wakeup = socket.socketpair()
        self._births = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._workers: dict[int, int] = {}  # The supervisor's id for each pid.

    def tell(self, event: str, **facts: Any) -> None:
        self._control.send(json.dumps({"event": event, **facts}).encode())

    def serve(self) -> None:
        """Returns when the supervisor is gone."""
        self._wakeup[1].setblocking(False)
        signal.set_wakeup_fd(self._wakeup[1].fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            readable = select.select([self._control, self._wakeup[0], self._births[0]], [], [])[0]
            self._hear_of_births()
            if self._wakeup[0] in readable:
                self._wakeup[0].recv(4096)
                self._reap()
            if self._control in readable:
                message, fds, *_ = socket.recv_fds(self._control, 8192, 2)
                if not message:
                    return
                order = json.loads(message)
                if "spec" in order:
                    self._fork(order, fds)
                elif "id" in order:
                    self._kill(order["id"])
                else:
                    self.tell("pong")

    def _fork(self, order: dict[str, Any], fds: list[int]) -> None:
        try:
            pid = os.fork()
        except OSError as error:
            self.tell("exited", id=order["id"], code=None, reason=str(shortage(error) or error))
        else:
            if pid == 0:
                forking.exit_after(lambda: self._run_child(order, fds))
            self._on_birth(order["id"], pid)
        for fd in fds:
            os.close(fd)

    def _run_child(self, order: dict[str, Any], fds: list[int]) -> None:
        from sageserve.worker.main import Startup

        forking.become_worker()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if order["as_template"]:
            fds.append(self._births[1].detach())
        for connection in (self._control, *self._wakeup, *self._births):
            connection.close()
        gc.enable()
        if order["as_template"] and not self._adopts_orphans:
            # A template's workers would not become our children, so their deaths would go unseen.
            reason = "the system refuses prctl(PR_SET_CHILD_SUBREAPER), which sharing needs"
            WorkerEnd(*fds[:2]).report(messages.Unshared(reason))
            return
        Startup(order["spec"], order["gpu"], False, *fds).run_warm()

    def _on_birth(self, id: int, pid: int) -> None:
        self._workers[pid] = id
        self.tell("forked", id=id, pid=pid)

    def _hear_of_births(self) -> None:
        """A template's forks become our children, and then say so."""
        with contextlib.suppress(BlockingIOError):
            while True:
                self._on_birth(**json.loads(self._births[0].recv(8192, socket.MSG_DONTWAIT)))

    def _kill(self, id: int) -> None:
        for pid in [pid for pid, known in self._workers.items() if known == id]:
            with contextlib.suppress(ProcessLookupError):  # It went with its template.
                os.kill(pid, signal.SIGKILL)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended
                self._hear_of_births()  # It may have begun and ended since we last looked.
                if pid in self._workers:
                    processes.kill_orphans_of(pid)
                    code = os.waitstatus_to_exitcode(status)
                    self.tell("exited", id=self._workers.pop(pid), code=code)


def main() -> None:
    control_fd, workspace, *modules = sys.argv[1:]
    del sys.argv[1:]
    adopts_orphans = processes.adopt_orphans()
    processes.wake_politely()
    control = socket.socket(fileno=int(control_fd))
    control.set_inheritable(False)
    server = ForkServer(control, adopts_orphans)
    with contextlib.suppress(ConnectionError):
        # Collecting would slow the imports, and later touch pages that the workers could share.
        gc.disable()
        try:
            warnings = import_all(modules)
        except SageserveError as error:
            server.tell("failed", message=str(error), details=error.details[-20_000:])
        else:
            shutdown.freeze_for_forks()
            server.tell("ready", warnings=warnings)
        server.serve()
    processes.kill_descendants()
    shutil.rmtree(workspace, ignore_errors=True)
    os._exit(0)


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
