"""Many requests in one worker, whose hook waits 100 ms, beside LitServe's async mode."""

from functools import partial

from benchmarks import markdown, turns
from benchmarks.plan import DIRECT, LITSERVE_ASYNC, Step, Workload

_CROWDS = {"waiting-64": 64, "waiting-256": 256}
# Each label's contender and model.
_ENTRANTS = {
    "Async hook": (DIRECT, "waiting/async"),
    "Plain hook": (DIRECT, "waiting/plain"),
    "LitServe, async": (LITSERVE_ASYNC, "waiting/async"),
}


def steps(plan):
    for name, callers in _CROWDS.items():
        entrants = {
            label: (contender, Workload(model, workers=1, concurrency=callers))
            for label, (contender, model) in _ENTRANTS.items()
        }
        measure = partial(turns.measure, entrants, callers, plan)
        yield Step(name, [DIRECT, LITSERVE_ASYNC], "waiting", measure)


def tables(results):
    rows = [
        [callers, *(markdown.middle(results[name][f"rate {each} {callers}"]) for each in _ENTRANTS)]
        for name, callers in _CROWDS.items()
        if name in results
    ]
    heads = ["Callers", *(f"{label}, requests/s" for label in _ENTRANTS)]
    yield markdown.table("A hook that waits 100 ms", heads, rows)
