"""The two engines beside each other, mosec and any earlier commit, in turns."""

from functools import partial
from statistics import median

from benchmarks import markdown, turns
from benchmarks.plan import CONNECTIONS, DIRECT, EARLIER, EARLIER_DIRECT, OURS, WORKLOADS

_KEY = f"{OURS}+mosec"
_ENTRANTS = (OURS, DIRECT, "mosec", EARLIER, EARLIER_DIRECT)


def measurements(plan):
    for name, workload in WORKLOADS.items():
        yield name, _KEY, workload.model, partial(_measure, workload, plan)


def _measure(workload, plan):
    entrants = {name: (name, workload) for name in _ENTRANTS if plan.commit or EARLIER not in name}
    return turns.measure(entrants, (CONNECTIONS, 1), plan)


def tables(results):
    rows = []
    for name in WORKLOADS:
        figures = results.get((name, _KEY), {})
        present = [label for label in _ENTRANTS if f"rate {label} 1" in figures]
        for label in present:
            earlier = EARLIER_DIRECT if label.endswith("-direct") else EARLIER
            ratios = [
                f"{turns.ratio(figures, 'rate', CONNECTIONS, label, other):.2f}"
                if other in present
                else markdown.MISSING
                for other in ("mosec", earlier)
            ]
            rate = markdown.spread(figures[f"rate {label} {CONNECTIONS}"])
            lone = markdown.number(median(figures[f"p50_ms {label} 1"]))
            rows.append([name, label, rate, *ratios, lone])
    heads = ["Workload", "Server", "Requests a second", "Over mosec", "Over earlier"]
    yield markdown.table("The engines, in turns", [*heads, "Lone caller, ms"], rows)
