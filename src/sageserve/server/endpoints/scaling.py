"""Loading a retired worker's replacement while that worker still finishes its requests."""

import asyncio
import contextlib
import logging
import time
import weakref
from collections.abc import Awaitable, Callable

from sageserve.errors import OutOfResources
from sageserve.server.endpoints.memory import Memory
from sageserve.server.engines.base import Scheduler
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.worker import State, Worker
from sageserve.system.tasks import in_thread

_POLL_SECONDS = 0.05
_RETRY_SECONDS = 1  # Memory may come free during a drain.


class Successors:
    """Starts a replacement early where there is room. Otherwise it starts at the worker's end."""

    def __init__(self, pool: Pool, scheduler: Scheduler, memory: Memory) -> None:
        self._pool = pool
        self._scheduler = scheduler
        self._memory = memory
        self._retired = asyncio.Event()
        self._replaced: weakref.WeakSet[Worker] = weakref.WeakSet()
        pool.on_retire = self._retired.set

    async def run(self) -> None:
        # A worker without concurrency drains only one request, so it needs no early replacement.
        while self._pool.config.is_concurrent:
            await self._retired.wait()
            await asyncio.sleep(_POLL_SECONDS)  # A worker that has nothing to finish ends at once.
            self._retired.clear()
            # A failed load is not repeated, since the old worker may hold a port or a lock.
            while workers := [w for w in self._pool.workers if self._lacks_successor(w)]:
                for worker in workers:
                    with contextlib.suppress(OutOfResources, OSError):
                        await self._replace(worker)
                if any(map(self._lacks_successor, workers)):
                    await asyncio.sleep(_RETRY_SECONDS)

    def _lacks_successor(self, worker: Worker) -> bool:
        return worker.state is State.DRAINING and worker not in self._replaced

    async def _replace(self, worker: Worker) -> None:
        memory = self._memory
        need = await in_thread(memory.footprint.of_workers, _pids(worker), with_files=False)
        await memory.check_room(need)
        if not self._lacks_successor(worker):
            return
        if not (successor := self._scheduler.start_successor(worker)):
            return
        self._replaced.add(worker)
        with memory.claim(need) as claim:
            claim.pids = lambda: _pids(successor)
            try:
                await memory.watch(claim, _overlap(worker, successor))
            except OutOfResources as error:
                if not successor.has_loaded and worker.state is not State.ENDED:
                    self._pool.stop_worker(successor, error)


def _pids(worker: Worker) -> list[int]:
    is_running = worker.is_loaded or worker.state is State.LOADING
    return [worker.process.pid] if is_running and worker.process.pid else []


async def _overlap(worker: Worker, successor: Worker) -> None:
    """Wait until the successor's load is over, or the worker's end has made room for it."""
    while successor.state in (State.WAITING, State.LOADING) and worker.state is not State.ENDED:
        await asyncio.sleep(_POLL_SECONDS)



log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.1
_LOOKS_WITH_BACKLOG = 5


async def autoscale(
    pool: Pool, most: int, idle_seconds: float, add_worker: Callable[[], Awaitable[bool]]
) -> None:
    """`add_worker` returns whether it is worth trying for more."""
    pressure = 0
    while max(most, pool.health.size) > pool.config.min_workers:
        await asyncio.sleep(_LOOK_SECONDS)
        pressure = pressure + 1 if pool.needs_worker else max(0, pressure - 1)
        if len(pool.ready) < pool.health.size:  # A crash explains the wait.
            pressure = 0
        elif pressure >= _LOOKS_WITH_BACKLOG:
            pressure = 0
            if pool.health.size < most and not await add_worker():
                most = pool.health.size
        elif pool.health.size > pool.config.min_workers:
            _remove_an_idle_worker(pool, idle_seconds)


def _remove_an_idle_worker(pool: Pool, idle_seconds: float) -> None:
    for worker in pool.workers:
        is_needless = worker.is_idle and not worker.sessions
        if is_needless and time.monotonic() - worker.since > idle_seconds:
            pool.stop_worker(worker)
            pool.health.forget(worker.index)
            log.info(
                "A worker was idle for %g s, so %r is down to %d.",
                idle_seconds, pool.name, pool.health.size, extra={"model": pool.name},
            )  # fmt: skip
            return
