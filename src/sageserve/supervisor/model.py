"""A model that is being served: its staged files, its waiting line and its workers."""

import asyncio
import contextlib
import dataclasses
import json
import shutil
from pathlib import Path

from sageserve import wire
from sageserve.errors import OutOfResources, SageserveError
from sageserve.gateway.line import Line
from sageserve.models.config import ModelConfig
from sageserve.models.layout import Layout
from sageserve.supervisor import growth, machine
from sageserve.supervisor.crew import Crew
from sageserve.supervisor.runtime import Runtime

_HANDLER_OPTIONS = (
    "default_accept", "batch_transform", "allow_pickle", "input_dtype", "max_image_pixels",
    "max_request_size", "channels_last",
)  # fmt: skip
# The incumbent's built-in handler service, which is what we do anyway.
_BUILT_IN_SERVICE = "sagemaker_pytorch_serving_container.handler_service"


class ServedModel:
    def __init__(
        self,
        runtime: Runtime,
        name: str,
        engine_name: str,
        layout: Layout,
        config: ModelConfig,
        url: str,
    ) -> None:
        self.name = name
        self.engine_name = engine_name  # A plain stand-in, since `name` may be any text.
        self.url = url
        self.layout = layout
        self.config = config
        self.staged = runtime.paths.store / f"{engine_name}.mar"
        self.threads = machine.threads_each(runtime.environ, runtime.cores, config.max_workers)
        self.line = Line(
            engine_name,
            config,
            runtime.settings.queue_timeout,
            runtime.paths.inference,
            runtime.tickets,
        )
        self._runtime = runtime
        self._spec_file = self.staged / "worker.json"
        self._growth: asyncio.Task[None] | None = None
        self.crew = Crew(name, config, self.line, runtime.forks, self._spec_file)

    @property
    def worker_pids(self) -> list[int]:
        return self.crew.pids

    def stage(self, python: Path | None) -> None:
        """Get ready for TorchServe to ask for workers. `python` is the model's own, if any."""
        from sageserve.models import staging  # Imported while torch is, not before.

        try:
            staging.stage(self.staged, self.engine_name, self.layout, self.config)
            self._spec_file.write_text(json.dumps(dataclasses.asdict(self._spec(python))))
        except OSError as error:
            raise OutOfResources(
                f"Cannot write to the temp folder {self._runtime.folder.parent}: {error.strerror}. "
                "Make room there, or name another in TMPDIR."
            ) from None
        self._runtime.occupants[self.staged.name] = self.crew.occupy

    def allow_growth(self) -> None:
        runtime, most = self._runtime, self.config.max_workers
        if runtime.gpus and self.config.file.get("deviceType") != "cpu":
            # TorchServe deals cards out in turn, from one counter for all models. So only a single
            # model's next worker is sure to get a card that has none.
            cards = len(self.config.file.get("deviceIds") or runtime.gpus)
            most = 0 if runtime.settings.multi_model else min(most, cards)
        self._growth = runtime.spawn(
            growth.grow(
                self.name, self.engine_name, most, self.crew, self.line, runtime.memory, runtime.api
            )
        )

    def stop_admitting(self) -> None:
        self.line.is_closing = True
        if self._growth:
            self._growth.cancel()

    async def register(self) -> None:
        await self._runtime.api.register(self.engine_name, self.staged, self.config.min_workers)
        await self.crew.wait_until_full()

    async def remove(self) -> None:
        """Returns when nothing of the model is left, however far its load had come."""
        self._runtime.occupants.pop(self.staged.name, None)
        self.crew.dismiss()  # First, or TorchServe's ending of the workers would read as a timeout.
        with contextlib.suppress(SageserveError):
            await self._runtime.api.unregister(self.engine_name)
        await self.crew.wait_until_gone()
        self.line.close()
        shutil.rmtree(self.staged, ignore_errors=True)

    def describe(self) -> str:
        summary, script = self.crew.summary, self.layout.script
        if summary["mode"] == "native":
            return f"handler {self.layout.native_handler or self._runtime.settings.handler}"
        if script is None:
            return "no script, so the default hooks"
        return (
            f"script {script.file or script.module} ({', '.join(summary['hooks']) or 'no hooks'})"
        )

    def _spec(self, python: Path | None) -> wire.WorkerSpec:
        runtime, layout, script = self._runtime, self.layout, self.layout.script
        settings = runtime.settings
        native = layout.native_handler
        options = {name: getattr(settings, name) for name in _HANDLER_OPTIONS}
        return wire.WorkerSpec(
            name=self.name,
            root=str(layout.root),
            import_paths=[str(path) for path in layout.import_paths],
            module=script.module if script else None,
            script_file=str(script.file) if script and script.file else None,
            native_handler=native if native != "" else settings.default_service_handler or "",
            custom_handler=settings.handler if settings.handler != _BUILT_IN_SERVICE else None,
            python=str(python) if python else None,
            config_file=str(layout.config_file) if layout.config_file else None,
            config_keys=self.config.yaml_keys(),
            options=options | {"batch_mode": self.config.batch_mode},
            max_response_size=settings.max_response_size,
            decode_input=settings.decode_input_request,
            limit_image_pixels=settings.limit_max_image_pixels,
            envelope=settings.service_envelope if native is not None else None,
            log_level=settings.log_level,
            threads=self.threads,
            own_gpu=runtime.gpus if settings.gpu_per_worker else None,
            board=self.line.dispatcher.board_path,
            reply_socket=str(runtime.reply_socket),
            batch_size=self.config.batch_size,
            metrics_config=settings.metrics_config,
        )
