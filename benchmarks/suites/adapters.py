"""DistilBERT on a multi-model endpoint: whole models, and many LoRA adapters on one base."""

import time
from functools import partial

from benchmarks import markdown
from benchmarks.multi_model_server import MultiModelServer
from benchmarks.plan import MODELS, OURS, Step

ADAPTERS = 50
WHOLE_MODELS = 4
FOLDER = MODELS / "adapters"
_PRELOAD = {"SAGESERVE_TOOLKIT": "huggingface"}
_SETTINGS = {"not-preloaded": {}, "preloaded": _PRELOAD}
_MANY = "many-adapters"
_IDLE_SECONDS = 5  # By then a worker has given back what its requests have freed.


def steps(plan):
    for name, settings in _SETTINGS.items():
        yield Step(name, [OURS], "adapters", partial(_measure_loads, settings, plan))
    yield Step(_MANY, [OURS], "adapters", _measure_many)


def _measure_loads(settings, plan):
    count = min(plan.repeats, WHOLE_MODELS - 1)
    with MultiModelServer(OURS, FOLDER, settings) as server:
        start = server.wait_for_ping()
        server.load("whole-0")  # The first load also reads the libraries from the disk.
        return {
            "start_s": [start],
            "whole_s": [server.load(f"whole-{number + 1}") for number in range(count)],
            "adapter_s": [server.load(f"adapter-{number}") for number in range(count)],
        }


def _measure_many():
    first, *others = (f"adapter-{number}" for number in range(ADAPTERS))
    with MultiModelServer(OURS, FOLDER, _PRELOAD) as server:
        server.wait_for_ping()
        server.load(first)
        one = _pss_after_requests(server, [first])
        for name in others:
            server.load(name)
        every = _pss_after_requests(server, others)
    return {"one_mb": [one], "all_mb": [every], "further_mb": [(every - one) / len(others)]}


def _pss_after_requests(server, names):
    for name in names:
        server.caller(name).ask_each()
    time.sleep(_IDLE_SECONDS)
    return server.pss_mb()


def tables(results):
    columns = {"start_s": "Start, s", "whole_s": "A whole model, s", "adapter_s": "An adapter, s"}
    rows = [
        [name, *(markdown.middle(results[name][column]) for column in columns)]
        for name in _SETTINGS
        if name in results
    ]
    title = "DistilBERT on a multi-model endpoint"
    yield markdown.table(title, ["Workload", *columns.values()], rows)
    if figures := results.get(_MANY):
        columns = {"one_mb": "One, MB", "all_mb": "All, MB", "further_mb": "Each further one, MB"}
        row = [markdown.middle(figures[column]) for column in columns]
        yield markdown.table(f"{ADAPTERS} adapters on one base", columns.values(), [row])
