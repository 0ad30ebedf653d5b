"""Which of a model's workers have loaded, and what their absence and failed loads mean."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Set

from sageserve.errors import SageserveError

log = logging.getLogger(__name__)

_MAX_FAILED_LOADS = 3  # In a row. Then the model shrinks, or at its minimum it is unhealthy.
_GRACE_SECONDS = 10  # For a replacement, beside twice the time of the first load.


class Health:
    """Workers are known by their index, which a replacement keeps."""

    def __init__(self, name: str, least: int) -> None:
        self.size = least  # The workers that there should be.
        self.loaded: set[int] = set()  # Those that have loaded, now or before a crash.
        self.load_seconds = 0.0  # The longest of their first loads.
        self.trouble: str | None = None  # Why the model is unhealthy.
        self.on_lost: Callable[[], None] = lambda: None  # An outage is not likely to end.
        self._empty_since = math.inf  # While no worker is loaded.
        self._name = name
        self._log = logging.LoggerAdapter(log, {"model": name})
        self._least = least
        self._failures: Counter[int] = Counter()  # Failed loads in a row.
        self._outcome: SageserveError | None = None
        self._settled = asyncio.Event()

    @property
    def outage(self) -> str | None:
        """Why no request can be served, and none should wait."""
        return self.trouble if self._empty_since < math.inf else None

    @property
    def patience(self) -> float:
        """The seconds for which callers may be kept waiting while a replacement loads."""
        return 2 * self.load_seconds + _GRACE_SECONDS

    def wants(self, index: int, started: Set[int]) -> bool:
        """Whether to start a worker with this index, beside those that are started already."""
        return index in self.loaded or len((self.loaded | started) - {index}) < self.size

    def may_load(self, index: int) -> bool:
        """Scripts that download at import race each other, so a loser waits for the winner."""
        return bool(self.loaded) or not self._failures[index]

    def resize(self, size: int) -> None:
        self.size = size
        self._settled.clear()

    def forget(self, index: int) -> None:
        """Shrink the model by this worker."""
        self.loaded.remove(index)
        self.size -= 1
        self._clear_failures(index)

    def close(self) -> None:
        """No worker is wanted any more."""
        self.loaded.clear()
        self.size = 0

    def check(self, has_worker: bool, now: float) -> float:
        """Returns when to be called again, should nothing happen."""
        if has_worker or not self.loaded:
            return math.inf
        self._empty_since = min(self._empty_since, now)
        patience = self.patience
        if not self.trouble and now - self._empty_since >= patience:
            self.trouble = (
                f"The model has had no loaded worker for over {patience:.0f} s, "
                f"though its first load took {self.load_seconds:.1f} s."
            )
            self._log.error(
                "Requests for %r are refused until a worker loads. %s", self._name, self.trouble
            )
        if now - self._empty_since >= 2 * patience:
            self.on_lost()
            return math.inf
        return self._empty_since + (2 * patience if self.trouble else patience)

    async def wait_until_full(self) -> None:
        """Wait until `size` workers have loaded, or raise the reason why they will not."""
        await self._settled.wait()
        if self._outcome:
            raise self._outcome

    def on_load(self, index: int, seconds: float) -> None:
        if index in self.loaded:
            self._log.info("A replacement worker for %r has loaded.", self._name)
        else:
            self.load_seconds = max(self.load_seconds, seconds)
        self.loaded.add(index)
        self._empty_since = math.inf
        self._clear_failures(index)
        if len(self.loaded) == self.size:
            self._settle(None)

    def on_failed_load(self, index: int, error: SageserveError) -> None:
        self._failures[index] += 1
        if index in self.loaded:
            shown = error.details if self._failures[index] == 1 else ""
            message = f"A replacement worker for {self._name!r} failed to load: {error}\n{shown}"
            self._log.error("%s", message.strip())
            if self._failures[index] >= _MAX_FAILED_LOADS:
                self._give_up(index, error)
            if self.outage:
                self.on_lost()
        elif self.size > self._least:  # One that was added under load.
            del self._failures[index]
            self.size -= 1
            self._settle(error)
        elif self._failures[index] > 1 or len(self._failures) == self.size:
            self._settle(error)
        elif not self._settled.is_set():
            self._log.warning(
                "A worker failed to load, and will try again if another loads: %s", error
            )

    def _give_up(self, index: int, error: SageserveError) -> None:
        """Act on a worker whose replacements keep failing to load."""
        if len(self.loaded) > self._least:
            self.forget(index)
            self._log.warning(
                "A worker cannot be replaced, so %r is down to %d.", self._name, len(self.loaded)
            )
        else:
            self.trouble = f"Replacement workers keep failing to load: {error}"

    def _clear_failures(self, index: int) -> None:
        del self._failures[index]
        if not self.outage and max(self._failures.values(), default=0) < _MAX_FAILED_LOADS:
            self.trouble = None

    def _settle(self, outcome: SageserveError | None) -> None:
        if not self._settled.is_set():
            self._outcome = outcome
            self._settled.set()
