"""The engine with no JVM."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from sageserve.config.model import automatic_delay
from sageserve.config.settings import Settings
from sageserve.config.user import FOR_WORKERS, UserConfig
from sageserve.models.layout.contents import Layout
from sageserve.server.engines.base import Engine, Scheduler
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.worker import State, Worker

_STEADY_SECONDS = 10  # A worker that has lasted this long did not die of starting.
_FIRST_BACK_OFF, _MAX_BACK_OFF = 0.5, 30
_MAX_AFTER_A_LOAD = 4  # Or requests that crash workers could make a sound model unhealthy.


class DirectEngine(Engine):
    def __init__(self, chosen_by: str) -> None:
        why = "" if chosen_by == "SAGESERVE_ENGINE" else f", which {chosen_by} needs"
        self.summary = f"the direct engine{why}"
        self._pools: set[Pool] = set()

    async def start(self) -> None:
        pass

    def schedule(self, pool: Pool, id: str, layout: Layout, python: Path | None) -> Scheduler:
        return DirectScheduler(pool, self._pools)


class DirectScheduler(Scheduler):
    can_choose_gpu = can_remove_workers = True

    def __init__(self, pool: Pool, all_pools: set[Pool]) -> None:
        super().__init__(pool)
        self._all_pools = all_pools
        self._indexes = itertools.count()
        # Each worker, with when it started and how many of its index died quickly before it.
        self._workers: dict[Worker, tuple[float, int]] = {}
        self._missing = 0  # New workers that are yet to be started.
        self._callers = 0  # The most that have had a request here at once, of late.

    async def start(self) -> None:
        self._all_pools.add(self._pool)
        await self.resize(self._pool.config.min_workers)

    async def resize(self, size: int) -> None:
        self._missing = max(0, size - len(self._pool.health.loaded))
        self._pool.wake()

    def start_successor(self, worker: Worker) -> Worker | None:
        cards, in_use = self._pool.config.gpu_ids, self._workers_by_gpu()
        if cards and all(in_use[card] for card in cards):  # A GPU may not hold two copies.
            return None
        return self._start(worker.index, worker.retired_at, 0)

    async def close(self) -> None:
        self._all_pools.discard(self._pool)
        self._workers.clear()
        self._missing = 0

    def dispatch(self, now: float) -> float:
        pool = self._pool
        when = self._start_workers(now)
        self._callers = max(self._callers, len(pool.jobs))
        if not pool.queue and not pool.sessions.waiting:
            return when
        if pool.config.is_concurrent:
            self._fill_places()
            return when
        # Of the idle, the last one used comes first, so that a trickle lets the others go.
        workers = [worker for worker in pool.ready if not worker.is_slow(now)]
        workers.sort(
            key=lambda w: (len(w.held), w.ignored_seconds, w.since if w.held else -w.since)
        )
        if pool.handshakes:
            # Prefer a worker with no sessions, since a WebSocket would block their requests.
            workers.sort(key=lambda w: (len(w.held), len(w.sessions)))
        if pool.config.batch_size > 1 and (
            pool.capabilities.fuses_batches or pool.config.max_batch_delay is not None
        ):
            return min(when, self._form_batches(workers, now))
        for place, worker in enumerate(workers):
            share = math.ceil(len(pool.queue) / (len(workers) - place))
            if pool.is_selective:
                share += len(pool.sessions.waiting_for(worker))
            pool.hand_over(
                worker, min(share, 1 + pool.latency.prefetch - len(worker.held)), as_batch=False
            )
        return when

    def _fill_places(self) -> None:
        """Such a worker forms its own batches, of the requests that it has decoded."""
        pool = self._pool
        workers = [worker for worker in pool.ready if not worker.timed_out]
        while workers and (pool.queue or pool.sessions.waiting):
            worker = min(workers, key=lambda w: (len(w.held), w.ignored_seconds, -w.since))
            is_full = len(worker.held) >= pool.config.slots
            if is_full or not pool.hand_over(worker, 1, as_batch=False):
                workers.remove(worker)

    def _form_batches(self, workers: list[Worker], now: float) -> float:
        """A full batch may wait in a busy worker's inbox. Any other waits here, and can grow."""
        pool, size = self._pool, self._pool.config.batch_size
        for worker in workers if pool.sessions.waiting else ():
            if not worker.held and pool.sessions.waiting_for(worker):  # These join no batch.
                pool.hand_over(worker, size, as_batch=True)
        for worker in workers * 2:
            if len(pool.queue) >= size:
                if len(worker.held) <= size:
                    pool.hand_over(worker, size, as_batch=True)
            elif pool.queue and not worker.held:
                if not pool.is_due and now < (due := self._due(workers, now)):
                    return due
                pool.hand_over(worker, size, as_batch=True)
        return math.inf

    def _due(self, workers: list[Worker], now: float) -> float:
        """When to stop waiting for the batch in the queue to fill."""
        pool = self._pool
        idle_since = [worker.since for worker in workers if not worker.held]
        if (delay := pool.config.max_batch_delay) is not None:
            # As in TorchServe, the delay runs while there is both a request and a free worker.
            return max(pool.queue.oldest.caller.arrived, min(idle_since)) + delay / 1000
        # Callers who have just been answered tend to come back. Taking the first of them alone
        # would cost a whole call of the model, so wait a part of that for this worker's share.
        share = min(self._callers // len(pool.workers), pool.config.batch_size)
        if len(pool.queue) >= share or self._gains_nothing(len(pool.queue), share):
            return now
        due = max(idle_since) + automatic_delay(pool.latency.seconds_each)
        if now >= due:
            self._callers = len(pool.jobs)
        return due

    def _gains_nothing(self, size: int, larger: int) -> bool:
        """Matrix kernels work in steps, so a larger batch can cost more for each request."""
        seconds = self._pool.latency.seconds_by_size
        if larger not in seconds or seconds.get(size, math.inf) / size > seconds[larger] / larger:
            return False
        seconds[larger] *= 0.99  # So that it is tried again, in case it was slow by chance.
        return True

    def _start_workers(self, now: float) -> float:
        """Returns when the next replacement is due."""
        while self._missing:
            self._missing -= 1
            self._start(next(self._indexes), now, 0)
        when = math.inf
        for worker in [worker for worker in self._workers if worker.state is State.ENDED]:
            if self._is_covered(worker):
                del self._workers[worker]
                continue
            started, deaths = self._workers[worker]
            if worker.has_answered or (
                worker.has_loaded and worker.since - started > _STEADY_SECONDS
            ):
                deaths = 0
            longest = _MAX_AFTER_A_LOAD if worker.has_loaded else _MAX_BACK_OFF
            back_off = min(_FIRST_BACK_OFF * 2 ** (deaths - 1), longest) if deaths else 0
            if now < worker.since + back_off and not worker.is_dismissed:
                when = min(when, worker.since + back_off)
                continue
            del self._workers[worker]
            if not worker.is_dismissed:
                self._start(worker.index, now, min(deaths + 1, 10))
        return when

    def _is_covered(self, ended: Worker) -> bool:
        """Whether a worker that overlapped with this one makes a replacement needless for now.

        A draining predecessor only holds back the next try of a load that failed beside it.
        """
        others = [worker for worker in self._pool.workers if worker.index == ended.index]
        started = self._workers[ended][0]
        has_successor = any(self._workers[other][0] >= started for other in others)
        return has_successor or (bool(others) and not ended.has_loaded)

    def _workers_by_gpu(self) -> Counter[int | None]:
        return Counter(worker.gpu for pool in self._all_pools for worker in pool.workers)

    def _start(self, index: int, now: float, deaths: int) -> Worker | None:
        everyone = self._workers_by_gpu()
        ours = Counter(worker.gpu for worker in self._pool.workers)
        card = min(self._pool.config.gpu_ids, key=lambda id: (everyone[id], ours[id]), default=None)
        if worker := self._pool.start_worker(index, card):
            self._workers[worker] = now, deaths
        return worker


def unused_settings(settings: Settings, user: UserConfig) -> Iterator[str]:
    """A warning, if the user has set what only TorchServe's JVM would read."""
    names = [
        *sorted(user.for_jvm.keys() - FOR_WORKERS),
        *filter(None, [settings.sources.get("vmargs")]),
    ]
    if names:
        yield f"The direct engine has no JVM, so these settings are overruled: {', '.join(names)}."
