"""The figures behind `/metrics`. Plain counters, since the Prometheus client's take a lock."""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
HOOK_SECONDS = (0.0001, 0.00025, 0.0005, *SECONDS)
SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
MAX_CUSTOM_SERIES = 200  # For each model.
_MAX_TEXT = 100
_MAX_LABELS = 10

Labels = tuple[tuple[str, str], ...]


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times

    def observe_all(self, values: Iterable[float]) -> None:
        values = sorted(values)
        ends = [0, *(bisect_right(values, bound) for bound in self.bounds), len(values)]
        for bucket, (start, end) in enumerate(pairwise(ends)):
            self.counts[bucket] += end - start
        self.sum += sum(values)


@dataclass
class ModelStats:
    requests: Counter[int] = field(default_factory=Counter)  # By status.
    latency: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    queue_wait: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    first_chunk: Histogram = field(default_factory=lambda: Histogram(SECONDS))
    batch_size: Histogram = field(default_factory=lambda: Histogram(SIZES))
    hooks: dict[str, Histogram] = field(default_factory=dict)
    restarts: int = 0
    # What scripts record through `context.metrics`, by kind, name and labels.
    custom: dict[tuple[str, str, Labels], float | Histogram] = field(default_factory=dict)
    custom_times: dict[tuple[str, str, Labels], Histogram] = field(default_factory=dict)
    custom_dropped: int = 0

    def count(self, status: int, seconds: float) -> None:
        self.requests[status] += 1
        self.latency.observe(seconds)

    def count_connection(self, status: int, seconds: float) -> None:
        """How long a WebSocket lasts is no latency."""
        self.requests[status] += 1

    def hook(self, name: str) -> Histogram:
        return self.hooks.setdefault(name, Histogram(HOOK_SECONDS))

    def record(self, samples: Iterable[tuple[str, str, Mapping[str, str], float, bool]]) -> None:
        for name, kind, dimensions, value, is_time in samples:
            if kind == "hook":
                self.hook(name).observe(value)
                continue
            key = (kind, _identifier(name), _labels(dimensions))
            is_full = key not in self.custom and len(self.custom) >= MAX_CUSTOM_SERIES
            if is_full or not math.isfinite(value):
                self.custom_dropped += 1
                continue
            series = self.custom.setdefault(key, _wide_histogram() if kind == "histogram" else 0.0)
            if isinstance(series, Histogram):
                series.observe(value)
            else:
                self.custom[key] = series + value if kind == "counter" else value
            if is_time:  # As a gauge, it would show only the latest.
                if (key := ("time", *key[1:])) not in self.custom_times:
                    self.custom_times[key] = _wide_histogram()
                self.custom_times[key].observe(value)


def _wide_histogram() -> Histogram:
    """A script's values may be in any unit."""
    return Histogram([step * 10.0**power for power in range(-3, 6) for step in (1, 2, 5)])


def _identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", text[:_MAX_TEXT]).strip("_") or "unnamed"


def _labels(dimensions: Mapping[str, str]) -> Labels:
    labels = {}
    for name, value in list(dimensions.items())[:_MAX_LABELS]:
        if name not in ("ModelName", "Level"):  # TorchServe adds these to every sample.
            label = re.sub(r"^(?=\d|(model|le|quantile)$)", "custom_", _identifier(name))
            labels[label] = value[:_MAX_TEXT].encode(errors="replace").decode()
    return tuple(sorted(labels.items()))
