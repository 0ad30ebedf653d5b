"""The one TorchServe behind an endpoint: starting it, and giving it models."""

import asyncio
import contextlib
import logging
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from sageserve.config.model import ModelConfig
from sageserve.config.settings import Settings
from sageserve.config.user import UserConfig
from sageserve.errors import SageserveError, no_room
from sageserve.models.layout.contents import Layout
from sageserve.server.engines.base import Engine, Scheduler
from sageserve.server.engines.torchserve import jvm
from sageserve.server.engines.torchserve.config import EngineConfig, Paths
from sageserve.server.engines.torchserve.connection import Listener, TokenSocket, serve_shim
from sageserve.server.engines.torchserve.management import ApiKeys, Management
from sageserve.server.engines.torchserve.scheduler import TorchServeScheduler
from sageserve.server.pool.pool import Pool
from sageserve.system.processes import descriptor_path
from sageserve.system.tasks import Spawn

log = logging.getLogger(__name__)

_SHIM = Path(__file__).with_name("shim.py")


class TorchServeEngine(Engine):
    """Runs the JVM, and stages and registers each model with it."""

    def __init__(
        self,
        settings: Settings,
        user: UserConfig,
        environ: Mapping[str, str],
        folder: Path,
        gpus: int,
        spawn: Spawn,
    ) -> None:
        self.paths = Paths(_usable_path(folder))
        self.summary = f"the torchserve engine, whose settings are in {Paths(folder).config}"
        self.keys = ApiKeys(self.paths.keys)
        self._api = Management(self.paths.management, self.keys)
        self._settings = settings
        self._user = user
        self._folder = folder
        self._gpus = gpus
        self._spawn = spawn
        self._jvm = jvm.Jvm(environ, self._api.ping, spawn)
        self._listeners: dict[str, Listener] = {}  # By the name of the staged folder.

    async def start(self, model: ModelConfig | None = None) -> None:
        """Start the JVM, with the one model of a single-model endpoint or with none."""
        settings, user = self._settings, self._user
        ports = jvm.grpc_ports(settings.safe_ports, settings.port)
        config = EngineConfig(self.paths, user, model, self._gpus, ports, settings)
        for warning in config.warnings():
            log.warning("%s", warning)
        vmargs = [*user.properties.get("vmargs", "").split(), *settings.vmargs]
        try:
            argv, environment = self._prepare(config, vmargs)
        except OSError as error:
            raise SageserveError(f"Cannot write to {self._folder}: {error.strerror}.") from None
        # The JVM only counts the GPUs, and a UUID among them would abort it.
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(self._gpus)))
        shims = await asyncio.start_unix_server(self._on_shim, self.paths.shims, backlog=1024)
        self._spawn(shims.serve_forever())
        self._spawn(self._jvm.run(argv, environment, self._folder))
        await self._jvm.started.wait()
        self.keys.read()

    def _prepare(self, config: EngineConfig, vmargs: list[str]) -> tuple[list[str], dict[str, str]]:
        """Write the JVM's files, and return its command line and environment."""
        root = self.paths.root
        # With the shell as its Python, the JVM starts our shim, and nothing has to be executable.
        argv = self._jvm.prepare(config, vmargs, "/bin/sh")
        shim = shlex.join([sys.executable, "-I", "-S", str(_SHIM), str(self.paths.shims)])
        self.paths.worker.write_text(f'exec {shim} "$@"\n')
        # TorchServe records only the metrics listed here, and it insists on at least one.
        (root / "metrics.yaml").write_text(
            "dimensions: []\nts_metrics: {counter: [{name: Unused, unit: Count, dimensions: []}]}\n"
        )
        # The JVM gets none of the container's variables, since it needs no secret and reads TS_*.
        # malloc's arenas are limited because each worker costs the JVM four threads.
        return argv, {"PATH": str(root / "bin"), "LC_ALL": "C.UTF-8", "MALLOC_ARENA_MAX": "2"}

    def schedule(self, pool: Pool, id: str, layout: Layout, python: Path | None) -> Scheduler:
        tokens = TokenSocket(self.paths.inference, self.keys, id)
        return TorchServeScheduler(pool, self, tokens, id, layout)

    async def register(
        self, id: str, layout: Layout, config: ModelConfig, listener: Listener
    ) -> None:
        """Stage a model and tell the JVM of it. The listener gets its workers' commands."""
        # Imported here, so that this overlaps with the fork server's import of torch.
        from sageserve.server.engines.torchserve import staging

        staged, handler = self._staged(id), self._settings.handler_for(layout.native_handler)
        try:
            staging.stage(staged, id, layout, config, handler)
        except OSError as error:
            raise no_room(self._folder, error) from None
        self._listeners[staged.name] = listener
        await self.announce(id, config)

    async def announce(self, id: str, config: ModelConfig) -> None:
        """Tell the JVM of a staged model. A single model is named in the JVM's config instead."""
        if self._settings.multi_model:
            await self._api.register(id, self._staged(id), config.min_workers)
            return
        await self.start(config)
        if not await self._api.has_models():
            raise self._jvm.failure("TorchServe refused the model, for the reason above.")

    async def scale(self, id: str, workers: int) -> None:
        await self._api.scale(id, workers)

    async def unregister(self, id: str) -> None:
        self._listeners.pop(self._staged(id).name, None)
        with contextlib.suppress(SageserveError):
            await self._api.unregister(id)
        shutil.rmtree(self._staged(id), ignore_errors=True)

    def _staged(self, id: str) -> Path:
        return self.paths.store / f"{id}.mar"

    def _on_shim(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._spawn(serve_shim(self._listeners, reader, writer))


def _usable_path(folder: Path) -> Path:
    """Return a path to the folder that suits the JVM, and fits a socket's limit of 107 bytes."""
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise SageserveError(
            f"The temp folder {folder.parent} is mounted noexec, but TorchServe loads a library "
            "from it. Mount it with exec (`--tmpfs /tmp:exec`), or name another in TMPDIR."
        )
    if re.fullmatch(r"[\w/-]{1,70}", str(folder), re.ASCII):
        return folder
    return Path(descriptor_path(os.open(folder, os.O_RDONLY)))
