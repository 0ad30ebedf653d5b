"""`/metrics`, in Prometheus's text format."""

import itertools
from collections.abc import Iterable, Mapping

from prometheus_client import Metric, generate_latest

from sageserve.logs import output
from sageserve.server.endpoints.base import BaseEndpoint
from sageserve.server.pool.stats import Histogram
from sageserve.system.tasks import in_thread

CONTENT_TYPE = b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n"

_FAMILIES = {
    "requests": ("counter", "Invocations, by model and status."),
    "request_seconds": ("histogram", "From a whole request to the end of its reply."),
    "queue_wait_seconds": ("histogram", "From a whole request to the start of its run."),
    "first_chunk_seconds": ("histogram", "From a whole request to its stream's first chunk."),
    "hook_seconds": ("histogram", "What a request, or a load, has spent in each hook."),
    "batch_size": ("histogram", "Requests in each batch."),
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
    def __init__(self) -> None:
        self._families = {
            name: Metric(f"sageserve_{name}", help, kind)
            for name, (kind, help) in _FAMILIES.items()
        }

    def add(self, name: str, value: float | Histogram, labels: Mapping[str, str]) -> None:
        family = self._families[name]
        if not isinstance(value, Histogram):
            suffix = "_total" if family.type == "counter" else ""
            family.add_sample(family.name + suffix, dict(labels), value)
            return
        bounds = [*(f"{bound:g}" for bound in value.bounds), "+Inf"]
        for bound, count in zip(bounds, itertools.accumulate(value.counts), strict=True):
            family.add_sample(f"{family.name}_bucket", {**labels, "le": bound}, count)
        family.add_sample(f"{family.name}_count", dict(labels), sum(value.counts))
        family.add_sample(f"{family.name}_sum", dict(labels), value.sum)

    def custom_family(self, kind: str, name: str) -> str:
        """The kind is in the name, since two models may use one name for different kinds."""
        name = f"custom_{kind}_{name}"
        if name not in self._families:
            kind = "histogram" if kind == "time" else kind
            self._families[name] = Metric(f"sageserve_{name}", "From context.metrics.", kind)
        return name

    def collect(self) -> Iterable[Metric]:
        return self._families.values()


async def render(endpoint: BaseEndpoint) -> bytes:
    memory, pids = endpoint.memory, {name: m.pids for name, m in endpoint.models.items()}
    by_model = await in_thread(
        lambda: {name: memory.footprint.of_workers(pids[name]) for name in pids}
    )
    used, headroom = await in_thread(lambda: (memory.footprint.of_server(), memory.headroom()))
    page = _Page()
    for name, model in endpoint.models.items():
        stats, labels = model.pool.stats, {"model": name}
        stats.flush_steps()
        for status, count in stats.requests.items():
            page.add("requests", count, {**labels, "status": str(status)})
        page.add("request_seconds", stats.latency, labels)
        page.add("queue_wait_seconds", stats.queue_wait, labels)
        page.add("first_chunk_seconds", stats.first_chunk, labels)
        for hook, seconds in stats.hooks.items():
            page.add("hook_seconds", seconds, {**labels, "hook": hook})
        page.add("batch_size", stats.batch_size, labels)
        page.add("requests_in_flight", len(model.pool.jobs), labels)
        page.add("queue_depth", model.pool.backlog, labels)
        page.add("sessions", sum(len(worker.sessions) for worker in model.pool.workers), labels)
        page.add("websockets", sum(job.is_websocket for job in model.pool.jobs.values()), labels)
        page.add("workers", len(model.pool.pids), labels)
        page.add("worker_restarts", stats.restarts, labels)
        page.add("custom_dropped", stats.custom_dropped, labels)
        page.add("model_memory_bytes", by_model.get(name, 0), labels)
        for (kind, metric, dimensions), value in (stats.custom | stats.custom_times).items():
            page.add(page.custom_family(kind, metric), value, {**dict(dimensions), **labels})
    for status, count in endpoint.loads.items():
        page.add("model_loads", count, {"status": str(status)})
    page.add("models", len(endpoint.models), {})
    page.add("memory_bytes", used, {})
    page.add("memory_headroom_bytes", headroom, {})
    page.add("log_lines_dropped", output.dropped_lines(), {})
    return await in_thread(generate_latest, page)
