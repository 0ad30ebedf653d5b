"""The costliest text that the default limit lets in: 25 MB of rows with two digits each."""

import io
import time
from collections import defaultdict
from functools import partial
from statistics import median

import numpy as np

from benchmarks import client, contenders, markdown, turns
from benchmarks.plan import JSON, MODELS, NPY, OURS, Failed, Workload
from benchmarks.server import Server

_SIZE = 25 * 10**6
# The content type, what comes before the rows, a row, and what comes after them.
FORMS = {
    "CSV": ("text/csv", b"", b"1,2\n", b""),
    "CSV, quoted": ("text/csv", b"", b'"1","2"\n', b""),
    "CSV, quoted, with a header": ("text/csv", b'"a","b"\n', b'"1","2"\n', b""),
    "JSON": (JSON, b"[", b"[1,2],", b"[1,2]]"),
    "JSON Lines": ("application/jsonlines", b"", b"[1,2]\n", b""),
}


def measurements(plan):
    yield "short-rows", OURS, "narrow", partial(_measure, plan)


def _measure(plan):
    command, settings = contenders.single_model(OURS, Workload("narrow"))
    figures = defaultdict(list)
    with Server(OURS, command, settings | {"TS_MAX_RESPONSE_SIZE": 4 * _SIZE}) as server:
        server.wait_for(client.Caller(MODELS / "narrow").ask)
        answer = np.load(io.BytesIO(client.call("POST", "/invocations", "[[1,2]]", accept=NPY)))
        for order in turns.alternating(list(FORMS), plan.repeats):
            for form in order:
                content_type, head, row, tail = FORMS[form]
                body = head + row * (rows := _SIZE // len(row)) + tail
                began = time.perf_counter()
                reply = client.call("POST", "/invocations", body, content_type, NPY)
                figures[form].append(time.perf_counter() - began)
                got = np.load(io.BytesIO(reply))
                if len(got) != rows + bool(tail) or not np.allclose(got, answer):
                    raise Failed(f"The rows of {form} were not answered as one alone is.")
    return figures


def tables(results):
    rows = []
    for figures in results.values():
        for form, times in figures.items():
            plain = figures[form.partition(",")[0].partition(" ")[0]]
            ratio = median(a / b for a, b in zip(times, plain, strict=True))
            rows.append([form, markdown.spread(times), f"{ratio:.1f}"])
    yield markdown.table("25 MB of short rows", ["Form", "Seconds", "Over the plain form"], rows)
