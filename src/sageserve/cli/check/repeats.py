"""Sending the sample request again and again, to warm up a server and then to time it."""

import time
from collections.abc import Iterator
from multiprocessing.pool import AsyncResult, ThreadPool

from sageserve.cli.child import Child
from sageserve.cli.sample import Response, Sample

_WARM_UP_CALLS = 2  # A worker's first call is often slow, and TorchScript compiles in its second.
_DISPATCH_SECONDS = 0.05  # Time for a request to reach its worker, apart from the batch delay.
_MAX_REPEATS = 20
_REPEAT_SECONDS = 2


def send(child: Child, sample: Sample) -> Response:
    """Raises unless the request succeeds."""
    reply = child.invoke(sample)
    reply.require_success()
    return reply


def warm_up(child: Child, sample: Sample) -> Iterator[Response]:
    """After the first request, make the slow early calls of every worker that a repeat may reach.

    TorchServe takes its workers in turn, so each round has a request for each. A slow request is
    not waited for, so that the workers warm up side by side. It only gets a head start, which
    keeps the next one out of its batch.
    """
    config = child.facts()["config"]
    workers = config["min_workers"]
    delay_ms = (config["max_batch_delay"] or 0) if config["batch_size"] > 1 else 0
    rounds = _WARM_UP_CALLS if workers > 1 else _WARM_UP_CALLS - 1
    # Unlike an executor's, these threads do not hold up the exit after Ctrl-C.
    with ThreadPool(workers) as pool:
        for _ in range(rounds):
            pending: list[AsyncResult[Response]] = []
            for _ in range(workers):
                pending.append(pool.apply_async(send, (child, sample)))
                pending[-1].wait(delay_ms / 1000 + _DISPATCH_SECONDS)
            yield from (request.get() for request in pending)


def repeat(child: Child, sample: Sample) -> Iterator[Response]:
    """Send it at least once, one request at a time, and go on for as long as that is quick."""
    deadline = time.monotonic() + _REPEAT_SECONDS
    for _ in range(_MAX_REPEATS):
        yield send(child, sample)
        if time.monotonic() > deadline:
            return
