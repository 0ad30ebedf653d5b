"""No decoder that a script can import loads a caller's pickle, unless the endpoint allows it.

The pickles here are arrays of objects, which run no code.
"""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sagemaker_inference
import scipy.sparse
from support import endpoint as served
from support.defaults import NPY, NPZ, npy, saved
from support.models import PUPPET, base_with, write_files, write_model
from support.server import Server

from sageserve.testing import Endpoint

pytestmark = pytest.mark.only_on("direct")

NUMBERS, OBJECTS = np.array([[1, 2]]), np.array([{"a": None}])
PICKLES = [npy(OBJECTS), pickle.dumps(OBJECTS), saved(np.savez, NUMBERS, OBJECTS)]
ECHO = """
import numpy as np
def predict_fn(data, model): return data
def output_fn(data, accept): return str(np.asarray(data).tolist())
"""
DECODERS = {
    "module": "from sagemaker_inference import decoder\ninput_fn = decoder.decode",
    "name": "from sagemaker_inference.decoder import decode as input_fn",
    "private name": (
        "from sagemaker_inference.decoder import _npy_to_numpy\n"
        "def input_fn(body, kind): return _npy_to_numpy(body)"
    ),
    "late import": (
        "def input_fn(body, kind):\n"
        "    import importlib, sagemaker_inference.decoder as decoder\n"
        "    return importlib.reload(decoder).decode(body, kind)"
    ),
    "default handler": (
        "from sagemaker_inference.default_inference_handler import DefaultInferenceHandler\n"
        "input_fn = DefaultInferenceHandler().default_input_fn"
    ),
    "pytorch handler": (
        "from sagemaker_pytorch_serving_container import default_pytorch_inference_handler as d\n"
        "input_fn = d.DefaultPytorchInferenceHandler().default_input_fn"
    ),
    "hugging face": (
        "from sagemaker_huggingface_inference_toolkit.decoder_encoder import decode as input_fn"
    ),
}
NATIVE = """
    from sagemaker_inference import decoder
    def handle(data, context):
        return data and [str(decoder.decode(data[0]["body"], "application/x-npy").tolist())]
"""
SERVICE = """
    from sagemaker_inference.default_handler_service import DefaultHandlerService
    class Service(DefaultHandlerService): ...
"""


def native_archive(folder):
    manifest = {"runtime": "python", "model": {"modelName": "n", "handler": "handler.py"}}
    files = {"handler.py": NATIVE, "MAR-INF/MANIFEST.json": json.dumps(manifest)}
    return write_files(folder, files)


def assert_takes_only_numbers(model):
    assert [model.invoke(body, NPY).status for body in PICKLES] == [400] * len(PICKLES)
    assert model.invoke(npy(NUMBERS), NPY).body == b"[[1, 2]]"


@pytest.mark.parametrize("decoder", DECODERS.values(), ids=DECODERS)
def test_a_script_gets_no_pickle(endpoint, decoder):
    model = endpoint.script(decoder + ECHO)
    assert_takes_only_numbers(model)
    assert "SAGESERVE_ALLOW_PICKLE=true" in model.invoke(npy(OBJECTS), NPY).message


def test_a_copy_of_the_toolkit_in_the_model_is_guarded_too(endpoint):
    source = Path(sagemaker_inference.__file__).parent
    files = {f"code/lib/{source.name}/{f.name}": f.read_bytes() for f in source.glob("*.py")}
    assert_takes_only_numbers(endpoint.script(DECODERS["name"] + ECHO, files))


def test_a_native_handler_gets_no_pickle(endpoint):
    assert_takes_only_numbers(endpoint.load(native_archive(endpoint.folder())))


def test_a_handler_service_gets_no_pickle_from_a_preloaded_decoder(tmp_path):
    variables = {
        "SAGEMAKER_HANDLER": "service",
        "SAGESERVE_PRELOAD": "sagemaker_inference.decoder",
        "SAGEMAKER_MODEL_SERVER_WORKERS": 1,
    }
    base_with(tmp_path, f"{ECHO}def model_fn(folder): ...", {"code/service.py": SERVICE})
    with Server(tmp_path, **variables) as server:
        assert_takes_only_numbers(server.ready())


@pytest.mark.only_on("torchserve")
def test_a_handler_on_torchserves_own_worker_gets_no_pickle(tmp_path):
    with served.Endpoint.started(tmp_path, SAGESERVE_STOCK_WORKER="true") as stock:
        assert_takes_only_numbers(stock.load(native_archive(stock.folder())))


def test_the_variable_lets_pickles_in(tmp_path):
    variables = {"SAGESERVE_ALLOW_PICKLE": "true", "SAGEMAKER_MODEL_SERVER_WORKERS": 1}
    with Server(base_with(tmp_path, DECODERS["name"] + ECHO), **variables) as server:
        assert server.ready().invoke(npy(OBJECTS), NPY).body == b"[{'a': None}]"


@pytest.mark.parametrize("decoder", DECODERS.values(), ids=DECODERS)
def test_each_endpoint_in_one_process_follows_its_own_variable(tmp_path, decoder):
    folder = write_model(tmp_path, decoder + ECHO)
    with Endpoint(folder, {"SAGESERVE_ALLOW_PICKLE": "true"}) as lax, Endpoint(folder) as strict:
        assert lax.invoke(npy(OBJECTS), NPY).body == b"[{'a': None}]"
        assert_takes_only_numbers(strict)


def test_bodies_without_pickles_decode_as_the_toolkit_has_them(endpoint):
    model = endpoint.script("""
        from sagemaker_inference.decoder import decode
        def transform_fn(model, body, kind, accept):
            value = decode(body, kind)
            return repr(dict(value) if hasattr(value, "files") else value)
    """)
    records, matrix = np.zeros(1, [("day", "M8[D]")]), scipy.sparse.csr_matrix(NUMBERS)
    assert model.invoke(npy(records), NPY).body.decode() == repr(records)
    assert model.invoke(saved(np.savez, a=NUMBERS), NPY).body.decode() == repr({"a": NUMBERS})
    assert model.invoke(saved(scipy.sparse.save_npz, matrix), NPZ).body.decode() == repr(matrix)
    assert model.invoke(saved(np.savez, format=OBJECTS), NPZ).status == 400


def test_a_scripts_own_files_may_still_hold_pickles(endpoint):
    model = endpoint.script(PUPPET, {"labels.npy": npy(OBJECTS)})
    code = "import numpy, sagemaker_inference.decoder\n"
    reply = model.run(f"{code}reply = numpy.load('labels.npy', allow_pickle=True).tolist()")
    assert reply.json() == OBJECTS.tolist()


def test_the_guard_imports_nothing_heavy():
    source = "import sys, sageserve.backends.guards as g; g.install(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert not {"numpy", "sagemaker_inference", "scipy"} & set(modules)
