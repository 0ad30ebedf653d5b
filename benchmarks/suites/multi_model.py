"""What a model costs on a multi-model endpoint: the time of its load, and its memory."""

from collections import defaultdict
from functools import partial

from benchmarks import markdown, turns
from benchmarks.multi_model_server import MultiModelServer
from benchmarks.plan import ENGINES, INCUMBENT, MODELS, TITLES, Step

TINIES = 6
RESNETS = 3
_CONTENDERS = [*ENGINES, INCUMBENT]
_COLUMNS = {"tiny_s": "tiny, s", "resnet_s": "resnet, s", "further_mb": "Each further tiny, MB"}


def steps(plan):
    names = plan.select(_CONTENDERS)
    yield Step("loads", names, "store", partial(_measure, names, plan))


def _measure(names, plan):
    figures = defaultdict(list)
    for order in turns.alternating(names, plan.repeats):
        for name in order:
            with MultiModelServer(name, MODELS / "store") as server:
                server.wait_for_ping()
                server.load("tiny-0")  # The first model also pays for what all of them share.
                before = server.pss_mb()
                figures[f"tiny_s {name}"] += [server.load(f"tiny-{n}") for n in range(1, TINIES)]
                figures[f"further_mb {name}"].append((server.pss_mb() - before) / (TINIES - 1))
                figures[f"resnet_s {name}"] += [server.load(f"resnet-{n}") for n in range(RESNETS)]
    return figures


def tables(results):
    rows = [
        [TITLES[name], *(markdown.middle(figures[f"{column} {name}"]) for column in _COLUMNS)]
        for figures in results.values()
        for name in _CONTENDERS
        if f"tiny_s {name}" in figures
    ]
    yield markdown.table("Multi-model loads", ["Server", *_COLUMNS.values()], rows)
