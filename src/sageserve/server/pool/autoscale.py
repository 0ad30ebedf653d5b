"""Adding workers while requests keep waiting, and letting them go when they are not needed."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from sageserve.server.pool.pool import Pool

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
