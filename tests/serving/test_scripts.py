"""The habits of real inference scripts, each of which a replacement must keep."""

import io
import json

import pytest
import torch
from support.models import PUPPET, assert_predicts
from support.server import answer

ROWS = [[1.0, 2.0, 3.0, 4.0]]
ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
VARIABLES = {"TS_MAX_RESPONSE_SIZE": 100_000}


@pytest.fixture(scope="module")
def puppet(endpoint):
    return endpoint.script(PUPPET)


@pytest.fixture(scope="module")
def mirror(endpoint):
    return endpoint.script("""
        def transform_fn(model, body, content_type, accept):
            text = body if isinstance(body, str) else body.decode("latin-1")
            return [type(body).__name__, text, content_type, accept], "application/json"
    """)


def test_defaults_fill_the_gaps(endpoint):
    model = endpoint.script("def predict_fn(data, model): return model(data * 2)")
    assert_predicts(model.invoke(ROWS).json(), [[2, 4, 6, 8]])


def test_columns_by_name(endpoint):
    model = endpoint.script(None, {"model-config.yaml": "csvColumns: [a, b, c, d]"})
    assert_predicts(model.invoke("id,D,c,b,a\nx,4,3,2,1", "text/csv").json(), ROWS)
    assert_predicts(model.invoke({"d": 4, "c": 3, "b": 2, "a": 1, "id": "x"}).json(), ROWS)
    endpoint.script(PUPPET, {"model-config.yaml": "csvColumns: [a]"})
    assert "csvColumns has no effect" in endpoint.server.log


def test_a_wrong_shape_is_the_callers_fault_unless_a_hook_made_it(endpoint):
    reply = endpoint.script().invoke("1,2,3", "text/csv")
    assert (reply.status, "shape [1, 3]" in reply.message) == (400, True)
    assert "(1x3 and 4x8)" in reply.message
    assert endpoint.script("def model_fn(_): return lambda x: [].size").invoke(ROWS).status == 500
    script = "import torch\ndef input_fn(body, kind): return torch.ones(1, 3)"
    assert endpoint.script(script).invoke(ROWS).status == 500


def test_a_generator_from_predict_fn_is_named(endpoint):
    reply = endpoint.script("def predict_fn(data, model): yield 1").invoke(ROWS, accept="text/csv")
    assert (reply.status, "type generator" in reply.message) == (500, True)


def test_load_hooks_run_in_order(endpoint):
    model = endpoint.script("""
        calls = []
        def pre_model_fn(model_dir): calls.append("pre")
        def model_fn(model_dir): calls.append("model"); return "it"
        def model_warmup_fn(model_dir, model): calls.append("warm " + model)
        def predict_fn(data, model): return calls
    """)
    assert model.invoke(ROWS).json() == ["pre", "model", "warm it"]


def test_transform_fn_excludes_the_other_request_hooks(endpoint):
    refusal = endpoint.refusal("""
        def transform_fn(model, body, content_type, accept): ...
        def output_fn(prediction, accept): ...
    """)
    assert "transform_fn and also output_fn" in refusal.message


def test_hooks_are_called_positionally_with_every_standard_argument(endpoint):
    model = endpoint.script("""
        def input_fn(x, kind="text/plain"): return kind
        def predict_fn(model, data=None): return model
        def output_fn(p, response_content_type="text/plain"): return [p, response_content_type]
    """)
    assert model.invoke("", "a/b", "c/d").json() == ["a/b", "c/d"]


def test_one_extra_parameter_gets_the_context_unless_it_has_a_real_default(endpoint):
    model = endpoint.script("""
        def bare(function):
            return lambda *args, **kwargs: function(*args, **kwargs)
        def model_fn(model_dir, anything): return type(anything).__name__
        def input_fn(body, kind, device="cpu"): return device
        @bare
        def predict_fn(data, model): return [data, model]
        def output_fn(p, accept, ctx=None): return [*p, type(ctx).__module__]
    """)
    assert model.invoke("").json() == ["cpu", "Context", "ts.context"]


def test_a_hook_with_the_wrong_parameters_fails_the_load(endpoint):
    assert "def input_fn(body, content_type)" in endpoint.refusal("def input_fn(a): ...").message


def test_the_context_is_torchserves(puppet):
    reply = puppet.run("reply = [context.system_properties, context.get_request_id()]")
    properties, request_id = reply.json()
    assert properties["gpu_id"] is None
    assert properties["model_dir"] == str(puppet.folder)
    assert request_id == reply.headers["x-request-id"]


