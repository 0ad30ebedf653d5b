"""From a model's layout to a pool that can fork workers for it."""

import asyncio
import dataclasses
import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from sageserve import wire
from sageserve.endpoints.model import ServedModel
from sageserve.engines import Engine
from sageserve.errors import no_room
from sageserve.models.config import ModelConfig, asks_for_cpu
from sageserve.models.layout import Layout
from sageserve.pool.alarm import Alarm
from sageserve.pool.forks import Forks
from sageserve.pool.pool import Pool
from sageserve.pool.template import Template
from sageserve.pool.worker import Fork, OnExit, OnFrame, Process
from sageserve.settings import Settings

log = logging.getLogger(__name__)


class WorkerSource(Protocol):
    """Where pools get their processes: the fork server, unless the engine starts its own."""

    ready: asyncio.Event

    async def start(self, python: Path | None, config: ModelConfig) -> None: ...

    def fork(self, spec: Path, gpu: int | None, on_frame: OnFrame, on_exit: OnExit) -> Process: ...


@dataclasses.dataclass(frozen=True)
class Launcher:
    settings: Settings
    gpus: list[str]
    resolve: Callable[[str, Path | None], ModelConfig]  # From a model's name and its yaml.
    workers: WorkerSource
    engine: Engine

    def configure(self, name: str, layout: Layout) -> ModelConfig:
        config = self.resolve(name, layout.config_file)
        for warning in config.warnings:
            log.warning("%s", warning)
        if config.share_model is None:  # Only our own loaders are known to suit every worker.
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
    ) -> ServedModel:
        """`scratch` is the model's own temp folder, and `python` its own environment, if any."""
        spec, file = self._spec(name, layout, config, python), scratch / "worker.json"
        try:
            file.write_text(json.dumps(dataclasses.asdict(spec)))
        except OSError as error:
            raise no_room(scratch.parent, error) from None
        fork: Fork = functools.partial(self.workers.fork, file)
        template = None
        if config.share_model and isinstance(self.workers, Forks):
            template = Template(name, config, file, self.workers)
            fork = template.fork
        pool = Pool(name, config, fork, Alarm())
        scheduler = self.engine.schedule(pool, scratch.name, layout, python)
        return ServedModel(url, layout, spec.handler, pool, scheduler, template)

    def _spec(
        self, name: str, layout: Layout, config: ModelConfig, python: Path | None
    ) -> wire.WorkerSpec:
        settings, script = self.settings, layout.script
        is_native = layout.native_handler is not None
        options = settings.handler_options(config.file) | {"batch_mode": config.batch_mode}
        if layout.pretrained:
            options["toolkit"] = "huggingface"
        return wire.WorkerSpec(
            name=name,
            root=str(layout.root),
            model_dir=str(layout.pretrained or layout.root),
            import_paths=[str(path) for path in layout.import_paths],
            module=script.module if script else None,
            script_file=str(script.file) if script and script.file else None,
            handler=settings.handler_for(layout.native_handler),
            is_service=not is_native,
            python=str(python) if python else None,
            config_file=str(layout.config_file) if layout.config_file else None,
            config_keys=config.yaml_keys(),
            options=options,
            max_response_size=settings.max_response_size,
            decode_input=is_native and settings.decode_input_request,
            limit_image_pixels=settings.limit_max_image_pixels,
            envelope=settings.service_envelope if is_native else None,
            log_level=settings.log_level,
            threads=config.threads,
            own_gpu=self.gpus if settings.gpu_per_worker else None,
            hides_gpus=settings.number_of_gpu == 0 or asks_for_cpu(config.file),
            batch_size=config.batch_size,
            batch_delay=config.max_batch_delay,
            places=config.places if config.is_concurrent else 1,
            has_sessions=settings.sessions,
            is_direct=settings.engine == "direct",
            warmup=list(config.warmup),
            metrics_config=settings.metrics_config,
            reports_size=settings.memory_limit_mb is not None,
        )
