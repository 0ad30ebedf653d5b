"""The largest differences between old and new numbers, by which a user can choose a tolerance."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

# Each way to measure a gap, with the option that allows it.
MEASURES = {"absolute": "--atol", "relative": "--rtol"}

Keys = tuple[str | int, ...]


@dataclass(frozen=True)
class Gap:
    size: float
    place: str
    old: str
    new: str


class LargestGaps:
    """Collects the largest gap of each measure within one reply."""

    def __init__(self) -> None:
        self.found: dict[str, tuple[float, Keys, Any, Any]] = {}

    def observe(self, keys: Keys, old: Any, new: Any) -> None:
        for measure, size in _sizes(old, new):
            if 0 < size < math.inf and size > self.found.get(measure, (0,))[0]:
                self.found[measure] = size, keys, old, new


def _sizes(old: Any, new: Any) -> Iterator[tuple[str, float]]:
    """The gap by each measure whose tolerance applies to these two numbers."""
    try:
        absolute = float(abs(new - old))
        yield "absolute", absolute
        if old and not (isinstance(old, int) and isinstance(new, int)):
            yield "relative", float(absolute / abs(old))
    except OverflowError:  # No tolerance covers a whole number that is too large for a float.
        return
