"""Putting each model's decisions to TorchServe, and carrying out what it says."""

import asyncio
import math
from typing import TYPE_CHECKING

from sageserve.errors import ModelError, SageserveError
from sageserve.models.layout.contents import Layout
from sageserve.server.engines.base import Scheduler
from sageserve.server.engines.torchserve.connection import BATCH, LOAD, JvmConnection, Tokens
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.worker import State

if TYPE_CHECKING:
    from sageserve.server.engines.torchserve.engine import TorchServeEngine

_ASK_SECONDS = 60
_LOST_SECONDS = 0.25  # Tokens count as lost when their batch is this much overdue.


async def first_worker(was_asked: asyncio.Event) -> None:
    try:
        await asyncio.wait_for(was_asked.wait(), _ASK_SECONDS)
    except asyncio.TimeoutError:
        raise ModelError("TorchServe starts no worker. Its log is shown at level DEBUG.") from None


class TorchServeScheduler(Scheduler):
    """The JVM's count of workers is never lowered, since it would choose which one to drop.

    When it asks for a worker that the pool does not want, its connection is *parked*: the load
    command stays unanswered, so it gets no batches, until the model grows again.
    """

    can_choose_gpu = False  # The JVM deals them out in turn, from one counter for all models.
    can_remove_workers = False  # It would drop its newest worker, even a busy one.

    def __init__(self, pool: Pool, engine: "TorchServeEngine", id: str, layout: Layout) -> None:
        super().__init__(pool)
        self._engine = engine
        self._id = id
        self._layout = layout
        self._tokens = Tokens(engine.paths.inference, engine.keys, id)
        self._connections: dict[JvmConnection, int | None] = {}  # With the GPU of each.
        self._jvm_workers = pool.config.min_workers  # Parked ones included.
        self._is_closed = False
        self._was_asked = asyncio.Event()
        self._starved_since = math.inf  # While there is both a request and a free worker.

    async def start(self) -> None:
        await self._engine.register(self._id, self._layout, self._pool.config, self._on_command)
        self._tokens.connect()
        await first_worker(self._was_asked)

    async def resize(self, size: int) -> None:
        self._pool.wake()
        if size > self._jvm_workers:
            await self._engine.api.scale(self._id, size)
            self._jvm_workers = size

    async def close(self) -> None:
        self._is_closed = True
        await self._engine.unregister(self._id)
        self._tokens.close()

    @property
    def _idle(self) -> int:
        return sum(worker.is_idle for worker in self._pool.workers)

    def _on_command(self, connection: JvmConnection, command: bytes, number: int) -> None:
        pool, worker = self._pool, connection.worker
        if command == BATCH:
            self._tokens.redeem(number)
            self._starved_since = math.inf
            if worker and worker.state is State.READY:
                as_batch = pool.config.batch_size > 1
                share = min(pool.latency.prefetch, math.ceil(len(pool.queue) / max(self._idle, 1)))
                pool.hand_over(worker, number if as_batch else share, as_batch=as_batch)
        elif command == LOAD:
            self._was_asked.set()
            self._connections[connection] = number if number >= 0 else None
        else:
            self._connections.pop(connection, None)
            if connection.is_polled:  # The JVM has dropped the batch that it was gathering.
                self._tokens.count_all_as_lost()
            if worker:
                pool.stop_worker(worker, SageserveError("TorchServe gave up on the worker."))
        pool.wake()

    def dispatch(self, now: float) -> float:
        for connection, gpu in self._connections.items():
            worker = connection.worker
            if worker is None:
                if not self._is_closed:
                    connection.worker = self._pool.start_worker(connection.index, gpu)
            elif worker.state is not State.ENDED:
                if worker.is_idle and connection.owes_reply:
                    connection.reply()
            elif not worker.is_dismissed:
                connection.close()  # The JVM then asks for a replacement.
            elif not connection.is_polled:
                connection.worker = None
        polled = [connection for connection in self._connections if connection.is_polled]
        if not any(connection.is_closed for connection in polled):  # It would swallow tokens.
            self._post_tokens(len(polled), now)
        return math.inf

    def _post_tokens(self, workers: int, now: float) -> None:
        pool, size = self._pool, self._pool.config.batch_size
        waiting = 0 if pool.is_paused else len(pool.queue)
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
            wanted = max(math.ceil(waiting / pool.latency.prefetch), min(waiting, idle))
        else:  # TorchServe ends a batch early only when it is full.
            wanted = math.ceil(waiting / size) * size if pool.is_due else waiting
        self._tokens.top_up(min(wanted, 2 * workers * size))