@pytest.mark.parametrize("spell", [str, str.lower, str.upper])
def test_headers_go_in_and_out_in_any_letter_case(puppet, spell):
    code = (
        f"value = context.get_request_header(0, {ATTRIBUTES!r})\n"
        f"context.set_response_header(0, {spell(ATTRIBUTES)!r}, value + '!')\n"
        "context.set_response_status(201)"
    )
    reply = puppet.run(code, headers={spell(ATTRIBUTES): "trace=1"})
    assert (reply.status, reply.headers[ATTRIBUTES]) == (201, "trace=1!")


def test_text_in_a_reply_header_stays_text(puppet):
    reply = puppet.run(
        r"context.set_response_header(0, 'a', 'é\r\nb: c');"
        "context.set_response_header(0, 'Content-Length', 1); reply = 'whole'"
    )
    assert reply.headers["a"].encode("latin-1").decode() == "é  b: c"
    assert (reply.headers["b"], reply.body) == (None, b"whole")
    assert "'a b'" in puppet.run("context.set_response_header(0, 'a b', 'c')").message


@pytest.mark.parametrize(
    ("content_type", "accept", "body_type", "seen_accept"),
    [
        ("application/json", None, "str", "application/json"),
        ("text/csv", "*/*", "str", "application/json"),
        ("text/csv; charset=utf-8", "Text/CSV;q=1, a/b", "bytearray", "Text/CSV;q=1, a/b"),
        ("Application/JSON", "a/b", "bytearray", "a/b"),
        ("text/plain", "a/b", "bytearray", "a/b"),
        (None, "a/b", "bytearray", "a/b"),
    ],
)
def test_types_arrive_verbatim(mirror, content_type, accept, body_type, seen_accept):
    seen = mirror.invoke("{not parsed", content_type, accept).json()
    assert seen == [body_type, "{not parsed", content_type, seen_accept]


@pytest.mark.parametrize(
    "content_type",
    ["text/plain", "application/x-www-form-urlencoded", "multipart/form-data; boundary=x"],
)
@pytest.mark.parametrize("repeats", [1, 300])
def test_binary_and_form_bodies_arrive_whole(puppet, content_type, repeats):
    body = b"--x\r\na=1&b=%zz\r\n" + bytes(range(256)) * repeats
    reply = puppet.invoke(body, content_type)
    assert (reply.body, reply.headers["Content-Type"]) == (body, content_type)


@pytest.mark.parametrize(
    ("value", "body"),
    [("'é'", "é".encode()), (r"b'\xff'", b"\xff"), ("bytearray(b'x')", b"x"), ("''", b"")],
)
def test_text_and_bytes_go_out_as_they_are(puppet, value, body):
    reply = puppet.run(f"reply = ({value}, 'a/b', 'ignored')")
    assert (reply.body, reply.headers["Content-Type"]) == (body, "a/b")


@pytest.mark.parametrize("value", [{"a": [1]}, [1, "b"], 1.5, None])
def test_other_values_become_json_under_the_accept_value(puppet, value):
    reply = puppet.run(f"reply = {value!r}", accept="text/x")
    assert (reply.json(), reply.headers["Content-Type"]) == (value, "text/x")


def test_a_tensor_becomes_torch_save_bytes(puppet):
    body = puppet.run("reply = torch.arange(3)").body
    assert torch.load(io.BytesIO(body)).tolist() == [0, 1, 2]


def test_the_default_output_takes_more_than_tensors(endpoint):
    model = endpoint.script("""
        import numpy as np, torch
        def input_fn(body, kind): return body
        def predict_fn(data, model): return eval(data)
    """)
    for code, value in {
        "np.array(['a', 'b'])": ["a", "b"],
        "np.array([{'a': 1}, None])": [{"a": 1}, None],
        "[{'score': torch.tensor(0.5)}]": [{"score": 0.5}],
        "'text'": "text",
    }.items():
        assert model.invoke(code).json() == value


def test_the_model_is_opaque_and_gradients_stay_on_in_a_users_predict(endpoint):
    model = endpoint.script("""
        import torch
        def model_fn(model_dir): return {"net": torch.nn.Dropout()}, "labels"
        def predict_fn(data, model):
            data.requires_grad_().square().sum().backward()
            return [model[0]["net"].training, model[1], data.grad]
    """)
    assert model.invoke(ROWS).json() == [True, "labels", [[2, 4, 6, 8]]]


