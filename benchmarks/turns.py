"""Servers that are all up at once and take the load in turns, so that drift falls on all alike."""

import contextlib
import math
from collections import defaultdict
from statistics import mean

from benchmarks import contenders
from benchmarks.bare_model import BareModel
from benchmarks.client import Caller
from benchmarks.plan import BARE_MODEL, LITSERVE, MODELS, PORT, Failed
from benchmarks.server import Server

# A turn loses the calls that its end cuts off, so it must be long enough for many.
_MIN_CALLS = 25
_MAX_TURN_SECONDS = 10
_LONE_ROUNDS = 2


class Turns:
    """Warm servers that wrk loads one after the other. Use it in a `with`.

    `entrants` has a contender and a workload for each label.
    """

    def __init__(self, entrants, plan):
        self.callers = {}
        self.warm_up_rates = {}  # For each server, so not for the bare model.
        self._entrants = entrants
        self._suspended = {}  # The servers that run only in their own turns, by label.
        self._plan = plan

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            for port, (label, (contender, workload)) in enumerate(self._entrants.items(), PORT):
                if contender == BARE_MODEL:
                    self.callers[label] = stack.enter_context(BareModel(workload))
                else:
                    self._start(stack, label, port)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        return self._stack.__exit__(*error)

    def under_load(self, crowd):
        """The figures for so many callers, who send again as soon as they have an answer."""
        seconds = {label: self._turn_seconds(label) for label in self.callers}
        # Short turns are noisy, and there is time for more of them.
        rounds = round(max(self._plan.seconds / mean(seconds.values()), 1) * self._plan.repeats)
        return self._take_turns(seconds, crowd, rounds)

    def lone_caller(self):
        """The servers' figures for one caller, who sends one request after another."""
        return self._take_turns(dict.fromkeys(self.warm_up_rates, 1), 1, _LONE_ROUNDS)

    def _start(self, stack, label, port):
        contender, workload = self._entrants[label]
        start = contenders.single_model(contender, workload, port)
        server = stack.enter_context(Server(contender, *start))
        caller = self.callers[label] = Caller(
            MODELS / workload.model, workload.content_type, port=port
        )
        server.wait_for(caller.ask)
        caller.ask_together()
        runs = workload.jvm_warm_up_runs if contenders.has_jvm(contender) else 1
        self.warm_up_rates[label] = max(caller.load(self._plan.seconds * runs)["rate"], 1)
        caller.ask()
        if contender == LITSERVE:  # While idle it polls, with a third of a core.
            self._suspended[label] = server
            server.suspend()

    def _turn_seconds(self, label):
        if label not in self.warm_up_rates:
            return 1
        _, workload = self._entrants[label]
        at_once = workload.workers * (workload.concurrency or workload.batch_size)
        return min(math.ceil(_MIN_CALLS * at_once / self.warm_up_rates[label]), _MAX_TURN_SECONDS)

    def _take_turns(self, seconds, crowd, rounds):
        figures = defaultdict(list)
        for order in alternating(list(seconds), rounds):
            for label in order:
                for name, value in self._take_turn(label, seconds[label], crowd).items():
                    figures[f"{name} {label} {crowd}"].append(value)
        return figures

    def _take_turn(self, label, seconds, crowd):
        caller, suspended = self.callers[label], self._suspended.get(label)
        if suspended:
            suspended.resume()
            caller.ask()
        run = caller.load(seconds, connections=crowd)
        if not run.pop("answers"):
            raise Failed(f"A turn of {label} ended before its first answer.")
        caller.ask()  # This waits out the requests that wrk has abandoned.
        if suspended:
            suspended.suspend()
        return run


def measure(entrants, crowd, plan):
    with Turns(entrants, plan) as turns:
        return turns.under_load(crowd)


def alternating(labels, rounds):
    """The order of each round: forth and back, so that nobody always follows the same other."""
    return [labels[:: -1 if number % 2 else 1] for number in range(rounds)]
