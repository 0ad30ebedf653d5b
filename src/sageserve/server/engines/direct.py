"""The direct engine, which makes TorchServe's decisions in this process and needs no JVM."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from sageserve.config.model import automatic_delay
from sageserve.config.settings import LANGUAGE_MODEL, Settings
from sageserve.config.user import FOR_WORKERS, UserConfig
from sageserve.models.layout.contents import Layout
from sageserve.server.engines.base import Engine, Scheduler
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.worker import State, Worker

_STEADY_SECONDS = 10  # A worker that has lasted this long did not die of starting.
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 30
# With a longer wait, requests that crash workers could make a sound model unhealthy.
_MAX_BACKOFF_AFTER_LOAD = 4
_WHY = {  # The start-up line says why the engine is used, by the source of that setting.
    "SAGESERVE_ENGINE": "",
    LANGUAGE_MODEL: ", the default for a language model, since only it allows shared steps",
}


class DirectEngine(Engine):
    """Knows every model's pool, so that its schedulers can spread workers over the GPUs."""

    def __init__(self, chosen_by: str) -> None:
        self.summary = "the direct engine" + _WHY.get(chosen_by, f", which {chosen_by} needs")
        self._pools: set[Pool] = set()

    async def start(self) -> None:
        pass

    def schedule(self, pool: Pool, id: str, layout: Layout, python: Path | None) -> Scheduler:
        return DirectScheduler(pool, self._pools)


