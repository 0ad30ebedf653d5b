"""Showing a pool the workers that the JVM starts, as `worker/spawn/ts_worker.py` reports them."""

import asyncio
import contextlib
import signal

from sageserve.protocol import messages
from sageserve.protocol.frames import Control
from sageserve.protocol.lifecycle import StockStarted
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.queue import Job
from sageserve.server.pool.spawner import ask_to_exit
from sageserve.server.pool.worker import OnExit, OnMessage, State, Worker
from sageserve.system import processes
from sageserve.system.tasks import in_thread


class StockProcess:
    """A pool's `Process` that is never handed a request. Under torchrun it has several ranks."""

    pid: int | None = None

    def __init__(self, worker: Worker, ranks: int) -> None:
        self.worker = worker
        self.is_launched = False
        self._ranks: dict[int, asyncio.StreamWriter] = {}  # The living ranks, by pid.
        self._loading = ranks  # How many ranks have yet to load.
        self._on_message: OnMessage = lambda _: None
        self._on_exit: OnExit = lambda *_: None

    def launch(self, on_message: OnMessage, on_exit: OnExit) -> None:
        """Let the ranks begin their load. Each waits for one byte until the pool wants that."""
        self._on_message, self._on_exit, self.is_launched = on_message, on_exit, True
        for connection in self._ranks.values():
            connection.write(b"1")

    def add_rank(self, pid: int, connection: asyncio.StreamWriter) -> None:
        self.pid = self.pid or pid
        self._ranks[pid] = connection
        if self.worker.state is State.LOADING:
            connection.write(b"1")

    def remove_rank(self, pid: int) -> None:
        if self.worker.state not in (State.STOPPING, State.ENDED):
            self.kill(show_stack=False)  # No rank is of use without the others.
        del self._ranks[pid]

    def on_line(self, line: bytes) -> None:
        """Take a rank's report. The worker has loaded once all of its ranks have."""
        if line.startswith(b'["'):
            report = messages.decode(line)
        else:  # faulthandler has written the line, at a crash.
            report = messages.Failed(line.decode(errors="replace").strip())
        if isinstance(report, messages.Loaded):
            self._loading -= 1
            if not self._loading:
                self._on_message(report)
        elif self.worker.state is State.LOADING:  # Only the first failure is the cause.
            self._on_message(report)

    def report_exit(self) -> None:
        """Tell the pool that the worker has ended. Only the JVM learns its real exit code."""
        if self._loading:  # Only SIGKILL ends a load without a report of its failure.
            self._on_exit(-signal.SIGKILL, processes.describe_exit(-signal.SIGKILL))
        else:
            self._on_exit(1, "has ended")

    def stop(self) -> None:
        ask_to_exit(self._ranks.keys, lambda: self.kill(show_stack=False))

    def kill(self, show_stack: bool) -> None:
        processes.send_signal(self._ranks, signal.SIGKILL)

    def send(self, jobs: list[Job]) -> None:
        raise NotImplementedError

    def take_back(self) -> tuple[()]:
        return ()

    def send_control(self, control: Control, number: int, data: bytes = b"") -> None:
        pass

    def poll(self) -> None:
        pass


class ProcessRegistry:
    """One model's workers. Each has its port as its index, and so has its replacement."""

    def __init__(self, pool: Pool) -> None:
        self.was_asked = asyncio.Event()
        self._pool = pool
        self._processes: dict[int, StockProcess] = {}
        self._last_pids: dict[int, list[int]] = {}

    def launch(self, on_message: OnMessage, on_exit: OnExit) -> StockProcess:
        """Launch the process whose worker the pool has just moved to LOADING."""
        loading = (p for p in self._processes.values() if p.worker.state is State.LOADING)
        process = next(each for each in loading if not each.is_launched)
        process.launch(on_message, on_exit)
        return process

    async def follow(
        self, start: StockStarted, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Relay one rank's reports to the pool until it ends. An unwanted one is turned away."""
        port, pid = start.port, start.pid
        self.was_asked.set()
        if port not in self._processes:
            if not (worker := self._pool.start_worker(port, None)):
                return
            self._processes[port], self._last_pids[port] = StockProcess(worker, start.ranks), []
        process = self._processes[port]
        process.add_rank(pid, writer)
        self._last_pids[port].append(pid)
        with contextlib.suppress(ConnectionError, ValueError):
            async for line in reader:
                process.on_line(line)
        process.remove_rank(pid)
        if self._processes.get(port) is process:
            del self._processes[port]
            if process.worker.state is State.WAITING:
                self._pool.stop_worker(process.worker)
            else:
                process.report_exit()
        await asyncio.sleep(0.1)  # A process's sockets close before its children become ours.
        await in_thread(processes.kill_orphans_of, pid)

    async def close(self) -> None:
        """Reap the ranks that have outlived their torchrun."""
        for pid in [pid for pids in self._last_pids.values() for pid in pids]:
            await in_thread(processes.kill_orphans_of, pid)
