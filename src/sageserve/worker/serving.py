"""A worker's life once its model is loaded: which of its threads do what.

Each of its places is a thread that reads the inbox. With one place, that is the main thread.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from sageserve.backends import cuda
from sageserve.backends.executor import Runner
from sageserve.backends.thread_state import ThreadState
from sageserve.protocol import frames, messages
from sageserve.protocol.spec import WorkerSpec
from sageserve.worker.batcher import Batcher
from sageserve.worker.channel import WorkerEnd
from sageserve.worker.diagnostics.profiler import Profiler
from sageserve.worker.diagnostics.slow import SlowRequests
from sageserve.worker.loading import Loaded
from sageserve.worker.loop import Loop, Run
from sageserve.worker.spawn import shutdown
from sageserve.worker.spawn.forking import exit_after


class Serving:
    def __init__(
        self, channel: WorkerEnd, spec: WorkerSpec, loaded: Loaded, samples: list[Any]
    ) -> None:
        hooks = loaded.pipeline.hooks if loaded.pipeline else {}
        has_async_hook = any(hook.is_async for hook in hooks.values())
        # Whether orders reach it at any time, so that a timeout need not end it.
        self.supports_cancel = (
            spec.slots > 1 or spec.settings.sessions or "stream_fn" in hooks or has_async_hook
        )
        self._channel = channel
        self._spec = spec
        self._pipeline = loaded.pipeline
        self._loop = Loop(
            channel, spec.settings.max_response_size, loaded.context, samples, loaded.error_policy
        )
        self._main: Callable[[], object]

    def start_threads(self, runner: Runner, fuses_batches: bool) -> None:
        """All at once, so that a limit on threads fails the load and not some later request."""
        spec, state = self._spec, ThreadState()
        if self.supports_cancel:
            self._loop.orders.has_listener = True
            self._start("orders", self._loop.orders.listen, state)
        run: Run = runner
        if spec.slots == 1:
            self._main = functools.partial(self._serve, run)
            return
        self._loop.is_concurrent = True
        self._main = threading.Event().wait  # It still runs a script's signal handlers.
        if spec.batch_size > 1:
            size = spec.batch_size if fuses_batches else 1
            run = batcher = Batcher(runner, size, spec.batch_delay, self._report_batch)
            self._main = batcher.call_the_model
        for number in range(spec.slots):
            self._start(f"request-{number}", functools.partial(self._serve, run), state)

    def watch_for_slow_requests(self, limit_ms: int, steps: list[str | None]) -> None:
        slow = SlowRequests(limit_ms, steps)
        self._loop.on_end = slow.on_end
        self._start("slow", functools.partial(slow.watch, self._loop.orders.running), ThreadState())

    def profile(self, profiler: Profiler) -> None:
        self._loop.run = profiler.around(self._loop.run)  # type: ignore[method-assign]

    def run(self) -> NoReturn:
        self._until_cuda_fails(self._main)

    def _start(self, name: str, work: Callable[[], object], state: ThreadState) -> None:
        run = functools.partial(state.run, self._until_cuda_fails, work)
        # Whatever ends one of these threads ends the worker, as it would on the main thread.
        threading.Thread(target=exit_after, args=[run], name=name, daemon=True).start()

    def _report_batch(self, size: int, calls: list[Any]) -> None:
        self._channel.report(messages.BatchStarted(size, [call.number for call in calls]))

    def _serve(self, run: Run) -> None:
        loop, receive = self._loop, self._channel.receive
        while True:
            requests, files = receive()
            if requests[0][frames.ROUTE] == frames.WEBSOCKET:
                assert self._pipeline
                loop.converse(self._pipeline, requests[0])
            else:
                loop.run(run, requests, files)
            del requests  # A wait for the next must not keep this one's body.

    def _until_cuda_fails(self, work: Callable[[], object]) -> NoReturn:
        try:
            work()
        except cuda.CudaUnusable as error:
            # The rest of a joined batch is run again by another worker, unless it has sent chunks.
            rest = self._loop.orders.running.values() if self._spec.slots == 1 else ()
            again = [call.number for call in rest if not call.is_streaming]
            self._channel.report(messages.Failed(str(error), retry=again))
            shutdown.wait_for_request()
        raise SystemExit(1)
