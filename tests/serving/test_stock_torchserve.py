"""Stock TorchServe, with its own worker, on a packaged .mar and on a staged one."""

import contextlib
import functools
import http.client
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import venv
from pathlib import Path

import numpy as np
import pytest
import torch
import ts
from support.defaults import JSON, NPY, npy
from support.models import assert_predicts, base_with, write_files, write_model
from support.old_archives import OLD_ARCHIVES
from support.server import Answer, Server, free_port, together, until
from support.trees import write_tree

from sageserve.config.media_types import WRITABLE
from sageserve.models.packaging import package_mar

pytestmark = pytest.mark.only_on("torchserve")

SCRIPT = """
import json
from pathlib import Path

from dependency import EXCLAMATION
from sibling import shout


async def model_fn(model_dir):
    return Path(model_dir, "mon modèle.txt").read_text()


def transform_fn(model, body, content_type, accept):
    return answer(model, body, accept)


async def answer(model, body, accept):
    assert body != "fail"
    return json.dumps([shout(model) + EXCLAMATION, type(body).__name__]), accept
"""
STREAMS = """
from sagemaker_inference.decoder import decode as input_fn


def model_fn(model_dir): ...


def predict_fn(data, model):
    return data


def output_fn(rows, accept, context):
    context.set_response_header(0, "Rows", len(rows))
    return map(str, rows)
"""


def head(reply):
    """The status, and each Content-Type that the reply has."""
    return reply.status, *reply.headers.get_all("Content-Type", [])


def bare_python(folder):
    """It sees our dependencies, but neither the package nor the .pth file of an editable one."""
    venv.create(folder, symlinks=True)
    site = next(folder.glob("lib/python*/site-packages"))
    for path in Path(ts.__file__).parents[1].iterdir():
        if "sageserve" not in path.name and path.suffix != ".pth":
            (site / path.name).symlink_to(path)
    python = folder / "bin" / "python"
    attempt = subprocess.run([python, "-Ic", "import sageserve"], capture_output=True, text=True)
    assert "No module named 'sageserve'" in attempt.stderr
    return python


def fill_store(store, source):
    files = {
        "mon modèle.txt": "hello",
        "code/src/run.py": SCRIPT,
        "code/src/sibling.py": "shout = str.upper",
        "code/lib/dependency.py": "EXCLAMATION = '!'",
        "code/requirements.txt": "numpy",
    }
    package_mar(write_tree(source / "script", files), store / "a.mar", program="run.py", name="a")
    weights = write_tree(source / "weights", {})
    program = torch.export.export(torch.nn.ReLU(), (torch.zeros(1, 2),))
    torch.export.save(program, weights / "model.pt2")
    package_mar(weights, store / "b.mar", name="b")
    for mode in ("loop", "concat"):
        config = f"batchSize: 3\nmaxBatchDelay: 50000\nbatchMode: {mode}"
        batched = write_tree(source / mode, {"model-config.yaml": config})
        torch.jit.save(torch.jit.script(torch.nn.ReLU()), batched / "model.pt")
        package_mar(batched, store / f"{mode}.mar", name=mode)
    streams = write_tree(source / "streams", {"code/inference.py": STREAMS})
    package_mar(streams, store / "streams.mar", name="streams")
    shutil.rmtree(source)


@contextlib.contextmanager
def stock_torchserve(home, python, models):
    port = free_port()
    settings = {
        "inference_address": f"http://127.0.0.1:{port}",
        "management_address": f"http://127.0.0.1:{free_port()}",
        "grpc_inference_port": 0,
        "grpc_management_port": 0,
        "enable_metrics_api": "false",
        "disable_system_metrics": "true",
        "default_workers_per_model": 1,
    }
    (home / "config.properties").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    environ = {name: os.environ[name] for name in ("PATH", "JAVA_HOME") if name in os.environ}
    environ.update(TMPDIR=str(home), TEMP=str(home), LC_ALL="C.UTF-8")
    command = [python, "-c", "from ts.model_server import start; start()"]
    options = "--start --foreground --ncs --disable-token-auth --model-store store --models"

    def predict(model, body, content_type, accept="application/json"):
        deadline = time.monotonic() + 60
        while server.poll() is None and time.monotonic() < deadline:
            connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
            with contextlib.closing(connection), contextlib.suppress(ConnectionRefusedError):
                headers = {"Content-Type": content_type, "Accept": accept}
                connection.request("POST", f"/predictions/{model}", body, headers)
                reply = connection.getresponse()
                return Answer(reply.status, reply.headers, reply.read())
            time.sleep(0.1)
        pytest.fail("TorchServe did not start.")

    with subprocess.Popen(
        [*command, *options.split(), *models], cwd=home, env=environ, start_new_session=True
    ) as server:
        try:
            yield predict
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("ts")


@pytest.fixture(scope="module")
def predict(home):
    """A packaged .mar must work in a Python that cannot import sageserve."""
    fill_store(write_tree(home / "store", {}), home / "source")
    with stock_torchserve(home, bare_python(home / "python"), ["all"]) as predict:
        yield predict


@pytest.mark.parametrize(
    ("content_type", "kind"),
    [
        ("application/json", "str"),
        ("text/csv", "str"),
        ("text/plain", "bytearray"),
        ("application/octet-stream", "bytearray"),
    ],
)
def test_a_script_gets_its_files_and_the_usual_body_types(predict, content_type, kind):
    reply = predict("a", b"[1]", content_type, accept="a/b")
    assert (*head(reply), reply.json()) == (200, "a/b", ["HELLO!", kind])


