"""SmolLM2 with no settings, beside llama-server and `generate`. All take turns."""

import contextlib
import itertools
from collections import defaultdict
from functools import partial

from benchmarks import environments, llama, markdown, turns
from benchmarks.chat_server import ChatServer
from benchmarks.comparisons import compare
from benchmarks.plan import (
    CHAT_CALLERS,
    DIRECT,
    GENERATE,
    LLAMA,
    NATIVE_LLAMA,
    NATIVE_LLAMA_FLOAT16,
    NO_SETTINGS,
    OURS,
    PORT,
    Step,
    Workload,
)

_TWO_WORKERS = "sageserve-2-workers"
_TRUE_FLOAT32 = "sageserve-float32"
_TITLES = {
    OURS: "sageserve",
    _TWO_WORKERS: "sageserve, two workers",
    _TRUE_FLOAT32: "sageserve, weights that need float32",
    LLAMA: "conda-forge's `llama-server`",
    NATIVE_LLAMA: "A native `llama-server`",
    NATIVE_LLAMA_FLOAT16: "A native `llama-server`, float16",
    GENERATE: "`generate`",
}
_WORKLOADS = {
    OURS: Workload("chat", **NO_SETTINGS),
    _TWO_WORKERS: Workload("chat", workers=2, batch_size=None),
    _TRUE_FLOAT32: Workload("chat/float32", **NO_SETTINGS),
    GENERATE: Workload("chat", workers=1),
}
_RIVALS = {_TITLES[LLAMA]: [LLAMA], _TITLES[NATIVE_LLAMA]: [NATIVE_LLAMA, NATIVE_LLAMA_FLOAT16]}
_CROWDS = {"chat-crowd": CHAT_CALLERS, "chat-lone": 1}


def steps(plan):
    for name, callers in _CROWDS.items():
        names = plan.select(filter(environments.is_available, _TITLES))
        # `generate` answers one caller at a time, so a crowd would only repeat its lone figure.
        names = [each for each in names if each != GENERATE or callers == 1]
        yield Step(name, names, "chat", partial(_measure, names, callers, plan))


def _measure(names, callers, plan):
    figures, ports, servers = defaultdict(list), itertools.count(PORT), {}
    with contextlib.ExitStack() as stack:
        for name in names:
            if name in _WORKLOADS:
                workload = _WORKLOADS[name]
            else:
                setup = llama.best(name, callers)
                note = "" if llama.is_tuned(name, callers) else " (not tuned)"
                figures[f"setup {name} {callers}"].append(f"{setup}{note}")
                workload = setup.workload
            servers[name] = ChatServer(stack, name, workload, ports)
        for server in servers.values():
            server.warm_up(callers)
        for number, order in enumerate(turns.alternating(names, plan.repeats)):
            for name in order:
                for figure, value in servers[name].time_turn(callers, number).items():
                    figures[f"{figure} {name} {callers}"].append(value)
    return figures


def comparisons(results):
    """With no settings, a language model is served by the direct engine."""
    for workload, figures in results.items():
        yield from compare(figures, "rate", _CROWDS[workload], "chat", {DIRECT: OURS}, _RIVALS)


def tables(results):
    figures = {key: rounds for each in results.values() for key, rounds in each.items()}
    columns = {
        f"New tokens a second: {CHAT_CALLERS} callers": ("rate", CHAT_CALLERS),
        "One caller": ("rate", 1),
        f"First token of {CHAT_CALLERS}, ms": ("first_ms", CHAT_CALLERS),
    }
    rows = []
    for name, title in _TITLES.items():
        agreeing, texts = (
            sum(sum(figures.get(f"{figure} {name} {callers}", ())) for callers in _CROWDS.values())
            for figure in ("agreeing", "texts")
        )
        cells = [figures.get(f"{figure} {name} {callers}") for figure, callers in columns.values()]
        if texts:
            rows.append([title, *map(markdown.middle, cells), f"{agreeing}/{texts}"])
    yield markdown.table("Chat", ["Server", *columns, "Texts as `generate`'s"], rows)

    rows = [
        [_TITLES[name], callers, setup]
        for name in (LLAMA, NATIVE_LLAMA)
        for callers in _CROWDS.values()
        for setup in figures.get(f"setup {name} {callers}", ())
    ]
    yield markdown.table("llama-server's set-ups", ["Server", "Callers", "Flags"], rows)
