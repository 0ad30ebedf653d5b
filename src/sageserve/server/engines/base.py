"""The two interfaces that every engine implements.

Requests and replies go through the pool and not the engine, unless TorchServe runs its own workers.
"""

from abc import ABC, abstractmethod
from pathlib import Path

from sageserve.models.layout.contents import Layout
from sageserve.server.pool.pool import Dispatcher, Pool
from sageserve.server.pool.worker import Worker


class Scheduler(Dispatcher):
    """An engine's decisions for one model. The pool calls its `dispatch` in every turn."""

    can_choose_gpu: bool  # Whether the engine can keep a model's workers on different GPUs.
    can_remove_workers: bool  # Whether an idle worker can be stopped for good.

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        pool.attach(self)

    @abstractmethod
    async def start(self) -> None:
        """Start the model's first workers."""

    @abstractmethod
    async def resize(self, size: int) -> None:
        """Start one more worker, which may raise, or stop asking for one that has failed."""

    def start_successor(self, worker: Worker) -> Worker | None:
        """Start a worker's replacement before its end. Returns None if the engine cannot."""
        return None

    @abstractmethod
    async def close(self) -> None:
        """Ask for no more workers, and leave nothing behind. The pool has no workers by now."""


class Engine(ABC):
    """What the models of one endpoint share: the maker of their schedulers."""

    summary: str  # How the log's `Ready` line names the engine.

    @abstractmethod
    async def start(self) -> None:
        """Get ready for a multi-model endpoint's loads."""

    @abstractmethod
    def schedule(self, pool: Pool, id: str, layout: Layout, python: Path | None) -> Scheduler:
        """Make a model's scheduler.

        `id` is a plain stand-in for the model's name, which may be any text. `python` is the
        model's own environment on a multi-model endpoint, if it has one.
        """
