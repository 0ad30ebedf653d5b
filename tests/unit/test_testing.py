"""`sageserve.testing.Endpoint`, used as a user's own tests would use it."""

import gc
import os
import subprocess
import sys
import threading
import traceback
import weakref

import pytest
import torch
from support.models import PUPPET, assert_predicts, write_files, write_model
from support.server import clean_environment

from sageserve import testing
from sageserve.backends.pytorch.backend import PyTorchBackend
from sageserve.errors import SageserveError
from sageserve.testing import Endpoint

ROWS = [[1, 2, 3, 4]]
SESSIONS = {"SAGEMAKER_ENABLE_STATEFUL_SESSIONS": True}


@pytest.fixture
def puppet(tmp_path):
    return write_files(tmp_path / "puppet", {"code/inference.py": PUPPET})


def run(endpoint, code):
    reply = endpoint.invoke({"run": code})
    assert reply.exception is None
    return reply.json()


def test_the_public_names():
    assert testing.__all__ == ["Endpoint", "EndpointReply", "EndpointSession"]


HOOKS = """
from sagemaker_inference.errors import GenericInferenceToolkitError
async def predict_fn(data, model):
    if not data.any():
        raise GenericInferenceToolkitError(422, "all zeros")
    return model(data.float())
def output_fn(prediction, accept, context):
    context.set_response_header(0, "X-Seen", context.get_request_header(0, "x-trace"))
    context.set_response_status(201)
    return (f"{value}," for value in prediction[0].tolist()) if accept == "text/plain" else "whole"
"""
HANDLER = {
    "MAR-INF/MANIFEST.json": '{"model": {"modelName": "a", "handler": "handler.py"}}',
    "handler.py": "def handle(data, context): return data and [repr(each) for each in data]",
}


@pytest.mark.only_on("direct")
@pytest.mark.parametrize(("script", "files"), [(None, None), (HOOKS, None), (None, HANDLER)])
def test_it_answers_as_the_real_server_does(endpoint, script, files):
    def seen(reply):
        id = reply.headers["x-request-id"]
        headers = {name: value for name, value in reply.headers.items() if value != id}
        return reply.status, headers, reply.body.replace(id.encode(), b"")

    requests = [
        (ROWS, "application/json", None),
        (ROWS * 5000, "application/json", "application/x-npy"),
        (ROWS, "application/json", "text/plain"),
        ("1,2,3,4", "text/csv", "text/csv"),
        ([[0, 0, 0, 0]], "application/json", "*/*"),
        ([[1, 2]], "application/json", None),
        ("[1,", "application/json", None),
        (b"\xff", "image/unknown", None),
        (b"", None, None),
    ]
    real, trace = endpoint.script(script, files), {"X-Trace": "t"}
    with Endpoint(real.folder, {"SAGESERVE_ERROR_DETAILS": "false"}) as local:
        for request in requests:
            assert seen(local.invoke(*request, trace)) == seen(real.invoke(*request, headers=trace))


def test_it_needs_no_java_and_starts_nothing(tmp_path):
    code = f"""if True:
        import sys, threading, psutil
        from sageserve.testing import Endpoint
        with Endpoint(sys.argv[1]) as endpoint:
            status, me = endpoint.invoke({ROWS}).status, psutil.Process()
            print(status, me.children(), me.net_connections(), threading.active_count())
    """
    command = [sys.executable, "-c", code, write_model(tmp_path)]
    variables = clean_environment() | {"PATH": "", "JAVA_HOME": ""}
    assert subprocess.check_output(command, env=variables, text=True) == "200 [] [] 1\n"
    assert os.listdir(tmp_path) == ["model.pt"]


def test_hooks_run_on_the_callers_thread_and_can_be_patched(puppet, monkeypatch):
    with Endpoint(puppet) as endpoint:
        assert run(endpoint, "import threading; reply = threading.get_ident()") == (
            threading.get_ident()
        )
        monkeypatch.setattr("inference.wait_for", lambda file: [file])
        assert run(endpoint, "reply = wait_for('fake')") == ["fake"]
    assert not list(puppet.rglob("__pycache__"))


