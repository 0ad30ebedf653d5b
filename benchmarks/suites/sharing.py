"""One copy of 400 MB of weights for four workers, beside a copy in each."""

import re
import time
from collections import defaultdict
from datetime import datetime
from functools import partial
from statistics import median

from benchmarks import contenders, markdown, turns
from benchmarks.client import Caller
from benchmarks.plan import CONNECTIONS, DIRECT, MODELS, Failed, Workload
from benchmarks.server import Server

_MODEL = "heavy"
_WORKERS, _FEWER = 4, 2
_MODES = {"shared": True, "unshared": False}
_REPLACEMENT_SECONDS = 60
# From a worker's death, when the direct engine asks for another, until that one has loaded.
_REPLACED = re.compile(
    r"^(\S+ \S+) ERROR Worker .*\n(\S+ \S+) INFO A replacement worker .* has loaded", re.MULTILINE
)


def measurements(plan):
    yield _MODEL, DIRECT, _MODEL, partial(_measure, plan)


def _measure(plan):
    figures, entrants = defaultdict(list), {}
    for mode, is_shared in _MODES.items():
        entrants[mode] = DIRECT, Workload(_MODEL, workers=_WORKERS, share_model=is_shared)
        for _ in range(plan.repeats):
            fewer, _ = _run(Workload(_MODEL, workers=_FEWER, share_model=is_shared), plan)
            pss, ready = _run(entrants[mode][1], plan)
            figures[f"pss_mb {mode}"].append(pss)
            figures[f"further_mb {mode}"].append((pss - fewer) / (_WORKERS - _FEWER))
            figures[f"ready_ms {mode}"] += ready
    return figures | turns.measure(entrants, [CONNECTIONS], plan)


def _run(workload, plan):
    """The server's PSS after traffic, and the milliseconds that each new worker then takes."""
    caller = Caller(MODELS / _MODEL)
    with Server(DIRECT, *contenders.single_model(DIRECT, workload)) as server:
        server.wait_for(caller.ask)
        caller.load(plan.seconds)
        caller.ask_together()
        pss = server.pss_mb()
        serve, *others = server.processes()
        forks = [each for each in others if each.ppid() != serve.pid]
        workers = [fork for fork in forks if fork.name() != "template"]
        if (len(workers), len(forks)) != (workload.workers, len(workers) + workload.share_model):
            raise Failed(f"The server has other processes than expected: {forks}")
        for count, worker in enumerate(workers, 1):
            worker.kill()
            deadline = time.monotonic() + _REPLACEMENT_SECONDS
            while len(_REPLACED.findall(server.log)) < count:
                if time.monotonic() > deadline:
                    raise Failed("A killed worker was not replaced.")
                time.sleep(0.1)
        caller.ask_together()
        times = [map(_time_of, stamps) for stamps in _REPLACED.findall(server.log)]
    return pss, [(loaded - died).total_seconds() * 1000 for died, loaded in times]


def _time_of(stamp):
    return datetime.strptime(stamp, "%Y-%m-%d %H:%M:%S,%f")


def tables(results):
    if not (figures := results.get((_MODEL, DIRECT))):
        return
    rows = []
    for label, name in {
        "PSS after traffic, MB": "pss_mb {}",
        "Each further worker, MB": "further_mb {}",
        "A new worker is ready after, ms": "ready_ms {}",
        "Requests a second, in turns": f"rate {{}} {CONNECTIONS}",
    }.items():
        shared, unshared = (figures[name.format(mode)] for mode in _MODES)
        ratio = median(shared) / median(unshared)
        rows.append([label, markdown.spread(shared), markdown.spread(unshared), f"{ratio:.2f}"])
    title = f"400 MB of weights and {_WORKERS} workers, on the direct engine"
    yield markdown.table(title, ["Measure", "One copy", "A copy each", "Ratio"], rows)
