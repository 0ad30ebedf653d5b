"""Callers who send again as soon as they have an answer, timed over a given range of requests.

wrk counts the answers within a time, and so loses the batches that its end cuts off. For a slow
model that is a tenth or more of a turn, and most for the server with the largest batches. Here the
load begins before the timed requests and lasts until they are answered. The rate is the number of
callers over those requests' mean latency (Little's law), and every server gets the same requests.
"""

import contextlib
import itertools
import select
from statistics import mean, median
from time import perf_counter

from benchmarks.connection import Connection
from benchmarks.plan import Failed

_TIMEOUT = 120


def measure(callers, connections, timed):
    """The rate and the median latency of the requests whose numbers are in the range `timed`.

    `callers` has one for each of a contender's ports, and the connections are spread over those.
    """
    requests = callers[0].raw_requests
    # The first request of each connection meets an idle server, so it is not timed.
    numbers = itertools.count(timed.start - connections)
    busy, latencies = {}, []

    def send(connection, now):
        busy[connection] = (number := next(numbers)), now
        connection.sendall(requests[number % len(requests)])

    with contextlib.ExitStack() as stack:
        ports = [callers[index % len(callers)].port for index in range(connections)]
        for connection in [stack.enter_context(Connection(port)) for port in ports]:
            send(connection, perf_counter())
        while busy:
            ready, _, _ = select.select(busy, (), (), _TIMEOUT)
            if not ready:
                raise Failed(f"A request had no answer after {_TIMEOUT} s.")
            now = perf_counter()
            for connection in filter(Connection.read, ready):
                number, sent = busy.pop(connection)
                if number in timed:
                    latencies.append(now - sent)
                if len(latencies) < len(timed):
                    send(connection, now)
    return {"rate": connections / mean(latencies), "p50_ms": 1000 * median(latencies)}
