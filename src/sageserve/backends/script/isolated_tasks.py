"""Keeping apart the tasks of one event loop, and the threads that they hand work to."""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch

from sageserve.backends.thread_state import Modes, ThreadState

_MAX_THREADS = 1024  # The default of `asyncio.to_thread` would cap the concurrency.

# The unfinished work that the present hook has handed to threads. Its tasks share the set.
thread_work: ContextVar[set["Future[Any]"]] = ContextVar("thread_work")


def new_loop() -> asyncio.AbstractEventLoop:
    """Make an event loop on which each task has its own torch modes."""

    def create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> Any:
        steps = _WithOwnModes(coroutine) if asyncio.iscoroutine(coroutine) else coroutine
        return asyncio.Task(steps, loop=loop, **options)

    loop = asyncio.new_event_loop()
    loop.set_task_factory(create_task)
    return loop


class _WithOwnModes(Coroutine[Any, Any, Any]):
    """A coroutine that takes torch's modes along when it waits.

    The modes belong to the thread. Otherwise an `await` inside `torch.autocast` would change the
    answers of other requests, and for good if two tasks left their modes in the wrong order.
    """

    def __init__(self, coroutine: Any) -> None:
        self._coroutine = coroutine
        self._modes = Modes()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._coroutine, name)  # Tracebacks ask for its name and frame.

    def __await__(self) -> Any:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._modes.run(self._step, self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._modes.run(self._step, self._coroutine.throw, *error)

    def close(self) -> None:
        self._modes.run(self._step, self._coroutine.close)

    def _step(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return resume(*arguments)
        finally:
            self._modes = Modes()
            torch.clear_autocast_cache()  # The cache ignores the dtype, which differs by task.


class HookThreads(ThreadPoolExecutor):
    """The loop's default executor, whose threads take on the state that the load has left."""

    def __init__(self, state: ThreadState) -> None:
        super().__init__(_MAX_THREADS)
        self._state = state

    def submit(self, function: Any, /, *arguments: Any, **options: Any) -> "Future[Any]":
        future = super().submit(self._state.run, partial(function, *arguments, **options))
        if (work := thread_work.get(None)) is not None:
            work.add(future)
            future.add_done_callback(work.discard)
        return future
