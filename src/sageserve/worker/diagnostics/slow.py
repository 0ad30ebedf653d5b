"""SAGESERVE_SLOW_REQUEST_MS: where a slow request was, and where its time went."""

import gc
import inspect
import itertools
import sys
import time
import traceback
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn

from sageserve.backends.failures import is_internal_frame
from sageserve.logs.loggers import Throttle, log
from sageserve.worker.invocation import Invocation

_MAX_LINES_A_MINUTE = 10
_MAX_USER_FRAMES = 20
_MAX_OWN_FRAMES = 5


class SlowRequests:
    """Logs each slow request when it ends, with its time in each hook and a stack trace."""

    def __init__(self, limit_ms: int, steps: Sequence[str | None]) -> None:
        """`steps` names the hook behind each of a request's steps."""
        self._limit = limit_ms / 1000
        self._steps = steps
        self._throttle = Throttle(60, lines=_MAX_LINES_A_MINUTE)
        # The keys are weak because a request may end while its trace is being taken.
        self._traces = weakref.WeakKeyDictionary[Invocation, str]()

    def watch(self, running: Mapping[int, Invocation]) -> NoReturn:
        """Take each request's stack trace when it becomes slow. This needs its own thread."""
        while True:
            time.sleep(self._take_due_traces(running))

    def on_end(self, request: Invocation) -> None:
        """Log a finished request if it was slow."""
        seconds = time.monotonic() - request.began
        if seconds >= self._limit and not request.is_websocket and self._throttle.allow():
            log.warning("%s", self._describe(request, seconds), extra=request.log_fields)

    def _take_due_traces(self, running: Mapping[int, Invocation]) -> float:
        """Trace the requests that have become slow, and return the seconds until the next may."""
        now = time.monotonic()
        wait = self._limit
        for request in list(running.values()):
            if now < (due := request.began + self._limit):
                wait = min(wait, due - now)
            elif request not in self._traces and not request.is_websocket:
                trace = "" if self._throttle.is_exhausted() else _trace(request, now)
                self._traces[request] = trace
        return wait

    def _describe(self, request: Invocation, seconds: float) -> str:
        times = {hook: request.seconds[step] for step, hook in enumerate(self._steps) if hook}
        times["waiting"] = max(seconds - sum(times.values()), 0)
        parts = ", ".join(f"{name} {1000 * taken:.1f} ms" for name, taken in times.items())
        text = f"Request {request.id} was slow: {1000 * seconds:.1f} ms ({parts})."
        if self._throttle.is_exhausted():
            text += " This worker logs no more such requests in this minute."
        return text + self._traces.get(request, "")


def _trace(request: Invocation, now: float) -> str:
    """Format where a request is now, starting at the first frame of the user's code."""
    task, thread = request.task, request.thread  # The task may end at any moment.
    stacks = sys._current_frames()
    # An async hook's thread only waits for the event loop, so the task's stack is shown instead.
    frames = _task_stack(task, stacks.values()) if task else _thread_stack(stacks.get(thread))
    shown = list(itertools.dropwhile(is_internal_frame, frames))[-_MAX_USER_FRAMES:]
    shown = shown or frames[-_MAX_OWN_FRAMES:]  # The default hooks have only our own frames.
    stack = traceback.StackSummary.extract((frame, frame.f_lineno or 0) for frame in shown)
    # A call that holds the GIL delays this thread, so the moment may be well past the limit.
    heading = f" After {1000 * (now - request.began):.0f} ms it was at:\n"
    return heading + "".join(stack.format()).rstrip() if shown else ""


def _thread_stack(frame: FrameType | None) -> list[FrameType]:
    """List a thread's frames down to this one, without the `-c` line that started Python."""
    frames = [each for each, _ in traceback.walk_stack(frame)][::-1] if frame else []
    return list(itertools.dropwhile(lambda each: not is_internal_frame(each), frames))


def _task_stack(task: Any, running: Iterable[FrameType]) -> list[FrameType]:
    """List an asyncio task's frames, given the current frame of every thread."""
    frames = list(_awaited(task.get_coro()))
    for stack in map(_thread_stack, running):
        if frames and frames[0] in stack:  # The task is running, and blocks the event loop.
            return stack[stack.index(frames[0]) :]
    return frames


def _awaited(waiting: Any) -> Iterator[FrameType]:
    """Yield the frames of a coroutine and of everything that it awaits, outermost first."""
    while frame := getattr(waiting, "cr_frame", None) or getattr(waiting, "ag_frame", None):
        yield frame
        waiting = getattr(waiting, "cr_await", None) or getattr(waiting, "ag_await", None)
        if type(waiting).__name__ == "async_generator_asend":  # No attribute has its generator.
            waiting = next(filter(inspect.isasyncgen, gc.get_referents(waiting)), None)
