"""The pages' Python, YAML and JSON, each with the little that the page leaves to the reader."""

import json
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support import cli
from support.guides import shown_output
from support.mock_server import mock_server, point_aws_at
from support.models import assert_predicts, expected, write_files, write_model
from support.pages import PAGES, Reader, blocks
from support.server import Server
from support.websocket import Socket

from sageserve.backends import loader
from sageserve.testing import Endpoint

ROWS = [[1, 2, 3, 4]]
ALL = [block for block in blocks(*PAGES) if block.language in ("python", "yaml")]
tested = set()


def snippets(page, start, name="code"):
    """Runs the test with the text of each such block."""
    found = [each for each in ALL if page in each.page and each.text.startswith(start)]
    assert found, f"{page} has no block that starts with {start!r}"
    tested.update(found)
    return pytest.mark.parametrize(name, [b.text for b in found], ids=[b.page for b in found])


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model("my-model")


def run(code, **names):
    return runpy.run_path(write_files(".", {"snippet.py": code}) / "snippet.py", names)


def with_script(script, **env):
    return Endpoint(write_model("my-model", script), env)


@snippets("", "env = ")
def test_variables_are_known_and_take_effect(code):
    env = run(code)["env"]
    result = cli.run("config", **env)
    assert (result.code, result.err) == (0, "")
    for name, value in env.items():
        assert any(line.split()[:2] == [name, value] for line in result.out.splitlines())


@snippets("settings.md", "batchSize")
def test_every_key_of_the_yaml_is_known(code):
    write_files("my-model", {"model-config.yaml": code, "sample.json": str(ROWS)})
    result = cli.run("config", "my-model", "--engine", "direct")
    assert (result.code, result.err) == (0, "")


@snippets("content-types.md", "csvColumns")
def test_columns_by_name(code):
    write_files("my-model", {"model-config.yaml": code})
    with with_script("predict_fn = lambda rows, model: rows") as endpoint:
        assert endpoint.invoke("income,age\n5,30\n6,40", "text/csv").json() == [[30, 5], [40, 6]]


@snippets("workers.md", "warmupRequests")
def test_warm_up(code):
    script = """
        seen = []
        def transform_fn(model, *request):
            seen.append(request[1:])
            return seen
    """
    write_files(
        "my-model", {"model-config.yaml": code, "sample.json": "1", "samples/photo.bin": "2"}
    )
    with with_script(script) as endpoint:
        assert endpoint.invoke("3").json()[:2] == [
            ["application/json"] * 2,
            ["image/png", "text/csv"],
        ]


@snippets("scripts.md", "def output_fn")
def test_custom_attributes(code):
    name = "X-Amzn-SageMaker-Custom-Attributes"
    with with_script(code) as endpoint:
        reply = endpoint.invoke(ROWS, headers={name: "trace-7"})
    assert_predicts(reply.json(), ROWS)
    assert reply.headers[name] == "trace-7"


@snippets("streaming.md", "def output_fn")
def test_a_stream(code):
    with with_script(f"import json\npredict_fn = lambda words, model: words\n{code}") as endpoint:
        assert endpoint.invoke(["a", "b"]).body == b'{"token": "a"}\n{"token": "b"}\n'


@snippets("streaming.md", "def stream_fn")
def test_a_stream_both_ways(code):
    write_model("model", f"model_fn = lambda folder: len\n{code}")
    with Server(Path.cwd(), SAGESERVE_ENGINE="direct") as server, Socket(server.ready()) as socket:
        socket.send("four")
        assert [socket.receive(), socket.receive()] == ["ready", '{"label":4}']


@snippets("batching.md", "def batch_predict_fn")
def test_a_batch_as_a_list(code):
    model = """
class model_fn:
    def __init__(self, folder): pass
    tokenizer = staticmethod(lambda texts, **options: texts)
    embed = staticmethod(lambda texts: map(len, texts))
"""
    with with_script(model + code, SAGEMAKER_TS_BATCH_SIZE=2) as endpoint:
        assert [reply.json() for reply in endpoint.invoke_batch(['"a"', '"bb"'])] == [1, 2]


@snippets("concurrency.md", "async def model_fn")
def test_async_hooks(code):
    def features(request):
        return 200, b"[[1.0, 2.0, 3.0, 4.0]]"

    with mock_server(features, "application/json") as url:
        write_model("model", f"import aiohttp, torch\nFEATURES = {url!r}\n{code}")
        with Server(Path.cwd(), SAGESERVE_WORKER_CONCURRENCY=2) as server:
            assert_predicts(server.ready().invoke('"kim"').json(), ROWS)


@snippets("metrics.md", "def predict_fn")
def test_a_metric(code):
    write_model("model", code)
    with Server(Path.cwd(), SAGESERVE_ENGINE="direct") as server:
        assert_predicts(server.ready().invoke(ROWS).json(), ROWS)
        assert server.metric("sageserve_custom_counter_Rows_total") == 1


def test_each_cloudwatch_query_names_its_endpoint_and_a_series_that_exists():
    queries = "".join(each.text for each in blocks(*PAGES) if each.language == "promql")
    selectors = dict.fromkeys(re.findall(r"(sageserve_\w+)(\{.*?\})?", queries))
    assert selectors
    assert all("'aws.sagemaker.endpoint.name'=" in labels for _, labels in selectors)
    write_model("model")
    with Server(Path.cwd(), SAGESERVE_ENGINE="direct") as server:
        assert server.ready().invoke(ROWS).status == 200
        page = server.get("/metrics").body.decode()
    histograms = set(re.findall(r"# TYPE (\w+) histogram", page))
    names = {name for name, _ in selectors}
    assert names <= histograms | set(re.findall(r"(?m)^\w+", page))
    # Each histogram is asked for in both its native and its classic form.
    assert names & histograms == {name.rpartition("_")[0] for name in names} & histograms


