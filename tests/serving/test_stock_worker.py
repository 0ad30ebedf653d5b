"""SAGESERVE_STOCK_WORKER: archives on TorchServe's own worker."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.cli import SAGESERVE
from support.endpoint import Endpoint
from support.models import assert_predicts, base_with, write_files, write_model
from support.server import Server, answer, clean_environment, until
from support.wheels import build_wheel

from sageserve.models.packaging import package_mar

pytestmark = pytest.mark.only_on("torchserve")

PUPPET = """
    import os, time
    from pathlib import Path
    from ts.handler_utils.utils import send_intermediate_predict_response

    def wait_for(file):
        while not os.path.exists(file):
            time.sleep(0.01)

    def handle(data, context):
        if data is None:
            return None
        if not isinstance(data[0]["body"], dict):
            return [data[0]["body"]]
        send = lambda text: send_intermediate_predict_response(
            [text], context.request_ids, "", 200, context
        )
        scope = {**globals(), **locals(), "reply": ""}
        exec(data[0]["body"]["run"], scope)
        return [scope["reply"]]
"""
ASYNC = """
    import asyncio, os, time

    class Handler:
        def initialize(self, context):
            self.arrivals = 0
            time.sleep(1)  # TorchServe can miss the answer of an instant load.

        async def handle(self, data, context):
            if data[0]["body"] == "crash":
                os._exit(1)
            self.arrivals += 1
            while self.arrivals < 2:
                await asyncio.sleep(0.01)
            return [data[0]["body"]]
"""
CONTINUOUS = """
    left = {}

    def handle(data, context):
        if data is None:
            return None
        ids = list(context.request_ids.values())
        for id, fields in zip(ids, data):
            left[id] = left[id] - 1 if id in left else int(fields["body"])
        context.stopping_criteria = [lambda _, id=id: left[id] == 0 for id in ids]
        return [str(left[id]) for id in ids]
"""
SEQUENCE = """
    import collections, os
    totals = collections.Counter()

    def handle(data, context):
        if data is None:
            return None
        session = context.get_request_header(0, "Session-Id")
        totals[session] += int(data[0]["body"])
        context.set_response_header(0, "Session-Id", session)
        return [[totals[session], os.getpid()]]
"""
PARALLEL = """
    import torch, torch.distributed as dist

    def handle(data, context):
        if data is None:
            return dist.init_process_group("gloo")
        total = torch.tensor(int(data[0]["body"]) * (dist.get_rank() + 1))
        dist.all_reduce(total)
        return [total.item()]
