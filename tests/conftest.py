import gc
import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Some tests import onnxruntime themselves.
# Tests run side by side, and torch's idle threads would spin on the cores that the others need.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL"] = "O0"  # No test needs a fast package.
pytest.register_assert_rewrite("support")


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the fault trials at full size")
    parser.addoption("--seed", type=int, default=0, help="for the trial of mixed faults")
    parser.addoption(
        "--device", choices=["cpu", "cuda"], default="cpu", help="where tests/device runs models"
    )


@pytest.fixture(scope="module", params=["torchserve", "direct"])
def engine(request):
    """Runs a module's tests once for each engine. A shared server's fixture must ask for it."""
    from support.server import Server

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Server, "engine", request.param)
        yield request.param


@pytest.fixture(scope="module")
def endpoint(request, engine, tmp_path_factory):
    """A multi-model server for a module's tests, with the module's VARIABLES."""
    from support.endpoint import Endpoint

    variables = getattr(request.module, "VARIABLES", {})
    with Endpoint.started(tmp_path_factory.mktemp("base"), **variables) as started:
        yield started


@pytest.fixture
def size(request):
    """Chooses between a trial's two sizes."""
    return lambda quick, long: long if request.config.getoption("--long") else quick


def pytest_collection_modifyitems(items):
    def is_wanted(item):
        only = item.get_closest_marker("only_on")
        return not only or item.callspec.params["engine"] in only.args

    items[:] = filter(is_wanted, items)


def pytest_collection_finish():
    gc.freeze()  # Every full garbage collection would otherwise walk through all the libraries.
