"""Code written for sagemaker-pytorch-inference: entrypoints, handler services and imports."""

import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from sagemaker_inference.errors import BaseInferenceToolkitError
from support.models import assert_predicts, base_with, expected, network, write_files, write_model
from support.server import Server, answer

from sagemaker_pytorch_serving_container import ts_parameters
from sagemaker_pytorch_serving_container.default_pytorch_inference_handler import (
    DefaultPytorchInferenceHandler,
    ModelLoadError,
)
from sagemaker_pytorch_serving_container.ts_environment import TorchServeEnvironment
from sageserve.server.main import _conflict_warnings

DLC = (sys.executable, Path(__file__).parents[1] / "containers/dlc/entrypoint.py", "serve")
ROWS = [[1.0, 2.0, 3.0, 4.0], [4.0, 3.0, 2.0, 1.0]]
ONE_WORKER = {"SAGEMAKER_MODEL_SERVER_WORKERS": 1}

TOOLKIT_SCRIPT = """
    import torch
    from sagemaker_inference import content_types, decoder, encoder, errors

    def input_fn(body, content_type):
        if content_type != content_types.CSV:
            raise errors.GenericInferenceToolkitError(422, "Only CSV, please")
        return torch.tensor(decoder.decode(body, content_type), dtype=torch.float32)

    def output_fn(prediction, accept):
        return encoder.encode(prediction.numpy(), accept)
"""
ECHO_HOOKS = """
    import json
    from sagemaker_inference.default_inference_handler import DefaultInferenceHandler

    class Hooks(DefaultInferenceHandler):
        def default_model_fn(self, model_dir):
            return open(f"{model_dir}/weights.txt").read()

        def default_input_fn(self, body, content_type):
            return [body if isinstance(body, str) else body.hex(), content_type]

        def default_predict_fn(self, data, model, context):
            return [*data, model, context.get_request_header(0, "X-Caller")]

        def default_output_fn(self, prediction, accept):
            return json.dumps(prediction)
"""
ECHO_SERVICE = """
    from sagemaker_inference.default_handler_service import DefaultHandlerService
    from sagemaker_inference.transformer import Transformer
    from .hooks import Hooks

    class Service(DefaultHandlerService):
        def __init__(self):
            super().__init__(Transformer(Hooks()))
"""
SUBCLASSED_HOOKS = """
    from sagemaker_pytorch_serving_container import default_pytorch_inference_handler as defaults

    class Doubling(defaults.DefaultPytorchInferenceHandler):
        def __init__(self):
            self.factor = 2

        def default_input_fn(self, input_data, content_type):
            return super().default_input_fn(input_data, content_type) * self.factor
"""
SUBCLASSED_HOOKS_SERVICE = """
    from doubling import Doubling
    from sagemaker_inference.default_handler_service import DefaultHandlerService
    from sagemaker_inference.transformer import Transformer

    class Service(DefaultHandlerService):
        def __init__(self):
            super().__init__(transformer=Transformer(default_inference_handler=Doubling()))
"""
SUBCLASSED_SERVICE = """
    from sagemaker_pytorch_serving_container.handler_service import HandlerService

    class Stamping(HandlerService):
        def handle(self, data, context):
            context.set_response_header(0, "X-Stamp", "mine")
            return super().handle(data, context)
"""


def entry_script(folder, handler, before=""):
    lines = [
        "from sagemaker_pytorch_serving_container import torchserve",
        before,
        f"torchserve.start_torchserve(handler_service={handler!r})",
    ]
    return sys.executable, write_files(folder, {"entry.py": "\n".join(lines)}) / "entry.py"


@pytest.mark.only_on("torchserve")
def test_under_the_dlc_entrypoint_a_toolkit_script_is_served_and_stops_cleanly(tmp_path):
    # The folder that pip would make for the incumbent, without installing it.
    site = write_files(tmp_path / "site", {"sagemaker_pytorch_inference-2.0.25.dist-info/x": ""})
    with Server(base_with(tmp_path, TOOLKIT_SCRIPT), DLC, PYTHONPATH=site, **ONE_WORKER) as server:
        assert_predicts(server.ready().invoke("1,2,3,4\n4,3,2,1", "text/csv").json(), ROWS)
        refused = server.invoke(ROWS)
        assert (refused.status, refused.message) == (422, "Only CSV, please")
        assert not any("torch" in m.path for m in psutil.Process(server.process.pid).memory_maps())
        assert f"WARNING sagemaker-pytorch-inference is installed in {site}." in server.log
        assert "pip uninstall -y sagemaker-pytorch-inference" in server.log
        assert server.stop() == 0
        assert server.leftovers() == []


def test_without_the_incumbent_there_is_no_warning():
    assert not list(_conflict_warnings())


@pytest.mark.only_on("torchserve")
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {"code/inference.py": "def model_fn(_): raise KeyError('weights')"},
            "KeyError: 'weights'",
        ),
        ({"code/requirements.txt": "--no-index\nnot-a-package"}, "pip exited with code 1"),
    ],
    ids=["load", "install"],
)
def test_under_the_dlc_entrypoint_a_failure_ends_the_process(tmp_path, files, cause):
    with Server(base_with(tmp_path, files=files), DLC, **ONE_WORKER) as server:
        assert server.exit_code() == 3
        assert cause in server.log


