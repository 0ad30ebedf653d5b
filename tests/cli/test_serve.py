import http.client
import json
import shlex
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from botocore.exceptions import EventStreamError
from support.cli import client, run, serve
from support.models import PUPPET, assert_predicts, write_files, write_model
from support.server import until

STREAM = """
def chunks():
    yield b"first"
    wait_for(order["gate"])
    yield b"second"
    if order["fail"]:
        raise ValueError("no more")
reply = chunks()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"), PUPPET)
    flags = ("--workers", "1", "-e", "COLOUR=green")
    with serve(model, *flags, SAGESERVE_HOST="", TS_MAX_REQUEST_SIZE=100_000) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def runtime(server):
    return client(server)


def call(method, order, **more):
    return method(
        EndpointName="any", ContentType="application/json", Body=json.dumps(order), **more
    )


def test_it_listens_on_loopback_only(server):
    processes = [psutil.Process(server.process.pid), *server.children()]
    sockets = [each for process in processes for each in process.net_connections()]
    hosts = {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"}
    assert hosts == {"127.0.0.1"}


def test_flags_and_the_containers_routes_reach_the_server(server):
    assert server.invoke({"run": "reply = [os.environ['COLOUR']]"}).json() == ["green"]
    assert server.metric("sageserve_workers") == 1
    assert server.get("/nowhere").message == "There is no route /nowhere."
    assert server.invoke(bytes(100_000), "a/b").body == bytes(100_000)
    assert server.invoke(bytes(100_001), "a/b").status == 413


def test_a_stream_is_passed_on_as_it_comes_and_stays_broken(server, tmp_path):
    gate = tmp_path / "gate"
    response = server.send({"run": STREAM, "gate": str(gate), "fail": True}).getresponse()
    assert response.read(5) == b"first"
    gate.touch()
    with pytest.raises(http.client.IncompleteRead) as broken:
        response.read()
    assert broken.value.partial == b"second"


def test_boto3_invokes_with_only_the_services_headers(runtime):
    code = """
context.set_response_header(0, "X-Amzn-SageMaker-Custom-Attributes", "out")
reply = {k.lower(): v for k, v in context.get_all_request_header(0).items()}
"""
    answer = call(runtime.invoke_endpoint, {"run": code}, Accept="a/b", CustomAttributes="in")
    assert (answer["ContentType"], answer["CustomAttributes"]) == ("a/b", "out")
    assert answer["InvokedProductionVariant"] == "AllTraffic"
    seen = json.load(answer["Body"])
    assert seen["x-amzn-sagemaker-custom-attributes"] == "in"
    assert "authorization" not in seen


@pytest.mark.parametrize("method", ["invoke_endpoint", "invoke_endpoint_with_response_stream"])
def test_a_failure_is_a_model_error(runtime, method):
    with pytest.raises(runtime.exceptions.ModelError, match=r"server error \(500\)") as caught:
        call(getattr(runtime, method), {"run": "1 / 0"})
    response = caught.value.response
    assert response["ResponseMetadata"]["HTTPStatusCode"] == 424
    assert response["OriginalStatusCode"] == 500
    assert "ZeroDivisionError" in json.loads(response["OriginalMessage"])["message"]


def test_what_the_service_would_refuse_is_a_validation_error(runtime):
    invalid = runtime.exceptions.ValidationError
    with pytest.raises(invalid, match="not a multi-model endpoint"):
        call(runtime.invoke_endpoint, {}, TargetModel="a.tar.gz")
    with pytest.raises(invalid, match="over 26214400 bytes"):
        runtime.invoke_endpoint(EndpointName="any", Body=bytes(25 * 2**20 + 1))
    with pytest.raises(invalid, match="asynchronous"):
        runtime.invoke_endpoint_async(EndpointName="any", InputLocation="s3://bucket/key")


@pytest.mark.parametrize("fail", [False, True])
def test_boto3_streams(runtime, tmp_path, fail):
    gate = tmp_path / "gate"
    order = {"run": STREAM, "gate": str(gate), "fail": fail}
    answer = call(runtime.invoke_endpoint_with_response_stream, order, Accept="text/plain")
    assert answer["ContentType"] == "text/plain"
    parts = (event["PayloadPart"]["Bytes"] for event in answer["Body"])
    assert next(parts) == b"first"
    gate.touch()
    assert next(parts) == b"second"
    if fail:
        with pytest.raises(EventStreamError, match="ModelStreamError"):
            next(parts)
    else:
        assert list(parts) == []


def test_a_broken_stream_is_no_answer_to_invoke_endpoint(runtime, tmp_path):
    with pytest.raises(runtime.exceptions.ModelError, match="broke off"):
        call(runtime.invoke_endpoint, {"run": STREAM, "gate": str(tmp_path), "fail": True})


def test_a_port_in_use_is_named(server, model):
    result = run("serve", model, "--port", server.port)
    assert result.code == 1
    assert f"{server.port}: address already in use. Choose another port with --port" in result.err


def test_a_model_that_cannot_load_ends_the_command(tmp_path):
    result = run("serve", tmp_path, "--port", 0)
    assert result.code == 3
    assert "is empty" in result.err


def test_reload_watches_every_file_but_those_that_each_start_writes(model):
    script = f"""{PUPPET}
