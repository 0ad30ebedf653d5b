"""A closed-loop load generator: each caller sends its next request when the last is answered.

It speaks HTTP itself, because a general client costs more for each request than a small model does.
"""

import asyncio
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import httptools
import psutil
import uvloop

from sageserve.cli.child import HOST
from sageserve.cli.sample import Sample


@dataclass(frozen=True)
class Point:
    """The throughput and the latency with one number of callers."""

    callers: int
    requests: int
    errors: int
    per_second: float
    mean_ms: float
    p50_ms: float
    p99_ms: float
    generator_cpu: float  # The share of one core that the generator itself took.


def busy_share() -> float:
    """Return the share of the machine that other programs take, before any load is made."""
    return psutil.cpu_percent(interval=0.25) / 100


def encode(sample: Sample) -> bytes:
    """Write a sample as an HTTP request."""
    headers = {"Host": HOST, "Content-Length": len(sample.body), **sample.headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST /invocations HTTP/1.1\r\n{head}\r\n".encode() + sample.body


def measure(
    port: int, requests: Iterator[bytes], callers: int, seconds: float, deadline: float
) -> Point:
    """Send requests for some seconds or until they run out, and wait for those still running.

    Raises TimeoutError at the deadline.
    """

    async def run() -> list[_Client]:
        clients = [_Client(requests, began + seconds) for _ in range(callers)]
        try:
            for client in clients:
                await client.connect(port)
            ends = [client.done for client in clients]
            _, unfinished = await asyncio.wait(ends, timeout=deadline - time.monotonic())
            if unfinished:
                raise TimeoutError
        finally:
            for client in clients:
                client.hang_up()
        return clients

    began, cpu_began = time.monotonic(), time.thread_time()
    clients = uvloop.run(run())
    elapsed, cpu = time.monotonic() - began, time.thread_time() - cpu_began
    times = sorted(each for client in clients for each in client.times)
    errors = sum(client.errors for client in clients)
    p50, p99 = (1000 * times[math.ceil(share * len(times)) - 1] for share in (0.5, 0.99))
    rate = (len(times) - errors) / elapsed
    mean = 1000 * sum(times) / len(times)
    return Point(callers, len(times), errors, rate, mean, p50, p99, cpu / elapsed)


class _Client(asyncio.Protocol):
    """One caller on one connection. It stops when its time is up, or at its first error."""

    def __init__(self, requests: Iterator[bytes], end: float) -> None:
        self.done: asyncio.Future[None] = asyncio.Future()
        self.times: list[float] = []
        self.errors = 0
        self._requests = requests
        self._end = end
        self._parser = httptools.HttpResponseParser(self)
        self._transport: asyncio.Transport | None = None
        self._sent = 0.0

    async def connect(self, port: int) -> None:
        await asyncio.get_running_loop().create_connection(lambda: self, HOST, port)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._transport = transport
        self._send()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self._count(ok=200 <= self._parser.get_status_code() < 300)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.done.done():
            self._count(ok=False)

    def hang_up(self) -> None:
        self.done.cancel()
        if self._transport:
            self._transport.abort()

    def _count(self, ok: bool) -> None:
        now = time.monotonic()  # uvloop's own clock counts only whole milliseconds.
        self.times.append(now - self._sent)
        if not ok:
            self.errors += 1
        if ok and now < self._end:
            self._send()
        else:
            self.done.set_result(None)

    def _send(self) -> None:
        assert self._transport
        if (request := next(self._requests, None)) is None:
            self.done.set_result(None)
            return
        self._sent = time.monotonic()
        self._transport.write(request)
