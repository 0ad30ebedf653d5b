"""Time to the first answer, and memory under load. Each server runs alone, so none shares pages."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

from benchmarks import contenders, markdown, turns
from benchmarks.client import Caller
from benchmarks.plan import BASELINE, DIRECT, MODELS, OURS, WORKLOADS, Workload
from benchmarks.server import Server

CONTENDERS = [OURS, DIRECT, BASELINE, "mosec", "litserve"]
_LARGE = "tiny beside 1 GB of unread weights"


def measurements(plan):
    names = [name for name in CONTENDERS if not plan.only or name in plan.only]
    for name in ("tiny", "resnet"):
        yield name, "+".join(names), name, partial(_measure, names, WORKLOADS[name], plan)
    names = [name for name in names if not contenders.is_peer(name)]
    yield "large", "+".join(names), "large", partial(_measure, names, Workload("large"), plan)


def _measure(names, workload, plan):
    workload = replace(workload, tunes_malloc=False)  # It could only cost the others memory.
    caller, figures = Caller(MODELS / workload.model, workload.content_type), defaultdict(list)
    for order in turns.alternating(names, plan.repeats):
        for name in order:
            with Server(name, *contenders.single_model(name, workload)) as server:
                figures[f"first_answer_s {name}"].append(server.wait_for(caller.ask))
                if workload.model != "large":
                    run = caller.load(plan.seconds + 1, lambda: {"pss_mb": server.pss_mb()})
                    figures[f"pss_mb {name}"].append(run["pss_mb"])
    return figures


def tables(results):
    rows = [
        [
            _LARGE if workload == "large" else workload,
            name,
            *(
                markdown.spread(figures.get(f"{each} {name}"))
                for each in ("first_answer_s", "pss_mb")
            ),
        ]
        for (workload, names), figures in results.items()
        for name in names.split("+")
    ]
    heads = ["Model", "Server", "First answer, s", "PSS under load, MB"]
    yield markdown.table("Start-up and memory", heads, rows)
