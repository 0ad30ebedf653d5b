"""Which process a request's CPU time goes to, and so at what rate the one gateway fills a core."""

from collections import defaultdict
from functools import partial
from statistics import median

from benchmarks import contenders, markdown, turns
from benchmarks.client import Caller
from benchmarks.plan import ENGINES, MODELS, WORKLOADS, Step
from benchmarks.server import Server

_PARTS = ("Gateway", "JVM", "Workers")


def steps(plan):
    names = plan.select(ENGINES)
    yield Step("tiny", names, "tiny", partial(_measure, names, WORKLOADS["tiny"], plan))


def _measure(names, workload, plan):
    caller, figures = Caller(MODELS / workload.model), defaultdict(list)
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
    seconds, (gateway, *others) = defaultdict(float), server.processes()
    for process in (gateway, *others):
        part = "Gateway" if process is gateway else "JVM" if process.name() == "java" else "Workers"
        seconds[part] += sum(process.cpu_times()[:2])
    return seconds


def tables(results):
    rows = [
        [
            f"{title}, {workload}",
            *(markdown.middle(figures.get(f"{part} {name}")) for part in _PARTS),
            markdown.number(1e6 / median(figures[f"Gateway {name}"])),
        ]
        for workload, figures in results.items()
        for name, title in ENGINES.items()
        if f"Gateway {name}" in figures
    ]
    heads = ["Server", *(f"{part}, µs" for part in _PARTS)]
    last = "Requests a second that fill the gateway's core"
    yield markdown.table("CPU time for a request", [*heads, last], rows)
