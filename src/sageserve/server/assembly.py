"""Choosing a server's engine and endpoint by the settings, and wiring them together."""

import getpass
import logging
import re
from collections.abc import Mapping
from pathlib import Path

from sageserve.config.settings import Settings
from sageserve.config.user import UserConfig
from sageserve.errors import SettingError
from sageserve.models.huggingface.download import writable_caches
from sageserve.models.requirements.installer import Installer
from sageserve.protocol.spec import WORKSPACE_VARIABLE
from sageserve.server.endpoints.base import BaseEndpoint
from sageserve.server.endpoints.memory import Memory
from sageserve.server.endpoints.model import Launcher, WorkerSource
from sageserve.server.endpoints.multi import MultiModel
from sageserve.server.endpoints.single import SingleModel
from sageserve.server.engines import direct
from sageserve.server.engines.base import Engine
from sageserve.server.engines.torchserve.engine import TorchServeEngine
from sageserve.server.pool.spawner import Spawner
from sageserve.system import machine
from sageserve.system.descriptors import Descriptors
from sageserve.system.memory import Footprint
from sageserve.system.tasks import Spawn

log = logging.getLogger(__name__)


def assemble(
    settings: Settings,
    user: UserConfig,
    environ: Mapping[str, str],
    folder: Path,
    descriptors: Descriptors,
    spawn: Spawn,
) -> BaseEndpoint:
    """Build the endpoint. Nothing runs until it is started."""
    gpus = machine.visible_gpus(environ)[: settings.number_of_gpu]
    environment = _workers_environment(settings, environ, folder) | user.for_workers
    stock_engine: Engine | None = None
    workers: WorkerSource
    if settings.stock_worker:
        # Imported here, since aiohttp would slow every other start.
        from sageserve.server.engines.torchserve.stock.engine import StockEngine

        stock_engine = StockEngine(settings, user, environment, folder, gpus, spawn)
        workers = stock_engine.workers
        footprint = Footprint()
    else:
        workers = Spawner(environment, folder, settings, spawn)
        footprint = Footprint(workers.templates)

    def make_engine(settings: Settings) -> Engine:
        """Make the engine for these settings, which the model's files may have changed."""
        if settings.engine != "direct":
            return stock_engine or TorchServeEngine(
                settings, user, environ, folder, len(gpus), spawn
            )
        for warning in direct.unused_settings(settings, user):
            log.warning("%s", warning)
        return direct.DirectEngine(settings.sources["engine"])

    endpoint_class = MultiModel if settings.multi_model else SingleModel
    return endpoint_class(
        settings,
        folder,
        Installer(settings, environ, folder / "environments"),
        Launcher(settings, user, gpus, workers, make_engine),
        Memory(settings.memory_limit_mb, machine.memory_limits, footprint),
        descriptors,
        spawn,
    )


def _workers_environment(
    settings: Settings, environ: Mapping[str, str], folder: Path
) -> dict[str, str]:
    """Return the variables that workers get: ours without the hidden ones, and a few more."""
    try:
        hidden = re.compile(settings.hidden_variables or "(?!)")  # The default matches nothing.
    except re.error as error:
        raise SettingError(f"TS_BLACKLIST_ENV_VARS is not a valid pattern: {error}.") from None
    environment = {
        name: value
        for name, value in environ.items()
        # Empty means unset, also to `sagemaker_inference` in the worker.
        if not hidden.fullmatch(name) and (value or not name.startswith("SAGEMAKER_"))
    }
    if settings.toolkit == "huggingface" and (token := environment.get("HF_API_TOKEN")):
        environment.setdefault("HF_TOKEN", token)  # Scripts expect to be signed in to the Hub.
    environment[WORKSPACE_VARIABLE] = str(folder)
    environment |= writable_caches(environment, folder)
    if settings.multi_model:  # Models share the cores, so idle OpenMP threads must not spin.
        environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if (compat := settings.cuda_compat_dir) and machine.needs_cuda_compat(compat, environ):
        log.info("The GPU's driver is older than the image's CUDA, so workers use %s.", compat)
        paths = [str(compat), environment.get("LD_LIBRARY_PATH")]
        environment["LD_LIBRARY_PATH"] = ":".join(filter(None, paths))
    try:
        getpass.getuser()
    except (KeyError, OSError):  # Without a user name, torch 2.6 cannot find its cache folder.
        environment["USER"] = "sageserve"
    return environment