LABELS = Path("labels.json").read_text()
Path("started.txt").write_text(str(time.time()))
Path(f"run-{{time.time()}}.txt").touch()
"""
    write_files(model, {"code/inference.py": script, "labels.json": "[1]"})
    with serve(model, "--reload", "--workers", "1", "--engine", "direct") as server:
        assert server.ready().invoke({"run": "reply = LABELS"}).json() == [1]
        write_files(model, {"labels.json": "[2]"})
        server.logged("labels.json changed")
        assert server.invoke({"run": "reply = LABELS"}).json() == [2]
        write_files(model, {"code/inference.py": f"{script}LABELS = '[3]'"})
        server.logged("inference.py changed")
        assert server.invoke({"run": "reply = LABELS"}).json() == [3]
        assert server.log.count("Restarting") == 2


def test_reload_survives_a_broken_edit_and_a_stop_lets_requests_finish(model, tmp_path):
    def edit(line):
        write_files(model, {"code/inference.py": f"{PUPPET}\n{line}\n"})

    def version():
        return server.invoke({"run": "reply = [VERSION]"}).json()

    edit("VERSION = 1")
    with serve(model, "--reload", "--workers", "1") as server:
        server.ready()
        assert version() == [1]
        edit("VERSION = = 2")
        server.logged("Waiting for a change")
        assert "SyntaxError" in server.get("/ping").message
        runtime = client(server)
        with pytest.raises(runtime.exceptions.ServiceUnavailable, match="SyntaxError"):
            call(runtime.invoke_endpoint, {})
        edit("VERSION = 3")
        until(lambda: server.log.count("changed. Restarting.") == 2)
        assert version() == [3]

        begun, gate = tmp_path / "begun", tmp_path / "gate"
        code = f"Path({str(begun)!r}).touch(); wait_for({str(gate)!r}); reply = ['done']"
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(server.invoke, {"run": code})
            until(begun.exists)
            server.process.send_signal(signal.SIGINT)
            server.logged("Stopping on SIGTERM.")
            until(lambda: server.get("/ping").status == 503)
            gate.touch()
        assert answer.result().json() == ["done"]
        assert server.exit_code() == 0
        assert server.leftovers() == []


def test_the_printed_curl_line_works_and_the_server_dies_with_the_command(model, monkeypatch):
    monkeypatch.chdir(model.parent)
    (model.parent / "request.json").write_text("[[1, 2, 3, 4]]")
    with serve(model, "--workers", "1") as server:
        server.logged("curl ")
        line = next(line for line in server.log.splitlines() if "curl " in line)
        answer = subprocess.run([*shlex.split(line), "--noproxy", "*"], capture_output=True)
        assert_predicts(json.loads(answer.stdout), [[1, 2, 3, 4]])
        server.logged(f"Ready on 127.0.0.1:{server.port} ")
        server.stop(signal.SIGKILL)
        until(lambda: not [left for left in server.leftovers() if isinstance(left, list)])


def test_the_direct_engine_is_served_without_java(model):
    with serve(model, "--engine", "direct", PATH="", JAVA_HOME="") as server:
        assert_predicts(server.ready().invoke([[1, 2, 3, 4]]).json(), [[1, 2, 3, 4]])
