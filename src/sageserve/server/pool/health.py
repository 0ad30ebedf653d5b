"""Which of a model's workers have loaded, and what their absence and failed loads mean."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable, Set

from sageserve.errors import SageserveError

log = logging.getLogger(__name__)

# After this many failed loads in a row, a model shrinks. At its minimum it becomes unhealthy.
_MAX_FAILED_LOADS = 3
_GRACE_SECONDS = 10  # A replacement gets this long to load, plus twice the first load's time.


class Health:
    """A model's size and health. It knows workers by their index, which a replacement keeps."""

    def __init__(self, name: str, min_workers: int, on_lost: Callable[[], None] | None) -> None:
        self.size = min_workers  # How many workers there should be.
        self.loaded: set[int] = set()  # The workers that have loaded, now or before a crash.
        self.load_seconds = 0.0  # The longest of their first loads.
        self.unhealthy_reason: str | None = None  # Why the model is unhealthy.
        self._on_lost = on_lost or (lambda: None)  # Called when an outage is not likely to end.
        self._empty_since = math.inf  # Finite only while no worker is loaded.
        self._name = name
        self._log = logging.LoggerAdapter(log, {"model": name})
        self._min_workers = min_workers
        self._failures: Counter[int] = Counter()  # Failed loads in a row, by index.
        self._outcome: SageserveError | None = None  # What `wait_until_full` raises.
        self._settled = asyncio.Event()

    @property
    def outage(self) -> str | None:
        """The `unhealthy_reason` if no worker is loaded, in which case requests are refused."""
        return self.unhealthy_reason if self._empty_since < math.inf else None

    @property
    def grace_seconds(self) -> float:
        """The seconds for which callers may be kept waiting while a replacement loads."""
        return 2 * self.load_seconds + _GRACE_SECONDS

    def wants(self, index: int, started: Set[int]) -> bool:
        """Whether to start a worker with this index, beside those that are started already."""
        return index in self.loaded or len((self.loaded | started) - {index}) < self.size

    def may_load(self, index: int) -> bool:
        """Whether to fork this worker now. After a failed first load, it waits for another's.

        Scripts that download at import race each other, and the winner's files help the loser.
        """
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
        """Want no worker from now on."""
        self.loaded.clear()
        self.size = 0

    def check(self, has_worker: bool, now: float) -> float:
        """Act on a lasting lack of loaded workers, and return when to check again."""
        if has_worker or not self.loaded:
            return math.inf
        self._empty_since = min(self._empty_since, now)
        grace = self.grace_seconds
        if not self.unhealthy_reason and now - self._empty_since >= grace:
            self.unhealthy_reason = (
                f"The model has had no loaded worker for over {grace:.0f} s, "
                f"though its first load took {self.load_seconds:.1f} s."
            )
            self._log.error(
                "Requests for %r are refused until a worker loads. %s",
                self._name,
                self.unhealthy_reason,
            )
        if now - self._empty_since >= 2 * grace:
            self._on_lost()
            return math.inf
        return self._empty_since + (2 * grace if self.unhealthy_reason else grace)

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
        """Act on the failed load of a replacement, an added worker, or one of the first workers."""
        self._failures[index] += 1
        if index in self.loaded:
            shown = error.details if self._failures[index] == 1 else ""
            message = f"A replacement worker for {self._name!r} failed to load: {error}\n{shown}"
            self._log.error("%s", message.strip())
            if self._failures[index] >= _MAX_FAILED_LOADS:
                self._give_up(index)
            if self.outage:
                self._on_lost()
        elif self.size > self._min_workers:  # Autoscaling had added this worker.
            del self._failures[index]
            self.size -= 1
            self._settle(error)
        elif self._failures[index] > 1 or len(self._failures) == self.size:
            self._settle(error)
        elif not self._settled.is_set():
            cause = str(error).partition("\n")[0]  # The rest is logged if the load fails for good.
            self._log.warning(
                "A worker failed to load, and will try again if another loads: %s", cause
            )

    def _give_up(self, index: int) -> None:
        """Act on a worker whose replacements keep failing to load."""
        if len(self.loaded) > self._min_workers:
            self.forget(index)
            self._log.warning(
                "A worker cannot be replaced, so %r is down to %d.", self._name, len(self.loaded)
            )
        else:  # Any caller may read this, and the text of a script's exception may hold a secret.
            self.unhealthy_reason = "Replacement workers keep failing to load. The log says why."

    def _clear_failures(self, index: int) -> None:
        del self._failures[index]
        if not self.outage and max(self._failures.values(), default=0) < _MAX_FAILED_LOADS:
            self.unhealthy_reason = None

    def _settle(self, outcome: SageserveError | None) -> None:
        """End `wait_until_full`. Only the first outcome since the last resize counts."""
        if not self._settled.is_set():
            self._outcome = outcome
            self._settled.set()
