"""The direct engine and mosec near their capacity, with requests that arrive at random.

So near the limit, a tail depends much on the machine's speed in that second, and a few turns cannot
tell two servers apart. So there are many short rounds. Each measures the capacity anew, and gives
both servers the same arrivals.
"""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial
from statistics import median, quantiles

from benchmarks import arrivals, closed_loop, markdown, turns
from benchmarks.comparisons import ratios
from benchmarks.plan import CONNECTIONS, DIRECT, MOSEC, WORKLOADS, Step

_PAIR = [DIRECT, MOSEC]
_CASES = WORKLOADS | {"wide-batch-1ms": replace(WORKLOADS["wide-batch"], delay_ms=1)}
_LOAD = 0.8  # Of the slower server's capacity.
_OPEN = "open"  # In a figure's key, this stands for the number of callers.
_MIN_ARRIVALS = 120  # In a turn, which otherwise lasts a second.
_RECENT_ROUNDS = 3  # The capacity is the median of so many.


def steps(plan):
    for name, workload in _CASES.items():
        yield Step(name, _PAIR, workload.model, partial(_measure, workload, plan))


def _measure(workload, plan):
    figures, times = defaultdict(list), defaultdict(list)
    for order in turns.alternating(_PAIR, plan.starts):
        with turns.Turns({name: (name, workload) for name in order}, plan) as servers:
            for rate, turn_times in _take_rounds(servers, plan, seed=len(figures["rate"])):
                figures["rate"].append(rate)
                for name, taken in turn_times.items():
                    figures[f"round_p99_ms {name} {_OPEN}"].append(_percentile_ms(taken, 99))
                    times[name] += taken
    for name, taken in times.items():
        figures |= {f"p{rank}_ms {name}": [_percentile_ms(taken, rank)] for rank in (50, 99)}
    return figures


def _take_rounds(servers, plan, seed):
    """Yield each round's rate of arrivals, with each server's times for those requests."""
    callers, capacities = servers.callers, defaultdict(list)
    capacity = min(servers.warm_up_rates.values())
    seconds = math.ceil(_MIN_ARRIVALS / (_LOAD * capacity))
    orders = turns.alternating(_PAIR, math.ceil(plan.repeats * plan.seconds / seconds))
    for number, order in enumerate(orders, seed):
        # wrk would find a higher capacity, since it takes less of the cores than `arrivals` does.
        timed = range(max(round(capacity / 2), CONNECTIONS))
        for name in order:
            run = closed_loop.measure([callers[name]], CONNECTIONS, timed)
            capacities[name].append(run["rate"])
        capacity = min(median(rates[-_RECENT_ROUNDS:]) for rates in capacities.values())
        rate = _LOAD * capacity
        yield (
            rate,
            {name: arrivals.latencies(callers[name], rate, seconds, number) for name in order},
        )


def _percentile_ms(seconds, rank):
    return 1000 * quantiles(seconds, n=100, method="inclusive")[rank - 1]


def tables(results):
    columns = {
        "Requests a second": "rate",
        "p50, direct": f"p50_ms {DIRECT}",
        "p50, mosec": f"p50_ms {MOSEC}",
        "p99, direct": f"p99_ms {DIRECT}",
        "p99, mosec": f"p99_ms {MOSEC}",
    }
    rows = [
        [
            workload,
            *(markdown.middle(figures[name]) for name in columns.values()),
            markdown.spread(ratios(figures, "round_p99_ms", _OPEN, *_PAIR)),
        ]
        for workload, figures in results.items()
    ]
    heads = ["Workload", *columns, "A round's p99 over mosec's"]
    yield markdown.table("Latency near capacity, ms", heads, rows)
