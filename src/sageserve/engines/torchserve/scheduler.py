"""Putting each model's decisions to TorchServe, and carrying out what it says."""

import asyncio
import math
from typing import TYPE_CHECKING

from sageserve.engines import Scheduler
from sageserve.engines.torchserve import otf
from sageserve.engines.torchserve.connection import JvmConnection
from sageserve.engines.torchserve.tokens import Tokens
from sageserve.errors import ModelError, SageserveError
from sageserve.models.layout import Layout
from sageserve.pool.pool import Pool
from sageserve.pool.worker import State

if TYPE_CHECKING:
    from sageserve.engines.torchserve.engine import TorchServeEngine

_ASK_SECONDS = 60
_LOST_SECONDS = 0.25  # Tokens count as lost when their batch is this much overdue.


async def first_worker(was_asked: asyncio.Event) -> None:
    try:
        await asyncio.wait_for(was_asked.wait(), _ASK_SECONDS)
    except asyncio.TimeoutError:
        raise ModelError("TorchServe starts no worker. Its log is shown at level DEBUG.") from None


class TorchServeScheduler(Scheduler):
    can_choose_card = False  # The JVM deals them out in turn, from one counter for all models.
    can_remove_workers = False  # It would drop its newest worker, even a busy one.

    def __init__(self, pool: Pool, engine: "TorchServeEngine", id: str, layout: Layout) -> None:
        super().__init__(pool)
        self._engine = engine
        self._id = id
        self._layout = layout
        self._tokens = Tokens(engine.paths.inference, engine.keys, id)
        self._connections: set[JvmConnection] = set()
        self._is_closed = False
        self._was_asked = asyncio.Event()
        self._starved_since = math.inf  # While there is both a request and a free worker.

    async def start(self) -> None:
        await self._engine.register(self._id, self._layout, self._pool.config, self._on_command)
        self._tokens.connect()
        await first_worker(self._was_asked)

    async def resize(self, size: int) -> None:
        # To shrink, it drops its newest worker, which is the failed one.
        await self._engine.api.scale(self._id, size)

    async def close(self) -> None:
        self._is_closed = True
        await self._engine.unregister(self._id)
        self._tokens.close()

    @property
    def _idle(self) -> int:
        return sum(worker.is_idle for worker in self._pool.workers)

    def _on_command(self, connection: JvmConnection, command: bytes, number: int) -> None:
        pool, worker = self._pool, connection.worker
        if command == otf.BATCH:
            self._tokens.redeem(number)
            self._starved_since = math.inf
            if worker and worker.state is State.READY:
                as_batch = pool.config.batch_size > 1
                share = min(pool.pace.handful, math.ceil(len(pool.queue) / max(self._idle, 1)))
                pool.hand_over(worker, number if as_batch else share, as_batch=as_batch)
        elif command == otf.LOAD:
            self._was_asked.set()
            self._connections.add(connection)
            if not self._is_closed:
                gpu = number if number >= 0 else None
                connection.worker = pool.start_worker(connection.index, gpu)
        else:
            self._connections.discard(connection)
            if connection.is_polled:  # The JVM has dropped the batch that it was gathering.
                self._tokens.count_all_as_lost()
            if worker:
                pool.stop_worker(worker, SageserveError("TorchServe gave up on the worker."))
        pool.wake()

    def dispatch(self, now: float) -> float:
        for connection in self._connections:
            worker = connection.worker
            # If we hung up on a dismissed one before the JVM has dropped it, it would be replaced.
            if worker is None or (worker.state is State.ENDED and not worker.is_dismissed):
                connection.close()
            elif worker.is_idle and connection.owes_reply:
                connection.reply()
        polled = [connection for connection in self._connections if connection.is_polled]
        if not any(connection.is_closed for connection in polled):  # It would swallow tokens.
            self._post_tokens(len(polled), now)
        return math.inf

    def _post_tokens(self, workers: int, now: float) -> None:
        pool, size, waiting = self._pool, self._pool.config.batch_size, len(self._pool.queue)
        delay = (pool.config.max_batch_delay or 0) / 1000 if size > 1 else 0
        idle = self._idle
        if not waiting or not idle:
            self._starved_since = math.inf
        elif now - self._starved_since > delay + _LOST_SECONDS:  # A miscount must strand nobody.
            self._tokens.count_all_as_lost()
            self._starved_since, pool.queue.oldest.is_due = now, True
        else:
            self._starved_since = min(self._starved_since, now)
        if size == 1:  # A passage through the JVM costs more than a small model does.
            wanted = max(math.ceil(waiting / pool.pace.handful), min(waiting, idle))
        else:  # TorchServe ends a batch early only when it is full.
            wanted = math.ceil(waiting / size) * size if pool.is_due else waiting
        self._tokens.top_up(min(wanted, 2 * workers * size))
