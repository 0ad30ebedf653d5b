"""The direct engine's automatic batch delay, beside fixed ones."""

from dataclasses import replace
from functools import partial
from statistics import median

from benchmarks import markdown, turns
from benchmarks.plan import DIRECT, WORKLOADS

AUTOMATIC = "automatic"
FIXED = {"0 ms": 0, "1 ms": 1, "10 ms": 10}
CROWDS = (1, 8, 32)
BATCHED = {name: WORKLOADS[name] for name in ("tiny-batch", "wide-batch", "minilm-batch")}


def measurements(plan):
    delays = {AUTOMATIC: None} | FIXED
    for name, workload in BATCHED.items():
        entrants = {label: (DIRECT, replace(workload, delay_ms=ms)) for label, ms in delays.items()}
        yield name, DIRECT, workload.model, partial(turns.measure, entrants, CROWDS, plan)


def tables(results):
    rows = []
    for name in BATCHED:
        for crowd in CROWDS if (figures := results.get((name, DIRECT))) else ():
            rates = [median(figures[f"rate {label} {crowd}"]) for label in (AUTOMATIC, *FIXED)]
            share = min(turns.ratio(figures, "rate", crowd, AUTOMATIC, label) for label in FIXED)
            rows.append([name, crowd, *map(markdown.number, rates), f"{share:.2f}"])
    heads = ["Workload", "Callers", AUTOMATIC, *FIXED, "Automatic over the best fixed"]
    yield markdown.table("Batch delay on the direct engine: requests a second", heads, rows)
