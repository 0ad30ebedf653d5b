"""Requests that arrive at a given rate, whether or not the earlier ones have been answered.

wrk's callers slow down with the server, which hides the time that real ones would spend queueing.
"""

import contextlib
import itertools
import random
import select
import socket
from collections import deque
from time import perf_counter

import httptools

from benchmarks.plan import JSON, Failed

_CONNECTIONS = 96  # Just under TorchServe's queue limit. Further requests wait here, and it counts.
_TIMEOUT = 120


def latencies(caller, rate, seconds, seed):
    """Seconds from when each request was due until its answer. Arrivals are a Poisson process."""
    head = "POST /invocations HTTP/1.1\r\nHost: a\r\nContent-Type: {}\r\nAccept: {}\r\n"
    head = head.format(caller.content_type, JSON).encode() + b"Content-Length: %d\r\n\r\n"
    requests = itertools.cycle([head % len(body) + body for body in caller.bodies])
    chance = random.Random(seed)
    gaps = [chance.expovariate(rate) for _ in range(round(rate * seconds))]
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(_Connection(caller.port)) for _ in range(_CONNECTIONS)]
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
            for connection in filter(_Connection.read, ready):
                taken.append(perf_counter() - busy.pop(connection))
                idle.append(connection)
    return taken


class _Connection(socket.socket):
    def __init__(self, port):
        super().__init__()
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connect(("127.0.0.1", port))
        self._parser = httptools.HttpResponseParser(self)

    def read(self):
        """Whether the answer is whole."""
        if not (data := self.recv(65536)):
            raise Failed("The server closed a connection.")
        self._status = None
        self._parser.feed_data(data)
        if self._status not in (None, 200):
            raise Failed(f"A request got {self._status}: {data[-500:]}")
        return self._status == 200

    def on_message_complete(self):
        self._status = self._parser.get_status_code()
