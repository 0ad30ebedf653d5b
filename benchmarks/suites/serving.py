"""One model under load: each server's capacity, and its latency below that. All take turns."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial
from statistics import median, quantiles

from benchmarks import arrivals, contenders, markdown, turns
from benchmarks.plan import (
    BASELINE,
    CONNECTIONS,
    DEFAULTS,
    DIRECT,
    EARLIER,
    EARLIER_DIRECT,
    LIMIT,
    OURS,
    WORKLOADS,
)

CONTENDERS = [*contenders.SERVERS, LIMIT, EARLIER, EARLIER_DIRECT]
# The bare model without a gain that every server is given, so that none is credited with it.
UNTUNED = {
    "wide-batch": (f"{LIMIT}, small pages", {"huge_pages": False}),
    "resnet": (f"{LIMIT}, channels first", {"model": "resnet/channels-first"}),
    "minilm-batch": (f"{LIMIT}, default malloc", {"tunes_malloc": False}),
}
PAIRS = {DIRECT: "mosec", OURS: BASELINE}  # Each engine, and the server that it is an answer to.
SHARES = {"Half": 0.5, "Four fifths": 0.8}
_ENOUGH_ARRIVALS = 120  # In a turn.


def measurements(plan):
    for name, workload in WORKLOADS.items():
        names = [each for each in plan.only or CONTENDERS if each in CONTENDERS]
        names = [each for each in names if plan.commit or EARLIER not in each]
        if workload.model != "tiny":  # Its threads then fight for the cores, and turns take long.
            names = [each for each in names if each != DEFAULTS]
        entrants = {each: (each, workload) for each in names}
        if name in UNTUNED and LIMIT in names:
            label, changes = UNTUNED[name]
            entrants[label] = LIMIT, replace(workload, **changes)
        yield name, "+".join(names), workload.model, partial(_measure, entrants, plan)


def _measure(entrants, plan):
    """Each repeat starts the servers anew, since a process can be slow for as long as it lives."""
    figures = defaultdict(list)
    for repeat, order in enumerate(turns.alternating(list(entrants.items()), plan.repeats), 1):
        with turns.Turns(dict(order), plan) as servers:
            latest = servers.closed_loop([CONNECTIONS], rounds=servers.rounds_for(2))
            for name, rounds in latest.items():
                figures[name] += rounds
            if plan.latency and repeat == plan.repeats:
                figures |= _latencies(servers, latest, plan)
    return figures


def _latencies(servers, capacities, plan):
    figures = {}
    for pair in map(list, PAIRS.items()):
        if servers.callers.keys() >= set(pair):
            capacity = min(median(capacities[f"rate {each} {CONNECTIONS}"]) for each in pair)
            figures |= servers.closed_loop([1], pair, plan.repeats)
            figures |= _open_loop(servers.callers, pair, capacity, plan)
    return figures


def _open_loop(callers, pair, capacity, plan):
    figures = {}
    for load, share in SHARES.items():
        rate, taken = share * capacity, defaultdict(list)
        seconds = math.ceil(_ENOUGH_ARRIVALS / rate)
        for seed, order in enumerate(turns.alternating(pair, plan.repeats * (1 + (seconds < 3)))):
            for label in order:
                taken[label] += arrivals.latencies(callers[label], rate, seconds, seed)
        for label in pair:
            cuts = quantiles(taken[label], n=100, method="inclusive")
            found = {"rate": rate, "p50_ms": 1000 * cuts[49], "p99_ms": 1000 * cuts[98]}
            figures |= {f"{name} {label} {load}": [value] for name, value in found.items()}
    return figures


def rates(figures):
    """The rounds' rates, by label."""
    labels = [*CONTENDERS, *(label for label, _ in UNTUNED.values())]
    found = {label: figures.get(f"rate {label} {CONNECTIONS}") for label in labels}
    return {label: rounds for label, rounds in found.items() if rounds}


def tables(results):
    results = {workload: figures for (workload, _), figures in results.items()}
    yield _capacity_table(results)
    for ours, theirs in PAIRS.items():
        yield _latency_table(results, ours, theirs)


def _capacity_table(results):
    columns = {"Over mosec": "mosec", "Over the limit": LIMIT}
    if any(rates(figures).keys() & {EARLIER, EARLIER_DIRECT} for figures in results.values()):
        columns |= {f"Over {label}": label for label in (EARLIER, EARLIER_DIRECT)}
    rows = []
    for workload, figures in results.items():
        for label, rounds in (present := rates(figures)).items():
            ratios = [
                f"{turns.ratio(figures, 'rate', CONNECTIONS, label, other):.2f}"
                if other in present
                else markdown.MISSING
                for other in columns.values()
            ]
            rows.append([workload, label, markdown.spread(rounds), *ratios])
    return markdown.table("Capacity", ["Workload", "Server", "Requests a second", *columns], rows)


def _latency_table(results, *pair):
    rows = []
    for workload, figures in results.items():
        for load in (1, *SHARES) if f"rate {pair[0]} 1" in figures else ():
            rate = markdown.number(figures[f"rate {pair[0]} {load}"][0])
            times = [
                markdown.number(median(figures[f"{name} {label} {load}"]))
                for name in ("p50_ms", "p99_ms")
                for label in pair
            ]
            rows.append([workload, "A lone caller" if load == 1 else f"{load}: {rate}/s", *times])
    heads = [f"{name}, {whose}" for name in ("p50", "p99") for whose in ("ours", pair[1])]
    title = f"Latency in ms: {pair[0]} and {pair[1]}"
    return markdown.table(title, ["Workload", "Load", *heads], rows)