def test_a_service_beside_the_entry_script_gets_each_request_of_a_batch_alone(tmp_path):
    app = {"mine/__init__.py": "", "mine/hooks.py": ECHO_HOOKS, "mine/service.py": ECHO_SERVICE}
    bad_habits = (
        "import signal; print('buffered words')\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())"
    )
    command = entry_script(write_files(tmp_path / "app", app), "mine.service", bad_habits)
    write_files(tmp_path, {"model/weights.txt": "w"})
    batching = {"SAGEMAKER_TS_BATCH_SIZE": 3, "SAGEMAKER_TS_MAX_BATCH_DELAY": 60_000}
    form, large = "application/x-www-form-urlencoded", os.urandom(100_000)
    with Server(tmp_path, command, PYTHONUNBUFFERED="", **batching, **ONE_WORKER) as server:
        server.ready()
        calls = [
            server.send("1,2", "text/csv", "text/a", headers={"X-Caller": "a"}),
            server.send(b"k=v&x=y", form, "text/b", headers={"X-Caller": "b"}),
            server.send(large, "image/x-raw", "text/c", headers={"X-Caller": "c"}),
        ]
        assert [(a.headers["Content-Type"], a.json()) for a in map(answer, calls)] == [
            ("text/a", ["1,2", "text/csv", "w", "a"]),
            ("text/b", [b"k=v&x=y".hex(), form, "w", "b"]),
            ("text/c", [large.hex(), "image/x-raw", "w", "c"]),
        ]
        assert server.log.startswith("buffered words")
        assert server.stop() == 0


@pytest.mark.only_on("direct")
def test_a_service_given_by_file_may_subclass_the_default_hooks(tmp_path):
    files = {"doubling.py": SUBCLASSED_HOOKS, "service.py": SUBCLASSED_HOOKS_SERVICE}
    write_files(tmp_path / "elsewhere", files)
    command = entry_script(
        tmp_path / "app", "elsewhere/service.py", f"import os; os.chdir({str(tmp_path)!r})"
    )
    with Server(base_with(tmp_path), command, **ONE_WORKER) as server:
        doubled = [[2 * number for number in row] for row in ROWS]
        assert_predicts(server.ready().invoke(ROWS).json(), doubled)
        assert server.invoke("[1,").status == 400
        assert server.invoke(ROWS, accept="video/mp4").status == 406
        assert server.invoke([[1, 2]]).status == 500
        assert_predicts(server.invoke(ROWS).json(), doubled)


@pytest.mark.only_on("direct")
def test_sagemaker_handler_names_the_service_of_every_model(tmp_path):
    variables = {
        "SAGEMAKER_MULTI_MODEL": "true",
        "SAGEMAKER_HANDLER": "stamping",
        "PYTHONPATH": write_files(tmp_path / "app", {"stamping.py": SUBCLASSED_SERVICE}),
    }
    script = "def output_fn(prediction, accept): return str(list(prediction.shape)), 'text/plain'"
    replies = []
    with Server(tmp_path, **variables) as server:
        server.ready()
        for name, code in {"plain": None, "scripted": script}.items():
            load = {"model_name": name, "url": str(write_model(tmp_path / "models" / name, code))}
            assert server.invoke(load, path="/models").status == 200
            replies.append(server.invoke(ROWS, path=f"/models/{name}/invoke"))
    assert [reply.headers["X-Stamp"] for reply in replies] == ["mine", "mine"]
    assert_predicts(replies[0].json(), ROWS)
    assert replies[1].body == b"[2, 3]"


@pytest.mark.parametrize("handler", ["absent", "absent.service", "/absent/service.py"])
def test_a_missing_service_is_named(handler):
    from sageserve.backends.script.importer import import_handler
    from sageserve.errors import ModelError

    with pytest.raises(ModelError, match="absent"):
        import_handler(handler)


def test_the_default_hooks_work_when_a_script_calls_them(tmp_path):
    hooks = DefaultPytorchInferenceHandler()
    data = hooks.default_input_fn(json.dumps(ROWS), "application/json")
    prediction = hooks.default_predict_fn(data, hooks.default_model_fn(str(write_model(tmp_path))))
    text = hooks.default_output_fn(prediction, "application/json")
    assert isinstance(text, str)
    assert_predicts(json.loads(text), ROWS)
    npy = hooks.default_output_fn(prediction, "application/x-npy")
    assert_predicts(np.load(io.BytesIO(npy)).tolist(), ROWS)

    other = hooks.default_predict_fn(data, network(seed=1).double())
    torch.testing.assert_close(other.float(), expected(ROWS, seed=1))
    with pytest.raises(BaseInferenceToolkitError) as refusal:
        hooks.default_input_fn(b"x", "video/mp4")
    assert refusal.value.status_code == 415
    with pytest.raises(ModelLoadError):
        hooks.default_model_fn(str(write_files(tmp_path / "bad", {"model.pt": "not a model"})))


def test_the_environment_reads_the_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SAGEMAKER_TS_")]:
        monkeypatch.delenv(name)
    assert not TorchServeEnvironment().is_env_set()
    monkeypatch.setenv(ts_parameters.MODEL_SERVER_BATCH_SIZE, "8")
    monkeypatch.setenv(ts_parameters.MODEL_SERVER_MAX_BATCH_DELAY, "0")
    monkeypatch.setenv(ts_parameters.MODEL_SERVER_MAX_WORKERS, "3")
    found = TorchServeEnvironment()
    assert found.is_env_set()
    assert (found.batch_size, found.max_batch_delay, found.response_timeout) == (8, 0, 60)
    assert (found.min_workers, found.max_workers) == (1, 3)