def test_a_failed_reply_has_the_original_exception(puppet, caplog):
    with Endpoint(puppet, {"TS_MAX_REQUEST_SIZE": 100, "TS_MAX_RESPONSE_SIZE": 100}) as endpoint:
        reply = endpoint.invoke({"run": "{}['gone']"})
        assert (reply.status, reply.json()["message"]) == (500, "KeyError: 'gone'")
        assert (type(reply.exception), reply.exception.args) == (KeyError, ("gone",))
        assert "transform_fn" in [
            f.name for f in traceback.extract_tb(reply.exception.__traceback__)
        ]

        assert "in transform_fn" in caplog.text

        large, long = endpoint.invoke(bytes(101)), endpoint.invoke({"run": "reply = bytes(101)"})
        assert (large.status, long.status) == (413, 500)
        assert "TS_MAX_REQUEST_SIZE" in str(large.exception)
        assert "TS_MAX_RESPONSE_SIZE" in str(long.exception)


def test_a_broken_stream_and_a_failed_test_are_raised_and_it_goes_on(puppet):
    with Endpoint(puppet) as endpoint:
        with pytest.raises(ZeroDivisionError):
            endpoint.invoke({"run": "reply = (str(1 / n) for n in (1, 0))"})
        with pytest.raises(pytest.fail.Exception):
            endpoint.invoke({"run": "import pytest; pytest.fail()"})
        assert run(endpoint, "reply = (str(n) for n in (1, 2))") == 12


def process_state():
    modules = {"inference", "helper", "space", "space.part"} & sys.modules.keys()
    in_torch = torch.is_grad_enabled(), torch.get_num_threads(), torch.empty(0)
    variables = {name: value for name, value in os.environ.items() if "PYTEST" not in name}
    threads = {thread.name for thread in threading.enumerate()} & {"loop"}
    return modules, variables, os.getcwd(), sys.path[:], repr(in_torch), threads


MEDDLER = """
import asyncio, os, sys, torch, helper, space.part
os.environ["LOADED"] = os.environ.get("LOADED", "") + helper.NAME
sys.path.append(os.path.abspath("more"))
if helper.NAME == "a":
    del os.environ["OURS"]
    torch.set_grad_enabled(False), torch.set_default_dtype(torch.float64), torch.set_num_threads(5)
    torch.set_default_device("meta")
async def model_fn(folder):
    assert "FAIL" not in os.environ, "told to"
    return asyncio.create_task(asyncio.sleep(1000))
def transform_fn(*_):
    import helper, late
    return [
        helper.NAME + space.part.NAME + late.NAME + open("name").read() + os.environ["LOADED"],
        os.getenv("GIVEN"), os.getenv("OURS"), torch.is_grad_enabled(), repr(torch.empty(0)),
    ]
"""
AS_A = ["aaaaa", "1", None, False, "tensor(..., device='meta', size=(0,))"]
AS_B = ["bbbbb", None, "test", True, "tensor([])"]


@pytest.fixture
def meddlers(tmp_path, monkeypatch):
    """Two models with modules of the same names. The first changes all that it can."""
    monkeypatch.setenv("OURS", "test")
    for name in "ab":
        modules = ("code/helper.py", "code/space/part.py", "more/late.py")
        files = dict.fromkeys(modules, f"NAME = {name!r}") | {"name": name}
        write_files(tmp_path / name, {"code/inference.py": MEDDLER, **files})
    return tmp_path / "a", tmp_path / "b"


def test_endpoints_in_a_row_see_nothing_of_each_other_and_leave_nothing(meddlers):
    before, (a, b) = process_state(), meddlers
    for folder, env, expected in (
        (a, {"GIVEN": 1}, AS_A),
        (b, None, AS_B),
        (a, {"GIVEN": 1}, AS_A),
    ):
        with Endpoint(folder, env) as endpoint:
            assert endpoint.invoke({}).json() == expected
        assert process_state() == before
    with pytest.raises(AssertionError, match="told to"), Endpoint(a, {"FAIL": 1}):
        pass
    assert process_state() == before


