"""SAGESERVE_SLOW_REQUEST_MS: where a slow request was, and where its time went."""

import gc
import inspect
import itertools
import math
import sys
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn

from sageserve.backends.failures import is_plumbing
from sageserve.logs.loggers import log
from sageserve.worker.invocation import Invocation

_MAX_A_MINUTE = 10
_MAX_FRAMES, _OUR_FRAMES = 20, 5


class SlowRequests:
    def __init__(self, limit_ms: int, steps: Sequence[str | None]) -> None:
        """`steps` names the hook behind each of a request's steps."""
        self._limit = limit_ms / 1000
        self._steps = steps
        self._minute_began = -math.inf
        self._count = 0  # Of those in this minute.

    def watch(self, running: Mapping[int, Invocation]) -> NoReturn:
        """Note where each request is at the moment that it becomes slow."""
        while True:
            now = time.monotonic()
            wake = now + self._limit
            for call in list(running.values()):
                if now < (due := call.began + self._limit):
                    wake = min(wake, due)
                elif call.place is None and not call.is_websocket:
                    call.place = _place_of(call, now) if self._has_room(now) else ""
            time.sleep(wake - now)

    def on_end(self, call: Invocation) -> None:
        now = time.monotonic()
        if now - call.began < self._limit or call.is_websocket:
            return
        if now - self._minute_began > 60:
            self._minute_began, self._count = now, 0
        self._count += 1
        if self._count <= _MAX_A_MINUTE:
            log.warning("%s", self._describe(call, now - call.began), extra=call.log_fields)

    def _has_room(self, now: float) -> bool:
        return self._count < _MAX_A_MINUTE or now - self._minute_began > 60

    def _describe(self, call: Invocation, seconds: float) -> str:
        times = {hook: call.seconds[step] for step, hook in enumerate(self._steps) if hook}
        times["waiting"] = max(seconds - sum(times.values()), 0)
        parts = ", ".join(f"{name} {1000 * taken:.1f} ms" for name, taken in times.items())
        text = f"Request {call.id} was slow: {1000 * seconds:.1f} ms ({parts})."
        if self._count == _MAX_A_MINUTE:
            text += " This worker logs no more such requests in this minute."
        return text + (call.place or "")


def _place_of(call: Invocation, now: float) -> str:
    task, stacks = call.task, sys._current_frames()  # The task may end at any moment.
    # An async hook's thread only waits for the event loop.
    frames = _of_task(task, stacks.values()) if task else _below(stacks.get(call.thread))
    # From the user's first frame on. With the default hooks, our own frames may be all there is.
    shown = list(itertools.dropwhile(is_plumbing, frames))[-_MAX_FRAMES:] or frames[-_OUR_FRAMES:]
    stack = traceback.StackSummary.extract((frame, frame.f_lineno or 0) for frame in shown)
    # A call that keeps the GIL keeps this thread waiting, so the moment may be well past the limit.
    heading = f" After {1000 * (now - call.began):.0f} ms it was at:\n"
    return heading + "".join(stack.format()).rstrip() if shown else ""


def _below(frame: FrameType | None) -> list[FrameType]:
    """A thread's stack down to this frame, without the `-c` line that has started Python."""
    frames = [each for each, _ in traceback.walk_stack(frame)][::-1] if frame else []
    return list(itertools.dropwhile(lambda each: not is_plumbing(each), frames))


def _of_task(task: Any, running: Iterable[FrameType]) -> list[FrameType]:
    frames = list(_awaited(task.get_coro()))
    for stack in map(_below, running):
        if frames and frames[0] in stack:  # It awaits nothing, and so holds up the whole loop.
            return stack[stack.index(frames[0]) :]
    return frames


def _awaited(waiting: Any) -> Iterator[FrameType]:
    while frame := getattr(waiting, "cr_frame", None) or getattr(waiting, "ag_frame", None):
        yield frame
        waiting = getattr(waiting, "cr_await", None) or getattr(waiting, "ag_await", None)
        if type(waiting).__name__ == "async_generator_asend":  # It does not name its generator.
            waiting = next(filter(inspect.isasyncgen, gc.get_referents(waiting)), None)
