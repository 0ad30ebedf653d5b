"""The fork server's client, and the server's handle on each process that it forks."""

import asyncio
import contextlib
import itertools
import logging
import signal
import socket
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from sageserve.config.model import ModelConfig
from sageserve.config.settings import Settings
from sageserve.errors import SageserveError
from sageserve.protocol import frames, lifecycle, messages
from sageserve.server.pool.channel import PoolEnd
from sageserve.server.pool.worker import OnExit, OnMessage
from sageserve.system import processes, watchdog
from sageserve.system.tasks import Spawn

log = logging.getLogger(__name__)

_STACK_SECONDS = 0.05  # For a worker to print its stack before it is killed.
# Python misses a signal that arrives just before a blocking call, so the signal is repeated.
_REPEAT_SECONDS = 0.1


class Observer(Protocol):
    """Follows a process until its fork. `Template` does this for its own and for its workers."""

    def on_fork(self, process: "WorkerProcess", /) -> None: ...

    def on_early_kill(self, process: "WorkerProcess", /, is_overdue: bool) -> None:
        """Handle the kill of a process that has not been forked yet."""


class WorkerProcess(PoolEnd):
    """A worker or a template as the server sees it: a channel at once, and a pid after the fork."""

    def __init__(
        self,
        id: int,
        on_message: OnMessage,
        on_exit: OnExit,
        request_kill: Callable[[], None],
        observer: Observer | None,
    ) -> None:
        super().__init__(on_message)
        self.id = id
        self.pid: int | None = None
        self.is_ending = False  # The process has been stopped or killed.
        self._ended = asyncio.Event()
        self._on_exit = on_exit
        self._request_kill = request_kill
        self._observer = observer

    def stop(self) -> None:
        self.is_ending = True
        ask_to_exit(self._live_pids, lambda: self.kill(show_stack=True))

    def kill(self, show_stack: bool) -> None:
        """Have the fork server kill the process, now or as soon as it has been forked."""
        self.is_ending = True
        if self.pid is None and self._observer:
            self._observer.on_early_kill(self, is_overdue=show_stack)
        for pid in self._live_pids():
            # The kill takes milliseconds to arrive, in which a load could use up the last memory.
            processes.send_signal([pid], frames.SHOW_STACK if show_stack else signal.SIGSTOP)
            self._loop.call_later(_STACK_SECONDS if show_stack else 0, self._request_kill)

    async def wait(self, seconds: float) -> None:
        """Wait until the process has ended, or the time is up."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._ended.wait(), seconds)

    def thread_states(self) -> set[str]:
        return watchdog.thread_states(self.pid) if self.pid else set()

    def on_fork(self, pid: int) -> None:
        self.pid = pid
        self.their_stream.close()
        if self.is_ending:
            self._request_kill()
        if self._observer:
            self._observer.on_fork(self)

    def on_exit(self, code: int | None, exit_reason: str) -> None:
        self._ended.set()
        with contextlib.closing(self):
            self.poll()  # Its last messages must come before the news of its end.
            self._on_exit(code, exit_reason)

    def _live_pids(self) -> list[int]:
        return [self.pid] if self.pid and not self._ended.is_set() else []


class Spawner:
    """Runs the fork server, sends it requests, and tells each `WorkerProcess` what became of it."""

    def __init__(
        self, environment: Mapping[str, str], folder: Path, settings: Settings, spawn: Spawn
    ) -> None:
        self.ready = asyncio.Event()
        self.templates: dict[int, int | None] = {}  # `Forked.template`, by each living pid.
        self._environment = environment
        # A single model's load imports only what it needs, and its template shares that.
        has_many_huggingface = settings.multi_model and settings.toolkit == "huggingface"
        self._arguments = [str(folder), str(int(has_many_huggingface)), *settings.preload]
        self._spawn = spawn
        self._control, self._their_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        # Each request waits here with the sockets that travel with it.
        self._outbox = asyncio.Queue[tuple[lifecycle.Request, Sequence[socket.socket]]]()
        self._answered_ping = asyncio.Event()
        self._ids = itertools.count()
        self._processes: dict[int, WorkerProcess] = {}

    async def start(self, python: Path | None, config: ModelConfig) -> None:
        """Start the fork server. `ready` is set once it has finished its imports."""
        environment = processes.activated(self._environment, python) | config.thread_variables
        start_seconds = max(config.startup_timeout, watchdog.BUSY_SECONDS)
        self._spawn(self._run(str(python or sys.executable), environment, start_seconds))
        self._spawn(self._send_requests())
        await asyncio.sleep(0)  # Importing torch takes longest, so it begins before all else.

    def fork(
        self, spec: Path, gpu: int | None, on_message: OnMessage, on_exit: OnExit
    ) -> WorkerProcess:
        """Start a worker that loads the model for itself."""
        process = self.prepare(on_message, on_exit)
        self.request_fork(process, spec, gpu)
        return process

    def prepare(
        self, on_message: OnMessage, on_exit: OnExit, observer: Observer | None = None
    ) -> WorkerProcess:
        """Open the channel of a future process. Raises OSError if descriptors have run out."""
        id = next(self._ids)
        process = WorkerProcess(id, on_message, on_exit, lambda: self._request_kill(id), observer)
        self._processes[id] = process
        return process

    def request_fork(
        self, process: WorkerProcess, spec: Path, gpu: int | None, as_template: bool = False
    ) -> None:
        request = lifecycle.ForkRequest(process.id, str(spec), gpu, as_template)
        self._outbox.put_nowait((request, [process.their_inbox, process.their_stream]))

    def discard(self, id: int, code: int | None, exit_reason: str) -> None:
        """Forget a process and report its end. If a template forks it after all, it is killed."""
        if process := self._processes.pop(id, None):
            if process.pid:
                self.templates.pop(process.pid, None)
            process.on_exit(code, exit_reason)

    def call_later(self, seconds: float, callback: Callable[[], None]) -> None:
        """Set a timer for a `Template`, which has no other way to the event loop."""
        asyncio.get_running_loop().call_later(seconds, callback)

    async def _run(self, python: str, environment: Mapping[str, str], start_seconds: int) -> None:
        """Run the fork server and read its events. It should never end, so this then raises."""
        fd, module = self._their_end.fileno(), "sageserve.worker.spawn.forkserver"
        server = await asyncio.create_subprocess_exec(
            *processes.python_command(python, module, str(fd), *self._arguments),
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=[fd],
            start_new_session=True,
        )
        self._their_end.close()
        name = "The fork server"
        self._spawn(watchdog.watch(name, server.pid, self.ready, start_seconds, self._ping))
        loop = asyncio.get_running_loop()
        with contextlib.suppress(ConnectionError):
            while data := await loop.sock_recv(self._control, 2**17):
                self._on_event(lifecycle.decode(data))
        raise SageserveError(f"{name} {processes.describe_exit(await server.wait())}.")

    def _on_event(self, event: lifecycle.Message) -> None:
        match event:
            case lifecycle.Preloaded(warnings):
                for warning in warnings:
                    log.warning("%s", warning)
                self.ready.set()
            case messages.Failed(message, details):
                raise SageserveError(message, details)
            case lifecycle.Ping():
                self._answered_ping.set()
            case lifecycle.Forked(id, pid, template) if id in self._processes:
                self.templates[pid] = template
                self._processes[id].on_fork(pid)
            case lifecycle.Forked(id):
                self._request_kill(id)
            case lifecycle.Exited(id, code, exit_reason):
                self.discard(id, code, exit_reason)

    def _request_kill(self, id: int) -> None:
        self._outbox.put_nowait((lifecycle.KillRequest(id), ()))

    async def _ping(self) -> None:
        self._answered_ping.clear()
        self._outbox.put_nowait((lifecycle.Ping(), ()))
        await self._answered_ping.wait()

    async def _send_requests(self) -> None:
        while True:
            request, sockets = await self._outbox.get()
            while True:
                fds = [each.fileno() for each in sockets]
                # A send fails if the socket is full, or the fork server dead, which `_run` reports.
                with contextlib.suppress(OSError):
                    socket.send_fds(self._control, [lifecycle.encode(request)], fds)
                    break
                await asyncio.sleep(0.01)


def ask_to_exit(live_pids: Callable[[], Collection[int]], kill: Callable[[], None]) -> None:
    """Signal these processes until they have ended, and call `kill` if their time runs out."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + frames.EXIT_SECONDS

    def ask() -> None:
        if not (pids := live_pids()):
            return
        if loop.time() > deadline:
            log.warning(
                f"Process {min(pids)} has not exited within {frames.EXIT_SECONDS} s, so it is "
                "killed. Its exit hooks may not have finished."
            )
            kill()
        else:
            processes.send_signal(pids, frames.STOP)
            loop.call_later(_REPEAT_SECONDS, ask)

    ask()
