"""`context.metrics`: TorchServe's own interface, collected for `/metrics` instead of logged."""

import os
import threading
from typing import Any

import ts
import yaml
from ts.metrics.caching_metric import CachingMetric
from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl

_STOCK_DECLARATIONS = os.path.join(os.path.dirname(ts.__file__), "configs", "metrics.yaml")
_MAX_PENDING = 10_000
_recording = threading.RLock()


class Metrics(MetricsCacheYamlImpl):  # type: ignore[misc]
    def __init__(self, model_name: str, declarations: str | None) -> None:
        super().__init__(declarations or _STOCK_DECLARATIONS)
        self.model_name = model_name
        self.pending: list[tuple[str, str, dict[str, str], float, bool]] = []
        self.initialize_cache()

    def add_hook_time(self, hook: str, seconds: float) -> None:
        """For the hooks of the load. A request's times travel with its reply."""
        self.pending.append((hook, "hook", {}, seconds, False))

    def _parse_yaml_file(self, path: str) -> None:
        # The inherited one logs a line, and takes ten times as long.
        with open(path, "rb") as file:
            self._parsed_file = yaml.load(file, getattr(yaml, "CSafeLoader", yaml.SafeLoader))

    def add_metric_to_cache(self, *args: Any, **kwargs: Any) -> Any:
        stock = super().add_metric_to_cache(*args, **kwargs)
        name = args[0] if args else kwargs["metric_name"]
        metric = _Metric(name, stock.unit, stock.dimension_names, stock.metric_type)
        metric.pending = self.pending
        self.cache[metric.metric_type][name] = metric
        return metric


class _Metric(CachingMetric):  # type: ignore[misc]
    pending: list[Any]

    def add_or_update(self, value: Any, dimension_values: Any = (), request_id: str = "") -> None:
        labels = zip(self.dimension_names, map(str, dimension_values or ()), strict=False)
        with _recording:
            self._labels = dict(labels)
            super().add_or_update(value, dimension_values, request_id)  # It validates, then emits.

    def emit_metrics(self, request_id: str, value: Any, dimension_string: str) -> None:
        is_time = self.unit in ("Milliseconds", "Seconds")  # TorchServe's names for ms and s.
        try:
            sample = (self.metric_name, self.metric_type.value, self._labels, float(value), is_time)
        except (TypeError, ValueError):
            return  # TorchServe lets a script record anything, and drops what is not a number.
        if len(self.pending) < _MAX_PENDING:
            self.pending.append(sample)
