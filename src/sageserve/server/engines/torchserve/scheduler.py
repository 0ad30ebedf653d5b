"""Putting each model's decisions to TorchServe, and carrying out what it says.

A *token* is an empty prediction that stands for a waiting request inside the JVM. Tokens have no
identity: when the JVM hands a worker n of them, that worker gets the n oldest requests. So a lost
token is simply posted again, and a surplus one finds nothing to do. The sockets are `connection`'s.
"""

import asyncio
import math
from typing import Protocol

from sageserve.config.model import ModelConfig
from sageserve.errors import ModelError, SageserveError
from sageserve.models.layout.contents import Layout
from sageserve.server.engines.base import Scheduler
from sageserve.server.engines.torchserve.connection import JvmConnection, Listener, TokenSocket
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.worker import State, Worker

_FIRST_WORKER_SECONDS = 60
_LOST_SECONDS = 0.25  # Tokens count as lost when their batch is this much overdue.


async def wait_for_first_worker(was_asked: asyncio.Event) -> None:
    """Wait until the JVM has asked for a worker. It says nothing if it never will."""
    try:
        await asyncio.wait_for(was_asked.wait(), _FIRST_WORKER_SECONDS)
    except asyncio.TimeoutError:
        raise ModelError("TorchServe starts no worker. Its log is shown at level DEBUG.") from None


class ModelHost(Protocol):
    """The part of `TorchServeEngine` that a scheduler calls."""

    async def register(
        self, id: str, layout: Layout, config: ModelConfig, listener: Listener
    ) -> None: ...

    async def scale(self, id: str, workers: int) -> None: ...

    async def unregister(self, id: str) -> None: ...


class TorchServeScheduler(Scheduler):
    """Keeps the JVM supplied with tokens, and gives each of its connections a real worker.

    The JVM's count of workers is never lowered, since it would choose which one to drop. When it
    asks for a worker that the pool does not want, that connection is *parked*: its load command
    stays unanswered, so it gets no batches, until the model grows again.
    """

    can_choose_gpu = False  # The JVM assigns GPUs in turn, from one counter for all models.
    can_remove_workers = False  # The JVM would drop its newest worker, even a busy one.

    def __init__(
        self, pool: Pool, host: ModelHost, tokens: TokenSocket, id: str, layout: Layout
    ) -> None:
        super().__init__(pool)
        self._host = host
        self._tokens = tokens
        self._id = id
        self._layout = layout
        self._gpus: dict[JvmConnection, int | None] = {}  # Has every connection that is open.
        self._workers: dict[JvmConnection, Worker] = {}  # Lacks the parked connections.
        self._jvm_workers = pool.config.min_workers  # Parked connections included.
        self._is_closed = False
        self._was_asked = asyncio.Event()
        self._posted = 0  # The tokens that are believed to wait in the JVM.
        self._starved_since = math.inf  # Finite while there is both a request and a free worker.

    async def start(self) -> None:
        await self._host.register(self._id, self._layout, self._pool.config, self)
        self._tokens.connect()
        await wait_for_first_worker(self._was_asked)

    async def resize(self, size: int) -> None:
        self._pool.wake()
        if size > self._jvm_workers:
            await self._host.scale(self._id, size)
            self._jvm_workers = size

    async def close(self) -> None:
        self._is_closed = True
        await self._host.unregister(self._id)
        self._tokens.close()

    def on_load(self, connection: JvmConnection, gpu: int | None) -> None:
        self._was_asked.set()
        self._gpus[connection] = gpu
        self._pool.wake()

    def on_batch(self, connection: JvmConnection, size: int) -> None:
        pool, worker = self._pool, self._workers.get(connection)
        self._posted, self._starved_since = max(0, self._posted - size), math.inf
        if worker and worker.state is State.READY:
            if pool.batches_by_default:  # One token then stands for a whole batch.
                pool.hand_over_share(worker)
            elif pool.config.batch_size > 1:
                pool.hand_over(worker, size, as_batch=True)
            else:  # One token then stands for several quick requests.
                share = math.ceil(len(pool.queue) / max(self._count_idle(), 1))
                pool.hand_over(worker, min(pool.latency.prefetch, share), as_batch=False)
        pool.wake()

    def on_disconnect(self, connection: JvmConnection) -> None:
        self._gpus.pop(connection, None)
        if connection.takes_batches:  # The JVM has dropped the batch that it was gathering.
            self._count_tokens_as_lost()
        if worker := self._workers.pop(connection, None):
            self._pool.stop_worker(worker, SageserveError("TorchServe gave up on the worker."))
        self._pool.wake()

    def dispatch(self, now: float) -> float:
        for connection, gpu in self._gpus.items():
            worker = self._workers.get(connection)
            if worker is None:
                if not self._is_closed and (new := self._pool.start_worker(connection.index, gpu)):
                    self._workers[connection] = new
            elif worker.state is not State.ENDED:
                if worker.is_idle and connection.owes_reply:
                    connection.reply()
            elif not worker.is_dismissed:
                connection.close()  # The JVM then asks for a replacement.
            elif not connection.takes_batches:
                del self._workers[connection]  # This parks it.
        active = [connection for connection in self._gpus if connection.takes_batches]
        # Until the JVM notices that we have closed a connection, that one would swallow tokens.
        if not any(connection.is_closed for connection in active):
            self._post_tokens(len(active), now)
        return math.inf

    def _post_tokens(self, workers: int, now: float) -> None:
        """Top up the tokens in the JVM to what the waiting requests need."""
        pool, size = self._pool, self._pool.config.batch_size
        waiting = 0 if pool.is_paused else len(pool.queue)
        delay = (pool.config.max_batch_delay or 0) / 1000 if size > 1 else 0
        idle = self._count_idle()
        if not waiting or not idle:
            self._starved_since = math.inf
        elif now - self._starved_since > delay + _LOST_SECONDS:  # A miscount must strand nobody.
            self._count_tokens_as_lost()
            self._starved_since = now
            pool.queue.oldest.mark_due()
        else:
            self._starved_since = min(self._starved_since, now)
        if pool.batches_by_default:  # A busy worker finds its next token waiting in the JVM.
            wanted = min(waiting, workers)
        elif size == 1:  # A passage through the JVM costs more than a small model does.
            wanted = max(math.ceil(waiting / pool.latency.prefetch), min(waiting, idle))
        else:  # TorchServe ends a batch early only when it is full, so a due one is filled up.
            wanted = math.ceil(waiting / size) * size if pool.is_batch_due else waiting
        missing = min(wanted, 2 * workers * size) - self._posted
        if missing > 0:  # What cannot be posted now is left for the next turn.
            self._posted += self._tokens.post(missing)

    def _count_tokens_as_lost(self) -> None:
        self._posted = 0
        self._tokens.reconnect()  # The JVM closes a connection on which it has reported an error.

    def _count_idle(self) -> int:
        return len([worker for worker in self._pool.workers if worker.is_idle])