def test_archives_of_earlier_versions_serve(tmp_path):
    store = write_tree(tmp_path / "store", {})
    for archive in OLD_ARCHIVES.values():
        shutil.copy(archive, store)
    models = [f"old-{commit}={archive.name}" for commit, archive in OLD_ARCHIVES.items()]
    with stock_torchserve(tmp_path, bare_python(tmp_path / "python"), models) as predict:
        for commit in OLD_ARCHIVES:
            reply = predict(f"old-{commit}", b"[1]", JSON)
            assert (reply.status, reply.body) == (200, b"format 1")


def test_a_failure_has_its_traceback_in_torchserves_log(predict, home):
    assert head(predict("a", b"fail", "text/csv", accept="a/b")) == (500, JSON)
    until(lambda: ", in answer" in (home / "logs" / "model_log.log").read_text(), 20)


def test_the_defaults(predict):
    reply = predict("b", b"[[-1, 2]]", JSON)
    assert (*head(reply), reply.json()) == (200, JSON, [[0, 2]])
    reply = predict("b", b"-1,2", "text/csv", accept=NPY)
    assert (*head(reply), np.load(io.BytesIO(reply.body)).tolist()) == (200, NPY, [[0, 2]])


@pytest.mark.parametrize("accept", WRITABLE)
def test_every_reply_type_of_the_defaults_is_named(predict, accept):
    assert head(predict("b", b"[[-1, 2]]", JSON, accept)) == (200, accept)


@pytest.mark.parametrize(
    ("body", "content_type", "accept", "status"),
    [(b"[[1,", JSON, NPY, 400), (b"[[1, 2]]", JSON, "a/b", 406), (b"x", "video/mp4", JSON, 415)],
)
def test_an_error_is_named_as_json(predict, body, content_type, accept, status):
    reply = predict("b", body, content_type, accept)
    assert (*head(reply), reply.json()["code"]) == (status, JSON, status)


@pytest.mark.parametrize("mode", ["loop", "concat"])
@pytest.mark.parametrize(
    ("requests", "heads"),
    [
        ([(b"[[1]]", JSON)] * 3, [(200, JSON)] * 3),
        (
            [(b"[[1]]", JSON), (b"[[1]]", "text/csv"), (b"[[", NPY)],
            [(200, JSON), (200, "text/csv"), (400, JSON)],
        ),
    ],
    ids=["alike", "mixed"],
)
def test_each_reply_of_a_batch_has_its_own_type(predict, mode, requests, heads):
    calls = [functools.partial(predict, mode, body, JSON, accept) for body, accept in requests]
    assert list(map(head, together(*calls))) == heads


def test_a_stream_has_its_type_and_headers(predict):
    reply = predict("streams", npy(np.arange(3)), NPY, accept="text/plain")
    assert (*head(reply), reply.headers["Rows"], reply.body) == (200, "text/plain", "3", b"012")


def test_the_toolkits_decoder_loads_no_pickle(predict):
    reply = predict("streams", npy(np.array([None])), NPY)
    assert (reply.status, "SAGESERVE_ALLOW_PICKLE=true" in reply.message) == (400, True)


NATIVE = """
    class Handler:
        def initialize(self, context):
            self.context = context
            self.word = open(context.system_properties["model_dir"] + "/word.txt").read()

        def handle(self, data, context):
            echo = self.context.get_request_header(0, "Content-Type")
            return [[self.word, context.model_yaml_config["mine"], echo, data[0]["body"]]]
"""
MANIFEST = {
    "runtime": "python",
    "model": {"modelName": "n", "handler": "mine.py", "configFile": "settings.yaml"},
}


def test_the_folders_that_serve_stages(endpoint, tmp_path):
    files = {"mon modèle.txt": "hello", "code/sibling.py": "shout = str.upper"}
    files["code/lib/dependency.py"] = "EXCLAMATION = '!'"
    native = {"mine.py": NATIVE, "word.txt": "hi", "settings.yaml": "mine: 7"}
    native["MAR-INF/MANIFEST.json"] = json.dumps(MANIFEST)
    endpoint.load(write_model(endpoint.folder(), seed=1))
    endpoint.load(write_files(endpoint.folder(), native))
    with Server(base_with(tmp_path, SCRIPT, files), SAGEMAKER_TS_MIN_WORKERS=1) as single:
        for server in (single.ready(), endpoint.server):
            (store,) = server.temp.glob("*/store")
            shutil.copytree(store, tmp_path / "store", symlinks=True, dirs_exist_ok=True)

    models = ["script=model.mar", "defaults=model-1.mar", "native=model-2.mar"]
    with stock_torchserve(tmp_path, sys.executable, models) as predict:

        def answer(model):
            reply = predict(model, b"[[1, 2, 3, 4]]", JSON)
            assert reply.status == 200, reply.body
            assert model == "native" or reply.headers["Content-Type"] == JSON
            return reply.json()

        assert answer("script") == ["HELLO!", "str"]
        assert_predicts(answer("defaults"), [[1, 2, 3, 4]], seed=1)
        assert answer("native") == ["hi", 7, "application/json", [[1, 2, 3, 4]]]
