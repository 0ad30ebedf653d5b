"""Imports torch once, and forks a worker or a template whenever the supervisor asks.

It computes nothing: one parallel tensor operation here, or a touch of CUDA, would hang every child.
It also outlives a killed supervisor, just long enough to clean up after it.
"""

import contextlib
import gc
import json
import os
import select
import shutil
import signal
import socket
import sys
from typing import Any

from sageserve.errors import SageserveError, shortage
from sageserve.protocol import messages
from sageserve.system import processes
from sageserve.worker.channel import WorkerEnd
from sageserve.worker.spawn import forking, preload, shutdown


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
            warnings = preload.import_all(modules)
        except SageserveError as error:
            server.tell("failed", message=str(error), details=error.details[-20_000:])
        else:
            shutdown.freeze_for_forks()
            server.tell("ready", warnings=warnings)
        server.serve()
    processes.kill_descendants()
    shutil.rmtree(workspace, ignore_errors=True)
    os._exit(0)