"""
LOOPBACK_UP = """import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS, IFF_UP
os.execv(sys.argv[1], sys.argv[1:])
"""


def archive(folder, handler, config="", **model):
    model = {"modelName": "n", "modelVersion": "7", "handler": "handler.py", **model}
    manifest = {"runtime": "python", "model": model | {"configFile": "own.yaml"}}
    files = {"handler.py": handler, "own.yaml": config}
    return write_files(folder, files | {"MAR-INF/MANIFEST.json": json.dumps(manifest)})


@pytest.fixture(scope="module")
def stock(engine, tmp_path_factory):
    variables = {
        "SAGESERVE_STOCK_WORKER": "true",
        "TS_HEADER_KEY_SEQUENCE_ID": "Session-Id",
        "CUDA_VISIBLE_DEVICES": "GPU-a",
        "TS_JOB_QUEUE_SIZE": 3,
        "TS_MAX_REQUEST_SIZE": 8_000_000,
        "TS_MAX_RESPONSE_SIZE": 7_500_000,
    }
    with Endpoint.started(tmp_path_factory.mktemp("base"), **variables) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def puppet(stock):
    return stock.load(archive(stock.folder(), PUPPET, "mine: 7"))


def test_it_is_torchserves_worker_and_gets_the_whole_request(puppet):
    code = """if True:
        import __main__
        context.set_response_status(201); context.set_response_header(0, "Out", "b")
        reply = [__main__.__file__, context.get_request_header(0, "In"), data[0]["q"].decode()]
        reply.append(context.model_yaml_config["mine"])
    """
    reply = puppet.server.invoke({"run": code}, path=f"{puppet.path}?q=%C3%A9", headers={"In": "a"})
    main, *seen = reply.json()
    assert main.endswith("ts/model_service_worker.py")
    assert (reply.status, reply.headers["Out"], seen) == (201, "b", ["a", "é", 7])
    assert len(reply.headers.get_all("x-request-id")) == 1


def test_a_handler_sees_its_callers_authorization_and_never_our_key(puppet):
    code = "reply = [v for k, v in context.get_all_request_header(0).items() if 'uthoriz' in k]"
    assert puppet.run(code).json() == [""]
    assert puppet.run(code, headers={"Authorization": "Bearer mine"}).json() == ["Bearer mine"]


def test_what_a_handler_prints_reaches_the_log(puppet):
    puppet.run("print('spo' + 'ken', flush=True)")
    assert puppet.server.logged("spoken")


def test_the_cards_keep_their_names_and_can_be_hidden(stock, puppet):
    code = "reply = [os.environ['CUDA_VISIBLE_DEVICES']]"
    assert puppet.run(code).json() == ["GPU-a"]
    assert stock.load(archive(stock.folder(), PUPPET, "deviceType: cpu")).run(code).json() == [""]


def test_requests_whose_callers_have_left_still_fill_the_queue(puppet, tmp_path):
    left = puppet.metric("sageserve_requests_total", status="499")
    for number in range(1, 5):
        with contextlib.closing(puppet.send({"run": f"wait_for('{tmp_path}/go')"})):
            puppet.server.get("/metrics")  # Time for it to be forwarded.
        until(lambda n=number: puppet.metric("sageserve_requests_total", status="499") == left + n)
    assert puppet.run("").status == 503
    (tmp_path / "go").touch()
    until(lambda: puppet.run("").status == 200)


def test_a_worker_that_loses_a_race_waits_for_the_winner(stock, tmp_path):
    race = f"""
    if not os.path.exists("{tmp_path}/done"):
        os.mkdir("{tmp_path}/lock")
        time.sleep(6)
        os.mkdir("{tmp_path}/done")
    """
    model = stock.load(archive(stock.folder(), PUPPET + race, "minWorkers: 2"))
    assert model.unload().status == 200


def test_a_stream_arrives_piece_by_piece(puppet, tmp_path):
    call = puppet.send({"run": f"send('a'); wait_for('{tmp_path}/go'); reply = 'b'"})
    reply = call.getresponse()
    assert reply.read(1) == b"a"
    (tmp_path / "go").touch()
    assert reply.read() == b"b"


def test_our_size_limits_apply_and_not_torchserves(stock):
    model = stock.load(archive(stock.folder(), PUPPET))
    body = os.urandom(7_000_000)
    assert model.invoke(body, "a/b").body == body
    head = f"POST {model.path} HTTP/1.1\r\nContent-Length: 8000001\r\n\r\n"
    with stock.server.raw(head.encode()) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert model.invoke(bytes(7_600_000), "a/b").status >= 500
    assert model.unload().status == 200


def test_a_crash_breaks_a_stream_and_the_worker_is_replaced(stock):
    model = stock.load(archive(stock.folder(), PUPPET))
    helper = model.run("import subprocess; reply = subprocess.Popen(['sleep', '60']).pid").json()
    reply = model.send({"run": "send('a'); time.sleep(0.2); os._exit(1)"}).getresponse()
    with pytest.raises(Exception, match="IncompleteRead"):
        reply.read()
    pid = model.run("reply = os.getpid()").json()
    assert model.metric("sageserve_worker_restarts_total") == 1
    assert model.unload().status == 200
    until(lambda: not psutil.pid_exists(pid) and not psutil.pid_exists(helper), 20)


def test_asynchronous_requests_overlap_also_after_a_crash(stock):
    model = stock.load(archive(stock.folder(), ASYNC, "asyncCommunication: true"))
    for crashes in (True, False):
        calls = [model.send(text, "text/plain") for text in "ab"]
        assert [answer(call).body for call in calls] == [b"a", b"b"]
        if crashes:
            with contextlib.closing(model.send("crash", "text/plain")):
                stock.server.logged(f"A replacement worker for {model.name!r} has loaded.")


def test_continuous_batching(stock):
    model = stock.load(
        archive(stock.folder(), CONTINUOUS, "continuousBatching: true\nbatchSize: 2")
    )
    calls = [model.send(text, "text/plain") for text in "35"]
    assert [answer(call).body for call in calls] == [b"3210", b"543210"]


def test_a_session_stays_on_its_worker(stock):
    config = (
        "{sequenceBatching: true, sequenceMaxIdleMSec: 60000, maxNumSequence: 2, minWorkers: 2}"
    )
    model = stock.load(archive(stock.folder(), SEQUENCE, config))
    replies = [model.invoke("2", "text/plain", headers={"Session-Id": name}) for name in "abab"]
    assert [reply.headers["Session-Id"] for reply in replies] == list("abab")
    totals, pids = zip(*(reply.json() for reply in replies), strict=True)
    assert (totals, pids[:2]) == ((2, 2, 4, 4), pids[2:])


@pytest.mark.skipif(os.system("unshare -rn true") != 0, reason="It needs a network namespace")
def test_one_worker_of_several_processes(tmp_path):
    """torchrun listens on every interface, so this runs in a network of its own."""
    archive(tmp_path / "model", PARALLEL, "parallelType: tp\ntorchrun: {nproc-per-node: 2}")
    sample = write_files(tmp_path, {"five.txt": "5"}) / "five.txt"
    command = [SAGESERVE, "check", tmp_path / "model", "--input", sample, "--json"]
    done = subprocess.run(
        ["unshare", "-rn", sys.executable, "-c", LOOPBACK_UP, *command],
        env=clean_environment() | {"SAGESERVE_STOCK_WORKER": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        timeout=120,
    )
    report = json.loads(done.stdout)
    assert (report["error"], report["steps"]["request"]["reply"]) == (None, "15")


def test_an_archives_own_requirements(stock):
    folder = archive(stock.folder(), PUPPET, requirementsFile="needs.txt")
    wheel = build_wheel(folder, "dep", "1.2", "def main(): print(7)", (), {"dep": "dep:main"})
    write_files(folder, {"needs.txt": f"--no-index\n./{wheel.name}"})
    code = "import dep; reply = dep.__version__ + os.popen('dep').read()"
    assert stock.load(folder).run(code).body == b"1.27\n"


@pytest.mark.parametrize(
    ("handler", "config", "status", "cause"),
    [
        ("import absent", "", 500, "No module named 'absent'"),
        ("import absent", "asyncCommunication: true", 500, "No module named 'absent'"),
        ("import torch; torch.empty(2**50)", "", 507, "allocate"),
        ("import os; os.kill(os.getpid(), 9)", "", 507, "SIGKILL"),
        ("import os; os.abort()", "", 500, "Aborted"),
        ("import time; time.sleep(60)", "startupTimeout: 1", 500, "still loading after 1 s"),
    ],
)
def test_a_failed_load_has_its_cause(stock, handler, config, status, cause):
    refusal = stock.try_load(archive(stock.folder(), handler, config))
    assert (refusal.status, cause in refusal.message) == (status, True), refusal.message


def test_a_plain_folder_is_refused(stock):
    assert "serves only TorchServe archives" in stock.refusal().message


def test_a_single_archive_is_healthy_once_loaded_and_drains_at_a_stop(tmp_path):
    script = f"""
        import os, time
        print("load" + "ing", flush=True)
        while not os.path.exists("{tmp_path}/load"): time.sleep(0.01)
        def predict_fn(data, model):
            open("{tmp_path}/begun", "w").close()
            while not os.path.exists("{tmp_path}/go"): time.sleep(0.01)
            return model(data)
    """
    (tmp_path / "model").mkdir()
    package_mar(write_model(tmp_path / "source", script), tmp_path / "model/a.mar", name="a")
    with Server(tmp_path, SAGESERVE_STOCK_WORKER=1, SAGEMAKER_TS_MIN_WORKERS=1) as server:
        server.logged("loading")
        assert server.get("/ping").status == 503
        (tmp_path / "load").touch()
        call = server.ready().send([[1, 2, 3, 4]])
        until((tmp_path / "begun").exists)
        assert "SAGESERVE_STOCK_WORKER" in server.get("/v1/models").json()["error"]["message"]
        server.process.send_signal(signal.SIGTERM)
        until(lambda: server.get("/ping").status == 503)
        (tmp_path / "go").touch()
        assert_predicts(answer(call).json(), [[1, 2, 3, 4]])
        assert (server.exit_code(), server.leftovers()) == (0, [])


def test_a_single_archive_that_cannot_load_ends_the_server(tmp_path):
    archive(tmp_path / "model", "def handle(data, context): raise KeyError('weights')")
    with Server(tmp_path, SAGESERVE_STOCK_WORKER=1) as server:
        assert server.exit_code() == 3
        assert "KeyError: 'weights'" in server.log.splitlines()[-1]
        assert server.leftovers() == []


def test_the_direct_engine_refuses_it(tmp_path):
    with Server(base_with(tmp_path), SAGESERVE_STOCK_WORKER=1, SAGESERVE_ENGINE="direct") as server:
        assert server.exit_code() == 2
        assert "SAGESERVE_STOCK_WORKER needs TorchServe's JVM" in server.log