def test_the_default_predict_uses_eval_and_no_gradients(endpoint):
    model = endpoint.script("""
        import torch
        class Net(torch.nn.Module):
            def forward(self, x): return [self.training, torch.is_grad_enabled()]
        def model_fn(model_dir): return Net()
    """)
    assert model.invoke(ROWS).json() == [False, False]


def test_one_requests_hooks_finish_before_the_next_on_the_main_thread(endpoint):
    script = """
        import threading
        def input_fn(body, kind):
            global kept
            kept = body
        def predict_fn(data, model): return threading.current_thread() is threading.main_thread()
        def output_fn(on_main, accept, context):
            return [kept, on_main, context.get_request_header(0, "n"), accept]
    """
    model = endpoint.script(script, {"model-config.yaml": "{batchSize: 3, maxBatchDelay: 50000}"})
    calls = [model.send(n, accept=f"a/{n}", headers={"n": n}) for n in "123"]
    assert [answer(call).json() for call in calls] == [[n, True, n, f"a/{n}"] for n in "123"]


def test_the_usual_libraries_are_importable(puppet):
    code = (
        "import boto3, six\n"
        "from sagemaker_inference import content_types, decoder, encoder, errors\n"
        "reply = encoder.encode(decoder.decode('1,2', content_types.CSV), content_types.JSON)"
    )
    assert puppet.run(code).json() == [1, 2]


def test_code_comes_first_on_the_path_then_the_root_then_what_is_installed(endpoint):
    files = {
        "code/__init__.py": "",
        "code/model.py": "where = 'code'",
        "model.py": "where = 'root'",
        "utils.py": "where = 'root'",
        "code/psutil.py": "where = 'code'",
        "code/lib/extra.py": "where = 'lib'",
    }
    code = "import model, utils, psutil, extra, pdb\nreply = [model, utils, psutil, extra]\n"
    reply = endpoint.script(PUPPET, files).run(code + "reply = [m.where for m in reply]")
    assert reply.json() == ["code", "root", "code", "lib"]


def test_scripts_run_from_where_they_lie_and_leave_no_bytecode(puppet):
    reply = puppet.run("reply = [os.getcwd(), __file__, os.path.exists('model.pt')]").json()
    assert reply == [str(puppet.folder), str(puppet.folder / "code/inference.py"), True]
    assert not list(puppet.folder.rglob("__pycache__"))


def test_argparse_at_import_and_classes_attached_to_main(endpoint):
    model = endpoint.script("""
        import argparse, pickle, __main__
        size = argparse.ArgumentParser().parse_args()
        class Net: ...
        __main__.Net = Net
        def model_fn(model_dir): return pickle.loads(b"c__main__\\nNet\\n)R.")
        def predict_fn(data, model): return type(model).__name__
    """)
    assert model.invoke(ROWS).json() == "Net"


def test_prints_and_info_logging_reach_the_log_and_debug_does_not(puppet):
    puppet.run(
        "import logging; logging.debug('a' + 'debug'); logging.info('an' + 'info');"
        "own = logging.getLogger('own'); own.addHandler(logging.StreamHandler(sys.stdout));"
        "own.info('own' + 'line'); print('a' + 'print')"
    )
    log = puppet.server.log
    assert [word in log for word in ("adebug", "aninfo", "ownline", "aprint")] == [0, 1, 1, 1]


@pytest.mark.only_on("direct")
def test_thread_variables_set_by_the_script_take_effect(endpoint):
    model = endpoint.script("""
        import os
        os.environ["OMP_NUM_THREADS"] = "1"
        import torch
        def predict_fn(data, model): return torch.get_num_threads()
    """)
    assert model.invoke(ROWS).json() == 1


def test_the_variables_that_scikit_learn_sets_cause_no_second_import(endpoint):
    endpoint.script("import os; os.environ['KMP_DUPLICATE_LIB_OK'] = 'True'; print('imported!')")
    assert endpoint.server.log.count("imported!") == 1


@pytest.mark.only_on("direct")
def test_a_cold_worker_keeps_its_share_of_the_threads(endpoint):
    script = f"{PUPPET}\nos.environ['OMP_PROC_BIND'] = 'false'"
    model = endpoint.script(script, {"model-config.yaml": "maxWorkers: 4096"})
    assert model.run("reply = torch.get_num_threads()").json() == 1


