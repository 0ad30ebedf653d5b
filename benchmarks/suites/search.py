"""Embeddings, sentiment and reranking with no settings, beside tuned rivals. All take turns."""

import contextlib
import itertools
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

from benchmarks import closed_loop, contenders, markdown, replies, turns
from benchmarks.client import Caller
from benchmarks.comparisons import best, compare
from benchmarks.plan import (
    CONNECTIONS,
    CROSS_ENCODER,
    ENGINES,
    INFINITY_ONNX,
    INFINITY_TORCH,
    MODELS,
    NO_SETTINGS,
    PORT,
    TOOLKIT,
    WORKERS,
    Step,
    Workload,
)
from benchmarks.server import Server


@dataclass(frozen=True)
class Setup:
    """One way to run a rival. Its processes divide the cores between them."""

    contender: str
    processes: int
    batch_size: int = 1

    def __str__(self):
        runtime = {INFINITY_TORCH: "torch, ", INFINITY_ONNX: "ONNX, "}.get(self.contender, "")
        return f"{runtime}{self.processes}\N{MULTIPLICATION SIGN}{self.batch_size}"


@dataclass(frozen=True)
class Case:
    model: str
    rival: str
    setups: list[Setup]
    crowd: int
    # How many requests a turn times for each of `--seconds`.
    crowd_requests: float
    lone_requests: float

    @property
    def labels(self):
        return list(map(str, self.setups))


def _infinity(torch_batch, onnx_batch):
    """Infinity sorts its queue by length, so batches far below its default of 32 pad less."""
    return "Infinity", [
        Setup(INFINITY_TORCH, 2, torch_batch),
        Setup(INFINITY_ONNX, 1, 2 * onnx_batch),
        Setup(INFINITY_ONNX, 2, onnx_batch),
    ]


_TOOLKIT = "AWS's Hugging Face toolkit", [Setup(TOOLKIT, 1), Setup(TOOLKIT, 2)]
# The library's default, batches of 32, pads so much that it has half the rate.
_CROSS_ENCODER = "`CrossEncoder`", [Setup(CROSS_ENCODER, 1, 4), Setup(CROSS_ENCODER, 2, 4)]
_CASES = {
    "classify-short": Case("short-texts", *_TOOLKIT, CONNECTIONS, 48, 6),
    "classify-mixed": Case("mixed-texts", *_TOOLKIT, CONNECTIONS, 22, 3),
    "embed-short": Case("embed-short", *_infinity(8, 4), CONNECTIONS, 192, 16),
    "embed-mixed": Case("embed-mixed", *_infinity(4, 2), CONNECTIONS, 48, 6),
    "rerank": Case("rerank", *_CROSS_ENCODER, 2 * WORKERS, 1.4, 0.4),
}


def steps(plan):
    for name, case in _CASES.items():
        entrants = {each: (each, Workload(case.model, **NO_SETTINGS)) for each in ENGINES}
        for setup in case.setups:
            workload = Workload(case.model, workers=setup.processes, batch_size=setup.batch_size)
            entrants[str(setup)] = setup.contender, workload
        names = plan.select(contender for contender, _ in entrants.values())
        entrants = {label: each for label, each in entrants.items() if each[0] in names}
        yield Step(name, names, case.model, partial(_measure, case, entrants, plan))


def _measure(case, entrants, plan):
    figures = defaultdict(list)
    with contextlib.ExitStack() as stack:
        callers = _start(stack, entrants, case.crowd)
        for crowd, requests in {1: case.lone_requests, case.crowd: case.crowd_requests}.items():
            count = max(round(requests * plan.seconds), 1)
            for number, order in enumerate(turns.alternating(list(entrants), plan.repeats)):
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


def comparisons(results):
    engines = {engine: engine for engine in ENGINES}
    for workload, figures in results.items():
        case = _CASES[workload]
        rivals = {case.rival: case.labels}
        yield from compare(figures, "rate", case.crowd, workload, engines, rivals)
        yield from compare(figures, "p50_ms", 1, workload, engines, rivals)


def tables(results):
    rows = []
    for workload, figures in results.items():
        case = _CASES[workload]
        rates = _cells(figures, "rate", case.crowd, case)
        rows.append([workload, *rates, *_cells(figures, "p50_ms", 1, case)])
    rates = [
        "Requests a second: TorchServe",
        "Direct",
        "Rival (processes\N{MULTIPLICATION SIGN}batch)",
    ]
    times = ["A lone caller's p50, ms: TorchServe", "Direct", "Rival"]
    yield markdown.table("Search", ["Workload", *rates, *times], rows)


def _cells(figures, name, crowd, case):
    """Each engine's figure, and then the rival's in the set-up that is best for that figure."""
    cells = [markdown.middle(figures.get(f"{name} {engine} {crowd}")) for engine in ENGINES]
    if not (rival := best(figures, name, crowd, case.labels)):
        return [*cells, markdown.MISSING]
    return [*cells, f"{markdown.middle(figures[f'{name} {rival} {crowd}'])} ({rival})"]
