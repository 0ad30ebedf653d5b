"""A model that is being served: putting its parts together, loading it, and removing it."""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import pickle
import time
from collections.abc import Callable, Container
from pathlib import Path
from typing import Protocol

from sageserve.config.model import ModelConfig, resolve_for
from sageserve.config.settings import MIB, Settings
from sageserve.config.user import UserConfig
from sageserve.errors import no_room
from sageserve.models.layout.contents import Layout
from sageserve.server.endpoints.memory import Memory
from sageserve.server.endpoints.scaling import Scaler, wait_until_full
from sageserve.server.endpoints.spec import worker_spec
from sageserve.server.endpoints.weights import find_weights
from sageserve.server.engines.base import Engine, Scheduler
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.spawner import Spawner
from sageserve.server.pool.template import Template
from sageserve.server.pool.worker import Fork, OnExit, OnMessage, Process
from sageserve.system.machine import usable_cores
from sageserve.system.mapped_files import MappedFile
from sageserve.system.tasks import Spawn, in_thread

log = logging.getLogger(__name__)

_STREAM_SECONDS = 50  # How long an unload waits for streams to end.
_WEIGHTS_POLL_SECONDS = 1


@dataclasses.dataclass(eq=False)
class ServedModel:
    """A model's pool, scheduler and template, which start and end together."""

    url: str
    public_name: str  # What the /v1 routes call the model.
    layout: Layout
    _handler: str | None
    pool: Pool
    _scheduler: Scheduler
    template: Template | None
    created_at: float = dataclasses.field(default_factory=time.time)
    mapped_weights: list[MappedFile] = dataclasses.field(default_factory=list)
    _tasks: list[asyncio.Task[None]] = dataclasses.field(default_factory=list)

    @property
    def is_shared(self) -> bool:
        return self.template is not None and not self.template.unsafe_reason

    @property
    def pids(self) -> list[int]:
        """The pids of the processes that hold the model: its loaded workers, and its template."""
        return self.pool.pids + self._template_pids

    @property
    def _template_pids(self) -> list[int]:
        return [self.template.pid] if self.template and self.template.pid else []

    def describe(self) -> str:
        """Say for the log which code serves the model, and how it holds its weights."""
        script, task = self.layout.script, self.pool.capabilities.task
        if self._handler is not None:
            code = f"handler {self._handler}"
        elif script is None:
            code = "no script, so the default hooks" + (f" for {task}" if task else "")
        else:
            hooks = ", ".join(self.pool.capabilities.hooks)
            code = f"script {script.file or script.module} ({hooks or 'no hooks'})"
        parts = [code]
        if self.is_shared:
            parts.append("one copy for all workers")
        if dtype := self.pool.capabilities.dtype:
            parts.append(f"weights in {dtype}")
        if mapped := sum(file.size for file in self.mapped_weights) // MIB:
            parts.append(f"{mapped} MiB mapped from files")
        if grouping := self.pool.capabilities.grouping:
            parts.append(grouping)
        if tokens := self.pool.capabilities.batch_tokens:
            parts.append(f"batches of what is waiting, up to about {tokens} tokens")
        return "; ".join(parts)

    async def load(self, memory: Memory) -> None:
        """Start the workers, and from then on count the weights that they have only mapped."""
        await self._scheduler.start()
        await wait_until_full(self.pool)
        await self._count_weights(memory)

    def start_tasks(self, settings: Settings, memory: Memory, spawn: Spawn) -> None:
        """Scale the workers and keep the count of weights right, until `stop_admitting`."""
        scaler = Scaler(self.pool, self._scheduler, memory, self.loading_pids)
        self._tasks = [spawn(scaler.run(settings)), spawn(self._recount_weights(memory))]

    async def _count_weights(self, memory: Memory) -> None:
        has_code = self.layout.script is not None or self._handler is not None
        has_gpu = bool(self.pool.config.gpu_ids)
        self.mapped_weights = await in_thread(
            find_weights, memory, self.pids, has_code=has_code, has_gpu=has_gpu
        )
        memory.footprint.set_weights(self.pool.name, self.mapped_weights)

    async def _recount_weights(self, memory: Memory) -> None:
        """Count again when a mapping has ended, with its worker or by a script's move to a GPU."""
        while self.mapped_weights:
            await asyncio.sleep(_WEIGHTS_POLL_SECONDS)
            if len(self.pool.pids) < self.pool.health.size:  # A replacement will need the room.
                continue
            with contextlib.suppress(OSError):
                if await in_thread(self._has_unmapped_weights):
                    await self._count_weights(memory)

    def _has_unmapped_weights(self) -> bool:
        return not all(file.is_still_mapped() for file in self.mapped_weights)

    def loading_pids(self, earlier: Container[int] = ()) -> list[int]:
        """List a load's pids, without the workers with `earlier` indexes and their template."""
        pids = [w.pid for w in self.pool.workers if w.pid and w.index not in earlier]
        if earlier and self.template and self.template.is_loaded:
            return pids
        return pids + self._template_pids

    def stop_admitting(self) -> None:
        self.pool.stop_admitting()
        for task in self._tasks:
            task.cancel()

    async def drain(self) -> None:
        """Wait until the admitted requests have ended. All but streams have their own limits."""
        self.stop_admitting()
        deadline = time.monotonic() + _STREAM_SECONDS
        while self.pool.jobs:
            await asyncio.sleep(0.005)
            if time.monotonic() > deadline and (count := self.pool.cut_streams()):
                text = "Streams that the unload of %r cut off: %d."
                log.warning(text, self.pool.name, count, extra={"model": self.pool.name})

    async def remove(self) -> None:
        """Take the whole model down, however far its load had come."""
        await self.stop_workers()
        await self._scheduler.close()

    async def stop_workers(self) -> None:
        """Stop the workers and wait for their exit. The template, which they share, goes last."""
        self.pool.stop_all_workers()
        while self.pool.workers:
            await asyncio.sleep(0.002)
        if self.template:
            await self.template.close()


