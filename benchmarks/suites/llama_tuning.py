"""Finds llama-server's best set-ups in float32, and keeps them for the `chat` suite."""

import contextlib
import itertools
from dataclasses import replace
from functools import partial

from benchmarks import environments, llama
from benchmarks.chat_server import ChatServer
from benchmarks.plan import CHAT_CALLERS, LLAMA, NATIVE_LLAMA, PORT, Step

_MIN_GAIN = 1.02  # A smaller one is noise.
_CACHE = [
    {"flash_attention": "on"},
    {"cache_type": "f16"},
    {"cache_type": "f16", "flash_attention": "on"},  # These two are llama-server's defaults.
]
# Each change is tried on the best set-up so far.
_CROWD = [
    {"unified_cache": True},
    *_CACHE,
    {"micro_batch": 128},
    {"micro_batch": 1024},
    {"processes": 2},
    {"slots": CHAT_CALLERS // 2},
]
_LONE = [*_CACHE, {"threads": 1}, {"micro_batch": 16}]  # Under 32 rows, a prompt skips BLAS.
_CHANGES = {"crowd": (CHAT_CALLERS, _CROWD), "lone": (1, _LONE)}


def steps(plan):
    for contender in filter(environments.is_available, (LLAMA, NATIVE_LLAMA)):
        for name, case in _CHANGES.items():
            yield Step(f"{contender}-{name}", [contender], "chat", partial(_tune, contender, *case))


def _tune(contender, callers, changes):
    best, rates = llama.Setup(slots=callers), {}
    for change in [{}, *changes]:
        if (setup := replace(best, **change)) not in rates:
            rates[setup] = _rate(contender, setup, callers)
            if rates[setup] > _MIN_GAIN * rates[best]:
                best = setup
    llama.keep(contender, callers, best)
    return {"setup": list(map(str, rates)), "rate": list(rates.values())}


def _rate(contender, setup, callers):
    with contextlib.ExitStack() as stack:
        server = ChatServer(stack, contender, setup.workload, itertools.count(PORT))
        server.warm_up(callers)
        return server.time_turn(callers)["rate"]


def tables(results):
    """There are none: `chat` prints the set-ups that were kept, and the results hold the rest."""
    return ()
