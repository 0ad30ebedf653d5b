"""One model on every general server: the rate under load, and a lone caller's time."""

from collections import defaultdict
from functools import partial

from benchmarks import markdown, turns
from benchmarks.comparisons import best, compare, ratios
from benchmarks.plan import (
    BARE_MODEL,
    CONNECTIONS,
    DIRECT,
    EARLIER,
    EARLIER_DIRECT,
    ENGINES,
    INCUMBENT,
    INCUMBENT_DEFAULTS,
    LITSERVE,
    MOSEC,
    OURS,
    RAY,
    TITLES,
    WORKLOADS,
    Step,
)

_RIVALS = [INCUMBENT, RAY, MOSEC, LITSERVE]
# The contenders behind each column. At times the incumbent's defaults are its best set-up.
_SETUPS = {name: [name] for name in TITLES} | {INCUMBENT: [INCUMBENT, INCUMBENT_DEFAULTS]}
_RATIOS = {
    "Direct over mosec": (DIRECT, MOSEC),
    "TorchServe over earlier": (OURS, EARLIER),
    "Direct over earlier": (DIRECT, EARLIER_DIRECT),
}


def steps(plan):
    for name, workload in WORKLOADS.items():
        names = [*ENGINES, *_RIVALS, BARE_MODEL]
        if workload.model == "tiny":  # On larger models its threads fight for the cores.
            names.append(INCUMBENT_DEFAULTS)
        if plan.commit:
            names += [EARLIER, EARLIER_DIRECT]
        names = plan.select(names)
        yield Step(name, names, workload.model, partial(_measure, names, workload, plan))


def _measure(names, workload, plan):
    figures = defaultdict(list)
    for order in turns.alternating(names, plan.starts):
        with turns.Turns({name: (name, workload) for name in order}, plan) as servers:
            measured = servers.under_load(CONNECTIONS) | servers.lone_caller()
        for name, rounds in measured.items():
            figures[name] += rounds
    return figures


def comparisons(results):
    engines = {engine: engine for engine in ENGINES}
    rivals = {TITLES[name]: _SETUPS[name] for name in _RIVALS}
    for workload, figures in results.items():
        yield from compare(figures, "rate", CONNECTIONS, workload, engines, rivals)
        yield from compare(figures, "p50_ms", 1, workload, engines, rivals)


def tables(results):
    rows = [
        [workload, *_each_server(figures, "rate", CONNECTIONS), *_ratio_cells(figures)]
        for workload, figures in results.items()
    ]
    yield markdown.table("Requests a second", ["Workload", *TITLES.values(), *_RATIOS], rows)
    rows = [[name, *_each_server(figures, "p50_ms", 1)] for name, figures in results.items()]
    yield markdown.table("A lone caller's p50, ms", ["Workload", *TITLES.values()], rows)


def _each_server(figures, name, crowd):
    for setups in _SETUPS.values():
        yield markdown.middle(figures.get(f"{name} {best(figures, name, crowd, setups)} {crowd}"))


def _ratio_cells(figures):
    for pair in _RATIOS.values():
        if all(f"rate {label} {CONNECTIONS}" in figures for label in pair):
            yield markdown.spread(ratios(figures, "rate", CONNECTIONS, *pair))
        else:
            yield markdown.MISSING
