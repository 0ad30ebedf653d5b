"""The fork server's client, and the worker processes that it is asked for."""

import asyncio
import contextlib
import itertools
import json
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from sageserve.config.model import ModelConfig
from sageserve.errors import SageserveError
from sageserve.protocol import frames
from sageserve.server.pool.channel import PoolEnd
from sageserve.server.pool.worker import OnExit, OnMessage
from sageserve.system import processes, watchdog
from sageserve.system.tasks import Spawn

log = logging.getLogger(__name__)

_STACK_SECONDS = 0.05  # For a worker to print where it is.


class WorkerProcess(PoolEnd):
    def __init__(
        self, id: int, on_message: OnMessage, on_exit: OnExit, order_kill: Callable[[], None]
    ) -> None:
        super().__init__(on_message)
        self.id = id
        self.pid: int | None = None
        self.born = asyncio.Event()  # It has a pid, or will never get one.
        self.ended = asyncio.Event()
        self.is_ending = False
        self.on_kill: Callable[[bool], None] | None = None  # While nobody has been told to fork it.
        self._on_exit = on_exit
        self._order_kill = order_kill

    def stop(self) -> None:
        self.is_ending = True
        ask_to_exit(self._live_pids, lambda: self.kill(show_stack=True))

    def _live_pids(self) -> list[int]:
        return [self.pid] if self.pid and not self.ended.is_set() else []

    def kill(self, show_stack: bool) -> None:
        self.is_ending = True
        if self.on_kill:
            self.on_kill(show_stack)
        elif self.pid and not self.ended.is_set():
            # The kill takes milliseconds to arrive, in which a load can use up the last memory.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, frames.SHOW_STACK if show_stack else signal.SIGSTOP)
            self._loop.call_later(_STACK_SECONDS if show_stack else 0, self._order_kill)

    def on_fork(self, pid: int) -> None:
        self.pid = pid
        self.their_stream.close()
        self.born.set()
        if self.is_ending:
            self._order_kill()

    def on_exit(self, code: int | None, exit_reason: str) -> None:
        self.born.set()
        self.ended.set()
        with contextlib.closing(self):
            self.poll()  # What it said last.
            self._on_exit(code, exit_reason)


class Spawner:
    def __init__(
        self, environment: Mapping[str, str], folder: Path, preload: Sequence[str], spawn: Spawn
    ) -> None:
        self.ready = asyncio.Event()
        self._environment = environment
        self._arguments = [str(folder), *preload]
        self.spawn = spawn
        self._control, self._their_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        self._orders: asyncio.Queue[tuple[dict[str, Any], WorkerProcess | None]] = asyncio.Queue()
        self._pong = asyncio.Event()
        self._ids = itertools.count()
        self._processes: dict[int, WorkerProcess] = {}

    async def start(self, python: Path | None, config: ModelConfig) -> None:
        environment = processes.activated(self._environment, python) | config.thread_variables
        patience = max(config.startup_timeout, watchdog.BUSY_SECONDS)
        self.spawn(self._run(str(python or sys.executable), environment, patience))
        self.spawn(self._send_orders())
        await asyncio.sleep(0)  # Importing torch takes longest, so it begins before all else.

    def fork(
        self, spec: Path, gpu: int | None, on_message: OnMessage, on_exit: OnExit
    ) -> WorkerProcess:
        self.order(process := self.prepare(on_message, on_exit), spec, gpu)
        return process

    def prepare(self, on_message: OnMessage, on_exit: OnExit) -> WorkerProcess:
        """The channel for a process. Raises OSError if there are no descriptors for it."""
        id = next(self._ids)
        self._processes[id] = WorkerProcess(id, on_message, on_exit, lambda: self._order_kill(id))
        return self._processes[id]

    def order(
        self, process: WorkerProcess, spec: Path, gpu: int | None, as_template: bool = False
    ) -> None:
        order = {"id": process.id, "spec": str(spec), "gpu": gpu, "as_template": as_template}
        self._orders.put_nowait((order, process))

    def give_up(self, process: WorkerProcess, code: int | None, exit_reason: str) -> None:
        """End one that has not been forked. Should a template fork it after all, it is killed."""
        if self._processes.pop(process.id, None):
            process.on_exit(code, exit_reason)

    def _order_kill(self, id: int) -> None:
        self._orders.put_nowait(({"id": id}, None))

    async def _run(self, python: str, environment: Mapping[str, str], patience: int) -> None:
        """The fork server should never end, so this raises when it does."""
        fd = self._their_end.fileno()
        server = await asyncio.create_subprocess_exec(
            *processes.python_command(
                python, "sageserve.worker.spawn.forkserver", str(fd), *self._arguments
            ),
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=[fd],
            start_new_session=True,
        )
        self._their_end.close()
        self.spawn(watchdog.watch("The fork server", server.pid, self.ready, patience, self._ping))
        loop = asyncio.get_running_loop()
        with contextlib.suppress(ConnectionError):
            while message := await loop.sock_recv(self._control, 2**17):
                self._on_message(json.loads(message))
        raise SageserveError(f"The fork server {processes.describe_exit(await server.wait())}.")

    async def _ping(self) -> None:
        self._pong.clear()
        self._orders.put_nowait(({}, None))
        await self._pong.wait()

    async def _send_orders(self) -> None:
        while True:
            order, process = await self._orders.get()
            ends = [process.their_inbox, process.their_stream] if process else []
            while not self._try_to_send(order, [end.fileno() for end in ends]):
                await asyncio.sleep(0.01)

    def _try_to_send(self, order: dict[str, Any], fds: list[int]) -> bool:
        try:
            socket.send_fds(self._control, [json.dumps(order).encode()], fds)
        except OSError:  # Its socket is full. Or it is dead, which `_run` reports.
            return False
        return True

    def _on_message(self, message: dict[str, Any]) -> None:
        match message["event"]:
            case "ready":
                for warning in message["warnings"]:
                    log.warning("%s", warning)
                self.ready.set()
            case "failed":
                error = SageserveError(message["message"])
                error.details = message["details"]
                raise error
            case "pong":
                self._pong.set()
            case "forked" if message["id"] in self._processes:
                self._processes[message["id"]].on_fork(message["pid"])
            case "forked":
                self._order_kill(message["id"])
            case "exited" if message["id"] in self._processes:
                code = message["code"]
                unborn = f"could not be forked: {message.get('reason')}"
                exit_reason = unborn if code is None else processes.describe_exit(code)
                self._processes.pop(message["id"]).on_exit(code, exit_reason)


log = logging.getLogger(__name__)

# Python misses a signal that arrives just before a blocking call, so the signal is repeated.
_REPEAT_SECONDS = 0.1


def ask_to_exit(live_pids: Callable[[], Collection[int]], kill: Callable[[], None]) -> None:
    """Signal these processes until they have ended, and call `kill` if their time runs out."""
    loop = asyncio.get_running_loop()
    deadline = loop.time() + frames.EXIT_SECONDS

    def ask() -> None:
        if not (pids := live_pids()):
            return
        if loop.time() > deadline:
            log.warning(
                "Process %d has not exited within %d s, so it is killed. Its exit hooks may not "
                "have finished.", min(pids), frames.EXIT_SECONDS,
            )  # fmt: skip
            kill()
            return
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, frames.STOP)
        loop.call_later(_REPEAT_SECONDS, ask)

    ask()