@snippets("huggingface.md", "from sagemaker_huggingface")
def test_the_toolkits_encoder(code):
    write_model(
        "model", f"model_fn = lambda folder: 0\npredict_fn = lambda data, model: data\n{code}"
    )
    with Server(Path.cwd(), SAGESERVE_ENGINE="direct") as server:
        assert server.ready().invoke([{"label": "a"}]).json() == ["a"]


@snippets("sessions.md", "def predict_fn")
def test_a_sessions_history(code):
    sessions = {"SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "true"}
    with (
        with_script(f"import torch\n{code}", **sessions) as endpoint,
        endpoint.session() as session,
    ):
        session.invoke(ROWS)
        assert_predicts(session.invoke(ROWS).json(), ROWS * 2)


@snippets("sessions.md", "def call")
def test_calling_a_session(code):
    write_model("my-model", "predict_fn = lambda data, model: data")
    with cli.serve("my-model", SAGEMAKER_ENABLE_STATEFUL_SESSIONS="true") as server:
        runtime = cli.client(server.ready())
        names = run(code, runtime=runtime, json=json)
        assert server.metric("sageserve_requests_total", status="200") == 3
    assert len(names["session"]) == 36


@snippets("cli.md", "runtime = boto3")
def test_boto3(code):
    with Reader(Path.cwd()) as reader:
        reader.type("sageserve serve my-model")
        write_files(".", {"call.py": "import boto3\n" + code.replace("8080", str(reader.port))})
        status, output = reader.type("python call.py")
    assert (status, len(output.splitlines())) == (0, 2)
    for line in output.splitlines():
        assert_predicts(json.loads(line[2:-1]), ROWS)


@snippets("models.md", "from pathlib")
def test_packaging(code):
    hook = "predict_fn = lambda rows, model: model(rows)"
    write_files(".", {"src/inference.py": hook, "my-model/code/run.py": hook})
    run(code)
    Path("served").mkdir()
    Path("model.mar").rename("served/model.mar")
    with Endpoint("served") as endpoint:
        assert_predicts(endpoint.invoke(ROWS).json(), ROWS)
    assert Path("model.tar.gz").exists()


@snippets("scripts.md", "# my_service.py", "service")
def test_a_handler_service(service):
    code = (
        "from sagemaker_pytorch_serving_container import torchserve\n"
        "torchserve.start_torchserve(handler_service='my_service')\n"
    )
    hooks = (
        "from sagemaker_pytorch_serving_container import default_pytorch_inference_handler as d\n"
        "class MyHooks(d.DefaultPytorchInferenceHandler):\n"
        "    def default_predict_fn(self, data, model): return -model(data)\n"
    )
    write_files(".", {"start.py": code, "my_service.py": service, "my_hooks.py": hooks})
    write_model("model")
    with Server(Path.cwd(), [sys.executable, "start.py"]) as server:
        reply = server.ready().invoke(ROWS, accept="application/json")
    torch.testing.assert_close(torch.tensor(reply.json()), -expected(ROWS))


@snippets("many-models.md", "import boto3")
def test_deploying_many_models(code, monkeypatch, capsys):
    """A mock keeps SageMaker's calls, and passes the invocation to a local endpoint."""
    write_model("my-models/south", "predict_fn = lambda rows, model: ['left']")
    shutil.make_archive("my-models/south", "gztar", "my-models/south")
    calls = {}

    def answer(request):
        if target := request.headers.get("X-Amz-Target"):
            calls[target.removeprefix("SageMaker.")] = json.loads(request.body)
            return 200, b'{"EndpointStatus": "InService"}'
        reply = server.request("POST", request.path, request.body, dict(request.headers))
        return reply.status, reply.body

    with (
        cli.serve("my-models", "--multi-model", "--engine", "direct") as server,
        mock_server(answer, "application/json") as url,
    ):
        server.ready()
        point_aws_at(url, monkeypatch)
        run(code)
        assert capsys.readouterr().out.splitlines()[-1:] == shown_output(code)
    assert calls["CreateModel"]["PrimaryContainer"]["Mode"] == "MultiModel"
    assert calls["DeleteEndpoint"]["EndpointName"] == calls["CreateEndpoint"]["EndpointName"]


@snippets("architecture.md", "from collections.abc")
def test_the_new_backend_serves_its_model(code, monkeypatch):
    monkeypatch.setattr(loader, "BACKENDS", [run(code)["GlossaryBackend"], *loader.BACKENDS])
    with Endpoint(write_files("words", {"glossary.txt": "cat=chat"})) as endpoint:
        known, unknown = (endpoint.invoke(word, "text/plain") for word in ("cat", "cow"))
    assert (known.body, unknown.status) == (b"chat", 400)


def test_no_snippet_is_left_out():
    """Those for the SageMaker SDK need AWS or Docker, and tests/containers has their like."""
    run_whole = blocks(
        *(f"docs/guides/{name}.md" for name in ("chat", "search", "script", "tutorial"))
    )
    left = [each for each in ALL if each not in tested and each not in run_whole]
    assert [each for each in left if "from sagemaker." not in each.text] == []


def test_json_is_valid():
    found = [json.loads(each.text) for each in blocks(*PAGES) if each.language == "json"]
    assert found and all(found)
