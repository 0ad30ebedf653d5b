"""Finds llama-server's best set-ups in float32, and keeps them for the `chat` suite."""

import contextlib
import itertools
from dataclasses import replace
from functools import partial

from benchmarks import llama, markdown
from benchmarks.chat_server import ChatServer
from benchmarks.plan import CHAT_CALLERS, LLAMA_FLOAT32, PORT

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
CASES = {
    "chat-crowd": (CHAT_CALLERS, ChatServer.time_crowd, _CROWD),
    "chat-lone": (1, ChatServer.time_lone, _LONE),
}


def measurements(plan):
    for name, case in CASES.items():
        yield name, LLAMA_FLOAT32, "chat", partial(_tune, *case)


def _tune(callers, turn, changes):
    best, rates = llama.Setup(slots=callers), {}
    for change in [{}, *changes]:
        if (setup := replace(best, **change)) not in rates:
            rates[setup] = _rate(setup, callers, turn)
            if rates[setup] > _MIN_GAIN * rates[best]:
                best = setup
    llama.keep(callers, best)
    return {
        "setup": list(map(str, rates)),
        "rate": list(rates.values()),
        "kept": [setup == best for setup in rates],
    }


def _rate(setup, callers, turn):
    with contextlib.ExitStack() as stack:
        server = ChatServer(stack, LLAMA_FLOAT32, setup.workload, itertools.count(PORT))
        server.warm_up(callers)
        return turn(server)["rate"]


def tables(results):
    rows = [
        [CASES[name][0], setup, markdown.number(rate), "yes" if kept else ""]
        for (name, _), figures in results.items()
        for setup, rate, kept in zip(*map(figures.get, ("setup", "rate", "kept")), strict=True)
    ]
    heads = ["Callers", "Set-up", "New tokens a second", "Kept"]
    yield markdown.table("llama-server in float32: the set-ups tried", heads, rows)