def test_endpoints_can_be_open_together_and_close_in_any_order(meddlers):
    before = process_state()
    a, b = Endpoint(meddlers[0], {"GIVEN": 1}).__enter__(), Endpoint(meddlers[1]).__enter__()
    assert [each.invoke({}).json() for each in (a, b, a, b)] == [AS_A, AS_B] * 2
    assert process_state()[1:5] == before[1:5]
    a.__exit__()
    assert b.invoke({}).json() == AS_B
    b.__exit__()
    assert process_state() == before


def test_an_endpoint_can_be_patched_again_once_a_later_one_has_closed(meddlers, monkeypatch):
    with Endpoint(meddlers[1]) as outer:
        with Endpoint(meddlers[0]):
            pass
        monkeypatch.setattr("helper.NAME", "x")
        assert outer.invoke({}).json()[0] == "xbbbb"


def test_the_tests_own_module_of_the_same_name_comes_back(meddlers, monkeypatch):
    monkeypatch.setitem(sys.modules, "helper", os)
    with Endpoint(meddlers[1]) as endpoint:
        assert endpoint.invoke({}).json() == AS_B
    assert sys.modules["helper"] is os


def test_a_library_keeps_the_folder_that_it_has_added(puppet, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    vendored = write_files(tmp_path / "site-packages" / "_vendor", {"vendored_part.py": ""})
    with Endpoint(puppet) as endpoint:
        run(endpoint, f"sys.path.append({str(vendored)!r}); import vendored_part")
    assert sys.path[-1] == str(vendored)
    assert sys.modules.pop("vendored_part")


def test_the_model_is_let_go_at_the_end(puppet):
    with Endpoint(puppet, {"PUPPET_LOAD": "reply = sys.weights = torch.ones(1)"}) as endpoint:
        run(endpoint, "")
        weights = weakref.ref(vars(sys).pop("weights"))
    gc.collect()
    assert weights() is None


def test_a_batch_is_one_call_and_a_bad_request_fails_alone(tmp_path):
    script = """
        def batch_predict_fn(inputs, model):
            return [len(inputs) if each else ValueError("zero") for each in inputs]
    """
    with Endpoint(write_model(tmp_path, script), {"SAGEMAKER_TS_BATCH_SIZE": 4}) as endpoint:
        first, unread, zero, last = endpoint.invoke_batch([[1], "[1,", [0], [2]])
        with pytest.raises(ValueError, match='"SAGEMAKER_TS_BATCH_SIZE": "5"'):
            endpoint.invoke_batch([[1]] * 5)
    assert (first.json(), unread.status, repr(zero.exception)) == (3, 400, "ValueError('zero')")
    assert (last.json(), last.exception) == (3, None)


@pytest.mark.parametrize("mode", ["loop", "concat"])
def test_the_models_own_settings_and_warm_up_apply(tmp_path, mode):
    script = "sizes = []\ndef predict_fn(data, model): sizes.append(len(data)); return model(data)"
    config = f"{{batchSize: 2, batchMode: {mode}, warmupRequests: [{{file: a.json}}]}}"
    files = {"model-config.yaml": config, "a.json": str(ROWS)}
    with Endpoint(write_model(tmp_path, script, files)) as endpoint:
        for reply in endpoint.invoke_batch([ROWS, ROWS]):
            assert_predicts(reply.json(), ROWS)
        assert sys.modules["inference"].sizes == ([1, 2, 2] if mode == "concat" else [1] * 5)


def test_each_session_has_its_own_state_until_it_closes(puppet):
    count = "reply = context.session['n'] = context.session.get('n', 0) + 1"
    with Endpoint(puppet, SESSIONS) as endpoint:
        with endpoint.session() as one, endpoint.session() as other:
            assert [run(each, count) for each in (one, one, other, one)] == [1, 2, 1, 3]
            assert run(one, "reply = [context.session_id]; context.kept = context.session") == [
                one.id
            ]
        assert run(endpoint, "reply = [context.session, context.kept]") == [None, {}]
        assert one.invoke({}).status == 400


def test_a_wrong_use_says_what_to_do(puppet, caplog):
    with pytest.raises(RuntimeError, match="inside `with"):
        Endpoint(puppet).invoke({})
    with pytest.raises(SageserveError, match="is not a folder"), Endpoint(puppet / "model.tar.gz"):
        pass
    with pytest.raises(SageserveError, match="BATCH_SIZE"):
        Endpoint(puppet, {"SAGEMAKER_TS_BATCH_SIZE": "many"}).__enter__()
    with Endpoint(puppet, {"SAGESERVE_BATCH_MOD": "concat"}) as endpoint:
        assert "Did you mean SAGESERVE_BATCH_MODE?" in caplog.text
        with pytest.raises(ValueError, match="STATEFUL_SESSIONS"), endpoint.session():
            pass
        with pytest.raises(TypeError, match="a list"):
            endpoint.invoke_batch("[1]")


OWN_METRICS = """
import types
def model_fn(model_dir, context):
    context.metrics = types.SimpleNamespace()
    return lambda data: data
"""


def test_a_script_may_replace_the_metrics_of_its_context(tmp_path):
    with Endpoint(write_files(tmp_path / "model", {"code/inference.py": OWN_METRICS})) as endpoint:
        assert endpoint.invoke(ROWS).json() == ROWS


DEFAULTS_ON_THE_CONTEXT = """
def model_fn(model_dir, context):
    context.session_id = context.query_string = "from the load"
def predict_fn(data, model, context):
    if not data.any():
        context.query_string = "from another caller"
    return [context.session_id, context.query_string]
def stream_fn(messages, model):
    yield from messages
"""


def test_what_a_script_sets_never_hides_a_requests_session_id_or_query_string(tmp_path):
    folder = write_files(tmp_path / "model", {"code/inference.py": DEFAULTS_ON_THE_CONTEXT})
    with Endpoint(folder, SESSIONS) as endpoint, endpoint.session() as session:
        assert isinstance(endpoint.invoke([[0]]).exception, AttributeError)
        assert session.invoke(ROWS).json() == [session.id, ""]


OWN_SESSION = """
def model_fn(model_dir, context):
    if not hasattr(context, "session"):
        context.session = {}
"""


def test_a_session_of_the_scripts_own_fails_the_load_if_sessions_are_on(tmp_path):
    folder = write_files(tmp_path / "model", {"code/inference.py": OWN_SESSION})
    with pytest.raises(SageserveError, match="The script sets context"), Endpoint(folder, SESSIONS):
        pass


@pytest.mark.parametrize("batch_mode", ["loop", "concat"])
@pytest.mark.parametrize(
    ("step", "result", "status", "text"),
    [
        ("predict", lambda inputs: [], 500, b""),
        ("encode", lambda request, _: b"x", 500, b"encode returned a bytes"),
        ("encode", lambda request, _: request.reply("x"), 500, b"body is a str"),
        ("encode", lambda request, _: request.reply(iter([b"a", "b"])), 200, b"ab"),
    ],
)
def test_a_backends_mistake_fails_only_its_request(
    tmp_path, monkeypatch, batch_mode, step, result, status, text
):
    if (step, batch_mode) == ("predict", "loop"):
        text = b"gave 0 predictions for 1 inputs"
    monkeypatch.setattr(PyTorchBackend, step, staticmethod(result))
    folder = write_files(tmp_path / "model", {"code/inference.py": "def model_fn(_): return abs"})
    env = {"SAGEMAKER_TS_BATCH_SIZE": 2, "SAGESERVE_BATCH_MODE": batch_mode}
    with Endpoint(folder, env) as endpoint:
        reply = endpoint.invoke(ROWS)
    assert (reply.status, text in reply.body) == (status, True)
