"""Send a server many requests, enough at once for all its workers, and keep their order."""

import contextlib
import http.client
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import TypeVar

from sageserve.cli import terminal
from sageserve.cli.child import Child, Echo
from sageserve.cli.model_folder import open_model
from sageserve.cli.sample import Response, Sample

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 256
_PREFETCH_PER_THREAD = 16  # Lets the other threads go on while the oldest item is slow.
_RETRY_SECONDS = 0.1
_DEFAULT_BATCH_SIZE = 16  # For a model that batches by default. Larger ones gain little.


class Feeder:
    """Sends requests to a ready server, and knows how many at once keep its workers busy."""

    def __init__(self, child: Child) -> None:
        facts = child.facts()
        config = facts["config"]
        self.child = child
        self.workers: int = config["max_workers"]
        self.timeout: int = config["response_timeout"]
        # Twice the workers' slots, so that each worker finds its next batch waiting.
        slots = max(config["batch_size"], config["worker_concurrency"])
        threads = 2 * self.workers * slots
        if facts["load"]["batch_tokens"]:
            room = config["min_workers"] + config["queue_size"]  # More would be refused.
            threads = min(threads * _DEFAULT_BATCH_SIZE, room)
        self.threads: int = min(threads, _MAX_THREADS)

    def send(self, sample: Sample) -> Response:
        """Send a request. An overloaded server is retried, since the request is not at fault."""
        deadline = time.monotonic() + self.timeout
        while (reply := self._send_once(sample)).may_retry and time.monotonic() < deadline:
            time.sleep(_RETRY_SECONDS)
        return reply

    def _send_once(self, sample: Sample) -> Response:
        try:
            return self.child.request("POST", "/invocations", sample, timeout=None)
        except (ConnectionError, http.client.HTTPException) as error:
            try:
                self.child.request("GET", "/ping")
            except (ConnectionError, http.client.HTTPException):
                raise _ServerGone("the server has ended") from None
            return Response.broken(error)


class _ServerGone(ConnectionError):
    """A request failed because the whole server has ended."""


@contextlib.contextmanager
def start_feeder(model: Path, environ: Mapping[str, str], echo: Echo) -> Iterator[Feeder]:
    """Serve the model for as long as the block runs, and yield its feeder."""
    with open_model(model) as source, Child(source, environ, echo) as child:
        with terminal.spinner("Starting the server and loading the model"):
            child.wait_until_ready()
        try:
            yield Feeder(child)
        except _ServerGone:
            raise child.failure() from None


def in_order(
    work: Callable[[T], R], items: Iterable[T], threads: int, size: Callable[[T], int], budget: int
) -> Iterator[tuple[T, R]]:
    """Run `work` on the items in threads, and yield each item with its result, in order.

    Items are read ahead until their sizes add up to `budget`.
    """
    pending: deque[tuple[T, AsyncResult[R]]] = deque()
    held = 0
    # Unlike an executor's, these threads do not hold up the exit after Ctrl-C.
    with ThreadPool(threads) as pool:
        for item in items:
            pending.append((item, pool.apply_async(work, [item])))
            held += size(item)
            while pending:
                oldest, result = pending[0]
                is_full = held >= budget or len(pending) >= _PREFETCH_PER_THREAD * threads
                if not (is_full or result.ready()):
                    break
                pending.popleft()
                held -= size(oldest)
                yield oldest, result.get()
        while pending:
            oldest, result = pending.popleft()
            yield oldest, result.get()
