"""`/metrics`, in Prometheus's text format."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from sageserve.logs import output
from sageserve.server.endpoints.base import BaseEndpoint
from sageserve.server.pool.pool import Pool
from sageserve.server.pool.stats import Histogram
from sageserve.system.tasks import in_thread

CONTENT_TYPE = b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n"

_FAMILIES = {  # The kind and the help text of each, by its name without `sageserve_`.
    "requests": ("counter", "Invocations, by model and status."),
    "request_seconds": ("histogram", "From a whole request to the end of its reply."),
    "queue_wait_seconds": ("histogram", "From a whole request to the start of its run."),
    "first_chunk_seconds": ("histogram", "From a whole request to its stream's first chunk."),
    "hook_seconds": ("histogram", "What a request, or a load, has spent in each hook."),
    "batch_size": ("histogram", "Requests in each batch."),
    "input_tokens": ("counter", "Tokens that a Hugging Face model has read."),
    "generated_tokens": ("counter", "Tokens that it has generated for a text."),
    "running_sequences": ("gauge", "Sequences that it is generating."),
    "first_token_seconds": ("histogram", "From a whole request to its first generated token."),
    "token_gap_seconds": ("histogram", "From one token of a sequence to its next."),
    "cut_inputs": ("counter", "Texts that were truncated for it."),
    "requests_in_flight": ("gauge", "Requests that are admitted and not yet answered."),
    "queue_depth": ("gauge", "Requests beyond those that the workers can hold."),
    "sessions": ("gauge", "Stateful sessions whose state a worker holds."),
    "websockets": ("gauge", "Bidirectional streams that are open."),
    "workers": ("gauge", "Workers that are loaded."),
    "worker_restarts": ("counter", "Loaded workers that had to be replaced."),
    "custom_dropped": ("counter", "Samples of context.metrics that were not kept."),
    "model_memory_bytes": ("gauge", "Memory that only a model's own processes hold."),
    "model_loads": ("counter", "Attempts to load a model, by status."),
    "models": ("gauge", "Models that are loaded."),
    "memory_bytes": ("gauge", "Memory of all the server's processes."),
    "memory_headroom_bytes": ("gauge", "Memory left under the tightest limit."),
    "log_lines_dropped": ("counter", "Our lines that standard output did not take."),
}


class _Page:
    """The series of one scrape, as a collector that prometheus_client can print."""

    def __init__(self) -> None:
        self._families = {name: _family(name, *about) for name, about in _FAMILIES.items()}

    def add(self, name: str, value: float | Histogram, labels: Mapping[str, str]) -> None:
        # A family has one set of label names, but a script's series may each have their own.
        # Each series is therefore built in a family of its own, and then moved.
        family = self._families[name]
        series = _family(name, family.type, "", list(labels))
        if isinstance(value, Histogram):
            bounds = [*(f"{bound:g}" for bound in value.bounds), "+Inf"]
            buckets = list(zip(bounds, itertools.accumulate(value.counts), strict=True))
            series.add_metric(labels.values(), buckets, value.sum)
        else:
            series.add_metric(labels.values(), value)
        family.samples.extend(series.samples)

    def custom_family(self, kind: str, name: str) -> str:
        """Declare a script's metric, and return its name for `add`.

        That name includes the kind, since two models may use one name for different kinds.
        """
        name = f"custom_{kind}_{name}"
        if name not in self._families:
            self._families[name] = _family(name, kind, "From context.metrics.")
        return name

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


def _family(name: str, kind: str, help: str, labels: Sequence[str] = ()) -> Any:
    if kind == "counter":  # The class removes one `_total`, which must not be a script's own.
        return CounterMetricFamily(f"sageserve_{name}_total", help, labels=labels)
    family = GaugeMetricFamily if kind == "gauge" else HistogramMetricFamily
    return family(f"sageserve_{name}", help, labels=labels)


async def render(endpoint: BaseEndpoint) -> bytes:
    """Return the page. Threads read /proc and format the text, to keep the event loop free."""
    memory, pids = endpoint.memory, {name: m.pids for name, m in endpoint.models.items()}
    by_model = await in_thread(
        lambda: {name: memory.footprint.of_model(name, pids[name]) for name in pids}
    )
    used, headroom = await in_thread(lambda: (memory.footprint.of_server(), memory.headroom()))
    page = _Page()
    for name, model in endpoint.models.items():
        _add_model(page, model.pool, by_model.get(name, 0))
    for status, count in endpoint.loads.items():
        page.add("model_loads", count, {"status": str(status)})
    page.add("models", len(endpoint.models), {})
    page.add("memory_bytes", used, {})
    page.add("memory_headroom_bytes", headroom, {})
    page.add("log_lines_dropped", output.dropped_lines(), {})
    return await in_thread(generate_latest, page)


def _add_model(page: _Page, pool: Pool, memory: int) -> None:
    """Add all the series of one model, whose processes hold this many bytes."""
    stats, labels = pool.stats, {"model": pool.name}
    stats.flush_steps()
    for status, count in stats.requests.items():
        page.add("requests", count, {**labels, "status": str(status)})
    page.add("request_seconds", stats.latency, labels)
    page.add("queue_wait_seconds", stats.queue_wait, labels)
    page.add("first_chunk_seconds", stats.first_chunk, labels)
    for hook, seconds in stats.hooks.items():
        page.add("hook_seconds", seconds, {**labels, "hook": hook})
    page.add("batch_size", stats.batch_size, labels)
    if stats.usage:
        page.add("input_tokens", stats.usage.input_tokens, labels)
        page.add("generated_tokens", stats.usage.generated_tokens, labels)
        page.add("cut_inputs", stats.usage.cut_inputs, labels)
    if pool.capabilities.generates_text or any(stats.first_token.counts):
        held = (job for worker in pool.workers for job in worker.held.values())
        page.add("running_sequences", sum(job.sequences for job in held), labels)
        page.add("first_token_seconds", stats.first_token, labels)
        page.add("token_gap_seconds", stats.token_gap, labels)
    page.add("requests_in_flight", len(pool.jobs), labels)
    page.add("queue_depth", pool.backlog, labels)
    page.add("sessions", sum(len(worker.sessions) for worker in pool.workers), labels)
    page.add("websockets", sum(job.is_websocket for job in pool.jobs.values()), labels)
    page.add("workers", len(pool.pids), labels)
    page.add("worker_restarts", stats.restarts, labels)
    page.add("custom_dropped", stats.custom_dropped, labels)
    page.add("model_memory_bytes", memory, labels)
    for (kind, metric, dimensions), value in (stats.custom | stats.custom_times).items():
        page.add(page.custom_family(kind, metric), value, {**dict(dimensions), **labels})
