"""A folder with an ONNX file is served as any other."""

import io
import sys
import warnings
from functools import partial

import numpy as np
import onnx
import psutil
import pytest
import torch
from onnx import TensorProto, helper
from onnxruntime.quantization import quantize_dynamic
from support.capture import npy
from support.models import assert_predicts, network, write_files, write_model
from support.server import Server, together

from sageserve.backends.runtimes.onnx_session import OnnxSession
from sageserve.errors import ModelError
from sageserve.models.packaging import package_tarball
from sageserve.testing import Endpoint

pytestmark = pytest.mark.only_on("direct")

ROWS = [[1.0, 2.0, 3.0, 4.0], [0.5, -1.0, 0.0, 2.0]]


def write_onnx(folder, name="model.onnx", seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    options = {"input_names": ["input.1"], "dynamic_axes": {"input.1": {0: "rows"}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls this quick exporter deprecated.
        torch.onnx.export(
            network(seed), (torch.ones(1, 4),), folder / name, dynamo=False, **options
        )
    return folder


def write_graph(folder, nodes, inputs, outputs):
    values = [[helper.make_tensor_value_info(*each) for each in side] for side in (inputs, outputs)]
    graph = helper.make_graph([helper.make_node(*each) for each in nodes], "graph", *values)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    return write_files(folder, {"model.onnx": model.SerializeToString()})


def test_the_usual_codecs_and_errors(endpoint):
    model = endpoint.load(write_onnx(endpoint.folder()))
    for body, media in [
        (ROWS, "application/json"),
        ({"input.1": ROWS}, "application/json"),
        ("1,2,3,4\n.5,-1,0,2\n", "text/csv"),
        (npy(ROWS, np.float64), "application/x-npy"),
    ]:
        assert_predicts(model.invoke(body, media, "application/json").json(), ROWS)
    reply = model.invoke([[1, 2, 3]])
    assert reply.status == 400
    assert "takes torch.float32 of shape [rows, 4], but got" in reply.message
    assert "['input.1']" in model.invoke({"x": ROWS}).message


def test_a_batch_is_one_call_and_each_caller_gets_its_own_rows(endpoint):
    yaml = "batchSize: 4\nmaxBatchDelay: 50000\nbatchMode: concat"
    script = """
        def predict_fn(data, model):
            output = model(data)
            return output, output * 0 + len(data)
    """
    files = {"model-config.yaml": yaml, "code/inference.py": script}
    model = endpoint.load(write_files(write_onnx(endpoint.folder()), files))
    bodies = [[[float(number), 1.0, 2.0, 3.0]] for number in range(4)]
    for _ in range(2):  # The first batch runs in parts, to learn which axis holds the rows.
        replies = together(*[partial(model.invoke, body) for body in bodies])
    for body, reply in zip(bodies, replies, strict=True):
        assert_predicts(reply.json()[0], body)
        assert reply.json()[1] == [[4, 4, 4]]


def test_a_dynamically_quantized_file_keeps_its_callers_apart(tmp_path):
    file = write_onnx(tmp_path) / "model.onnx"
    quantize_dynamic(file, file)
    env = {"SAGEMAKER_TS_BATCH_SIZE": 2, "SAGESERVE_BATCH_MODE": "concat"}
    with Endpoint(tmp_path, env) as endpoint:
        alone = endpoint.invoke(ROWS[:1]).json()
        assert endpoint.invoke_batch([ROWS[:1], [[999, 0, 0, 0]]])[0].json() == alone


def test_several_inputs_and_outputs_keep_their_names_and_dtypes(tmp_path):
    table, ids = ("table", TensorProto.DOUBLE, [None]), ("ids", TensorProto.INT32, ["n"])
    words, same = ((name, TensorProto.STRING, [None]) for name in ("words", "same"))
    nodes = [("Gather", ["table", "ids"], ["picked"]), ("Identity", ["words"], ["same"])]
    write_graph(tmp_path, nodes, [table, ids, words], [("picked", TensorProto.DOUBLE, ["n"]), same])
    body = {"table": [0.1, 2], "ids": [1, 0], "words": ["é"]}
    with Endpoint(tmp_path) as endpoint:
        assert endpoint.invoke(body).json() == {"picked": [2, 0.1], "same": ["é"]}
        for wrong in ({"ids": [0.5]}, {"ids": [[0]]}, {"words": [1]}, {"more": 1}):
            assert endpoint.invoke(body | wrong).status == 400
        assert endpoint.invoke([1, 2]).status == 400
        assert endpoint.invoke(body | {"ids": [2]}).status >= 400
        assert endpoint.invoke(body).status == 200


def test_weights_in_a_file_of_their_own(tmp_path):
    file = write_onnx(tmp_path, "other.ONNX") / "other.ONNX"
    onnx.save(
        onnx.load(file, "protobuf"),
        file,
        "protobuf",
        save_as_external_data=True,
        location="data",
        size_threshold=0,
    )
    with Endpoint(tmp_path) as endpoint:
        reply = endpoint.invoke(ROWS, accept="application/x-npy")
        assert_predicts(np.load(io.BytesIO(reply.body)), ROWS)
    assert not package_tarball(tmp_path, tmp_path / "model.tar.gz").warnings
    (tmp_path / "data").unlink()
    with pytest.raises(ModelError, match="files of its weights lie beside it"), Endpoint(tmp_path):
        pass


def test_a_file_for_torch_keeps_its_place_unless_it_needs_code(tmp_path):
    write_model(write_onnx(tmp_path, seed=1), seed=2)
    with Endpoint(tmp_path) as endpoint:
        assert_predicts(endpoint.invoke(ROWS).json(), ROWS, seed=2)
    torch.save(network().state_dict(), tmp_path / "model.pt")
    with Endpoint(write_onnx(tmp_path, "another.onnx", seed=3)) as endpoint:
        assert_predicts(endpoint.invoke(ROWS).json(), ROWS, seed=1)


@pytest.mark.parametrize(
    "files, message",
    [
        ({"a.onnx": "", "b.onnx": ""}, "several ONNX files: a.onnx, b.onnx"),
        ({"model.onnx": ""}, "is empty"),
        ({"model.onnx": b"\x08\x09\x12\xff"}, "ONNX Runtime cannot load"),
        ({"model.onnx": "version https://git-lfs.github.com/spec/v1\n"}, "LFS"),
    ],
)
def test_a_folder_that_cannot_be_served(tmp_path, files, message):
    with pytest.raises(ModelError, match=message), Endpoint(write_files(tmp_path, files)):
        pass


def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch):
    write_onnx(tmp_path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ModelError, match=r"sageserve\[onnx\].*ONNX=true"), Endpoint(tmp_path):
        pass


def test_a_gpu_is_never_given_up_in_silence(tmp_path):
    with pytest.raises(ModelError, match=r"cannot use this worker's GPU.*TS_NUMBER_OF_GPU=0"):
        OnnxSession(write_onnx(tmp_path) / "model.onnx", torch.device("cuda:0"))


@pytest.mark.parametrize("threads", [1, 3])
def test_workers_keep_to_their_threads_and_are_forked_only_if_that_is_safe(tmp_path, threads):
    """Telemetry would show as a thread, which keeps a template from forking."""
    write_onnx(tmp_path / "model")
    variables = {"SAGEMAKER_TS_MIN_WORKERS": 2, "OMP_NUM_THREADS": threads}
    with Server(tmp_path, SAGESERVE_ENGINE="direct", **variables) as server:
        server.ready()
        for reply in together(*[partial(server.invoke, ROWS)] * 8):
            assert_predicts(reply.json(), ROWS)
        assert ("left threads running" in server.log) == (threads > 1)
        if threads == 1:
            assert len(server.templates()) == 1
            assert [psutil.Process(each.pid).num_threads() for each in server.workers()] == [1, 1]
