"""Where a request's time goes: `sageserve_hook_seconds`, `add_time` and the slow-request log.

A hook's sleep is a lower bound of its time. No test here has an upper bound that load could break.
"""

import re
import time
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.models import PUPPET, write_model
from support.server import answer, together, until

VARIABLES = {"SAGESERVE_SLOW_REQUEST_MS": 100}
SLEEPY = """
import time
def model_fn(folder): time.sleep(0.04)
def input_fn(body, content_type): time.sleep(0.01); return float(body)
def predict_fn(seconds, model): time.sleep(seconds); return seconds
def output_fn(prediction, accept): time.sleep(0.02); return ""
"""
PAIRS = {"model-config.yaml": "{batchSize: 2, maxBatchDelay: 100000}"}


def hooks(model, figure):
    families = text_string_to_metric_families(model.server.get("/metrics").body.decode())
    samples = [s for f in families for s in f.samples if s.labels.get("model") == model.name]
    name = f"sageserve_hook_seconds_{figure}"
    return {sample.labels["hook"]: sample.value for sample in samples if sample.name == name}


def slow_entry(model, reply):
    """Its hooks' times in seconds, and its stack."""
    start = f"Request {reply.headers['x-request-id']} was slow"
    until(lambda: start in model.server.log, 10, start)
    line, stack = re.search(f"{start}(.*)\n((?:  .*\n)*)", model.server.log).groups()
    times = re.findall(r"(\w+) ([\d.]+) ms[,)]", line)
    return {name: float(ms) / 1000 for name, ms in times}, stack


def test_the_default_hooks_are_timed(endpoint):
    model = endpoint.script()
    assert [model.invoke(body).status for body in ([[1, 2, 3, 4]], "[1,")] == [200, 400]
    assert hooks(model, "count") == {"model_fn": 1, "input_fn": 2, "predict_fn": 1, "output_fn": 1}


def test_each_hook_gets_its_own_time(endpoint):
    model = endpoint.script(SLEEPY)
    model.invoke(0.03)
    seconds = hooks(model, "sum")
    assert seconds.pop("model_fn") >= 0.04
    for hook, least in {"input_fn": 0.01, "predict_fn": 0.03, "output_fn": 0.02}.items():
        assert seconds[hook] >= least
    assert sum(seconds.values()) <= model.metric("sageserve_request_seconds_sum")


@pytest.mark.parametrize("shared", [True, False])
def test_a_load_counts_once_and_its_warm_up_not_at_all(endpoint, shared):
    config = f"{{shareModel: {shared}, minWorkers: 2, warmupRequests: [{{file: a.json}}]}}"
    model = endpoint.script(SLEEPY, {"model-config.yaml": config, "a.json": "0"})
    counts = {"model_fn": 1 if shared else 2, "input_fn": 0, "predict_fn": 0, "output_fn": 0}
    assert hooks(model, "count") == counts


def test_a_batchs_call_counts_for_each_request_and_the_wait_for_it_for_none(endpoint):
    script = f"{SLEEPY}def batch_predict_fn(inputs, model): time.sleep(0.03); return inputs"
    model = endpoint.script(script, PAIRS)
    first = model.send(0)
    until(lambda: model.metric("sageserve_requests_in_flight") == 1)
    assert [model.invoke(0).status, answer(first).status] == [200, 200]
    counts = {"model_fn": 1, "input_fn": 2, "batch_predict_fn": 2, "output_fn": 2}
    assert hooks(model, "count") == counts
    assert hooks(model, "sum")["batch_predict_fn"] >= 0.06


@pytest.mark.only_on("direct")
def test_waiting_for_a_batch_inside_a_worker_is_no_hooks_time(endpoint):
    config = "{batchSize: 2, maxBatchDelay: 100000, workerConcurrency: 2}"
    script = f"{SLEEPY}def batch_predict_fn(inputs, model): return inputs"
    model = endpoint.script(script, {"model-config.yaml": config})
    first = model.send(0)
    until(lambda: model.metric("sageserve_requests_in_flight") == 1)
    time.sleep(0.5)  # This is the wait.
    model.invoke(0)
    times, _ = slow_entry(model, answer(first))
    assert times["waiting"] > times["input_fn"] >= 0.01


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_streams_chunks_count_to_the_hook_that_yields_them(endpoint, kind):
    stream = "\n  for _ in range(3): time.sleep(0.02); yield 'a'"
    model = endpoint.script(f"{SLEEPY}{kind} output_fn(prediction, accept):{stream}")
    assert model.invoke(0).body == b"aaa"
    assert (hooks(model, "count")["output_fn"], hooks(model, "sum")["output_fn"] >= 0.06) == (1, 1)


