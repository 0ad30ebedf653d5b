"""Which process a request's CPU time goes to, and so at what rate the one gateway fills a core."""

from collections import defaultdict
from functools import partial
from statistics import median

from benchmarks import contenders, markdown, turns
from benchmarks.client import Caller
from benchmarks.plan import DIRECT, MODELS, OURS, WORKLOADS, Workload
from benchmarks.server import Server

UPLOADS = {"100-kB": 10**5, "1-MB": 10**6, "10-MB": 10**7}
PARTS = ("Gateway", "JVM", "Workers")


def measurements(plan):
    for name in ("tiny", "tiny-batch"):
        yield name, OURS, "tiny", partial(_measure, [OURS, DIRECT], WORKLOADS[name], plan)
    for name in UPLOADS:
        workload = Workload(f"uploads/{name}")
        yield name, OURS, "uploads", partial(_measure, [DIRECT], workload, plan)


def _measure(names, workload, plan):
    caller, figures = Caller(MODELS / workload.model, workload.content_type), defaultdict(list)
    for order in turns.alternating(names, plan.repeats):
        for name in order:
            with Server(name, *contenders.single_model(name, workload)) as server:
                server.wait_for(caller.ask)
                caller.load(plan.seconds if contenders.has_jvm(name) else 1)
                caller.ask()
                before = _cpu_seconds(server)
                answers = caller.load(plan.seconds)["answers"]
                for part, seconds in _cpu_seconds(server).items():
                    figures[f"{part} {name}"].append(1e6 * (seconds - before[part]) / answers)
    return figures


def _cpu_seconds(server):
    seconds, (gateway, *others) = dict.fromkeys(PARTS, 0), server.processes()
    for process in (gateway, *others):
        part = "Gateway" if process is gateway else "JVM" if process.name() == "java" else "Workers"
        seconds[part] += sum(process.cpu_times()[:2])
    return seconds


def tables(results):
    rows = []
    for (workload, _), figures in results.items():
        for name in (name for name in (OURS, DIRECT) if f"Gateway {name}" in figures):
            gateway, jvm, workers = (figures[f"{part} {name}"] for part in PARTS)
            cells = map(markdown.spread, (gateway, jvm if any(jvm) else None, workers))
            rows.append([workload, name, *cells, markdown.number(1e6 / median(gateway))])
    heads = ["Workload", "Server", *(f"{part}, µs" for part in PARTS)]
    last = "Requests a second that fill the gateway's core"
    yield markdown.table("CPU time for a request", [*heads, last], rows)
