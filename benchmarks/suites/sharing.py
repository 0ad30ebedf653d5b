"""One copy of 400 MB of weights for four workers, beside a copy in each."""

from functools import partial

from benchmarks import contenders, markdown, turns
from benchmarks.client import Caller
from benchmarks.plan import CONNECTIONS, DIRECT, MODELS, Step, Workload
from benchmarks.server import Server

_MODEL = "heavy"
_WORKERS = 4
_MODES = {
    "One copy": Workload(_MODEL, workers=_WORKERS, share_model=True),
    "A copy each": Workload(_MODEL, workers=_WORKERS, share_model=False),
}


def steps(plan):
    yield Step(_MODEL, [DIRECT], _MODEL, partial(_measure, plan))


def _measure(plan):
    figures = {f"pss_mb {mode}": [_pss_after_traffic(each, plan)] for mode, each in _MODES.items()}
    entrants = {mode: (DIRECT, workload) for mode, workload in _MODES.items()}
    return figures | turns.measure(entrants, CONNECTIONS, plan)


def _pss_after_traffic(workload, plan):
    caller = Caller(MODELS / _MODEL)
    with Server(DIRECT, *contenders.single_model(DIRECT, workload)) as server:
        server.wait_for(caller.ask)
        caller.load(plan.seconds)
        caller.ask_together()
        return server.pss_mb()


def tables(results):
    rows = [
        [
            mode,
            markdown.middle(figures[f"pss_mb {mode}"]),
            markdown.middle(figures[f"rate {mode} {CONNECTIONS}"]),
        ]
        for figures in results.values()
        for mode in _MODES
    ]
    heads = [f"400 MB, {_WORKERS} workers", "Memory, MB", "Requests a second"]
    yield markdown.table("One copy of the weights", heads, rows)
