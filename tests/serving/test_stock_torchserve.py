"""Stock TorchServe, with its own worker, on a packaged .mar and on a staged one."""

import contextlib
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
from support.models import assert_predicts, base_with, write_files, write_model
from support.server import Server, free_port, until
from support.trees import write_tree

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
                return reply.status, reply.read()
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
    status, body = predict("a", b"[1]", content_type)
    assert (status, json.loads(body)) == (200, ["HELLO!", kind])


def test_a_failure_has_its_traceback_in_torchserves_log(predict, home):
    assert predict("a", b"fail", "text/csv")[0] == 500
    until(lambda: ", in answer" in (home / "logs" / "model_log.log").read_text(), 20)


def test_the_defaults(predict):
    status, body = predict("b", b"[[-1, 2]]", "application/json")
    assert (status, json.loads(body)) == (200, [[0, 2]])
    status, body = predict("b", b"-1,2", "text/csv", accept="application/x-npy")
    assert (status, np.load(io.BytesIO(body)).tolist()) == (200, [[0, 2]])
    assert predict("b", b"x", "video/mp4")[0] == 415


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
            status, body = predict(model, b"[[1, 2, 3, 4]]", "application/json")
            assert status == 200, body
            return json.loads(body)

        assert answer("script") == ["HELLO!", "str"]
        assert_predicts(answer("defaults"), [[1, 2, 3, 4]], seed=1)
        assert answer("native") == ["hi", 7, "application/json", [[1, 2, 3, 4]]]
