"""The logger that a worker writes its own lines to, and a limit for warnings that would repeat."""

import logging
import math
import time
from collections import Counter
from collections.abc import Hashable

# This logger is outside the registry of `logging`, so a script's `dictConfig` or `disable` cannot
# silence it.
log = logging.Manager(logging.root).getLogger("sageserve")


def _show_exception(record: logging.LogRecord) -> bool:
    """Copy our `exception` field to where other formatters (pytest's, TorchServe's) look."""
    record.exc_text = getattr(record, "exception", None)
    return True


log.addFilter(_show_exception)


class Throttle:
    """Limits how often a warning is logged: `if throttle.allow(): log.warning(...)`.

    Each key gets `lines` lines in a period of `seconds`, which starts with the first of them. By
    default the period never ends, so each key is logged once. After `max_keys` different keys, new
    ones are never logged.
    """

    def __init__(
        self, seconds: float = math.inf, *, lines: int = 1, max_keys: float = math.inf
    ) -> None:
        self._seconds = seconds
        self._lines = lines
        self._max_keys = max_keys
        self._periods: dict[Hashable, tuple[float, int]] = {}  # The start, and the lines since.
        self._suppressed: Counter[Hashable] = Counter()

    def allow(self, key: Hashable = None) -> bool:
        """Return whether a line may be logged now, and count it as logged or as suppressed."""
        if key not in self._periods and len(self._periods) >= self._max_keys:
            return False
        start, logged = self._current_period(key)
        if logged >= self._lines:
            self._suppressed[key] += 1
            return False
        self._periods[key] = start, logged + 1
        return True

    def is_exhausted(self, key: Hashable = None) -> bool:
        """Return whether the current period has had all of its lines."""
        _, logged = self._current_period(key)
        return logged >= self._lines

    def take_suppressed(self, key: Hashable = None) -> int:
        """Return how many lines have been suppressed since the last call."""
        return self._suppressed.pop(key, 0)

    def _current_period(self, key: Hashable) -> tuple[float, int]:
        now = time.monotonic()
        start, logged = self._periods.get(key, (now, 0))
        return (start, logged) if now - start < self._seconds else (now, 0)
