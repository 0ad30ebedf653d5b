"""The numbers behind `/metrics`.

These are plain counters, because prometheus_client's own take a lock on every update.
"""

import math
import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from sageserve.protocol.messages import Generating, Sample, Usage

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
HOOK_SECONDS = (0.0001, 0.00025, 0.0005, *SECONDS)
SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
# A script's values may be in any unit, so their buckets span nine powers of ten.
_ANY_UNIT = [step * 10.0**power for power in range(-3, 6) for step in (1, 2, 5)]
MAX_CUSTOM_SERIES = 200  # For each model.
_MAX_TEXT = 100  # Characters of a custom metric's name, or of a label.
_MAX_LABELS = 10
_STEPS_PER_FLUSH = 256  # Counting steps singly would take a tenth of the gateway's time.

Labels = tuple[tuple[str, str], ...]
SeriesKey = tuple[str, str, Labels]  # A custom metric's kind, name and labels.


class Histogram:
    """Counts values by bucket. The last bucket is for values above every bound."""

    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times

    def observe_all(self, values: Iterable[float]) -> None:
        """Count many values, at less cost than `observe` for each."""
        values = sorted(values)
        ends = [0, *(bisect_right(values, bound) for bound in self.bounds), len(values)]
        for bucket, (start, end) in enumerate(pairwise(ends)):
            self.counts[bucket] += end - start
        self.sum += sum(values)


class ModelStats:
    """The metrics of one model."""

    def __init__(self) -> None:
        self.requests: Counter[int] = Counter()  # By status.
        self.latency = Histogram(SECONDS)
        self.queue_wait = Histogram(SECONDS)
        self.first_chunk = Histogram(SECONDS)
        self.first_token = Histogram(SECONDS)
        self.token_gap = Histogram(SECONDS)
        self.batch_size = Histogram(SIZES)
        self.hooks: dict[str, Histogram] = {}  # Call `flush_steps` before reading these.
        self.restarts = 0
        self.usage: Usage | None = None  # A model that reads no tokens has none.
        # What scripts record through `context.metrics`.
        self.custom: dict[SeriesKey, float | Histogram] = {}
        self.custom_times: dict[SeriesKey, Histogram] = {}
        self.custom_dropped = 0
        self._steps: list[Histogram | None] = []  # For the hook behind each step of a request.
        self._unflushed: list[Sequence[float]] = []

    def count(self, status: int, seconds: float) -> None:
        """Count an answered request."""
        self.requests[status] += 1
        self.latency.observe(seconds)

    def count_connection(self, status: int, seconds: float) -> None:
        """Count a closed WebSocket. Its duration is left out, since that is not a latency."""
        self.requests[status] += 1

    def count_restart(self) -> None:
        self.restarts += 1

    def add_usage(self, usage: Usage) -> None:
        self.usage = self.usage + usage if self.usage else usage

    def time_tokens(self, progress: Generating, arrived: float) -> None:
        if progress.first_token_at is not None:
            self.first_token.observe(progress.first_token_at - arrived)
        self.token_gap.observe_all(progress.gaps)

    def hook(self, name: str) -> Histogram:
        """Return the histogram of a hook's times, which is created on first use."""
        return self.hooks.setdefault(name, Histogram(HOOK_SECONDS))

    def set_steps(self, names: Sequence[str | None]) -> None:
        """Name the hook behind each step of a request, or None for a step without one."""
        self._steps = [self.hook(name) if name else None for name in names]

    def count_steps(self, seconds: Sequence[float]) -> None:
        """Record a request's time in each step. The times are buffered and counted in bulk."""
        self._unflushed.append(seconds)
        if len(self._unflushed) == _STEPS_PER_FLUSH:
            self.flush_steps()

    def flush_steps(self) -> None:
        """Add the buffered times to `hooks`. A time of zero means that the step did not run."""
        by_step = zip(*self._unflushed, strict=False)
        for histogram, times in zip(self._steps, by_step, strict=False):
            if histogram:
                histogram.observe_all(filter(None, times))
        self._unflushed.clear()

    def record(self, samples: Iterable[Sample]) -> None:
        """Record a script's calls of `context.metrics`."""
        for name, kind, dimensions, value, is_time in samples:
            self._record_custom((kind, _identifier(name), _labels(dimensions)), value, is_time)

    def _record_custom(self, key: SeriesKey, value: float, is_time: bool) -> None:
        is_full = key not in self.custom and len(self.custom) >= MAX_CUSTOM_SERIES
        if is_full or not math.isfinite(value):
            self.custom_dropped += 1
            return
        kind, name, labels = key
        series = self.custom.setdefault(key, Histogram(_ANY_UNIT) if kind == "histogram" else 0.0)
        if isinstance(series, Histogram):
            series.observe(value)
        else:
            self.custom[key] = series + value if kind == "counter" else value
        if is_time:  # A time also gets a histogram, since its gauge shows only the latest value.
            times = self.custom_times.setdefault(("time", name, labels), Histogram(_ANY_UNIT))
            times.observe(value)


def _identifier(text: str) -> str:
    """Turn a script's text into a name that Prometheus accepts."""
    return re.sub(r"[^A-Za-z0-9]+", "_", text[:_MAX_TEXT]).strip("_") or "unnamed"


def _labels(dimensions: Mapping[str, str]) -> Labels:
    """Turn a sample's dimensions into labels, with a prefix for reserved or invalid names."""
    labels = {}
    for name, value in list(dimensions.items())[:_MAX_LABELS]:
        if name not in ("ModelName", "Level"):  # TorchServe adds these to every sample.
            label = re.sub(r"^(?=\d|(model|le|quantile)$)", "custom_", _identifier(name))
            labels[label] = value[:_MAX_TEXT].encode(errors="replace").decode()
    return tuple(sorted(labels.items()))
