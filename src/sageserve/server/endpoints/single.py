"""An endpoint with one model, which must load before the endpoint is healthy."""

import dataclasses
import logging

from sageserve.config.model import MODEL_NAME, ModelConfig
from sageserve.errors import ModelError, Unavailable
from sageserve.logs import events
from sageserve.logs.loggers import Throttle
from sageserve.models.huggingface.hub import with_download
from sageserve.models.huggingface.language_model import is_language_model
from sageserve.models.huggingface.pretrained import holds_pretrained
from sageserve.models.layout.contents import Layout
from sageserve.models.layout.find import find_layout
from sageserve.server.endpoints.base import BaseEndpoint
from sageserve.server.endpoints.model import ServedModel
from sageserve.system.tasks import in_thread

log = logging.LoggerAdapter(logging.getLogger(__name__), {"model": MODEL_NAME})


@dataclasses.dataclass
class SingleModel(BaseEndpoint):
    """Loads its one model at the start, and is only as healthy as that model."""

    # A language model is configured more than once, and each warning is logged only the first time.
    _warnings: Throttle = dataclasses.field(default_factory=Throttle)

    async def start(self) -> None:
        settings, launcher = self._settings, self._launcher
        scratch = self._folder / MODEL_NAME
        scratch.mkdir()
        layout = await in_thread(
            find_layout,
            settings.model_folder,
            program=settings.program,
            submit_directory=settings.submit_directory,
            scratch=scratch,
            may_be_empty=bool(settings.hf_model_id),
        )
        is_pretrained = await in_thread(holds_pretrained, layout.root)
        if layout.script or not (is_pretrained or settings.hf_model_id):
            launcher.choose_default_engine()  # The model cannot turn out to be a language model.
        for note in layout.notes:
            log.info("%s", note)
        for warning in layout.warnings:
            log.warning("%s", warning)
        events.write("layout", **dataclasses.asdict(layout))
        config = await self._configure(layout)
        python = await self._installer.install(layout)
        events.write("requirements", python=python)
        # The fork server itself runs in the model's environment.
        await launcher.workers.start(python, config)
        layout = await with_download(layout, settings, python, self._folder)

        if await in_thread(is_language_model, layout, settings.for_model(config.file)):
            model = await self._load_language_model(layout, config)
        else:
            model = await self._load(layout, config)
        capabilities = model.pool.capabilities
        log.info("Loaded: %s; batch mode %s.", model.describe(), capabilities.batch_mode)
        events.write(
            "load",
            pretrained=layout.pretrained,
            hooks=capabilities.hooks,
            generates_text=capabilities.generates_text,
            mode=capabilities.batch_mode,
            batch_tokens=capabilities.batch_tokens,
            task=capabilities.task,
            example=capabilities.example,
            is_shared=model.is_shared,
            unsafe_reason=model.template.unsafe_reason if model.template else None,
        )
        self._add(model)

    async def _configure(self, layout: Layout, shares_steps: bool = False) -> ModelConfig:
        config = await in_thread(self._launcher.configure, MODEL_NAME, layout, shares_steps)
        for warning in config.warnings:
            if self._warnings.allow(warning):
                log.warning("%s", warning, extra={"model": MODEL_NAME})
        facts = dataclasses.asdict(dataclasses.replace(config, file={}))
        events.write("config", engine=self._launcher.settings.engine, **facts)
        return config

    async def _load_language_model(self, layout: Layout, usual: ModelConfig) -> ServedModel:
        """Load with the defaults for shared steps, and again without if the model has none.

        Only the load can tell. Those defaults have one worker, in which a model that cannot share
        its steps would answer one request at a time.
        """
        self._launcher.expect_language_model()
        config = await self._configure(layout, shares_steps=True)
        model = await self._load(layout, config)
        is_usual = (config.min_workers, config.slots) == (usual.min_workers, usual.slots)
        if model.pool.capabilities.shares_steps or is_usual:
            return model
        log.info("The model cannot share its steps, so it is loaded again with the usual defaults.")
        await model.remove()
        return await self._load(layout, await self._configure(layout))

    async def _load(self, layout: Layout, config: ModelConfig) -> ServedModel:
        scratch = self._folder / MODEL_NAME
        model = self._launcher.create(MODEL_NAME, str(layout.root), layout, config, scratch)
        log.info("Loading %s: %s.", layout.pretrained or layout.root, _settings_in_force(config))
        try:
            await model.load(self.memory)
        except ModelError as error:
            error.reword(f"The model failed to load: {error}")
            raise
        return model

    def check_health(self) -> None:
        super().check_health()
        if reason := self.models[MODEL_NAME].pool.health.unhealthy_reason:
            raise Unavailable(reason)


def _settings_in_force(config: ModelConfig) -> str:
    growth = f" (up to {config.max_workers})" if config.max_workers > config.min_workers else ""
    delay = "automatic" if config.max_batch_delay is None else f"{config.max_batch_delay} ms"
    parts = [f"workers {config.min_workers}{growth}"]
    parts.append(f"threads each {config.threads or 'as you set'}")
    if config.gpu_ids:
        parts.append(f"GPUs {len(config.gpu_ids)}")
    if config.is_concurrent:
        parts.append(f"concurrency {config.worker_concurrency}")
    if not config.may_batch_by_default:  # Otherwise the load tells whether there are batches.
        parts.append(f"batch size {config.batch_size}")
    if config.batch_size > 1:
        parts.append(f"batch delay {delay}")
    parts += [f"timeout {config.response_timeout} s", f"queue {config.queue_size}"]
    if config.max_sessions:
        parts.append(f"sessions {config.max_sessions} of {config.session_seconds} s")
    return ", ".join(parts)