class DirectScheduler(Scheduler):
    """Hands one model's requests to its workers, and restarts workers with a backoff."""

    can_choose_gpu = can_remove_workers = True

    def __init__(self, pool: Pool, all_pools: set[Pool]) -> None:
        super().__init__(pool)
        self._all_pools = all_pools
        self._indexes = itertools.count()
        self._is_concurrent = pool.config.is_concurrent
        # For each worker, how many workers with its index have died young just before it.
        self._deaths: dict[Worker, int] = {}
        self._missing = 0  # New workers that are yet to be started.
        self._callers = 0  # The most requests that have lately been here at once.

    async def start(self) -> None:
        self._all_pools.add(self._pool)
        await self.resize(self._pool.config.min_workers)

    async def resize(self, size: int) -> None:
        self._missing = max(0, size - len(self._pool.health.loaded))
        self._pool.wake()

    def start_successor(self, worker: Worker) -> Worker | None:
        gpus, in_use = self._pool.config.gpu_ids, self._workers_by_gpu()
        if gpus and all(in_use[gpu] for gpu in gpus):  # A GPU may not hold two copies.
            return None
        return self._start(worker.index, 0)

    async def close(self) -> None:
        self._all_pools.discard(self._pool)
        self._deaths.clear()
        self._missing = 0

    def dispatch(self, now: float) -> float:
        pool = self._pool
        when = self._start_workers(now)
        self._callers = max(self._callers, len(pool.jobs))
        if not pool.queue and not pool.sessions.waiting:
            return when
        if self._is_concurrent:
            self._fill_slots()
            return when
        workers = [worker for worker in pool.ready if not worker.is_slow(now)]
        workers.sort(key=_preference)
        if pool.handshakes:
            # Prefer a worker with no sessions, since a WebSocket would block their requests.
            workers.sort(key=lambda w: (len(w.held), len(w.sessions)))
        if pool.batches_by_default:
            for worker in workers:
                pool.hand_over_share(worker)
            return when
        if pool.config.batch_size > 1 and (
            pool.capabilities.fuses_batches or pool.config.max_batch_delay is not None
        ):
            return min(when, self._form_batches(workers, now))
        for rank, worker in enumerate(workers):
            share = math.ceil(len(pool.queue) / (len(workers) - rank))
            if pool.has_sessions_or_websockets:
                share += len(pool.sessions.waiting_for(worker))
            room = 1 + pool.latency.prefetch - len(worker.held)
            pool.hand_over(worker, min(share, room), as_batch=False)
        return when

    def _fill_slots(self) -> None:
        """Give concurrent workers one request for each free slot. They form their own batches."""
        pool = self._pool
        workers = [worker for worker in pool.ready if not worker.timed_out]
        while workers and (pool.queue or pool.sessions.waiting):
            worker = min(workers, key=lambda w: (len(w.held), w.ignored_seconds, -w.progress_at))
            is_full = len(worker.held) >= pool.config.slots
            if is_full or not pool.hand_over(worker, 1, as_batch=False):
                workers.remove(worker)

    def _form_batches(self, workers: list[Worker], now: float) -> float:
        """Hand over the batches that are full or due, and return when the next one is due.

        A full batch may wait in a busy worker's inbox. Any other stays in the queue, and can grow.
        """
        pool, size = self._pool, self._pool.config.batch_size
        if pool.sessions.waiting:  # A session's requests join no batch, so they wait for none.
            for worker in workers:
                if not worker.held and pool.sessions.waiting_for(worker):
                    pool.hand_over(worker, size, as_batch=True)
        for worker in workers * 2:  # One batch to run, and one for the inbox.
            if len(pool.queue) >= size:
                if len(worker.held) <= size:
                    pool.hand_over(worker, size, as_batch=True)
            elif pool.queue and not worker.held:
                if not pool.is_batch_due and now < (due := self._due(workers, now)):
                    return due
                pool.hand_over(worker, size, as_batch=True)
        return math.inf

    def _due(self, workers: list[Worker], now: float) -> float:
        """When to stop waiting for the batch in the queue to fill."""
        pool = self._pool
        idle_since = [worker.idle_since for worker in workers if not worker.held]
        if (delay := pool.config.max_batch_delay) is not None:
            # As in TorchServe, the delay runs while there is both a request and a free worker.
            return max(pool.queue.oldest.caller.arrived, min(idle_since)) + delay / 1000
        # Callers who have just been answered tend to come back. Taking the first of them alone
        # would cost a whole call of the model, so wait a part of that for this worker's share.
        share = min(self._callers // len(pool.workers), pool.config.batch_size)
        if len(pool.queue) >= share or not pool.latency.should_wait_for(share, len(pool.queue)):
            return now
        due = max(idle_since) + automatic_delay(pool.latency.seconds_each)
        if now >= due:
            self._callers = len(pool.jobs)
        return due

    def _start_workers(self, now: float) -> float:
        """Start new workers and the replacements that are due. Returns when the next one is."""
        while self._missing:
            self._missing -= 1
            self._start(next(self._indexes), 0)
        when = math.inf
        for worker in [worker for worker in self._deaths if worker.state is State.ENDED]:
            if not self._pool.needs_replacement(worker):
                del self._deaths[worker]
                continue
            lifetime = worker.state_since - worker.created_at
            was_sound = worker.has_answered or (worker.has_loaded and lifetime > _STEADY_SECONDS)
            deaths = 0 if was_sound else self._deaths[worker]
            max_backoff = _MAX_BACKOFF_AFTER_LOAD if worker.has_loaded else _MAX_BACKOFF_SECONDS
            backoff = min(_FIRST_BACKOFF_SECONDS * 2 ** (deaths - 1), max_backoff) if deaths else 0
            if now < worker.state_since + backoff:
                when = min(when, worker.state_since + backoff)
            else:
                del self._deaths[worker]
                self._start(worker.index, min(deaths + 1, 10))
        return when

    def _workers_by_gpu(self) -> Counter[int | None]:
        return Counter(worker.gpu for pool in self._all_pools for worker in pool.workers)

    def _start(self, index: int, deaths: int) -> Worker | None:
        """Start a worker on the GPU with the fewest workers of all models, and then of this one."""
        everyone = self._workers_by_gpu()
        ours = Counter(worker.gpu for worker in self._pool.workers)
        gpu = min(self._pool.config.gpu_ids, key=lambda id: (everyone[id], ours[id]), default=None)
        if worker := self._pool.start_worker(index, gpu):
            self._deaths[worker] = deaths
        return worker


def _preference(worker: Worker) -> tuple[int, float, float]:
    """Rank the least busy worker first, and of idle ones the last used, so the rest stay idle."""
    tie_break = worker.progress_at if worker.held else -worker.idle_since
    return len(worker.held), worker.ignored_seconds, tie_break


def unused_settings(settings: Settings, user: UserConfig) -> Iterator[str]:
    """Yield a warning if the user has set what only TorchServe's JVM would read."""
    names = sorted(user.for_jvm.keys() - FOR_WORKERS)
    if vmargs_source := settings.sources.get("vmargs"):
        names.append(vmargs_source)
    if names:
        yield f"The direct engine has no JVM, so these settings are overruled: {', '.join(names)}."
