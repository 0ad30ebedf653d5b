"""Many requests in one worker: a hook that waits 100 ms, and token streams."""

import http.client
import json
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from statistics import median

from benchmarks import client, contenders, markdown, turns
from benchmarks.plan import DIRECT, JSON, OURS, PORT, Failed, Workload
from benchmarks.server import Server

CROWDS = (64, 256)
STREAMS = 4
PEER = "LitServe, async"
_EVERYONE = f"{OURS}+litserve"
_PROMPT = json.dumps({"prompt": "The river runs through the old town, and", "max_new_tokens": 40})


def _entrants(callers):
    workload = partial(Workload, workers=1, concurrency=callers)
    return {
        "Async hook": (DIRECT, workload("waiting/async")),
        "Plain hook": (DIRECT, workload("waiting/plain")),
        PEER: ("litserve-async", workload("waiting/async")),
    }


def measurements(plan):
    for callers in CROWDS:
        measure = partial(turns.measure, _entrants(callers), [callers], plan)
        yield f"waiting-{callers}", _EVERYONE, "waiting", measure
    yield "streams", DIRECT, "streaming", partial(_measure_streams, plan)


def _stream(port):
    """Seconds to the first token and to the last, and the text."""
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        began = time.perf_counter()
        connection.request("POST", "/invocations", _PROMPT, {"Content-Type": JSON})
        response = connection.getresponse()
        text, first = response.readline(), time.perf_counter() - began
        text += response.read()
        return first, time.perf_counter() - began, text


def _measure_streams(plan):
    figures, ports = defaultdict(list), {1: PORT, STREAMS: PORT + 1}
    with ExitStack() as stack, ThreadPoolExecutor(STREAMS) as callers:
        for concurrency, port in ports.items():
            workload = Workload("streaming", workers=1, concurrency=concurrency)
            start = contenders.single_model(DIRECT, workload, port)
            server = stack.enter_context(Server(DIRECT, *start))
            server.wait_for(partial(client.call, "POST", "/invocations", _PROMPT, port=port))
            list(callers.map(_stream, [port] * STREAMS))
        expected = client.call("POST", "/invocations", _PROMPT)
        for _ in range(plan.repeats * 2):
            for concurrency, port in ports.items():
                for count in (1, STREAMS):
                    firsts, lasts, texts = zip(*callers.map(_stream, [port] * count), strict=True)
                    if set(texts) != {expected}:
                        raise Failed(f"A stream differs from the lone one: {set(texts)}")
                    figures[f"first_ms {concurrency} {count}"].append(1000 * max(firsts))
                    figures[f"last_ms {concurrency} {count}"].append(1000 * max(lasts))
    return figures


def tables(results):
    rows = []
    for callers in CROWDS:
        figures = results.get((f"waiting-{callers}", _EVERYONE))
        for label in _entrants(callers) if figures else ():
            rate = markdown.spread(figures[f"rate {label} {callers}"])
            ratio = turns.ratio(figures, "rate", callers, label, PEER)
            p50 = markdown.number(median(figures[f"p50_ms {label} {callers}"]))
            rows.append([str(callers), label, rate, f"{ratio:.2f}", p50])
    heads = ["Callers, and concurrency", "Server", "Requests a second", "Over LitServe", "p50, ms"]
    yield markdown.table("A hook that waits 100 ms, in one worker", heads, rows)

    rows, figures = [], results.get(("streams", DIRECT))
    for concurrency in (1, STREAMS) if figures else ():
        lone, first = (figures[f"first_ms {concurrency} {count}"] for count in (1, STREAMS))
        ratio = median(a / b for a, b in zip(first, lone, strict=True))
        last = figures[f"last_ms {concurrency} {STREAMS}"]
        spreads = [markdown.spread(each) for each in (lone, first)]
        rows.append([str(concurrency), *spreads, f"{ratio:.1f}", markdown.spread(last)])
    heads = ["Concurrency", "A lone stream starts, ms", "All four have started, ms", "Ratio"]
    yield markdown.table("Four token streams in one worker", [*heads, "All have ended, ms"], rows)
