"""SmolLM2 with no settings, beside llama-server, `generate` and another commit. All take turns."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from benchmarks import contenders, llama, markdown, turns
from benchmarks.chat_server import ChatServer
from benchmarks.plan import (
    CHAT_CALLERS,
    EARLIER,
    GENERATE,
    LLAMA,
    LLAMA_FLOAT16,
    LLAMA_FLOAT32,
    LONG_PROMPT_TOKENS,
    NO_SETTINGS,
    OURS,
    PORT,
    Workload,
)

TWO_WORKERS = "sageserve-2-workers"
TRUE_FLOAT32 = "sageserve-float32"
SMALL_BATCHES = "llama-float32-small-batches"
LABELS = {
    OURS: "sageserve",
    TWO_WORKERS: "sageserve, 2 workers",
    TRUE_FLOAT32: "sageserve, weights that need float32",
    EARLIER: "Earlier commit, float32",
    LLAMA_FLOAT32: "llama-server, float32",
    SMALL_BATCHES: "llama-server, float32, batches of 64",
    LLAMA_FLOAT16: "llama-server, float16",
    GENERATE: "`generate`, float32",
}
_WORKLOADS = {
    OURS: Workload("chat", **NO_SETTINGS),
    TWO_WORKERS: Workload("chat", workers=2, batch_size=None),
    TRUE_FLOAT32: Workload("chat/float32", **NO_SETTINGS),
    EARLIER: Workload("chat/float32", **NO_SETTINGS),
    GENERATE: Workload("chat", workers=1),
}
_OURS = [OURS, TWO_WORKERS, TRUE_FLOAT32]
_RIVALS = [EARLIER, LLAMA_FLOAT32, LLAMA_FLOAT16]
LONG_PROMPT = "chat-long-prompt"


@dataclass(frozen=True)
class Case:
    callers: int
    turn: Callable
    contenders: list


CASES = {
    "chat-crowd": Case(CHAT_CALLERS, ChatServer.time_crowd, [*_OURS, *_RIVALS]),
    "chat-lone": Case(1, ChatServer.time_lone, [*_OURS, *_RIVALS, GENERATE]),
    LONG_PROMPT: Case(1, ChatServer.time_long_prompt, [OURS, LLAMA_FLOAT32, SMALL_BATCHES]),
}


def measurements(plan):
    for name, case in CASES.items():
        entrants = [
            contender
            for contender in case.contenders
            if plan.includes(name, contender) and (plan.commit or contender != EARLIER)
        ]
        yield name, "+".join(entrants), "chat", partial(_measure, name, entrants, plan)


def _llama_setup(name, contender):
    """The set-up, and whether it comes from a tuning."""
    callers = CHAT_CALLERS if name == LONG_PROMPT else CASES[name].callers
    setup = llama.best(callers)
    if name == LONG_PROMPT:
        setup = replace(setup, processes=1, slots=2, slot_tokens=1024)
    if contender == SMALL_BATCHES:  # A stream waits for a whole batch, so these shorten its gaps.
        setup = replace(setup, batch=64, micro_batch=64)
    return setup, llama.is_tuned(callers)


def _measure(name, entrants, plan):
    case, figures, ports, servers = CASES[name], defaultdict(list), itertools.count(PORT), {}
    with contextlib.ExitStack() as stack:
        for contender in entrants:
            if contenders.environment_of(contender) == LLAMA:
                setup, is_tuned = _llama_setup(name, contender)
                note = "" if is_tuned else " (not tuned)"
                figures[f"setup {contender}"].append(f"{setup}{note}")
                workload = setup.workload
            else:
                workload = _WORKLOADS[contender]
            servers[contender] = ChatServer(stack, contender, workload, ports)
        for server in servers.values():
            server.warm_up(case.callers)
        for number, order in enumerate(turns.alternating(entrants, plan.repeats)):
            for contender in order:
                for figure, value in case.turn(servers[contender], number).items():
                    figures[f"{figure} {contender} {case.callers}"].append(value)
    return figures


def tables(results):
    results = {name: (names.split("+"), figures) for (name, names), figures in results.items()}
    heads = ["Callers", "Against", *(LABELS[contender] for contender in _OURS)]
    rows = [row for name in results if name != LONG_PROMPT for row in _ratios(name, *results[name])]
    yield markdown.table("Chat: new tokens a second, over each rival", heads, rows)

    columns = {"rate": "New tokens a second", "first_ms": "Median first token, ms"}
    for name, title in {"chat-crowd": f"{CHAT_CALLERS} callers", "chat-lone": "one caller"}.items():
        yield _each_server(f"Chat with {title}", name, columns, results)
    columns = {
        "gap_share": "Longest gap, over the prompt alone",
        "longest_gap_ms": "Longest gap, ms",
        "usual_gap_ms": "Gap before it, ms",
        "alone_ms": "The prompt alone, ms",
        "beside_ms": "Beside the stream, ms",
    }
    title = f"A stream while a prompt of {LONG_PROMPT_TOKENS:,} tokens arrives"
    yield _each_server(title, LONG_PROMPT, columns, results)

    rows = [
        [name, LABELS[contender], setup]
        for name, (entrants, figures) in results.items()
        for contender in entrants
        for setup in figures.get(f"setup {contender}", ())
    ]
    yield markdown.table("Chat: llama-server's set-ups", ["Workload", "Server", "Set-up"], rows)


def _ratios(name, entrants, figures):
    callers = CASES[name].callers
    for rival in entrants if set(entrants) & set(_OURS) else ():
        if rival not in _OURS:
            ratios = [
                f"{turns.ratio(figures, 'rate', callers, ours, rival):.2f}\N{MULTIPLICATION SIGN}"
                if ours in entrants
                else markdown.MISSING
                for ours in _OURS
            ]
            yield [callers, LABELS[rival], *ratios]


def _each_server(title, name, columns, results):
    rows, (entrants, figures) = [], results.get(name, ((), {}))
    for contender in entrants:
        *measured, agreeing, texts = (
            figures.get(f"{figure} {contender} {CASES[name].callers}")
            for figure in (*columns, "agreeing", "texts")
        )
        agreement = f"{sum(agreeing)} of {sum(texts)}"
        rows.append([LABELS[contender], *map(markdown.spread, measured), agreement])
    return markdown.table(title, ["Server", *columns.values(), "Texts as `generate`'s"], rows)
