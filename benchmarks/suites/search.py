"""Embeddings, sentiment and reranking with no settings, beside tuned peers. All take turns."""

import contextlib
import itertools
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from statistics import median

from benchmarks import closed_loop, contenders, markdown, replies, turns
from benchmarks.client import Caller
from benchmarks.plan import (
    CONNECTIONS,
    DIRECT,
    EARLIER,
    EARLIER_DIRECT,
    INFINITY_ONNX,
    INFINITY_TORCH,
    LIBRARY,
    MODELS,
    NO_SETTINGS,
    OURS,
    PORT,
    WORKERS,
    Workload,
)
from benchmarks.server import Server

CONTENDERS = [INFINITY_TORCH, INFINITY_ONNX, LIBRARY]  # Those that `serving` lacks.

# Each table has, for each label, a contender and how its workload differs from the usual one.
ENGINES = {"TorchServe engine": (OURS, NO_SETTINGS), "Direct engine": (DIRECT, NO_SETTINGS)}
UNTUNED = "Earlier, no settings"  # Only a lone caller is timed on it.
EARLIER_TUNED = {
    "Earlier, TorchServe, batches of 16": (EARLIER, {"batch_size": 16}),
    "Earlier, direct, batches of 16": (EARLIER_DIRECT, {"batch_size": 16, "delay_ms": None}),
    "Earlier, direct, batches of 32": (EARLIER_DIRECT, {"batch_size": 32, "delay_ms": None}),
}
CLASSIFIERS = ENGINES | {UNTUNED: (EARLIER, NO_SETTINGS)} | EARLIER_TUNED


def _peer(name, contender, processes, batch_size):
    label = f"{name}, {'1 process' if processes == 1 else f'{processes} processes'}"
    changes = {"workers": processes, "batch_size": batch_size}
    return {f"{label}, batches of {batch_size}": (contender, changes)}


def _embedders(torch_batch, onnx_batch):
    """Infinity sorts its queue by length, so batches far below its default of 32 pad less."""
    return (
        CLASSIFIERS
        | _peer("Infinity, torch", INFINITY_TORCH, 2, torch_batch)
        | _peer("Infinity, ONNX", INFINITY_ONNX, 1, 2 * onnx_batch)
        | _peer("Infinity, ONNX", INFINITY_ONNX, 2, onnx_batch)
    )


RERANKERS = (
    ENGINES
    | _peer("CrossEncoder", LIBRARY, 1, 32)  # 32 is the library's default.
    | _peer("CrossEncoder", LIBRARY, 2, 32)
    | _peer("CrossEncoder", LIBRARY, 1, 4)
    | _peer("CrossEncoder", LIBRARY, 2, 4)
)


@dataclass(frozen=True)
class Case:
    model: str
    entrants: dict
    # The requests that a turn times for each of `--seconds`, by its number of callers.
    requests: dict


CASES = {
    "embed-short": Case("embed-short", _embedders(8, 4), {1: 16, CONNECTIONS: 192}),
    "embed-mixed": Case("embed-mixed", _embedders(4, 2), {1: 6, CONNECTIONS: 48}),
    "classify-short": Case("short-texts", CLASSIFIERS, {1: 6, CONNECTIONS: 48}),
    "classify-mixed": Case("mixed-texts", CLASSIFIERS, {1: 3, CONNECTIONS: 22}),
    "rerank": Case("rerank", RERANKERS, {1: 0.4, 2 * WORKERS: 1.4}),
}


def measurements(plan):
    for name, case in CASES.items():
        entrants = {
            label: (contender, Workload(case.model, **changes))
            for label, (contender, changes) in case.entrants.items()
            if plan.includes(name, contender)
            and (plan.commit or EARLIER not in contender)
            and (plan.latency or label != UNTUNED)
        }
        names = "+".join(dict.fromkeys(contender for contender, _ in entrants.values()))
        yield name, names, case.model, partial(_measure, case, entrants, plan)


