"""What only one of the engines promises."""

import os
import signal
import subprocess

import psutil
import pytest
from support.echo import SCRIPT, Load
from support.models import PUPPET, assert_predicts, base_with, write_files, write_model
from support.server import SERVE, Server, answer, until

ROWS = [[1.0, 2.0, 3.0, 4.0]]


def sockets(server):
    processes = [psutil.Process(server.process.pid), *server.children()]
    return [found for process in processes for found in process.net_connections("inet")]


def test_the_start_up_line_names_the_engine(endpoint):
    (line,) = [line for line in endpoint.server.log.splitlines() if "Ready on" in line]
    assert f"with the {endpoint.server.engine} engine" in line


@pytest.mark.only_on("torchserve")
def test_no_callers_byte_reaches_the_jvm(endpoint):
    model, jvm = endpoint.script(PUPPET), endpoint.server.child("ModelServer")
    before = jvm.io_counters().read_chars
    assert model.invoke({}).status == 200
    for size in (15_000, 1_000_000):
        for _ in range(100):
            body = os.urandom(size)
            assert model.invoke(body, "a/b", headers={"x-text": "y" * 7000}).body == body
    with open(f"/proc/{jvm.pid}/maps") as maps:
        assert "memfd:request" not in maps.read()
    assert jvm.io_counters().read_chars - before < 200 * 3000  # Mostly classes that it loads.


@pytest.mark.only_on("torchserve")
def test_torchserve_is_what_hands_out_requests(endpoint):
    model, jvm = endpoint.script(PUPPET), endpoint.server.child("ModelServer")
    jvm.send_signal(signal.SIGSTOP)
    try:
        call = model.send({"n": 1})
        call.sock.settimeout(0.5)
        with pytest.raises(TimeoutError):
            call.sock.recv(1)
    finally:
        jvm.send_signal(signal.SIGCONT)
    call.sock.settimeout(60)
    assert answer(call).json() == {"n": 1}


@pytest.mark.only_on("direct")
def test_it_needs_no_java_no_port_and_no_executable_temp_folder(tmp_path):
    mount = 'mount -t tmpfs -o noexec tmpfs "$TMPDIR"'
    isolate = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*isolate, f"TMPDIR={tmp_path}; {mount}"], capture_output=True).returncode:
        isolate, mount = ["sh", "-c"], "true"
    command = [*isolate, f"{mount} && PATH=/nowhere exec {SERVE}"]
    variables = {"JAVA_HOME": "", "SAGEMAKER_SAFE_PORT_RANGE": "1-1"}
    with Server(base_with(tmp_path), command, **variables) as server:
        assert_predicts(server.ready().invoke(ROWS).json(), ROWS)
        assert {found.laddr.port for found in sockets(server)} == {server.port}
        assert len(server.children()) == 1 + len(server.workers() + server.templates())


@pytest.mark.only_on("direct")
def test_added_workers_leave_under_a_trickle_and_no_request_is_lost(tmp_path):
    variables = {"SAGEMAKER_TS_MAX_WORKERS": 3, "SAGESERVE_WORKER_IDLE_SECONDS": 1}
    with Server(base_with(tmp_path, SCRIPT), **variables) as server:
        with Load(server.ready().port, 1, 10**7, code=lambda id: "time.sleep(0.01)") as trickle:
            for _ in range(2):
                with Load(server.port, 12, 10**7, code=lambda id: "time.sleep(0.01)") as crowd:
                    until(lambda: server.metric("sageserve_workers") == 3)
                until(lambda: len(server.workers()) == 1)
                assert crowd.statuses.keys() == {200}
        assert trickle.statuses.keys() == {200}
        assert "'model' is down to 1" in server.log
        assert server.metric("sageserve_worker_restarts_total") == 0


@pytest.mark.only_on("direct")
def test_with_no_delay_given_callers_are_batched_and_a_lone_one_is_answered(endpoint):
    model = endpoint.script(SCRIPT, {"model-config.yaml": "{batchSize: 8, batchMode: concat}"})
    slow = {"code": lambda id: "time.sleep(0.002)", "path": model.path}
    with Load(endpoint.server.port, 8, 400, **slow) as load:
        assert load.finish().statuses == {200: 400}
    assert model.metric("sageserve_batch_size_count") < 200
    assert model.invoke("7", "a/b").json() == [[7, 1]]


@pytest.mark.only_on("direct")
def test_models_go_to_the_card_with_the_fewest_workers(tmp_path):
    tool = write_files(tmp_path, {"nvidia-smi": "#!/bin/sh\necho 'GPU 0: A'; echo 'GPU 1: B'"})
    (tool / "nvidia-smi").chmod(0o755)
    folder = write_model(tmp_path / "models/m", PUPPET)
    with Server(tmp_path, SAGEMAKER_MULTI_MODEL=True, PATH=f"{tool}:/bin") as server:

        def card_of_new(name):
            server.ready().invoke({"model_name": name, "url": str(folder)}, path="/models")
            code = "reply = [context.system_properties['gpu_id']]"
            return server.invoke({"run": code}, path=f"/models/{name}/invoke").json()[0]

        assert [card_of_new(name) for name in "abcd"] == [0, 1, 0, 1]
        assert [server.request("DELETE", f"/models/{name}").status for name in "bd"] == [200] * 2
        assert [card_of_new(name) for name in "ef"] == [1, 1]
