"""Slow work beside the event loop."""

import _thread
import asyncio
import concurrent.futures
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


async def in_thread(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Like `asyncio.to_thread`, but a stop never has to wait for the thread."""
    result: concurrent.futures.Future[T] = concurrent.futures.Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(function(*args, **kwargs))
            except BaseException as error:
                result.set_exception(error)

    try:
        threading.Thread(target=run, daemon=True).start()
    except RuntimeError:  # At the limit of processes, an unload is the way out and has to work.
        run()
    return await asyncio.wrap_future(result)


async def to_the_end(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Work on files in a thread. If cancelled, wait for it, lest it undo the cleaning up."""
    task = asyncio.ensure_future(in_thread(function, *args, **kwargs))
    try:
        return await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


def check_room_for_threads(count: int) -> None:
    """Raises RuntimeError unless so many can run. Limits on processes count threads too."""
    done = threading.Event()
    try:
        for _ in range(count):
            _thread.start_new_thread(done.wait, ())  # `Thread.start` would wait for each to run.
    finally:
        done.set()
