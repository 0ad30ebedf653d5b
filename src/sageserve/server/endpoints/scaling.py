"""Changing a model's workers while it serves, as far as memory allows."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Container

from sageserve.config.settings import Settings
from sageserve.errors import OutOfResources, SageserveError
from sageserve.logs.loggers import Throttle
from sageserve.server.endpoints.memory import Memory
from sageserve.server.engines.base import Scheduler
from sageserve.server.pool import deadlines
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.worker import State, Worker
from sageserve.system.tasks import in_thread

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.1
_POLLS_WITH_BACKLOG = 5  # How many more polls must find a backlog than none, to add a worker.
_SUCCESSOR_POLL_SECONDS = 0.05
_SUCCESSOR_RETRY_SECONDS = 1  # Memory may come free during a drain.
_ENGINE_SECONDS = 60  # For an engine's own delays in starting workers.


async def wait_until_full(pool: Pool) -> None:
    """Wait until all the wanted workers have loaded, or raise the reason why they will not."""
    # Each load has its own limit, and may be tried twice. But an engine may start none.
    seconds = 2 * pool.config.startup_timeout + _ENGINE_SECONDS
    try:
        await asyncio.wait_for(pool.health.wait_until_full(), seconds)
    except asyncio.TimeoutError:
        raise deadlines.still_loading(pool.config) from None


class Scaler:
    """Adds workers under load, removes idle ones, and loads a retired worker's successor early."""

    def __init__(
        self,
        pool: Pool,
        scheduler: Scheduler,
        memory: Memory,
        loading_pids: Callable[[Container[int]], list[int]],
    ) -> None:
        self._pool = pool
        self._scheduler = scheduler
        self._memory = memory
        self._loading_pids = loading_pids
        self._log = logging.LoggerAdapter(log, {"model": pool.name})
        self._memory_warning = Throttle()

    async def run(self, settings: Settings) -> None:
        await asyncio.gather(self._autoscale(settings), self._start_successors())

    async def _autoscale(self, settings: Settings) -> None:
        """Keep adding a worker while requests wait, and removing one that has long been idle."""
        pool, config = self._pool, self._pool.config
        if config.gpu_ids and settings.multi_model and not self._scheduler.can_choose_gpu:
            # The JVM might put an added worker on a GPU that this model already fills.
            return
        max_size = min(config.max_workers, len(config.gpu_ids) or config.max_workers)
        can_shrink = self._scheduler.can_remove_workers
        idle_seconds = settings.worker_idle_seconds if can_shrink else math.inf
        pressure = 0
        while max(max_size, pool.health.size) > config.min_workers:
            await asyncio.sleep(_POLL_SECONDS)
            pressure = pressure + 1 if pool.needs_worker else max(0, pressure - 1)
            if len(pool.ready) < pool.health.size:  # A crash explains the wait.
                pressure = 0
            elif pressure >= _POLLS_WITH_BACKLOG:
                pressure = 0
                if pool.health.size < max_size and not await self._add_worker(max_size):
                    max_size = pool.health.size
            elif pool.health.size > config.min_workers:
                self._remove_idle_worker(idle_seconds)

    def _remove_idle_worker(self, idle_seconds: float) -> None:
        pool = self._pool
        for worker in pool.workers:
            is_unused = worker.is_idle and not worker.sessions
            if is_unused and time.monotonic() - worker.idle_since > idle_seconds:
                pool.shrink(worker)
                text = "A worker was idle for %g s, so %r is down to %d."
                self._log.info(text, idle_seconds, pool.name, pool.health.size)
                return

    async def _add_worker(self, max_size: int) -> bool:
        """Try to grow by one worker, and return whether it is worth trying again later."""
        pool, memory = self._pool, self._memory
        name, size = pool.name, pool.health.size
        try:
            need = await in_thread(memory.footprint.of_workers, pool.pids) // size
            await memory.check_room(need)
        except (OutOfResources, OSError) as error:
            if self._memory_warning.allow():
                text = "Requests for %r are waiting, but no worker is added. %s"
                self._log.warning(text, name, error)
            return True
        earlier = set(pool.health.loaded)  # The model may shrink at any `await`.
        try:
            with memory.claim(need, functools.partial(self._loading_pids, earlier)) as claim:
                await self._resize(len(earlier) + 1)
                await memory.watch(claim, wait_until_full(pool))
        except (SageserveError, OSError) as error:
            size = len(pool.health.loaded)
            if pool.health.loaded - earlier:  # The new worker may run a request, so it has to stay.
                self._log.warning("%r now has %d workers, and memory allows no more.", name, size)
                return False
            fields = {"model": name, "exception": getattr(error, "details", "").strip()}
            text = "An added worker failed, so %r stays at %d: %s"
            log.warning(text, name, size, error, extra=fields)
            for worker in [each for each in pool.workers if each.index not in pool.health.loaded]:
                pool.stop_worker(worker)
            await self._resize(size)
            return False
        text = "Requests waited, so %r now has %d workers, of at most %d."
        self._log.info(text, name, pool.health.size, max_size)
        return True

    async def _resize(self, size: int) -> None:
        self._pool.resize(size)
        await self._scheduler.resize(size)

    async def _start_successors(self) -> None:
        """Replace draining workers early where there is room. Others are replaced at their end."""
        # A worker without concurrency drains only one request, so it needs no early replacement.
        while self._pool.config.is_concurrent:
            await self._pool.wait_for_retirement()
            await asyncio.sleep(_SUCCESSOR_POLL_SECONDS)  # A worker with no requests ends at once.
            while workers := list(filter(self._lacks_successor, self._pool.workers)):
                for worker in workers:
                    with contextlib.suppress(OutOfResources, OSError):
                        await self._start_successor(worker)
                if any(map(self._lacks_successor, workers)):
                    await asyncio.sleep(_SUCCESSOR_RETRY_SECONDS)

    def _lacks_successor(self, worker: Worker) -> bool:
        return worker.state is State.DRAINING and self._pool.needs_replacement(worker)

    async def _start_successor(self, worker: Worker) -> None:
        """Load a draining worker's replacement, or raise if there is no room for both."""
        memory = self._memory
        need = await in_thread(memory.footprint.of_workers, _live_pids(worker))
        await memory.check_room(need)
        if not self._lacks_successor(worker):
            return
        if not (successor := self._scheduler.start_successor(worker)):
            return
        with memory.claim(need, functools.partial(_live_pids, successor)) as claim:
            try:
                await memory.watch(claim, _wait_while_both_run(worker, successor))
            except OutOfResources as error:
                if not successor.has_loaded and worker.state is not State.ENDED:
                    self._pool.stop_worker(successor, error)


def _live_pids(worker: Worker) -> list[int]:
    is_running = worker.is_loaded or worker.state is State.LOADING
    return [worker.pid] if is_running and worker.pid else []


async def _wait_while_both_run(worker: Worker, successor: Worker) -> None:
    """Wait until the successor's load is over, or the worker's end has made room for it."""
    while successor.state in (State.WAITING, State.LOADING) and worker.state is not State.ENDED:
        await asyncio.sleep(_SUCCESSOR_POLL_SECONDS)
