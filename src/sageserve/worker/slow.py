"""SAGESERVE_SLOW_REQUEST_MS: where a slow request was, and where its time went."""

import gc
import inspect
import math
import sys
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn

from sageserve.handler.failures import is_plumbing
from sageserve.handler.log import log
from sageserve.worker.invocation import Invocation

_MOST_A_MINUTE = 10
_MOST_FRAMES = 20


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
                    call.place = _place_of(call) if self._has_room(now) else ""
            time.sleep(wake - now)

    def on_end(self, call: Invocation) -> None:
        now = time.monotonic()
        if now - call.began < self._limit or call.is_websocket:
            return
        if now - self._minute_began > 60:
            self._minute_began, self._count = now, 0
        self._count += 1
        if self._count <= _MOST_A_MINUTE:
            log.warning("%s", self._describe(call, now - call.began), extra=call.log_fields)

    def _has_room(self, now: float) -> bool:
        return self._count < _MOST_A_MINUTE or now - self._minute_began > 60

    def _describe(self, call: Invocation, seconds: float) -> str:
        times = {hook: call.seconds[step] for step, hook in enumerate(self._steps) if hook}
        times["waiting"] = max(seconds - sum(times.values()), 0)
        parts = ", ".join(f"{name} {1000 * taken:.1f} ms" for name, taken in times.items())
        text = f"Request {call.id} was slow: {1000 * seconds:.1f} ms ({parts})."
        if self._count == _MOST_A_MINUTE:
            text += " This worker logs no more such requests in this minute."
        if call.place:
            text += f" After {1000 * self._limit:.0f} ms it was at:\n{call.place}"
        return text


def _place_of(call: Invocation) -> str:
    # An async hook's thread only waits for the event loop.
    frames = list(_awaited(call.task) if call.task else _called(call.thread))
    # From the user's first frame on. With the default hooks, our own frames may be all there is.
    first = next((n for n, (each, _) in enumerate(frames) if not is_plumbing(each)), 0)
    return "".join(traceback.StackSummary.extract(frames[first:][-_MOST_FRAMES:]).format()).rstrip()


def _called(thread: int) -> Iterator[tuple[FrameType, int]]:
    frame = sys._current_frames().get(thread)
    return reversed(list(traceback.walk_stack(frame) if frame else ()))


def _awaited(task: Any) -> Iterator[tuple[FrameType, int]]:
    waiting = task.get_coro()
    while frame := getattr(waiting, "cr_frame", None) or getattr(waiting, "ag_frame", None):
        yield frame, frame.f_lineno
        waiting = getattr(waiting, "cr_await", None) or getattr(waiting, "ag_await", None)
        if type(waiting).__name__ == "async_generator_asend":  # It does not name its generator.
            waiting = next(filter(inspect.isasyncgen, gc.get_referents(waiting)), None)