def test_a_function_named_nearly_like_a_hook_gets_a_warning(endpoint):
    endpoint.script("def predict(data, model): ...\ndef helper(): ...")
    assert "Did you mean predict_fn?" in endpoint.server.log
    assert "script's helper" not in endpoint.server.log


def test_a_misspelt_hook_fails_the_load_unless_an_import_fails_first(endpoint):
    script = "def predict_fun(data, model): ...\ndef ouput_fn(a, b): ..."
    message = endpoint.refusal(script).message
    assert "predict_fun is not a hook, and nothing uses it. Did you mean predict_fn?" in message
    assert "Did you mean output_fn?" in message
    message = endpoint.refusal(f"{script}\nimport absent").message
    assert ("No module named 'absent'" in message, "predict_fun" in message) == (True, False)


def test_an_unnamed_script_fails_the_load_unless_an_empty_one_keeps_the_defaults(endpoint):
    files = {"code/serve.py": "def predict_fn(data, model): return 'mine'"}
    assert "set SAGEMAKER_PROGRAM=serve.py" in endpoint.refusal(files=files).message
    model = endpoint.script(files=files | {"code/inference.py": ""})
    assert_predicts(model.invoke(ROWS).json(), ROWS)


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        ("raise ValueError('no\\nway')", 500, "ValueError: no\nway"),
        ("raise RuntimeError('CUDA driver is old')", 500, "CUDA driver is old"),
        ("raise MemoryError", 507, "MemoryError"),
        ("torch.empty(2**50)", 507, "allocate"),
        ("raise torch.cuda.OutOfMemoryError('full')", 507, "full"),
        ("raise RuntimeError('CUDA driver error: out of memory')", 507, "driver"),
        ("raise RuntimeError('CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when')", 507, "CUBLAS"),
        ("raise RuntimeError('CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED')", 507, "DNN"),
        ("raise RuntimeError('cuDNN error: CUDNN_STATUS_ALLOC_FAILED')", 507, "cuDNN"),
        ("raise RuntimeError('cuFFT error: CUFFT_ALLOC_FAILED')", 507, "cuFFT"),
        ("raise RuntimeError('Triton Error [CUDA]: out of memory')", 507, "Triton"),
        ("raise RuntimeError('cuDNN error: CUDNN_STATUS_BAD_PARAM')", 500, "cuDNN"),
        ("raise KeyError('wrapped') from MemoryError()", 507, "wrapped"),
        ("raise E.GenericInferenceToolkitError(422, 'odd')", 422, "odd"),
        ("raise E.BaseInferenceToolkitError(413, 'big', 'é\\n')", 413, "big"),
        ("raise E.UnsupportedFormatError('a/b')", 500, "a/b"),
        ("import ts.utils.util as u; raise u.PredictionException('mine', 418)", 418, "mine"),
        ("reply = object()", 500, "object"),
        ("reply = b'x' * 100_001", 500, "TS_MAX_RESPONSE_SIZE"),
    ],
)
def test_errors_keep_their_status_and_cost_no_worker(puppet, code, status, message):
    reply = puppet.run(f"import sagemaker_inference.errors as E\n{code}")
    assert (reply.status, reply.headers["Content-Type"]) == (status, "application/json")
    assert message in puppet.server.cause_of(reply)
    assert b"Traceback" not in reply.body
    assert reply.json()["requestId"] in puppet.server.log
    assert puppet.metric("sageserve_worker_restarts_total") == 0


def test_the_traceback_goes_to_the_log(puppet):
    request_id = puppet.run("1 / 0").json()["requestId"]
    entry = puppet.server.log.partition(request_id)[2]
    assert f'File "{puppet.folder}/code/inference.py"' in entry


def test_the_models_yaml_reaches_the_context(endpoint):
    model = endpoint.script(PUPPET, {"model-config.yaml": "batchSize: 1\nhandler: {top: é}"})
    config = json.loads(model.run("reply = context.model_yaml_config").body)
    assert config["handler"] == {"top": "é"}
    assert config["responseTimeout"] == 120


def test_a_script_may_have_its_own_use_for_context_session(endpoint):
    model = endpoint.script("""
        def predict_fn(data, model, context):
            if not hasattr(context, "session"):
                context.session = "a client"
            return [context.session, context.session_id]
    """)
    assert model.invoke([1]).json() == ["a client", None]
