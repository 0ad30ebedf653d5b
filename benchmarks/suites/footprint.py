"""Time to the first answer, and memory under load. Each server runs alone, so none shares pages."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

from benchmarks import contenders, markdown, turns
from benchmarks.client import Caller
from benchmarks.plan import (
    ENGINES,
    INCUMBENT,
    LITSERVE,
    MODELS,
    MOSEC,
    RAY,
    TITLES,
    WORKLOADS,
    Step,
)
from benchmarks.server import Server

_CONTENDERS = [*ENGINES, INCUMBENT, RAY, MOSEC, LITSERVE]
_MEASURES = {"first_answer_s": "first answer, s", "pss_mb": "memory, MB"}


def steps(plan):
    names = plan.select(_CONTENDERS)
    for name in ("tiny", "resnet"):
        yield Step(name, names, name, partial(_measure, names, WORKLOADS[name], plan))


def _measure(names, workload, plan):
    workload = replace(workload, tunes_malloc=False)  # It could only cost the others memory.
    caller, figures = Caller(MODELS / workload.model, workload.content_type), defaultdict(list)
    for order in turns.alternating(names, plan.repeats):
        for name in order:
            with Server(name, *contenders.single_model(name, workload)) as server:
                figures[f"first_answer_s {name}"].append(server.wait_for(caller.ask))
                run = caller.load(plan.seconds + 1, lambda: {"pss_mb": server.pss_mb()})
                figures[f"pss_mb {name}"].append(run["pss_mb"])
    return figures


def tables(results):
    rows = [
        [
            f"{workload}: {title}",
            *(markdown.middle(figures.get(f"{measure} {name}")) for name in _CONTENDERS),
        ]
        for measure, title in _MEASURES.items()
        for workload, figures in results.items()
    ]
    yield markdown.table("Start-up and memory", ["Measure", *map(TITLES.get, _CONTENDERS)], rows)
