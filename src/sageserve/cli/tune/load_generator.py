"""A load generator: a number of callers, each sending its next request as soon as it can.

It speaks HTTP itself, because a general client costs more for each request than a small model does.
"""

import asyncio
import math
import time
from dataclasses import dataclass

import httptools
import uvloop

from sageserve.cli.child import HOST
from sageserve.cli.sample import Sample


@dataclass(frozen=True)
class Point:
    callers: int
    requests: int
    errors: int
    per_second: float
    mean_ms: float
    p50_ms: float
    p99_ms: float
    generator_cpu: float  # The share of one core that the generator itself took.


def measure(port: int, sample: Sample, callers: int, seconds: float, deadline: float) -> Point:
    """Requests that are running at the end count too. Raises TimeoutError at the deadline."""
    headers = {"Host": HOST, "Content-Length": len(sample.body), **sample.headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    request = f"POST /invocations HTTP/1.1\r\n{head}\r\n".encode() + sample.body
    times: list[float] = []

    async def run() -> int:
        loop = asyncio.get_running_loop()
        crowd = [_Client(request, began + seconds, times) for _ in range(callers)]
        try:
            for caller in crowd:
                await loop.create_connection(caller.itself, HOST, port)
            waits = [caller.done for caller in crowd]
            if (await asyncio.wait(waits, timeout=deadline - time.monotonic()))[1]:
                raise TimeoutError
        finally:
            for caller in crowd:
                caller.hang_up()
        return sum(caller.errors for caller in crowd)

    began, cpu_began = time.monotonic(), time.thread_time()
    errors = uvloop.run(run())
    elapsed, cpu = time.monotonic() - began, time.thread_time() - cpu_began
    times.sort()
    p50, p99 = (1000 * times[math.ceil(share * len(times)) - 1] for share in (0.5, 0.99))
    rate = (len(times) - errors) / elapsed
    mean = 1000 * sum(times) / len(times)
    return Point(callers, len(times), errors, rate, mean, p50, p99, cpu / elapsed)


class _Client(asyncio.Protocol):
    def __init__(self, request: bytes, end: float, times: list[float]) -> None:
        self.done: asyncio.Future[None] = asyncio.Future()
        self.errors = 0
        self._request = request
        self._end = end
        self._times = times
        self._parser = httptools.HttpResponseParser(self)
        self._transport: asyncio.Transport | None = None
        self._sent = 0.0

    def itself(self) -> "_Client":
        return self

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
        # uvloop's own clock counts whole milliseconds.
        now = time.monotonic()
        self._times.append(now - self._sent)
        self.errors += not ok
        if ok and now < self._end:
            self._send()
        else:
            self.done.set_result(None)

    def _send(self) -> None:
        assert self._transport
        self._sent = time.monotonic()
        self._transport.write(self._request)
