"""Work that must not fail: background tasks, and every callback of the event loop.

After an exception in one of them, nothing says which requests it has lost. So the server stops.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

Spawn = Callable[[Coroutine[Any, Any, None]], "asyncio.Task[None]"]


def report_fatal(error: Exception) -> None:
    """Stop the server, from code whose caller would catch the error and carry on."""
    asyncio.get_running_loop().call_exception_handler({"message": "Fatal", "exception": error})


class Tasks:
    def __init__(self) -> None:
        self.fatal: asyncio.Future[BaseException] = asyncio.Future()
        self._running: set[asyncio.Task[None]] = set()
        asyncio.get_running_loop().set_exception_handler(self._on_loop_error)

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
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
