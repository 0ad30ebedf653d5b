"""Keeping loaded workers within the memory budget, and warning when the machine's runs short."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Mapping

from sageserve.config.settings import MIB
from sageserve.errors import SageserveError
from sageserve.server.endpoints.memory import Memory
from sageserve.server.endpoints.model import ServedModel
from sageserve.server.pool.worker import State, Worker
from sageserve.system.tasks import in_thread

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2
_LEAST_GROWTH = 32 * MIB  # Any worker grows a little with its first requests.
_MIN_PAUSE = 10
_PAUSE_IN_LOADS = 5  # So a model spends at most a fifth of its time on such replacements.
_WARN_EVERY_SECONDS = 300


class LeakWatch:
    def __init__(self, memory: Memory, models: Mapping[str, ServedModel]) -> None:
        self._memory = memory
        self._models = models
        self._next_replacement = self._next_warning = -math.inf

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if not self._memory.claims:  # A load gives way by itself.
                with contextlib.suppress(OSError):
                    await self.look()

    async def look(self) -> None:
        memory = self._memory
        used = await in_thread(memory.footprint.of_server) if memory.budget else 0
        if memory.budget and used > memory.budget:
            await self._on_excess(used, memory.budget)
        elif (left := await in_thread(memory.machine_headroom)) < memory.reserve:
            # The user has not asked for replacements, and other programs may share this limit.
            self._warn(
                f"Only {max(left, 0) // MIB} MiB of memory is left, and the kernel may kill a "
                "worker. Use more memory or fewer workers. If a script leaks, set "
                "SAGESERVE_MEMORY_LIMIT_MB to have its workers replaced in time."
            )

    async def _on_excess(self, used: int, budget: int) -> None:
        if time.monotonic() < self._next_replacement:
            return
        pools = {w: m.pool for m in self._models.values() for w in m.pool.workers if w.has_loaded}
        growth = await in_thread(lambda: {worker: self._growth(worker) for worker in pools})
        leaving = [worker for worker in pools if worker.state is not State.READY]
        if used - sum(map(growth.pop, leaving)) <= budget:  # Their end will be enough.
            return
        excess = (
            f"The server takes {used // MIB} MiB, over its SAGESERVE_MEMORY_LIMIT_MB of "
            f"{budget // MIB}."
        )
        worker = max(growth, key=growth.__getitem__, default=None)
        if worker is None or growth[worker] < _LEAST_GROWTH:
            self._warn(f"{excess} No worker has grown, so raise it or use fewer workers.")
        else:
            pool = pools[worker]
            log.warning(
                "%s Worker %s of %r has grown most, by %d MiB since its load, and is replaced.",
                excess, worker.process.pid, pool.name, growth[worker] // MIB,
                extra={"model": pool.name, "worker": worker.process.pid},
            )  # fmt: skip
            pool.retire(worker, SageserveError("It took too much memory."))
            pause = max(_MIN_PAUSE, _PAUSE_IN_LOADS * pool.health.load_seconds)
            self._next_replacement = time.monotonic() + pause

    def _growth(self, worker: Worker) -> int:
        pid = worker.process.pid
        size = self._memory.footprint.of_workers([pid] if pid else [], with_files=False)
        return size - worker.size_at_load

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARN_EVERY_SECONDS
            log.warning("%s", message)
