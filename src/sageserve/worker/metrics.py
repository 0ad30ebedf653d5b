"""`context.metrics`: TorchServe's own interface, collected for `/metrics` instead of logged."""

import os
import threading
from collections.abc import Callable
from typing import Any

import ts
import yaml
from ts.metrics.caching_metric import CachingMetric
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl

from sageserve.protocol.messages import Sample

_STOCK_DECLARATIONS = os.path.join(os.path.dirname(ts.__file__), "configs", "metrics.yaml")
_MAX_PENDING = 10_000  # This many samples are reported without waiting for a request's end.
_recording = threading.RLock()


class Metrics(MetricsCacheYamlImpl):  # type: ignore[misc]
    """TorchServe's cache of metrics, which keeps each value for the pool instead of logging it."""

    def __init__(self, model_name: str, declarations: str | None) -> None:
        super().__init__(declarations or _STOCK_DECLARATIONS)
        self.model_name = model_name
        self.pending: list[Sample] = []
        self.call_when_full(self.pending.clear)
        self.initialize_cache()

    def call_when_full(self, report: Callable[[], None]) -> None:
        """Name the function that takes the pending samples when there are too many to keep."""
        self._on_full, self._pid = report, os.getpid()

    def take_pending(self) -> list[Sample]:
        """Remove and return the samples so far. Other threads may add more meanwhile."""
        taken = self.pending[:]
        del self.pending[: len(taken)]
        return taken

    def add_metric_to_cache(self, *args: Any, **kwargs: Any) -> Any:
        """Put one of our metrics in the place of the one that TorchServe makes."""
        stock = super().add_metric_to_cache(*args, **kwargs)
        name = args[0] if args else kwargs["metric_name"]
        metric = _Metric(name, stock, self._record)
        self.cache[metric.metric_type][name] = metric
        return metric

    def _record(self, sample: Sample) -> None:
        self.pending.append(sample)
        if len(self.pending) >= _MAX_PENDING:
            if os.getpid() == self._pid:
                self._on_full()
            else:  # A script's own fork has no channel to report them on.
                self.pending.clear()

    def _parse_yaml_file(self, path: str) -> None:
        """Read the declarations. The inherited method logs a line, and takes ten times as long."""
        with open(path, "rb") as file:
            self._parsed_file = yaml.load(file, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


class _Metric(CachingMetric):  # type: ignore[misc]
    """A metric that TorchServe's code validates, and that then passes each value to a callback."""

    def __init__(self, name: str, stock: Any, record: Callable[[Sample], None]) -> None:
        super().__init__(name, stock.unit, stock.dimension_names, stock.metric_type)
        self._record = record

    def add_or_update(self, value: Any, dimension_values: Any = (), request_id: str = "") -> None:
        labels = zip(self.dimension_names, map(str, dimension_values or ()), strict=False)
        with _recording:
            self._labels = dict(labels)
            super().add_or_update(value, dimension_values, request_id)  # This calls `emit_metrics`.

    def emit_metrics(self, request_id: str, value: Any, dimension_string: str) -> None:
        is_time = self.unit in ("Milliseconds", "Seconds")  # TorchServe's names for ms and s.
        try:
            number = float(value)
        except (TypeError, ValueError):
            return  # TorchServe lets a script record anything, and drops what is not a number.
        self._record((self.metric_name, self.metric_type.value, self._labels, number, is_time))
