"""What a caller is told of an exception. Text that is not meant for callers stays in the log."""

import json
import sys

import pytest
from support.endpoint import Endpoint
from support.models import PUPPET, base_with, write_files, write_model
from support.server import Server, together
from support.websocket import Socket

from sageserve import testing
from sageserve.models.packaging import package_mar

pytestmark = pytest.mark.only_on("direct")

SECRET = "cannot reach db://shop:secret@orders"
FAIL = f"raise OSError({SECRET!r})"
HOOKS = f"""
    def check(step, wanted):
        if step == wanted:
            {FAIL}

    def input_fn(body, content_type):
        check("input_fn", body)
        return body

    def predict_fn(data, model):
        check("predict_fn", data)
        return data

    # The name of this hook is in no frame of a traceback.
    output_fn = lambda data, accept: check("output_fn", data) or data
"""
SERVICE = """
    from sagemaker_pytorch_serving_container.handler_service import HandlerService
    service = HandlerService()

    def handle(data, context):
        return service.initialize(context) if data is None else service.handle(data, context)
"""
REFUSING = f"""
    from sagemaker_inference.errors import GenericInferenceToolkitError

    def input_fn(body, content_type):
        if body == "refuse":
            raise GenericInferenceToolkitError(422, "Send a row.")
        {FAIL}
"""


def assert_hidden(server, reply, hook, kind="OSError"):
    id = reply.headers["x-request-id"]
    assert reply.status == 500
    assert reply.message == f"{hook} raised {kind}. See the log for request {id}."
    assert server.logged(f"Request {id} failed with 500: {kind}: ")


@pytest.fixture(scope="module")
def puppet(endpoint):
    return endpoint.script(PUPPET)


def test_each_hook_is_named_and_the_text_is_logged(endpoint):
    model = endpoint.script(HOOKS)
    for hook in ("input_fn", "predict_fn", "output_fn"):
        assert_hidden(model.server, model.invoke(hook, "text/csv"), hook)
    assert model.server.logged(f"failed with 500: OSError: {SECRET}")


def test_in_a_batch_and_before_a_streams_first_chunk(endpoint):
    batched = endpoint.script(
        f"def batch_predict_fn(inputs, model): {FAIL}", {"model-config.yaml": "batchSize: 2"}
    )
    for reply in together(*[lambda: batched.invoke([1])] * 2):
        assert_hidden(endpoint.server, reply, "batch_predict_fn")
    streamed = endpoint.script(
        f"output_fn = lambda chunks, _: chunks\ndef predict_fn(data, model):\n    {FAIL}\n    yield"
    )
    assert_hidden(endpoint.server, streamed.invoke([1]), "predict_fn")


def test_in_a_native_handler(endpoint):
    files = {
        "MAR-INF/MANIFEST.json": json.dumps({"model": {"modelName": "n", "handler": "h.py"}}),
        "h.py": f"def handle(data, context):\n    if data: {FAIL}",
    }
    model = endpoint.load(write_files(endpoint.folder(), files))
    assert_hidden(endpoint.server, model.invoke([1]), "handle")


def test_while_a_prediction_is_written_as_json(puppet):
    reply = puppet.run(
        f"class Lazy:\n  def tolist(_): raise ValueError({SECRET!r})\nreply = Lazy()"
    )
    assert_hidden(puppet.server, reply, "transform_fn", "ValueError")


def test_a_service_may_turn_an_exception_into_an_error_of_its_own(endpoint):
    handler = """
        from sagemaker_inference.errors import GenericInferenceToolkitError
        from sagemaker_inference.transformer import Transformer

        def handle(data, context):
            try:
                return data and [int("a")]
            except ValueError:
                refusal = GenericInferenceToolkitError(400, "Send a number.")
                return Transformer.handle_error(context, refusal, "")
    """
    manifest = json.dumps({"model": {"modelName": "n", "handler": "h.py"}})
    folder = write_files(endpoint.folder(), {"MAR-INF/MANIFEST.json": manifest, "h.py": handler})
    reply = endpoint.load(folder).invoke([1])
    assert (reply.status, reply.body) == (400, b"Send a number.")


@pytest.mark.parametrize("accept", ["application/json", "text/csv", "application/x-npy"])
def test_an_exception_within_a_prediction_is_not_sent(endpoint, accept):
    model = endpoint.script(f"predict_fn = lambda data, model: [OSError({SECRET!r})]")
    reply = model.invoke([1], accept=accept)
    assert (reply.status, b"secret" in reply.body) == (500, False)


def test_a_cancelled_task_in_a_plain_hook_does_not_end_the_worker(puppet):
    reply = puppet.run("import asyncio; raise asyncio.CancelledError")
    assert (reply.status, reply.message) == (500, "transform_fn awaited a task that was cancelled.")


def test_a_lack_of_memory_is_named(puppet):
    reply = puppet.run(f"raise MemoryError({SECRET!r})")
    assert reply.status == 507
    assert reply.message.startswith("transform_fn raised MemoryError, for lack of memory. See ")


FOR_CALLERS = {
    "from sagemaker_inference.errors import *; e = GenericInferenceToolkitError(422, 'No.')": 422,
    "from ts.utils.util import PredictionException as E; e = E('No.', 513)": 513,
}
IN_A_TASK_GROUP = """
import asyncio
async def fail(error):
    raise error
async def run(*errors):
    async with asyncio.TaskGroup() as group:
        for error in errors:
            group.create_task(fail(error))
"""


