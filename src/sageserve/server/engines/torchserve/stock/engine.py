"""A TorchServe that starts its own workers, and the archives that it is given."""

import asyncio
import contextlib
import json
import math
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

import yaml

from sageserve.config.model import ModelConfig
from sageserve.config.settings import Settings
from sageserve.config.user import UserConfig
from sageserve.errors import ModelError, no_room
from sageserve.models.layout.contents import Layout
from sageserve.models.layout.manifest import MANIFEST, has_manifest
from sageserve.protocol import lifecycle
from sageserve.server.engines.base import Scheduler
from sageserve.server.engines.torchserve import jvm
from sageserve.server.engines.torchserve.config import MODEL_VERSION, EngineConfig, model_keys
from sageserve.server.engines.torchserve.engine import TorchServeEngine
from sageserve.server.engines.torchserve.scheduler import wait_for_first_worker
from sageserve.server.engines.torchserve.stock.forward import Forwarder
from sageserve.server.engines.torchserve.stock.processes import ProcessRegistry, StockProcess
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.worker import OnExit, OnMessage
from sageserve.system import processes
from sageserve.system.tasks import Spawn

_CONFIG_FILE = "sageserve-config.yaml"
_NOT_FOR_THE_JVM = ("TS_CONFIG_FILE", "TS_MODEL_SERVER_HOME")  # Both override its arguments.
_SHOW_OUTPUT = "-Dorg.apache.logging.log4j.simplelog.MODEL_LOG.level=INFO"


class StockWorkers:
    """Stands in for the fork server. The JVM starts the workers, which inherit its environment."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.ready = asyncio.Event()
        self.python = sys.executable
        self.environment = {k: v for k, v in environment.items() if k not in _NOT_FOR_THE_JVM}
        self._registries: dict[str, ProcessRegistry] = {}  # By the model's id.

    async def start(self, python: Path | None, config: ModelConfig) -> None:
        self.python = str(python or self.python)
        self.environment = processes.activated(self.environment, python) | config.thread_variables
        self.ready.set()

    def fork(
        self, spec: Path, gpu: int | None, on_message: OnMessage, on_exit: OnExit
    ) -> StockProcess:
        return self._registries[spec.parent.name].launch(on_message, on_exit)

    def add(self, id: str, registry: ProcessRegistry) -> None:
        self._registries[id] = registry

    def remove(self, id: str) -> None:
        del self._registries[id]

    async def on_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Pass the connection of a process that the JVM has started to its model's registry."""
        with contextlib.closing(writer):
            if not (line := await reader.readline()):
                return
            start = lifecycle.decode(line)
            assert isinstance(start, lifecycle.StockStarted)
            if registry := self._registries.get(start.model_id):
                await registry.follow(start, reader, writer)


class StockEngine(TorchServeEngine):
    """The engine of SAGESERVE_STOCK_WORKER, under which TorchServe itself runs the requests."""

    def __init__(
        self,
        settings: Settings,
        user: UserConfig,
        environment: Mapping[str, str],
        folder: Path,
        gpus: list[str],
        spawn: Spawn,
    ) -> None:
        super().__init__(settings, user, environment, folder, len(gpus), spawn)
        self.summary = f"TorchServe's own worker on {self.summary}"
        self.workers = StockWorkers(environment)
        self._gpu_names = gpus

    def _prepare(self, config: EngineConfig, vmargs: list[str]) -> tuple[list[str], dict[str, str]]:
        root, environment = self.paths.root, self.workers.environment
        argv = self._jvm.prepare(config, [_SHOW_OUTPUT, *vmargs], self.workers.python)
        shutil.copy(lifecycle.STOCK_SCRIPT, self.paths.worker)
        shutil.copy(jvm.torchserve_package() / "configs/metrics.yaml", root)
        # The JVM looks for `torchrun` and `kill` on its PATH.
        folders = [environment.get("PATH", os.defpath), Path(sys.executable).parent, root / "bin"]
        ours = {"PATH": os.pathsep.join(map(str, folders)), "PYTHONDONTWRITEBYTECODE": "1"}
        return argv, {"LANG": "C.UTF-8", **environment, **ours}

    def _on_shim(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._spawn(self.workers.on_connection(reader, writer))

    def schedule(self, pool: Pool, id: str, layout: Layout, python: Path | None) -> Scheduler:
        if not has_manifest(layout.root):
            raise ModelError(
                f"SAGESERVE_STOCK_WORKER serves only TorchServe archives, and {layout.root} is "
                "none. Unset it, or make one with `sageserve package --output model.mar`."
            )
        on_cpu = pool.config.hides_gpus
        plan = lifecycle.StockPlan(
            socket=str(self.paths.shims),
            python=str(python) if python else None,
            gpus=[] if on_cpu else self._gpu_names,
            visible_devices="" if on_cpu else self.workers.environment.get("CUDA_VISIBLE_DEVICES"),
        )
        try:
            _stage(self._staged(id), layout.root, pool.config, lifecycle.encode(plan))
        except OSError as error:
            raise no_room(self._folder, error) from None
        return _StockScheduler(pool, self, id, self._spawn)


class _StockScheduler(Scheduler):
    """Forwards a model's requests to the JVM, and shows the JVM's workers to the pool."""

    can_choose_gpu = can_remove_workers = False

    def __init__(self, pool: Pool, engine: StockEngine, id: str, spawn: Spawn) -> None:
        super().__init__(pool)
        self._engine = engine
        self._id = id
        self._forwarder = Forwarder(pool, engine.paths.inference, engine.keys, id, spawn)
        self._registry = ProcessRegistry(pool)
        engine.workers.add(id, self._registry)

    async def start(self) -> None:
        await self._engine.announce(self._id, self._pool.config)
        await wait_for_first_worker(self._registry.was_asked)

    async def resize(self, size: int) -> None:
        raise NotImplementedError("The maximum of workers is the minimum.")

    async def close(self) -> None:
        await self._engine.unregister(self._id)
        self._engine.workers.remove(self._id)
        await self._registry.close()
        await self._forwarder.close()

    def dispatch(self, now: float) -> float:
        self._forwarder.dispatch()
        return math.inf


def _stage(folder: Path, root: Path, config: ModelConfig, plan: bytes) -> None:
    """Fill a folder with links to the archive's files, and a manifest with our settings."""
    (folder / MANIFEST).parent.mkdir(parents=True)
    manifest = json.loads((root / MANIFEST).read_bytes())
    ours = {"configFile": _CONFIG_FILE, "modelVersion": MODEL_VERSION}
    # The runtime `python3` would be whichever is first on PATH.
    manifest |= {"runtime": "python", "model": (manifest.get("model") or {}) | ours}
    (folder / MANIFEST).write_text(json.dumps(manifest))
    # The longer timeout lets the pool time a load out first.
    keys = {**config.file, **model_keys(config), "startupTimeout": config.startup_timeout + 60}
    (folder / _CONFIG_FILE).write_text(yaml.safe_dump(keys))
    (folder / lifecycle.STOCK_PLAN_FILE).write_bytes(plan)
    for entry in root.iterdir():
        if not os.path.lexists(folder / entry.name):
            (folder / entry.name).symlink_to(entry)
