"""Showing a pool the workers that the JVM starts, as `launch.py` reports them."""

import asyncio
import contextlib
import json
import os
import signal
from typing import Any

from sageserve.protocol import messages
from sageserve.protocol.frames import Control
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.queue import Job
from sageserve.server.pool.spawner import ask_to_exit
from sageserve.server.pool.worker import OnExit, OnMessage, State, Worker
from sageserve.system import processes
from sageserve.system.tasks import in_thread


class StockProcess:
    """A pool's `Process` that is never handed a request. Under torchrun it has several ranks."""

    pid: int | None = None

    def __init__(self, worker: Worker, size: int) -> None:
        self.worker = worker
        self.ranks: dict[int, asyncio.StreamWriter] = {}  # The living, by pid.
        self.unloaded = size
        self.on_message: OnMessage = lambda _: None
        self.on_exit: OnExit = lambda *_: None

    def join(self, pid: int, connection: asyncio.StreamWriter) -> None:
        self.pid, self.ranks[pid] = self.pid or pid, connection
        if self.worker.state is State.LOADING:
            connection.write(b"1")  # Until then it waits, as our own workers do.

    def on_line(self, line: bytes) -> None:
        if not line.startswith(b'{"event"'):  # From faulthandler.
            self._fail(500, line.decode(errors="replace").strip(), "")
        elif (report := json.loads(line))["event"] == "failed":
            self._fail(report["status"], report["message"], report["details"])
        else:
            self.unloaded -= 1
            if not self.unloaded:
                self.on_message(messages.Loaded(messages.Capabilities("native", steps=())))

    def _fail(self, status: int, message: str, details: str) -> None:
        if self.worker.state is State.LOADING:  # The first is the cause.
            self.on_message(messages.Failed(message, details, status))

    def stop(self) -> None:
        ask_to_exit(self.ranks.keys, lambda: self.kill(show_stack=False))

    def kill(self, show_stack: bool) -> None:
        for pid in self.ranks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def send(self, jobs: list[Job]) -> None:
        raise NotImplementedError

    def take_back(self) -> tuple[()]:
        return ()

    def send_control(self, order: Control, number: int, data: bytes = b"") -> None:
        pass

    def poll(self) -> None:
        pass


class Roster:
    """One model's workers. Each has its port as its index, and so has its replacement."""

    def __init__(self, pool: Pool) -> None:
        self.was_asked = asyncio.Event()
        self._pool = pool
        self._processes: dict[int, StockProcess] = {}
        self._last_pids: dict[int, list[int]] = {}

    def launch(self, on_message: OnMessage, on_exit: OnExit) -> StockProcess:
        """Let the worker go on that the pool has just moved to LOADING."""
        loading = (p for p in self._processes.values() if p.worker.state is State.LOADING)
        process = next(each for each in loading if not hasattr(each.worker, "process"))
        process.on_message, process.on_exit = on_message, on_exit
        for connection in process.ranks.values():
            connection.write(b"1")
        return process

    async def follow(
        self, start: dict[str, Any], reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Returns when this process has ended, or is not wanted."""
        port, pid = start["port"], start["pid"]
        self.was_asked.set()
        if port not in self._processes:
            if not (worker := self._pool.start_worker(port, None)):
                return
            self._processes[port], self._last_pids[port] = StockProcess(worker, start["ranks"]), []
        process = self._processes[port]
        process.join(pid, writer)
        self._last_pids[port].append(pid)
        with contextlib.suppress(ConnectionError, ValueError):
            async for line in reader:
                process.on_line(line)
        if process.worker.state not in (State.STOPPING, State.ENDED):
            process.kill(False)  # No rank is of use without the others.
        del process.ranks[pid]
        if self._processes.get(port) is process:
            del self._processes[port]
            if process.worker.state is State.WAITING:
                self._pool.stop_worker(process.worker)
            elif process.unloaded:  # Any other end of a load has been reported.
                process.on_exit(-signal.SIGKILL, processes.describe_exit(-signal.SIGKILL))
            else:
                process.on_exit(1, "has ended")
        await asyncio.sleep(0.1)  # Its sockets close before its children become ours.
        await in_thread(processes.kill_orphans_of, pid)

    async def close(self) -> None:
        """Ranks that have outlived their torchrun are ours to reap."""
        for pid in [pid for pids in self._last_pids.values() for pid in pids]:
            await in_thread(processes.kill_orphans_of, pid)
