"""A model that is being served: its load, its growth within memory, and its removal."""

import asyncio
import functools
import logging
import math
import time
from collections.abc import Container

from sageserve.config.settings import Settings
from sageserve.errors import OutOfResources, SageserveError
from sageserve.models.layout.contents import Layout
from sageserve.server.endpoints.memory import Memory
from sageserve.server.endpoints.scaling import Successors, autoscale
from sageserve.server.engines.base import Scheduler
from sageserve.server.pool import deadlines
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.template import Template
from sageserve.server.pool.worker import State
from sageserve.system.tasks import in_thread

log = logging.getLogger(__name__)

_STREAM_SECONDS = 50  # At an unload.
_ENGINE_SECONDS = 60  # For an engine's own delays in starting workers.


class ServedModel:
    def __init__(
        self,
        url: str,
        layout: Layout,
        handler: str | None,
        pool: Pool,
        scheduler: Scheduler,
        template: Template | None,
    ) -> None:
        self.url = url
        self.layout = layout
        self.pool = pool
        self._log = logging.LoggerAdapter(log, {"model": pool.name})
        self.template = template
        self.scaling: asyncio.Task[None] | None = None
        self._handler = handler
        self._scheduler = scheduler
        self._has_lacked_memory = False

    @property
    def is_shared(self) -> bool:
        return self.template is not None and not self.template.unsafe_reason

    @property
    def pids(self) -> list[int]:
        """Of the processes that hold the model: its loaded workers, and its template."""
        return self.pool.pids + self._template_pids

    @property
    def _template_pids(self) -> list[int]:
        return [self.template.pid] if self.template and self.template.pid else []

    def describe(self) -> str:
        return self._describe_code() + ("; one copy for all workers" if self.is_shared else "")

    def _describe_code(self) -> str:
        script, hooks = self.layout.script, ", ".join(self.pool.capabilities.hooks)
        if self._handler is not None:
            return f"handler {self._handler}"
        task = self.pool.capabilities.task
        if script is None:
            return f"no script, so the default hooks{f' for {task}' if task else ''}"
        return f"script {script.file or script.module} ({hooks or 'no hooks'})"

    async def load(self) -> None:
        await self._scheduler.start()
        await self._wait_until_full()

    def loading_pids(self, indexes: Container[int] = ()) -> list[int]:
        """Of the processes that a load takes: all but these earlier workers and their template."""
        launched = [w for w in self.pool.workers if w.state is not State.WAITING]
        pids = [w.process.pid for w in launched if w.process.pid and w.index not in indexes]
        is_theirs = indexes and self.template and self.template.is_loaded
        return pids if is_theirs else pids + self._template_pids

    def stop_admitting(self) -> None:
        self.pool.stop_admitting()
        if self.scaling:
            self.scaling.cancel()

    async def drain(self) -> None:
        """Wait until the admitted requests have ended. All but streams have their own limits."""
        self.stop_admitting()
        deadline = time.monotonic() + _STREAM_SECONDS
        while self.pool.jobs:
            await asyncio.sleep(0.005)
            if time.monotonic() > deadline and (count := self.pool.cut_streams()):
                self._log.warning(
                    "Streams that the unload of %r cut off: %d.", self.pool.name, count
                )

    async def remove(self) -> None:
        """Returns when nothing of the model is left, however far its load had come."""
        await self.stop_workers()
        await self._scheduler.close()

    async def stop_workers(self) -> None:
        """Returns when they have exited. The template goes last, since it owns what they share."""
        self.pool.health.close()
        for worker in list(self.pool.workers):
            self.pool.stop_worker(worker)
        while self.pool.workers:
            await asyncio.sleep(0.002)
        if self.template:
            await self.template.close()

    async def scale(self, settings: Settings, memory: Memory) -> None:
        """Start and stop workers as the load and their health demand, until cancelled."""
        successors = Successors(self.pool, self._scheduler, memory)
        await asyncio.gather(self._autoscale(settings, memory), successors.run())

    async def _autoscale(self, settings: Settings, memory: Memory) -> None:
        config, scheduler = self.pool.config, self._scheduler
        most = min(config.max_workers, len(config.gpu_ids) or config.max_workers)
        if config.gpu_ids and settings.multi_model and not scheduler.can_choose_gpu:
            return
        idle_seconds = settings.worker_idle_seconds if scheduler.can_remove_workers else math.inf
        add_worker = functools.partial(self._add_worker, memory, most)
        await autoscale(self.pool, most, idle_seconds, add_worker)

    async def _add_worker(self, memory: Memory, most: int) -> bool:
        pool, name, size = self.pool, self.pool.name, self.pool.health.size
        try:
            need = await in_thread(memory.footprint.of_workers, pool.pids, with_files=False) // size
            await memory.check_room(need)
        except (OutOfResources, OSError) as error:
            if not self._has_lacked_memory:
                self._has_lacked_memory = True
                self._log.warning(
                    "Requests for %r are waiting, but no worker is added. %s", name, error
                )
            return True
        earlier = set(pool.health.loaded)  # The model may shrink at any `await`.
        try:
            with memory.claim(need) as claim:
                claim.pids = functools.partial(self.loading_pids, earlier)
                await self._resize(len(earlier) + 1)
                await memory.watch(claim, self._wait_until_full())
        except (SageserveError, OSError) as error:
            size = len(pool.health.loaded)
            if pool.health.loaded - earlier:  # It may be running a request, so it has to stay.
                self._log.warning("%r now has %d workers, and memory allows no more.", name, size)
                return False
            log.warning(
                "An added worker failed, so %r stays at %d: %s", name, size, error,
                extra={"model": name, "exception": getattr(error, "details", "").strip()},
            )  # fmt: skip
            for worker in [each for each in pool.workers if each.index not in pool.health.loaded]:
                pool.stop_worker(worker)
            await self._resize(size)
            return False
        self._log.info(
            "Requests waited, so %r now has %d workers, of at most %d.",
            name,
            pool.health.size,
            most,
        )
        return True

    async def _wait_until_full(self) -> None:
        """Each load has its own limit, and may be tried twice. But an engine may start none."""
        config = self.pool.config
        seconds = 2 * config.startup_timeout + _ENGINE_SECONDS
        try:
            await asyncio.wait_for(self.pool.health.wait_until_full(), seconds)
        except asyncio.TimeoutError:
            raise deadlines.still_loading(config) from None

    async def _resize(self, size: int) -> None:
        self.pool.health.resize(size)
        await self._scheduler.resize(size)
