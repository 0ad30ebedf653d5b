"""The event loop of a script's async hooks.

All else in a worker is synchronous: a request's thread hands a coroutine to the loop, and waits.
So async and plain hooks mix freely, and batching and streaming need no second form.
"""

import asyncio
import concurrent.futures
import contextlib
import threading
from collections.abc import AsyncIterable, Coroutine, Iterator, Sequence
from queue import SimpleQueue
from types import AsyncGeneratorType, CoroutineType
from typing import Any

from sageserve.backends.request import Request
from sageserve.backends.script.isolated_tasks import HookThreads, new_loop, thread_work
from sageserve.backends.thread_state import ThreadState
from sageserve.errors import SageserveError

_CLOSING_SECONDS = 1


class EventLoop:
    """Runs async hooks. Its loop and its thread are made only at the first async call."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._loop: asyncio.AbstractEventLoop | None = None
        self._state: ThreadState | None = None  # `end_load` captures the state.
        self._thread: threading.Thread | None = None
        self._starting = threading.Lock()

    def end_load(self) -> None:
        """Move the loop to a thread of its own.

        During the load it runs on this thread, so that the modes that the load sets apply here.
        """
        self._state = ThreadState()
        if self._loop:
            self._running_loop()  # The load may have left tasks of its own.

    def close(self) -> None:
        """Cancel the script's tasks, and end the loop's thread."""
        if loop := self._loop:
            if self._thread:
                loop.call_soon_threadsafe(loop.stop)
                self._thread.join()
            if tasks := asyncio.all_tasks(loop):
                for task in tasks:
                    task.cancel()
                loop.run_until_complete(asyncio.wait(tasks, timeout=_CLOSING_SECONDS))
            loop.close()

    def resolve(self, result: Any) -> Any:
        """Await a hook's coroutine, and make its async generator readable by plain code."""
        if type(result) is CoroutineType:
            result = self._run(result)
        return self.iterate(result) if type(result) is AsyncGeneratorType else result

    def iterate(self, source: AsyncIterable[Any]) -> "SyncIterator":
        """Wrap an async iterable so that plain code can read it."""
        return SyncIterator(source, self._running_loop(), self._context.request_processor or ())

    def _run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Run a coroutine on the loop, and wait for its result."""
        if self._state is None:
            self._loop = self._loop or new_loop()
            # `create_task` would isolate the modes that the load sets, which must stay in force.
            return self._loop.run_until_complete(asyncio.Task(coroutine, loop=self._loop))
        requests = self._context.request_processor
        task = _TaskHandle(coroutine, self._running_loop(), requests, SimpleQueue())
        task.outbox.get()
        return task.result()

    def _running_loop(self) -> asyncio.AbstractEventLoop:
        with self._starting:
            self._loop = self._loop or new_loop()
            if self._state and not self._thread:
                thread = threading.Thread(
                    target=_run_forever, args=(self._loop, self._state), name="loop", daemon=True
                )
                thread.start()
                self._thread = thread
        return self._loop


def _run_forever(loop: asyncio.AbstractEventLoop, state: ThreadState) -> None:
    loop.set_default_executor(HookThreads(state))
    while True:
        # These two exceptions leave the loop, but also reach the thread that awaits their task.
        with contextlib.suppress(SystemExit, KeyboardInterrupt):
            state.run(loop.run_forever)
            return


class _TaskHandle:
    """A task, seen from another thread. It puts itself into `outbox` when it has really ended."""

    def __init__(
        self,
        coroutine: Coroutine[Any, Any, Any],
        loop: asyncio.AbstractEventLoop,
        requests: Sequence[Request],
        outbox: "SimpleQueue[Any]",
    ) -> None:
        self.outbox = outbox
        self._loop = loop
        self._requests = requests
        self._is_cancelled = False
        self._thread_work: set[concurrent.futures.Future[Any]] = set()
        loop.call_soon_threadsafe(self._start, coroutine)  # The task gets our context variables.
        for request in requests:
            request.when_cancelled(self._cancel_if_unwanted)

    def cancel(self) -> None:
        """Cancel the task, but only once, since a second time would cut its clean-up short."""
        if not self._is_cancelled:
            self._is_cancelled = True
            self._loop.call_soon_threadsafe(self._cancel)

    def result(self) -> Any:
        """Return the result of the task, which has ended, or raise its error."""
        task, requests, self._requests = self._task, self._requests, ()
        del self._task  # The requests refer to this object, and would keep the result alive.
        if self._is_cancelled:  # The task's threads go on, and a stuck one must cost the worker.
            concurrent.futures.wait(self._thread_work.copy())
        try:
            return task.result()
        except asyncio.CancelledError as error:
            why = requests[0].cancellation if requests else None
            raise why or SageserveError("The hook awaited a task that was cancelled.") from error

    def _start(self, coroutine: Coroutine[Any, Any, Any]) -> None:
        thread_work.set(self._thread_work)
        self._task = self._loop.create_task(coroutine)
        for request in self._requests:
            request.follow_task(self._task)
        self._task.add_done_callback(lambda _: self.outbox.put(self))

    def _cancel(self) -> None:
        with contextlib.suppress(AttributeError):
            self._task.cancel()

    def _cancel_if_unwanted(self) -> None:
        if all(request.cancellation for request in self._requests):
            self.cancel()


class SyncIterator(Iterator[Any]):
    """An async iterable that plain code can read as well.

    One task reads all of it, as `asyncio.timeout` and task groups in a generator require.
    """

    def __init__(
        self,
        source: AsyncIterable[Any],
        loop: asyncio.AbstractEventLoop,
        requests: Sequence[Request],
    ) -> None:
        self._source: Any = source
        self._loop = loop
        self._requests = requests
        self._wanted = asyncio.Semaphore(0)
        self._task: _TaskHandle | None = None
        self._has_ended = False

    def __aiter__(self) -> Any:
        return aiter(self._source)

    def __anext__(self) -> Any:
        return anext(self._source)

    def aclose(self) -> Any:
        return self._source.aclose()

    def __next__(self) -> Any:
        if asyncio._get_running_loop() is self._loop:
            raise SageserveError("An async hook must read an async generator with `async for`.")
        if self._has_ended:
            raise StopIteration
        if self._task is None:
            outbox: SimpleQueue[Any] = SimpleQueue()
            reading = _read(self._source, outbox, self._wanted)
            self._task = _TaskHandle(reading, self._loop, self._requests, outbox)
        else:
            self._loop.call_soon_threadsafe(self._wanted.release)
        if (item := self._task.outbox.get()) is not self._task:
            return item
        self._has_ended = True
        self._task.result()
        raise StopIteration

    def close(self) -> None:
        if self._task:
            self._task.cancel()
            with contextlib.suppress(SageserveError):
                for _ in self:
                    pass

    def __del__(self) -> None:
        if self._task and not self._has_ended:
            self._task.cancel()


async def _read(source: Any, outbox: "SimpleQueue[Any]", wanted: asyncio.Semaphore) -> None:
    """Pass on each item of the source, and read the next one only when it is wanted."""
    try:
        async for item in source:
            outbox.put(item)
            await wanted.acquire()
    finally:
        if hasattr(source, "aclose"):
            await source.aclose()
