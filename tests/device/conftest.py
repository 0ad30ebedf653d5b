"""A few tests of all that can differ on a GPU. They run on the device that `--device` names.

They share one server on the direct engine, so they need no Java, and they make their own models.
"""

import os
import shutil

import pytest
import torch
from support.endpoint import Endpoint


@pytest.fixture(scope="session")
def device(request):
    """`cpu` or `cuda`. Without a usable GPU, `cuda` ends the run, so that nothing passes."""
    name = request.config.getoption("--device")
    if name == "cuda" and (problem := _why_no_gpu()):
        pytest.exit(f"--device cuda needs a GPU, but {problem}", pytest.ExitCode.TESTS_FAILED)
    return name


@pytest.fixture(scope="session")
def served(device, tmp_path_factory):
    """A multi-model endpoint, which may use the GPUs only with `--device cuda`."""
    if device == "cuda":
        variables = {name: value for name, value in os.environ.items() if name.startswith("CUDA_")}
    else:
        variables = {"TS_NUMBER_OF_GPU": 0}
    base = tmp_path_factory.mktemp("base")
    with Endpoint.started(base, SAGESERVE_ENGINE="direct", **variables) as started:
        yield started


@pytest.fixture
def endpoint(served):
    """That endpoint. A test's models are unloaded after it, since each worker holds GPU memory."""
    start = len(served.server.log)
    yield served
    print(served.server.log[start:])
    for model in served.server.get("/models").json()["models"]:
        assert served.server.request("DELETE", f"/models/{model['modelName']}").status == 200


def _why_no_gpu():
    try:
        torch.ones(1, device="cuda").item()
    except (AssertionError, RuntimeError) as error:
        return f"torch {torch.__version__} cannot use one: {error}"
    if not shutil.which("nvidia-smi"):
        return "nvidia-smi, by which the server counts GPUs, is not on PATH."
    return None
