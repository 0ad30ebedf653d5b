"""The fork server: it imports torch once, and forks a worker or a template when the server asks.

That import is most of a worker's start and memory. The fork server computes nothing: one parallel
tensor operation here, or a touch of CUDA, would hang every child. It also outlives a killed server,
just long enough to clean up after it.
"""

import contextlib
import gc
import importlib
import os
import select
import shutil
import signal
import socket
import sys
import traceback
from collections.abc import Sequence

from sageserve.errors import SageserveError, SettingError, shortage
from sageserve.protocol import lifecycle, messages
from sageserve.system import processes
from sageserve.worker.channel import WorkerEnd
from sageserve.worker.spawn import forking, huggingface_preload, shutdown
from sageserve.worker.spawn.held_modules import HeldModules

# `code` is here because a model's own code/ folder may be a package, and pdb needs the real one.
_ALWAYS_IMPORTED = ("code", "numpy.random", "torch", "sageserve.worker.main")


class ForkServer:
    """Carries out the server's requests, and reports when each child begins and ends."""

    def __init__(self, control: socket.socket, adopts_orphans: bool, held: HeldModules) -> None:
        self._control = control
        self._adopts_orphans = adopts_orphans
        self._held = held
        self._wakeup = socket.socketpair()  # SIGCHLD writes to this pair, which ends the `select`.
        # A template's workers announce themselves here, once they have become our children.
        self._births = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._ids: dict[int, int] = {}  # The server's id for each child, by pid.

    def send(self, event: lifecycle.Event) -> None:
        self._control.send(lifecycle.encode(event))

    def serve(self) -> None:
        """Handle requests and reap children until the server is gone."""
        self._wakeup[1].setblocking(False)
        signal.set_wakeup_fd(self._wakeup[1].fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        while True:
            readable = select.select([self._control, self._wakeup[0], self._births[0]], [], [])[0]
            self._read_births()
            if self._wakeup[0] in readable:
                self._wakeup[0].recv(4096)
                self._reap()
            if self._control in readable:
                data, fds, *_ = socket.recv_fds(self._control, 8192, 2)
                if not data:
                    return
                match request := lifecycle.decode(data):
                    case lifecycle.ForkRequest():
                        self._fork(request, fds)
                    case lifecycle.KillRequest(id):
                        pids = [pid for pid, known in self._ids.items() if known == id]
                        processes.send_signal(pids, signal.SIGKILL)
                    case lifecycle.Ping():
                        self.send(request)

    def _fork(self, request: lifecycle.ForkRequest, fds: list[int]) -> None:
        try:
            pid = os.fork()
        except OSError as error:
            exit_reason = f"could not be forked: {shortage(error) or error}"
            self.send(lifecycle.Exited(request.id, None, exit_reason))
        else:
            if pid == 0:
                forking.exit_after(lambda: self._run_child(request, fds))
            self._on_birth(lifecycle.Forked(request.id, pid, pid if request.as_template else None))
        for fd in fds:
            os.close(fd)

    def _run_child(self, request: lifecycle.ForkRequest, fds: list[int]) -> None:
        """Shed the fork server's state in a new child, and run it as a worker or a template."""
        from sageserve.worker.main import Startup

        forking.become_worker()
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if request.as_template:
            fds.append(self._births[1].detach())
        for connection in (self._control, *self._wakeup, *self._births):
            connection.close()
        gc.enable()
        if request.as_template and not self._adopts_orphans:
            # A template's workers would not become our children, so their deaths would go unseen.
            reason = "the system refuses prctl(PR_SET_CHILD_SUBREAPER), which sharing needs"
            WorkerEnd(*fds[:2]).report(messages.Unshared(reason))
            return
        Startup(request.spec, request.gpu, False, *fds).run_forked(self._held)

    def _on_birth(self, birth: lifecycle.Forked) -> None:
        self._ids[birth.pid] = birth.id
        self.send(birth)

    def _read_births(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while True:
                birth = lifecycle.decode(self._births[0].recv(8192, socket.MSG_DONTWAIT))
                assert isinstance(birth, lifecycle.Forked)
                self._on_birth(birth)

    def _reap(self) -> None:
        """Report each child that has ended, once the processes that it had started are gone."""
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                self._read_births()  # The child may have begun and ended since the last read.
                if pid in self._ids:
                    processes.kill_orphans_of(pid)
                    code = os.waitstatus_to_exitcode(status)
                    self.send(
                        lifecycle.Exited(self._ids.pop(pid), code, processes.describe_exit(code))
                    )


def _preload(modules: Sequence[str], for_huggingface: bool, held: HeldModules) -> list[str]:
    """Import what every worker needs, the user's modules and Hugging Face's. Return warnings."""
    for name in _ALWAYS_IMPORTED:
        _import(name, SageserveError, f"Workers need {name}, which cannot be imported")
    _set_up_torchscript()
    warnings = _import_users([name for name in modules if name != "transformers"])
    if for_huggingface or "transformers" in modules:
        with held.holding(huggingface_preload.PACKAGES):
            warnings += huggingface_preload.preload()
            if "transformers" in modules and "transformers" not in sys.modules:
                warnings += _import_users(["transformers"])  # This refuses one that is missing.
    return warnings


def _import_users(modules: Sequence[str]) -> list[str]:
    """Import the user's modules, with a trial fork after each to check that forks still work."""
    warnings = []
    outcome = forking.try_as_worker() if modules else forking.LACKS_CUDA
    for name in modules:
        threads, had_cuda = forking.thread_ids(), outcome == forking.HAS_CUDA
        _import(name, SettingError, f"SAGESERVE_PRELOAD names {name}, which cannot be imported")
        outcome = forking.try_as_worker()
        if outcome not in (forking.HAS_CUDA, forking.LACKS_CUDA):
            _refuse(name, "runs a parallel tensor operation", "hang")
        if had_cuda and outcome == forking.LACKS_CUDA:
            _refuse(name, "starts CUDA, as even torch.cuda.is_available() does", "have no GPU")
        if forking.thread_ids() - threads:
            warnings.append(
                f"SAGESERVE_PRELOAD: importing {name} starts threads, which forked workers will "
                "lack. If they hang, take it out of the list."
            )
    return warnings


def _set_up_torchscript() -> None:
    """Make TorchScript parse its operators now, which would cost each worker 50 ms and 3 MB.

    A view computes nothing, so no thread starts. A build for GPUs might start CUDA, and is skipped.
    """
    import torch

    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        with contextlib.suppress(Exception):  # Workers manage without this head start.
            unit = torch.jit.CompilationUnit("def flat(x):\n    return x.view(-1)\n")
            unit.flat(torch.empty(1))


def _import(name: str, failure: type[SageserveError], complaint: str) -> None:
    try:
        importlib.import_module(name)
    except BaseException as cause:
        message = f"{complaint}: {type(cause).__name__}: {cause}"
        raise failure(message, traceback.format_exc()) from None


def _refuse(name: str, cause: str, effect: str) -> None:
    raise SettingError(
        f"SAGESERVE_PRELOAD names {name}, whose import {cause}. Workers forked after that would "
        f"{effect}. Take it out of the list."
    )


def main() -> None:
    """Preload, serve until the server is gone, and then remove what it may have left."""
    control_fd, workspace, for_huggingface, *modules = sys.argv[1:]
    del sys.argv[1:]
    adopts_orphans = processes.adopt_orphans()
    processes.use_batch_scheduling()
    control = socket.socket(fileno=int(control_fd))
    control.set_inheritable(False)
    held = HeldModules()
    server = ForkServer(control, adopts_orphans, held)
    with contextlib.suppress(ConnectionError):
        # Collecting would slow the imports, and later touch pages that the workers could share.
        gc.disable()
        try:
            warnings = _preload(modules, for_huggingface == "1", held)
        except SageserveError as error:
            server.send(messages.Failed(str(error), error.details[-20_000:]))
        else:
            shutdown.freeze_for_forks()
            server.send(lifecycle.Preloaded(warnings))
        server.serve()
    processes.kill_descendants()
    shutil.rmtree(workspace, ignore_errors=True)
    os._exit(0)
