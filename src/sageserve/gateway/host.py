"""What the routes need from whoever keeps the models."""

from collections import Counter
from collections.abc import Mapping
from typing import Protocol

from sageserve.gateway.line import Line
from sageserve.models.config import ModelConfig


class Model(Protocol):
    url: str
    line: Line
    config: ModelConfig

    @property
    def worker_pids(self) -> list[int]: ...


class Host(Protocol):
    loads: Counter[int]  # By status.

    @property
    def models(self) -> Mapping[str, Model]:
        """The loaded models, by name."""

    def check_health(self) -> None:
        """Raise `Unavailable`, with the reason, unless `/ping` should be 200."""

    def measure_memory(self, workers: dict[str, list[int]]) -> tuple[int, int, dict[str, int]]:
        """Bytes in use by all our processes, of headroom, and of each list of pids. Blocks."""


class Store(Protocol):
    """The part that only a multi-model endpoint has."""

    async def load(self, name: str, url: str) -> None: ...

    async def unload(self, name: str) -> None: ...
