"""Requests that arrive at a given rate, whether or not the earlier ones have been answered.

wrk's callers slow down with the server, which hides the time that real ones would spend queueing.
"""

import contextlib
import itertools
import random
import select
from collections import deque
from time import perf_counter

from benchmarks.connection import Connection
from benchmarks.plan import Failed

_CONNECTIONS = 96  # Just under TorchServe's queue limit. Further requests wait here, and it counts.
_TIMEOUT = 120


def latencies(caller, rate, seconds, seed):
    """Seconds from when each request was due until its answer. Arrivals are a Poisson process."""
    requests = itertools.cycle(caller.raw_requests)
    chance = random.Random(seed)
    gaps = [chance.expovariate(rate) for _ in range(round(rate * seconds))]
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(Connection(caller.port)) for _ in range(_CONNECTIONS)]
        due = deque(itertools.accumulate(gaps, initial=perf_counter() + 0.2))
        busy, taken = {}, []
        while due or busy:
            while due and idle and due[0] <= perf_counter():
                busy[connection := idle.pop()] = due.popleft()
                connection.sendall(next(requests))
            # Not epoll, which waits in whole milliseconds.
            wait = max(due[0] - perf_counter(), 0) if due and idle else _TIMEOUT
            ready, _, _ = select.select(busy, (), (), wait)
            if wait == _TIMEOUT and not ready:
                raise Failed(f"A request had no answer after {_TIMEOUT} s.")
            for connection in filter(Connection.read, ready):
                taken.append(perf_counter() - busy.pop(connection))
                idle.append(connection)
    return taken
