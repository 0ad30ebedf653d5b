"""Keeping loaded workers within the memory budget, and warning when the machine's runs short."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Mapping

from sageserve.config.settings import MIB
from sageserve.errors import SageserveError
from sageserve.logs.loggers import Throttle
from sageserve.server.endpoints.memory import Memory
from sageserve.server.endpoints.model import ServedModel
from sageserve.server.pool.worker import State, Worker
from sageserve.system.tasks import in_thread

log = logging.getLogger(__name__)

_POLL_SECONDS = 2
_MIN_GROWTH = 32 * MIB  # Any worker grows a little with its first requests.
_MIN_PAUSE_SECONDS = 10
_PAUSE_IN_LOADS = 5  # A model then spends at most a fifth of its time on such replacements.
_WARN_EVERY_SECONDS = 300


class LeakWatch:
    """Retires the worker that has grown most while the server is over its memory budget."""

    def __init__(self, memory: Memory, models: Mapping[str, ServedModel]) -> None:
        self._memory = memory
        self._models = models
        self._next_replacement = -math.inf
        self._warnings = Throttle(_WARN_EVERY_SECONDS)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if not self._memory.claims:  # During a load, `Memory.watch` guards the memory.
                with contextlib.suppress(OSError):
                    await self.poll()

    async def poll(self) -> None:
        """Measure the memory once, and act if it is short."""
        memory = self._memory
        # Weights that no request has read take no memory yet, so they are no reason to replace.
        used = await in_thread(memory.footprint.in_use) if memory.budget else 0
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
        """Retire the worker that has grown most, unless others are about to free enough."""
        if time.monotonic() < self._next_replacement:
            return
        pools = {
            worker: model.pool
            for model in self._models.values()
            for worker in model.pool.workers
            if worker.has_loaded
        }
        growth = await in_thread(lambda: {worker: self._growth(worker) for worker in pools})
        leaving = [worker for worker in pools if worker.state is not State.READY]
        soon_freed = sum(growth.pop(worker) for worker in leaving)
        if used - soon_freed <= budget:
            return
        excess = (
            f"The server takes {used // MIB} MiB, over its SAGESERVE_MEMORY_LIMIT_MB of "
            f"{budget // MIB}."
        )
        worker = max(growth, key=growth.__getitem__, default=None)
        if worker is None or growth[worker] < _MIN_GROWTH:
            self._warn(f"{excess} No worker has grown, so raise it or use fewer workers.")
        else:
            pool = pools[worker]
            text = "%s Worker %s of %r has grown most, by %d MiB since its load, and is replaced."
            fields = {"model": pool.name, "worker": worker.pid}
            log.warning(text, excess, worker.pid, pool.name, growth[worker] // MIB, extra=fields)
            pool.retire(worker, SageserveError("It took too much memory."))
            pause = max(_MIN_PAUSE_SECONDS, _PAUSE_IN_LOADS * pool.health.load_seconds)
            self._next_replacement = time.monotonic() + pause

    def _growth(self, worker: Worker) -> int:
        pids = [worker.pid] if worker.pid else []
        return self._memory.footprint.of_workers(pids) - worker.size_at_load

    def _warn(self, message: str) -> None:
        if self._warnings.allow():
            log.warning("%s", message)