def test_a_transform_fn_and_a_torchserve_handler_have_all_the_time(endpoint):
    files = {
        "MAR-INF/MANIFEST.json": '{"model": {"modelName": "a", "handler": "handler.py"}}',
        "handler.py": "import time\ndef handle(data, context): time.sleep(0.02); return [1]",
    }
    native = endpoint.load(write_model(endpoint.folder(), files=files))
    whole = endpoint.script(PUPPET)
    assert native.invoke({}).status == whole.run("time.sleep(0.02)").status == 200
    assert hooks(native, "count") == {"handle": 1}
    assert hooks(whole, "count") == {"model_fn": 1, "transform_fn": 1}
    assert min(hooks(native, "sum")["handle"], hooks(whole, "sum")["transform_fn"]) >= 0.02


def test_add_time_gives_a_histogram_beside_its_gauge(endpoint):
    model = endpoint.script(PUPPET)
    code = """if True:
        for ms in (3, 40, 7): context.metrics.add_time("Step", ms)
        context.metrics.add_time("Fetch", 0.3, unit="s")
        context.metrics.add_size("Body", 3)
    """
    assert model.run(code).status == 200
    assert model.metric("sageserve_custom_gauge_Step") == 7
    bucket = partial(model.metric, "sageserve_custom_time_Step_bucket")
    assert [bucket(le=bound) for bound in ("2", "5", "10", "50")] == [0, 1, 2, 3]
    assert model.metric("sageserve_custom_time_Fetch_sum") == 0.3
    assert b"custom_time_Body" not in endpoint.server.get("/metrics").body


def test_a_slow_request_logs_where_it_was_and_each_hooks_time(endpoint):
    model = endpoint.script(SLEEPY)
    times, stack = slow_entry(model, model.invoke(0.7))
    assert list(times) == ["input_fn", "predict_fn", "output_fn", "waiting"]
    assert times["predict_fn"] >= 0.7
    assert stack.splitlines() == [
        f'  File "{model.folder}/code/inference.py", line 5, in predict_fn',
        "    def predict_fn(seconds, model): time.sleep(seconds); return seconds",
    ]


ASYNC = """
import asyncio, time
async def fetch(): await asyncio.sleep(0.7)
def compute(): time.sleep(0.7)
"""


@pytest.mark.only_on("direct")
@pytest.mark.parametrize(
    ("hook", "inner"),
    [
        ("async def transform_fn(*_): await fetch()", "fetch"),
        ("async def transform_fn(*_): compute()", "compute"),
        ("async def transform_fn(*_): yield 'a'; await fetch()", "fetch"),
        ("def transform_fn(*_): yield 'a'; compute()", "compute"),
    ],
)
def test_the_place_is_found_in_async_hooks_and_in_streams(endpoint, hook, inner):
    model = endpoint.script(ASYNC + hook)
    times, stack = slow_entry(model, model.invoke(0))
    assert re.findall(r", in (\w+)", stack)[:2] == ["transform_fn", inner]
    assert times["transform_fn"] >= 0.7


@pytest.mark.only_on("direct")
def test_requests_that_overlap_each_have_their_own_place(endpoint):
    script = """
        import time
        def left(): time.sleep(0.7)
        def right(): time.sleep(0.7)
        def transform_fn(model, body, content_type, accept): globals()[body]()
    """
    model = endpoint.script(script, {"model-config.yaml": "workerConcurrency: 2"})
    names = ("left", "right")
    for name, reply in zip(
        names, together(*(partial(model.invoke, n) for n in names)), strict=True
    ):
        assert re.findall(r", in (\w+)", slow_entry(model, reply)[1]) == ["transform_fn", name]


@pytest.mark.only_on("direct")
def test_a_worker_logs_ten_slow_requests_a_minute(endpoint):
    model = endpoint.script(PUPPET, {"model-config.yaml": "workerConcurrency: 15"})
    before = len(endpoint.server.log)
    together(*[partial(model.run, "time.sleep(0.15)")] * 15)
    log = endpoint.server.log[before:]
    assert (log.count("was slow"), log.count("logs no more")) == (10, 1)