@pytest.mark.parametrize(("code", "status"), FOR_CALLERS.items())
def test_errors_that_are_meant_for_callers_keep_their_text(puppet, code, status):
    reply = puppet.run(f"{code}; raise e from OSError({SECRET!r})")
    assert (reply.status, reply.message) == (status, "No.")


@pytest.mark.skipif(sys.version_info < (3, 11), reason="TaskGroup came with Python 3.11.")
@pytest.mark.parametrize(("code", "status"), FOR_CALLERS.items())
def test_out_of_a_task_group(puppet, code, status):
    for errors in ("e", "KeyError('beside' + ' it'), ExceptionGroup('inner', [e])"):
        reply = puppet.run(f"{code}\n{IN_A_TASK_GROUP}\nasyncio.run(run({errors}))")
        assert (reply.status, reply.message) == (status, "No.")
    assert puppet.server.logged("KeyError: 'beside it'")
    reply = puppet.run(f"{IN_A_TASK_GROUP}\nasyncio.run(run(OSError({SECRET!r})))")
    assert_hidden(puppet.server, reply, "transform_fn")


@pytest.mark.parametrize("base", ["Exception", "RuntimeError"])
@pytest.mark.parametrize("method", ["__str__", "__repr__", "__eq__", "__bool__", "__getattr__"])
def test_an_exception_with_a_broken_method_does_not_end_the_worker(puppet, base, method):
    pid = puppet.run("reply = os.getpid()").json()
    reply = puppet.run(f"raise type('Odd', ({base},), {{{method!r}: lambda *_: 1 / 0}})('text')")
    assert_hidden(puppet.server, reply, "transform_fn", "Odd")
    assert puppet.run("reply = os.getpid()").json() == pid


def test_a_loads_cause_keeps_its_text(endpoint):
    assert SECRET in endpoint.refusal(f"def model_fn(model_dir): {FAIL}").message
    files = {"model-config.yaml": "warmupRequests: [a.json]", "a.json": "[1]"}
    assert SECRET in endpoint.refusal(f"def predict_fn(data, model): {FAIL}", files).message
    mute = "raise type('Odd', (Exception,), {'__str__': lambda _: 1 / 0})"
    assert "Odd: (its text cannot be shown" in endpoint.refusal(mute).message


def test_a_websockets_reason(tmp_path):
    script = f"def stream_fn(messages, model):\n    {FAIL}\n    yield"
    with Server(base_with(tmp_path, script), SAGEMAKER_MODEL_SERVER_WORKERS=1) as server:
        with Socket(server.ready()) as socket:
            code, reason = socket.receive()
        words, _, id = reason.removesuffix(".").rpartition(" ")
        assert (code, words) == (1011, "stream_fn raised OSError. See the log for request")
        assert server.logged(f"Request {id} failed with 500: OSError: {SECRET}")


@pytest.mark.parametrize("details", [False, True])
def test_a_handler_services_traceback_and_the_setting(tmp_path, details):
    variables = {
        "SAGEMAKER_HANDLER": "service",
        "PYTHONPATH": write_files(tmp_path / "app", {"service.py": SERVICE}),
        "SAGESERVE_ERROR_DETAILS": details,
    }
    with Endpoint.started(tmp_path, **variables) as endpoint:
        model = endpoint.script(REFUSING)
        failed, refused = model.invoke("a", "text/csv"), model.invoke("refuse", "text/csv")
        id = failed.headers["x-request-id"]
        assert (failed.status, refused.status) == (500, 422)
        assert endpoint.server.logged(f"Request {id} failed with 500: OSError: {SECRET}")
    if details:
        assert failed.body.decode().startswith(f"OSError: {SECRET}\nTraceback")
        assert refused.body.startswith(b"Send a row.\nTraceback")
    else:
        assert failed.body.decode() == f"input_fn raised OSError. See the log for request {id}."
        assert refused.body == b"Send a row."


@pytest.mark.only_on("torchserve")
def test_on_torchserves_own_worker(tmp_path):
    with Endpoint.started(tmp_path, SAGESERVE_STOCK_WORKER="true") as stock:
        packaged = stock.folder()
        packaged.mkdir(parents=True)
        package_mar(write_model(tmp_path / "source", HOOKS), packaged / "model.mar")
        manifest = json.dumps({"model": {"modelName": "n", "handler": "service.py"}})
        files = {"MAR-INF/MANIFEST.json": manifest, "service.py": SERVICE, "inference.py": REFUSING}
        service = write_model(stock.folder(), files=files)
        for folder, content_type in [(packaged, "text/csv"), (service, "text/plain")]:
            reply = stock.load(folder).invoke("input_fn", content_type)
            assert reply.status == 500 and b"input_fn raised OSError" in reply.body
            assert b"secret" not in reply.body
        assert stock.server.logged(SECRET)


def test_an_endpoint_in_a_test_shows_the_text_unless_told_not_to(tmp_path):
    folder = write_model(tmp_path, HOOKS)
    for env, is_shown in [({}, True), ({"SAGESERVE_ERROR_DETAILS": "false"}, False)]:
        with testing.Endpoint(folder, env=env) as endpoint:
            assert (SECRET.encode() in endpoint.invoke("input_fn", "text/csv").body) == is_shown
