"""Servers that are all up at once and take the load in turns, so that drift falls on all alike."""

import contextlib
from collections import defaultdict
from statistics import median

from benchmarks import contenders
from benchmarks.client import Caller
from benchmarks.plan import MODELS, PORT, Failed
from benchmarks.server import Server

_ENOUGH_ANSWERS = 500


def measure(entrants, crowds, plan, long_turns=False):
    """`entrants` has a contender and a workload for each label, and `crowds` numbers of callers."""
    callers, figures = {}, defaultdict(list)
    with contextlib.ExitStack() as stack:
        for port, (label, (contender, workload)) in enumerate(entrants.items(), PORT):
            start = contenders.single_model(contender, workload, port)
            server = stack.enter_context(Server(contender, *start))
            caller = Caller(MODELS / workload.model, workload.content_type, port=port)
            server.wait_for(caller.ask)
            caller.ask_together()
            rate = caller.load(plan.seconds * (2 if contenders.has_jvm(contender) else 1))["rate"]
            callers[label] = caller
        # The shorter the turns, the less drifts between them.
        seconds = 1 if rate > _ENOUGH_ANSWERS and not long_turns else plan.seconds
        for _ in range(plan.repeats * plan.seconds // seconds):
            for crowd in crowds:
                for label, caller in callers.items():
                    run = caller.load(seconds if crowd > 1 else 1, connections=crowd)
                    if not run["answers"]:
                        raise Failed("A run ended before its first answer. Raise --seconds.")
                    caller.ask()  # Waits out the requests that wrk abandoned.
                    for name in ("rate", "p50_ms"):
                        figures[f"{name} {label} {crowd}"].append(run[name])
    return figures


def ratio(figures, name, crowd, label, against):
    """The median over the rounds."""
    ours, theirs = (figures[f"{name} {each} {crowd}"] for each in (label, against))
    return median(a / b for a, b in zip(ours, theirs, strict=True))
