"""Notice a `forward` that uses the clock, a file or Python's random numbers.

An export runs the Python code once, so the artifact would keep what that run happened to read. The
samples need not show this, since they are all answered within minutes.
"""

import contextlib
import datetime
import os
import random
import sys
import time
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Any

# Clocks that only measure durations, such as `time.perf_counter`, are left out.
_CLOCKS = (
    time.time, time.time_ns, time.localtime, time.gmtime, time.strftime, time.ctime,
    datetime.datetime.now, datetime.datetime.utcnow, datetime.datetime.today, datetime.date.today,
)  # fmt: skip
_EFFECTS: dict[object, str] = {
    **dict.fromkeys(_CLOCKS, "reads the clock"),
    **dict.fromkeys((open, os.open), "opens a file"),
    **dict.fromkeys((random.random, random.getrandbits), "draws one of Python's random numbers"),
}
# What these packages read has no bearing on an answer.
_HARMLESS = ("logging.", "warnings.", "importlib.", "torch._dynamo.", "torch._inductor.")


@contextlib.contextmanager
def noting_side_effects() -> Iterator[list[str]]:
    """Yield a list that gets each such use in the block, in words such as "opens a file"."""
    effects: list[str] = []
    earlier = sys.getprofile()

    def on_event(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function in _EFFECTS:
            callers = (each.f_globals.get("__name__") for each, _ in traceback.walk_stack(frame))
            if not any(f"{name}.".startswith(_HARMLESS) for name in callers):
                effects.append(_EFFECTS[function])

    sys.setprofile(on_event)
    try:
        yield effects
    finally:
        sys.setprofile(earlier)
