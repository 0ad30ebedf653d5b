"""What a model costs on a multi-model endpoint, and whether many loads wear the server out."""

import contextlib
import json
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from urllib.parse import quote

from benchmarks import contenders, markdown, turns
from benchmarks.client import Caller, call
from benchmarks.plan import BASELINE, DIRECT, JSON, MODELS, NPY, OURS, Failed
from benchmarks.server import Server

CONTENDERS = [OURS, DIRECT, BASELINE]
STORE = MODELS / "store" / "models"
CROWD = 200
RESNETS = 3
CYCLES = 500
HOLDINGS = {
    "pss_mb": "PSS, MB",
    "processes": "Processes",
    "descriptors": "Descriptors",
    "temp_files": "Temp files",
}
_TINIES = 5
_WARM_UP_CYCLES = 20
_TRAFFIC_PAUSE = 0.01


def measurements(plan):
    names = [name for name in CONTENDERS if not plan.only or name in plan.only]
    yield "loads", "+".join(names), "store", partial(_loads_in_turns, names, plan)
    yield "crowd", OURS, "store", _crowd
    yield "churn", OURS, "store", _churn


@contextlib.contextmanager
def _endpoint(contender):
    with Server(contender, *contenders.multi_model(contender)) as server:
        server.wait_for(partial(call, "GET", "/ping"))
        yield server


def _caller(name):
    content_type = NPY if name.startswith("resnet") else JSON
    return Caller(STORE / name, content_type, f"/models/{name}/invoke")


def _load(name):
    """Seconds from asking for a load until the model's first right answer."""
    caller, began = _caller(name), time.perf_counter()
    call("POST", "/models", json.dumps({"model_name": name, "url": str(STORE / name / "model")}))
    caller.ask()
    return time.perf_counter() - began


def _loads_in_turns(names, plan):
    figures = defaultdict(list)
    for order in turns.alternating(names, plan.repeats):
        for name in order:
            for figure, value in _loads(name).items():
                figures[f"{figure} {name}"].append(value)
    return figures


def _loads(contender):
    with _endpoint(contender) as server:
        _load("tiny-0")  # The first model also pays for what all of them share.
        before = server.pss_mb()
        tiny = [_load(f"tiny-{number + 1}") for number in range(_TINIES)]
        further = (server.pss_mb() - before) / _TINIES
        resnet = [_load(f"resnet-{number}") for number in range(RESNETS)]
    return {"tiny_s": median(tiny), "resnet_s": median(resnet), "further_mb": further}


def _crowd():
    names = [f"tiny-{number}" for number in range(CROWD)]
    with _endpoint(OURS) as server:
        times = [_load(name) for name in names]
        pages = list(_pages())
        if sorted(model["modelName"] for page in pages for model in page) != sorted(names):
            raise Failed("The pages do not list each loaded model once.")
        for name in names:
            _caller(name).ask(1)
        # Five loads stand for each of the two, since a single one is noisy.
        figures = {"early_s": times[5:10], "late_s": times[-5:]}
        return figures | {"pages": [len(pages)], "pss_mb": [server.pss_mb()]}


def _pages():
    query = ""
    for _ in range(CROWD):
        page = json.loads(call("GET", f"/models{query}"))
        yield page["models"]
        if "nextPageToken" not in page:
            return
        query = f"?next_page_token={quote(page['nextPageToken'])}"


def _churn():
    outcomes = []  # None for each success. Failures are a result here, so they end nothing.

    def attempt(action, *args):
        try:
            action(*args)
            outcomes.append(None)
        except Failed as error:
            outcomes.append(str(error))

    def cycle(name):
        try:
            _load(name)
        finally:
            call("DELETE", f"/models/{name}")

    def traffic(stop):
        caller = _caller("tiny-0")
        while not stop.wait(_TRAFFIC_PAUSE):
            attempt(caller.ask, len(outcomes))

    def churn(server, cycles):
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            steady = pool.submit(traffic, stop)
            try:
                for number in range(cycles):
                    attempt(cycle, f"tiny-{1 + number % (CROWD - 1)}")
            finally:
                stop.set()
            steady.result()
        time.sleep(1)  # Lets closed connections go.
        return server.holdings()

    with _endpoint(OURS) as server:
        _load("tiny-0")
        before = churn(server, _WARM_UP_CYCLES)
        after = churn(server, CYCLES)
    failures = list(filter(None, outcomes))
    return {name: [before[name], after[name]] for name in HOLDINGS} | {
        "steady_requests": [len(outcomes) - _WARM_UP_CYCLES - CYCLES],
        "failures": [len(failures)],
        "first_failures": failures[:5],
    }


def tables(results):
    def row(figures, *names):
        return [markdown.spread(figures[name]) for name in names]

    yield markdown.table(
        "Multi-model: load to first answer",
        ["Server", "tiny, s", "resnet, s", "PSS for each further tiny, MB"],
        [
            [name, *row(figures, f"tiny_s {name}", f"resnet_s {name}", f"further_mb {name}")]
            for (workload, names), figures in results.items()
            for name in names.split("+")
            if workload == "loads"
        ],
    )
    if crowd := results.get(("crowd", OURS)):
        yield markdown.table(
            f"Multi-model: {CROWD} models at once, all listed and answering rightly",
            ["Loads 6-10, s", f"Loads {CROWD - 4}-{CROWD}, s", "Pages", "PSS, MB"],
            [row(crowd, "early_s", "late_s", "pages", "pss_mb")],
        )
    if churn := results.get(("churn", OURS)):
        steady, failures = row(churn, "steady_requests", "failures")
        yield markdown.table(
            f"Multi-model: {CYCLES} cycles beside {steady} steady requests, {failures} failed",
            ["", "Before", "After"],
            [[label, *map(markdown.number, churn[name])] for name, label in HOLDINGS.items()],
        )