def _measure(case, entrants, plan):
    figures = defaultdict(list)
    with contextlib.ExitStack() as stack:
        callers = _start(stack, entrants, max(case.requests))
        for crowd, requests in case.requests.items():
            if crowd == 1 and not plan.latency:
                continue
            count = max(round(requests * plan.seconds), 1)
            labels = [label for label in entrants if crowd == 1 or label != UNTUNED]
            for number, order in enumerate(turns.alternating(labels, plan.repeats)):
                timed = range(number * count, (number + 1) * count)
                for label in order:
                    for name, value in closed_loop.measure(callers[label], crowd, timed).items():
                        figures[f"{name} {label} {crowd}"].append(value)
    return figures


def _start(stack, entrants, crowd):
    """Start the servers, one on each core at a time. Returns each label's checked callers."""
    ports, callers = itertools.count(PORT), defaultdict(list)
    waiting = [
        (label, contender, workload, next(ports))
        for label, (contender, workload) in entrants.items()
        for _ in range(contenders.count_ports(contender, workload))
    ]
    for first in range(0, len(waiting), WORKERS):
        starting = {}
        for label, contender, workload, port in waiting[first : first + WORKERS]:
            start = contenders.single_model(contender, workload, port)
            server = stack.enter_context(Server(contender, *start))
            starting[server] = caller = _caller(contender, workload, port)
            callers[label].append(caller)
        for server, caller in starting.items():
            server.wait_for(caller.ask)
    for group in callers.values():
        for caller in group:
            caller.ask_together(crowd // len(group))
    return callers


def _caller(contender, workload, port):
    folder = MODELS / workload.model
    if contender in (INFINITY_TORCH, INFINITY_ONNX):
        return Caller(
            folder / "openai", path="/embeddings", port=port, read=replies.openai_embedding
        )
    read = replies.log_scores if workload.model == "rerank" else replies.numbers
    return Caller(folder, port=port, read=read)


def tables(results):
    results = {workload: figures for (workload, _), figures in results.items()}
    heads = ["Workload", "Measure", "Against", *ENGINES]
    rows = [[name, *row] for name, figures in results.items() for row in _ratios(name, figures)]
    yield markdown.table("Search with no settings, over each rival at its best", heads, rows)

    rows = []
    for name, figures in results.items():
        for label in CASES[name].entrants:
            rates = figures.get(f"rate {label} {max(CASES[name].requests)}")
            times = figures.get(f"p50_ms {label} 1")
            if rates or times:
                rows.append([name, label, markdown.spread(rates), markdown.spread(times)])
    heads = ["Workload", "Server", "Requests a second", "A lone caller's p50, ms"]
    yield markdown.table("Search: each server", heads, rows)


def _ratios(name, figures):
    """A row for each rival's best rate, and for its best time with a lone caller."""
    case = CASES[name]
    rivals = defaultdict(list)
    for label, (contender, _) in case.entrants.items():
        if label not in ENGINES:
            rivals[contenders.environment_of(contender)].append(label)
    for labels in rivals.values():
        yield from _ratio(figures, "Requests a second", "rate", max(case.requests), labels, max)
    for labels in rivals.values():
        labels = [UNTUNED] if UNTUNED in labels else labels
        yield from _ratio(figures, "A lone caller's p50", "p50_ms", 1, labels, min)


def _ratio(figures, title, name, crowd, rivals, choose):
    medians = {
        label: median(rounds)
        for label in [*ENGINES, *rivals]
        if (rounds := figures.get(f"{name} {label} {crowd}"))
    }
    if best := choose(filter(medians.get, rivals), key=medians.get, default=None):
        ratios = [
            f"{turns.ratio(figures, name, crowd, label, best):.2f}\N{MULTIPLICATION SIGN}"
            if label in medians
            else markdown.MISSING
            for label in ENGINES
        ]
        yield [title, best, *ratios]
