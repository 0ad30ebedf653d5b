"""Background tasks and threads of the event loop.

An exception in a task or a callback stops the server, since nothing says which requests it lost.
"""

import _thread
import asyncio
import concurrent.futures
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")
Spawn = Callable[[Coroutine[Any, Any, Any]], "asyncio.Task[None]"]  # As `Tasks.spawn`.


def report_fatal(error: Exception) -> None:
    """Stop the server, from code whose caller would catch the error and carry on."""
    asyncio.get_running_loop().call_exception_handler({"message": "Fatal", "exception": error})


class Tasks:
    """Keeps tasks alive, and puts the first exception of any task or callback in `fatal`."""

    def __init__(self) -> None:
        self.fatal: asyncio.Future[BaseException] = asyncio.Future()
        self._running: set[asyncio.Task[None]] = set()
        asyncio.get_running_loop().set_exception_handler(self._on_loop_error)

    def spawn(self, work: Coroutine[Any, Any, Any]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._on_done)
        return task

    def _on_done(self, task: "asyncio.Task[None]") -> None:
        self._running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _on_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        # The loop also reports abandoned futures, whose results nobody was waiting for.
        if "exception" in context and "future" not in context:
            self._fail(context["exception"])
        else:
            loop.default_exception_handler(context)

    def _fail(self, error: BaseException) -> None:
        if not self.fatal.done():
            self.fatal.set_result(error)


async def in_thread(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Run a function in a thread. Unlike with `asyncio.to_thread`, no exit waits for it."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function(*args, **kwargs))
            except BaseException as error:
                result.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError:  # No thread can start at the limit of processes, but unloads must work.
        run()
    return await asyncio.wrap_future(result)


async def in_thread_shielded(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Run a function in a thread, and wait for it even if cancelled, so no clean-up races it."""
    task = asyncio.ensure_future(in_thread(function, *args, **kwargs))
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


def check_room_for_threads(count: int) -> None:
    """Raise RuntimeError unless `count` more threads can run. Limits on processes count them."""
    done = threading.Event()
    try:
        for _ in range(count):
            _thread.start_new_thread(done.wait, ())  # `Thread.start` would wait for each to run.
    finally:
        done.set()
