"""One model's waiting line.

Requests wait here, where they can be counted, timed and withdrawn. Only enough of them to keep
the workers busy are inside TorchServe.
"""

import asyncio
import itertools
import time
from collections import deque
from pathlib import Path

from sageserve.errors import SageserveError, Unavailable
from sageserve.gateway.dispatch import Dispatcher
from sageserve.gateway.exchange import Exchange
from sageserve.gateway.job import Job, Tickets
from sageserve.gateway.stats import ModelStats
from sageserve.models.config import ModelConfig

_TICK_SECONDS = 0.05


class Line:
    def __init__(
        self,
        engine_name: str,
        config: ModelConfig,
        queue_timeout: int,
        socket: Path,
        tickets: Tickets,
    ) -> None:
        self.stats = ModelStats()
        self.workers = config.min_workers
        self.outage: str | None = None  # Why no worker can be had, for now.
        self.is_closing = False  # No more callers will come.
        self.jobs: set[Job] = set()
        self._config = config
        self._queue_timeout = queue_timeout
        self._waiting: deque[Job] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self.dispatcher = Dispatcher(
            engine_name, config, socket, tickets, self._waiting, self.stats
        )

    @property
    def backlog(self) -> int:
        """The requests beyond those that the workers can hold."""
        return max(0, len(self.jobs) - self.workers * self._config.batch_size)

    def check_room(self) -> None:
        if self.outage or self.is_closing:
            raise Unavailable(self.outage or "The server is stopping.")
        if self.backlog >= self._config.queue_size:
            raise Unavailable(
                f"The queue is full: {self._config.queue_size} requests are waiting. "
                "Try again shortly, add workers or instances, or raise TS_JOB_QUEUE_SIZE."
            )

    def submit(self, exchange: Exchange) -> None:
        self.check_room()
        job = Job(exchange, self._forget)
        exchange.on_hangup = job.withdraw
        self.jobs.add(job)
        self._waiting.append(job)
        self.dispatcher.advance()
        if self._timer is None:
            self._wind_timer()

    def recover_dropped(self) -> None:
        self.dispatcher.recover_dropped()
        if self._timer is None:
            self._wind_timer()

    def fail_all(self, error: SageserveError) -> None:
        for job in list(self.jobs):
            job.fail(error)

    def close(self) -> None:
        """For a line with no requests left."""
        if self._timer:
            self._timer.cancel()
        self.dispatcher.close()

    def _forget(self, job: Job) -> None:
        if job not in self.jobs:
            return
        self.jobs.remove(job)
        if job.direct:
            job.direct.close()
        if job.ticket:
            self.dispatcher.recall(job)
        else:
            self._waiting.remove(job)

    def _wind_timer(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _tick(self) -> None:
        oldest = time.monotonic() - self._queue_timeout
        waiting = itertools.takewhile(lambda job: job.exchange.arrived < oldest, self._waiting)
        for job in [*self.dispatcher.not_begun(), *waiting]:
            if job.exchange.arrived < oldest:
                job.fail(
                    Unavailable(
                        f"The request waited {self._queue_timeout} s and no worker was free. "
                        "Add workers or instances, or raise SAGESERVE_QUEUE_TIMEOUT."
                    )
                )
        self.dispatcher.look_in(self.is_closing)
        self._timer = None
        if self.jobs or self.dispatcher.is_busy:
            self._wind_timer()
