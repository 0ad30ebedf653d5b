"""From a model's layout to a pool that can fork workers for it."""

import asyncio
import dataclasses
import functools
import logging
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from sageserve.config.model import ModelConfig
from sageserve.config.settings import Settings
from sageserve.errors import no_room
from sageserve.models.layout.contents import Layout
from sageserve.server.endpoints.model import ServedModel
from sageserve.server.endpoints.spec import worker_spec
from sageserve.server.engines.base import Engine
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.spawner import Spawner
from sageserve.server.pool.template import Template
from sageserve.server.pool.worker import Fork, OnExit, OnMessage, Process

log = logging.getLogger(__name__)


class WorkerSource(Protocol):
    """Where pools get their processes: the fork server, unless the engine starts its own."""

    ready: asyncio.Event

    async def start(self, python: Path | None, config: ModelConfig) -> None: ...

    def fork(
        self, spec: Path, gpu: int | None, on_message: OnMessage, on_exit: OnExit
    ) -> Process: ...


@dataclasses.dataclass(frozen=True)
class Launcher:
    """Puts together the parts that serve one model."""

    settings: Settings
    gpus: list[str]
    resolve: Callable[[str, Path | None], ModelConfig]  # From a model's name and its yaml.
    workers: WorkerSource
    engine: Engine

    def configure(self, name: str, layout: Layout) -> ModelConfig:
        """Resolve a model's settings, and log their warnings."""
        config = self.resolve(name, layout.config_file)
        for warning in config.warnings:
            log.warning("%s", warning, extra={"model": name})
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
        return ServedModel(url, layout, spec.handler, pool, scheduler, template)
