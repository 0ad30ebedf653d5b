"""What a single-model and a multi-model endpoint have in common."""

import logging
from abc import ABC, abstractmethod
from collections import Counter

from sageserve.errors import Unavailable
from sageserve.models.layout import Layout
from sageserve.supervisor.model import ServedModel
from sageserve.supervisor.runtime import Runtime

log = logging.getLogger(__name__)


class BaseHost(ABC):
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.models: dict[str, ServedModel] = {}
        self.loads: Counter[int] = Counter()
        self.unavailable: str | None = "The server is starting. Try again when /ping answers 200."

    @abstractmethod
    async def start(self) -> None:
        """Returns when the endpoint is ready to be healthy."""

    def check_health(self) -> None:
        if self.unavailable:
            raise Unavailable(self.unavailable)

    def stop_admitting(self) -> None:
        self.unavailable = "The server is stopping."
        for model in self.models.values():
            model.stop_admitting()

    def measure_memory(self, workers: dict[str, list[int]]) -> tuple[int, int, dict[str, int]]:
        memory = self.runtime.memory
        each = {name: memory.of_workers(pids) for name, pids in workers.items()}
        return memory.in_use(), memory.headroom(), each


def log_findings(layout: Layout) -> None:
    for note in layout.notes:
        log.info("%s", note)
    for warning in layout.warnings:
        log.warning("%s", warning)
