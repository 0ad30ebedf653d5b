"""What a single-model and a multi-model endpoint have in common."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from sageserve.config.settings import Settings
from sageserve.errors import Unavailable
from sageserve.models.requirements.installer import Installer
from sageserve.server.endpoints.memory import Memory
from sageserve.server.endpoints.model import Launcher, ServedModel
from sageserve.system.descriptors import Descriptors
from sageserve.system.tasks import Spawn


@dataclass
class BaseEndpoint(ABC):
    """The models that are being served, and whether the server admits requests for them."""

    _settings: Settings
    _folder: Path
    _installer: Installer
    _launcher: Launcher
    memory: Memory
    _descriptors: Descriptors
    _spawn: Spawn
    models: dict[str, ServedModel] = field(default_factory=dict)
    loads: Counter[int] = field(default_factory=Counter)  # The attempts to load, by status.
    _unavailable: str | None = "The server is starting. Try again when /ping answers 200."

    @property
    def engine_summary(self) -> str:
        return self._launcher.engine.summary

    @abstractmethod
    async def start(self) -> None:
        """Start the engine and load what must be loaded before `/ping` may answer 200."""

    def check_health(self) -> None:
        """Raise `Unavailable`, with the reason, unless `/ping` should be 200."""
        if self._unavailable:
            raise Unavailable(self._unavailable)

    def start_admitting(self) -> None:
        self._unavailable = None

    def stop_admitting(self) -> None:
        self._unavailable = "The server is stopping."
        for model in self.models.values():
            model.stop_admitting()

    async def wait_for_stream_fns(self) -> None:
        """Wait for the hooks of the WebSockets that a stop has closed. They may be saving state."""
        workers = [worker for model in self.models.values() for worker in model.pool.workers]
        while any(job.is_websocket for worker in workers for job in worker.held.values()):
            await asyncio.sleep(0.01)

    async def stop_workers(self) -> None:
        await asyncio.gather(*(model.stop_workers() for model in self.models.values()))

    def _add(self, model: ServedModel) -> None:
        """Begin to serve a model that has loaded."""
        self.models[model.pool.name] = model
        self.loads[200] += 1
        model.start_tasks(self._settings, self.memory, self._spawn)