class WorkerSource(Protocol):
    """Where pools get their processes: the fork server, unless the engine starts its own."""

    ready: asyncio.Event

    async def start(self, python: Path | None, config: ModelConfig) -> None: ...

    def fork(
        self, spec: Path, gpu: int | None, on_message: OnMessage, on_exit: OnExit
    ) -> Process: ...


class Launcher:
    """Puts together the parts that serve one model."""

    def __init__(
        self,
        settings: Settings,
        user: UserConfig,
        gpus: list[str],
        workers: WorkerSource,
        make_engine: Callable[[Settings], Engine],
    ) -> None:
        self.settings = settings
        self.gpus = gpus
        self.workers = workers
        self._user = user
        self._make_engine = make_engine

    @functools.cached_property
    def engine(self) -> Engine:
        """The endpoint's engine, made on first use since a single model's files may choose it."""
        return self._make_engine(self.settings)

    def choose_default_engine(self) -> None:
        """Make the engine now, so that a lack of Java shows before any install or download."""
        self.engine = self._make_engine(self.settings)

    def expect_language_model(self) -> None:
        """Choose the engine that suits a language model. Call this before the engine is made."""
        self.settings = self.settings.for_language_model()

    def configure(self, name: str, layout: Layout, shares_steps: bool = False) -> ModelConfig:
        """Resolve a model's settings. The caller logs their warnings."""
        cores, gpus, file = usable_cores(), len(self.gpus), layout.config_file
        config = resolve_for(self.settings, self._user, cores, gpus, name, file, shares_steps)
        if config.share_model is None:  # Only our own loaders are known to be safe to fork after.
            has_code = layout.script or self.settings.handler_for(layout.native_handler) is not None
            return dataclasses.replace(config, share_model=not has_code and config.max_workers > 1)
        return config

    def create(
        self,
        name: str,
        url: str,
        layout: Layout,
        config: ModelConfig,
        scratch: Path,
        python: Path | None = None,
        on_lost: Callable[[], None] | None = None,
    ) -> ServedModel:
        """Make a model that is ready to load, with its own temp folder and maybe its own Python."""
        config.check_engine(self.settings)
        spec = worker_spec(self.settings, name, layout, config, python, self.gpus)
        file = scratch / "worker.pickle"
        try:
            file.write_bytes(pickle.dumps(spec))
        except OSError as error:
            raise no_room(scratch.parent, error) from None
        fork: Fork = functools.partial(self.workers.fork, file)
        template = None
        if config.share_model and isinstance(self.workers, Spawner):
            template = Template(name, config, file, self.workers)
            fork = template.fork
        pool = Pool(name, config, fork, on_lost=on_lost)
        scheduler = self.engine.schedule(pool, scratch.name, layout, python)
        return ServedModel(url, spec.public_name, layout, spec.handler, pool, scheduler, template)
