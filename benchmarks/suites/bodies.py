"""Whether time and memory grow in step with a request's body."""

import io
import json
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from statistics import median

import numpy as np

from benchmarks import client, contenders, markdown
from benchmarks.plan import JSON, MODELS, NPY, OURS, Failed, Workload
from benchmarks.server import Server

MEGABYTES = (2, 20, 200)
TYPES = {"npy": NPY, "json": JSON, "csv": "text/csv"}


def measurements(plan):
    for name in TYPES:
        yield name, OURS, "tiny", partial(_measure, name, "tiny", plan)
    # On so many rows, tiny's hidden layer alone takes four times the body.
    yield "npy-linear", OURS, "linear", partial(_measure, "npy", "linear", plan)


def _body(name, row, size):
    """The same row again and again, up to about `size` bytes; and the number of rows."""
    if name == "npy":
        file, rows = io.BytesIO(), size // (4 * len(row))
        np.save(file, np.tile(np.float32(row), (rows, 1)))
        return file.getvalue(), rows
    line = json.dumps(row).encode()
    rows = size // len(line)
    if name == "csv":
        return b"\n".join([line[1:-1]] * rows), rows
    return b"[%s]" % b",".join([line] * rows), rows


def _measure(name, model, plan):
    folder = MODELS / model
    (row,) = json.loads((folder / "requests" / "0").read_text())
    (answer,) = json.loads((folder / "answers.json").read_text())[0]
    command, settings = contenders.single_model(OURS, Workload(model))
    settings |= {"SAGEMAKER_MAX_PAYLOAD_IN_MB": 0}
    figures = {"seconds": [], "peak_mb": []}
    with Server(OURS, command, settings) as server, ThreadPoolExecutor(1) as pool:
        server.wait_for(client.Caller(folder).ask)
        idle = server.pss_mb()
        for megabytes in MEGABYTES:
            body, rows = _body(name, row, megabytes * 10**6)
            send = partial(client.call, "POST", "/invocations", body, TYPES[name], NPY)

            # Memory is watched in a run of its own, since watching takes a core.
            running, peak = pool.submit(send), idle
            while wait([running], timeout=0.005).not_done:
                peak = max(peak, server.pss_mb() + server.memory_files_mb())
            got = np.load(io.BytesIO(running.result()))
            if len(got) != rows or not np.allclose(got, answer, rtol=1e-4, atol=1e-5):
                raise Failed(f"A {name} body of {megabytes} MB was not answered as torch does.")
            figures["peak_mb"].append(peak - idle)
            figures["seconds"].append([_timed(send) for _ in range(plan.repeats)])
    return figures


def _timed(send):
    began = time.perf_counter()
    send()
    return time.perf_counter() - began


def tables(results):
    rows = []
    for (name, _), figures in results.items():
        before = None
        for size, runs, peak in zip(MEGABYTES, figures["seconds"], figures["peak_mb"], strict=True):
            growth = f"{median(runs) / before:.1f}" if before else markdown.MISSING
            rows.append([name, size, markdown.spread(runs), growth, markdown.number(peak)])
            before = median(runs)
    heads = ["Type", "Body, MB", "Seconds", "Times the row above", "Peak extra memory, MB"]
    yield markdown.table("Large bodies", heads, rows)
