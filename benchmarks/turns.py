"""Servers that are all up at once and take the load in turns, so that drift falls on all alike."""

import contextlib
import math
from collections import defaultdict
from statistics import mean, median

from benchmarks import contenders
from benchmarks.bare_model import BareModel
from benchmarks.client import Caller
from benchmarks.plan import CONNECTIONS, LIMIT, MODELS, PORT, Failed
from benchmarks.server import Server

# A turn loses the calls that its end cuts off, so it must be long enough for many.
_ENOUGH_CALLS = 25
_LONGEST_TURN = 10


class Turns:
    """Use it in a `with`. `entrants` has a contender and a workload for each label."""

    def __init__(self, entrants, plan):
        self.callers = {}
        self._entrants = entrants
        self._plan = plan
        self._seconds = {}

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for port, (label, entrant) in enumerate(self._entrants.items(), PORT):
                self.callers[label], self._seconds[label] = self._start(stack, *entrant, port)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        return self._stack.__exit__(*error)

    def _start(self, stack, contender, workload, port):
        """A warm server's caller, and the seconds of its turn."""
        if contender == LIMIT:
            return stack.enter_context(BareModel(workload)), 1
        start = contenders.single_model(contender, workload, port)
        server = stack.enter_context(Server(contender, *start))
        caller = Caller(MODELS / workload.model, workload.content_type, port=port)
        server.wait_for(caller.ask)
        caller.ask_together()
        runs = workload.jvm_warm_up_runs if contenders.has_jvm(contender) else 1
        rate = caller.load(self._plan.seconds * runs)["rate"]
        caller.ask()
        at_once = CONNECTIONS  # With no settings, the workers may hold every request.
        if workload.batch_size:
            at_once = workload.workers * (workload.concurrency or workload.batch_size)
        enough = _ENOUGH_CALLS * at_once
        return caller, min(math.ceil(enough / max(rate, 1)), _LONGEST_TURN)

    def rounds_for(self, repeats):
        """Short turns are noisy, and there is time for more of them."""
        return round(max(self._plan.seconds / mean(self._seconds.values()), 1) * repeats)

    def closed_loop(self, crowds, labels=None, rounds=None):
        """Figures for each number of callers, who send again as soon as they have an answer."""
        labels, figures = labels or list(self.callers), defaultdict(list)
        for order in alternating(labels, rounds or self.rounds_for(self._plan.repeats)):
            for crowd in crowds:
                for label in order:
                    caller = self.callers[label]
                    run = caller.load(self._seconds[label], connections=crowd)
                    if not run.pop("answers"):
                        raise Failed(f"A turn of {label} ended before its first answer.")
                    caller.ask()  # Waits out the requests that wrk abandoned.
                    for name, value in run.items():
                        figures[f"{name} {label} {crowd}"].append(value)
        return figures


def measure(entrants, crowds, plan):
    with Turns(entrants, plan) as turns:
        return turns.closed_loop(crowds)


def alternating(labels, rounds):
    """The order of each round: forth and back, so that nobody always follows the same other."""
    return [labels[:: -1 if number % 2 else 1] for number in range(rounds)]


def ratio(figures, name, crowd, label, against):
    """The median over the rounds."""
    ours, theirs = (figures[f"{name} {each} {crowd}"] for each in (label, against))
    return median(a / b for a, b in zip(ours, theirs, strict=True))
