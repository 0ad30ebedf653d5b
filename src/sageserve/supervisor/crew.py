"""One model's workers: the first load, replacements, and what their failures mean."""

import asyncio
import logging
from collections import Counter
from pathlib import Path
from typing import Any

from sageserve.errors import ModelError, SageserveError, Unavailable
from sageserve.gateway.line import Line
from sageserve.models.config import ModelConfig
from sageserve.supervisor.forks import Forks
from sageserve.supervisor.shims import Seat
from sageserve.supervisor.worker import Worker

log = logging.getLogger(__name__)

_FAILURES_UNTIL_UNHEALTHY = 3
_SEAT_SECONDS = 60


class Crew:
    def __init__(
        self, name: str, config: ModelConfig, line: Line, forks: Forks, spec: Path
    ) -> None:
        self.summary: dict[str, Any] = {}  # What the first worker to load has found.
        self.size = config.min_workers
        self._name = name
        self._config = config
        self._line = line
        self._forks = forks
        self._spec = spec
        self._workers: set[Worker] = set()
        self._seats: set[str] = set()  # Those in which a worker has loaded.
        self._failures: Counter[str] = Counter()  # Failed loads in a row, by seat.
        self._last_failure = ModelError()
        self._warned: set[str] = set()
        self._is_dismissed = False
        self._first_load_or_end = asyncio.Event()
        self._full: asyncio.Future[ModelError | None] = asyncio.Future()

    @property
    def pids(self) -> list[int]:
        return [w.fork.pid for w in self._workers if w.loaded and w.fork.pid]

    @property
    def seats(self) -> int:
        return len(self._seats)

    @property
    def trouble(self) -> str | None:
        if max(self._failures.values(), default=0) < _FAILURES_UNTIL_UNHEALTHY:
            return None
        return f"Replacement workers keep failing to load: {self._last_failure}"

    async def wait_until_full(self) -> None:
        """Wait until `size` workers have loaded, or raise the reason why they will not."""
        while not (await asyncio.wait([self._full], timeout=_SEAT_SECONDS))[0]:
            if not self._workers and not self._failures:
                raise ModelError("TorchServe starts no worker. Its log is shown at level DEBUG.")
        if failure := self._full.result():
            raise failure

    def resize(self, size: int) -> None:
        """Expect one more worker, or give up on that one."""
        self.size, self._full = size, asyncio.Future()
        for worker in self._workers:
            if worker.seat.name not in self._seats:
                worker.dismiss()

    def dismiss(self) -> None:
        self._is_dismissed = True
        self._first_load_or_end.set()
        for worker in self._workers:
            worker.dismissed.set()

    async def wait_until_gone(self) -> None:
        while self._workers:
            await asyncio.sleep(0.005)

    async def occupy(self, seat: Seat) -> None:
        """Put a worker in a seat that TorchServe has opened, and stay until it ends."""
        if self._failures[seat.name]:
            # Scripts that download at import race each other, so wait for the winner.
            await self._first_load_or_end.wait()
        if self._is_dismissed or (seat.name not in self._seats and self.seats >= self.size):
            return
        worker = Worker(self._forks, seat)
        self._workers.add(worker)
        try:
            await worker.run(self._spec, self._on_report)
        finally:
            self._workers.remove(worker)
        if worker.dismissed.is_set():
            # If we hung up before TorchServe has dropped the seat, it would ask for a replacement.
            await asyncio.wait([seat.given_up], timeout=5)
            return
        if worker.loaded:
            self._on_crash(worker)
        else:
            self._on_failed_load(seat.name, worker.load_failure(self._config.startup_timeout))
        await worker.release_seat()
        await asyncio.sleep(0.1)
        if worker.loaded and not self._is_dismissed:
            self._line.recover_dropped()

    def _on_report(self, worker: Worker, report: dict[str, Any]) -> None:
        for warning in report.get("warnings", ()):
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", warning)
        if worker.dismissed.is_set():
            return
        if report["event"] == "metrics":
            self._line.stats.record(report["samples"])
        elif report["event"] == "loaded":
            if worker.seat.name in self._seats:
                log.info("A replacement worker for %r has loaded.", self._name)
            self.summary = report
            self._seats.add(worker.seat.name)
            del self._failures[worker.seat.name]
            self._line.workers = max(self.seats, self._config.min_workers)
            self._line.outage = None
            self._first_load_or_end.set()
            if self.seats == self.size:
                self._settle(None)

    def _on_crash(self, worker: Worker) -> None:
        self._line.stats.restarts += 1
        pid, fate = worker.fork.pid or 0, worker.fork.fate
        if worker.abandoned:
            fate = "lost its link to TorchServe"
        error = SageserveError(f"The worker that was running the request {fate}.")
        if self._line.dispatcher.worker_ended(pid, error, worker.abandoned):
            fate = f"ran past the timeout of {self._config.response_timeout} s"
        log.error("Worker %d of %r %s. It will be replaced.", pid, self._name, fate)

    def _on_failed_load(self, seat: str, error: ModelError) -> None:
        self._failures[seat] += 1
        self._last_failure = error
        if seat in self._seats:
            shown = error.details if self._failures[seat] == 1 else ""
            message = f"A replacement worker for {self._name!r} failed to load: {error}\n{shown}"
            log.error("%s", message.strip())
            if self.trouble and not self.pids:
                self._line.outage = self.trouble
                self._line.fail_all(Unavailable(self.trouble))
        elif self.size > self._config.min_workers:  # One that was added under load.
            del self._failures[seat]
            self.size -= 1
            self._settle(error)
        elif self._failures[seat] > 1 or len(+self._failures) == self.size:
            self._settle(error)
        elif not self._full.done():
            log.warning("A worker failed to load, and will try again if another loads: %s", error)

    def _settle(self, outcome: ModelError | None) -> None:
        if not self._full.done():
            self._full.set_result(outcome)
