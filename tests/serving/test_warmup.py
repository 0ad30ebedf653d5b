"""`warmupRequests`: files that every worker answers before it counts as loaded."""

import json
import textwrap

import pytest
from support.endpoint import Loaded
from support.models import PUPPET, assert_predicts, base_with, write_model
from support.server import Server, answer, until

from sageserve.models.packaging import package_mar

ROWS = [[1.0, 2.0, 3.0, 4.0]]
ONE_FILE = "warmupRequests: [sample.json]\n"
# It answers with what its process has seen so far.
WITNESS = """
    import os
    from pathlib import Path

    calls = []

    def model_fn(model_dir, context):
        context.metrics.add_counter("Loads", 1)

    def input_fn(body, content_type, context):
        context.metrics.add_counter("Bodies", 1)
        if body == "crash": os.abort()
        text = body if isinstance(body, str) else body.decode()
        return f"{text} {content_type} {context.get_request_header(0, 'Accept')}"

    def batch_predict_fn(inputs, model):
        calls.append(inputs)
        Path.cwd().with_name(f"ran-{os.getpid()}").touch()
        return [calls[:-1]] * len(inputs)

    def output_fn(prediction, accept):
        return prediction
"""


def running(code, yaml=""):
    """The files with which the puppet script runs this code as its warm-up."""
    sample = json.dumps({"run": textwrap.dedent(code)})
    return {"model-config.yaml": ONE_FILE + yaml, "sample.json": sample}


@pytest.mark.parametrize("is_shared", [False, True], ids=["a copy each", "shared"])
def test_every_worker_runs_each_file_alone_and_in_a_full_batch_unseen_by_the_metrics(
    endpoint, is_shared
):
    yaml = f"""
        minWorkers: 2
        batchSize: 3
        maxBatchDelay: 1
        shareModel: {is_shared}
        warmupRequests:
          - Rows.CSV
          - {{file: code/photo, contentType: image/png, accept: text/csv}}
    """
    model = endpoint.script(
        WITNESS, {"model-config.yaml": yaml, "Rows.CSV": "1", "code/photo": "2"}
    )
    first, second = ["1 text/csv None"], ["2 image/png text/csv"]
    warmup = [first, first * 3, second, second * 3]
    assert len(list(model.folder.parent.glob("ran-*"))) == 2
    assert model.invoke("3").json() == warmup
    for name in ("requests_total", "batch_size_sum", "queue_wait_seconds_count"):
        assert model.metric(f"sageserve_{name}") == 1
    assert model.metric("sageserve_custom_counter_Bodies_total") == 1
    assert model.metric("sageserve_custom_counter_Loads_total") == (1 if is_shared else 2)

    assert model.invoke("crash").status == 500
    endpoint.server.logged(f"A replacement worker for {model.name!r} has loaded")
    assert len(list(model.folder.parent.glob("ran-*"))) == 3
    assert model.invoke("3").json()[:4] == warmup


def test_a_model_is_not_loaded_until_its_warm_up_has_ended(endpoint):
    code = "Path('../began').touch(); wait_for('../go')"
    folder = write_model(endpoint.folder(), PUPPET, running(code))
    model = Loaded(endpoint.server, folder)
    loading = model.server.send({"model_name": model.name, "url": str(folder)}, path="/models")
    until(folder.with_name("began").exists)
    assert model.invoke({}).status == 404
    folder.with_name("go").touch()
    assert (answer(loading).status, model.invoke({}).status) == (200, 200)


def test_streams_are_read_to_their_end_and_reach_nobody(endpoint):
    code = """
        from ts.handler_utils.utils import send_intermediate_predict_response as send
        def chunks():
            send(["early"], context.request_ids, "", 200, context)
            yield from "abc"
            sys.ended = getattr(sys, "ended", 0) + 1
        reply = chunks()
    """
    model = endpoint.script(PUPPET, running(code, "batchSize: 2"))
    assert model.run("reply = sys.ended").body == b"3"
    assert model.run(textwrap.dedent(code)).body == b"earlyabc"


def test_the_defaults_are_warmed_up(endpoint):
    yaml = f"{ONE_FILE}batchSize: 4\nbatchMode: concat\nminWorkers: 2"
    model = endpoint.script(None, {"model-config.yaml": yaml, "sample.json": json.dumps(ROWS)})
    assert_predicts(model.invoke(ROWS).json(), ROWS)
    refusal = endpoint.refusal(None, {"model-config.yaml": yaml, "sample.json": "[[1, 2]]"})
    assert "sample.json failed. The reply has status 400: The model does not" in refusal.message


@pytest.mark.parametrize("is_shared", [False, True], ids=["a copy each", "shared"])
def test_a_native_handler_is_warmed_up(endpoint, is_shared):
    handler = """
        calls = []
        def handle(data, context):
            if data:
                calls.append([row["body"] for row in data])
                return [calls[:-1]] * len(data)
    """
    files = {
        "MAR-INF/MANIFEST.json": '{"model": {"handler": "h.py", "configFile": "own.yaml"}}',
        "own.yaml": f"{ONE_FILE}batchSize: 2\nshareModel: {is_shared}",
        "h.py": handler,
        "sample.json": '{"a": 1}',
    }
    assert endpoint.script(None, files).invoke([]).json() == [[{"a": 1}], [{"a": 1}] * 2]


@pytest.mark.parametrize(
    ("code", "status", "cause"),
    [
        ("1 / 0", 500, "The reply has status 500: ZeroDivisionError"),
        ("raise MemoryError", 507, "The reply has status 507: MemoryError"),
        ("context.set_response_status(422); reply = 'no'", 500, "The reply has status 422: no"),
        ("reply = (str(1 / n) for n in (1, 0))", 500, "The streamed reply broke off"),
        ("reply = bytes(30_000_000)", 500, "The reply has status 500: The reply is 30000000"),
        ("os.abort()", 500, "Its worker was killed by SIGABRT"),
        ("import itertools; reply = itertools.repeat('x')", 500, "It was still loading after 2 s"),
    ],
)
def test_a_failure_fails_the_load_and_names_the_file(endpoint, code, status, cause):
    refusal = endpoint.refusal(PUPPET, running(code, "startupTimeout: 2"))
    assert refusal.status == status
    assert f"The warm-up request sample.json failed. {cause}" in refusal.message


def test_a_missing_file_ends_the_server_before_the_model_is_loaded(tmp_path):
    base = base_with(tmp_path, PUPPET, {"model-config.yaml": ONE_FILE})
    with Server(base, PUPPET_LOAD="wait_for('never')") as server:
        assert server.exit_code() == 3
        assert "warmupRequests names sample.json, but" in server.log.splitlines()[-1]


@pytest.mark.only_on("torchserve")
def test_torchserves_own_worker_says_that_it_does_not_warm_up(tmp_path):
    source = write_model(tmp_path / "source", PUPPET, running("1 / 0"))
    (tmp_path / "model").mkdir()
    package_mar(source, tmp_path / "model/a.mar")
    with Server(tmp_path, SAGESERVE_STOCK_WORKER=True, SAGEMAKER_TS_MIN_WORKERS=1) as server:
        assert "warmupRequests has no effect with SAGESERVE_STOCK_WORKER" in server.ready().log
        # This one is the archive's own, which it would also log on stock TorchServe.
        assert server.logged("warmupRequests has no effect on TorchServe's own worker")
