"""Waits that must have an end, and one that must not be ended."""

import contextlib
import http.client
import os
import re
import resource
import socket
import threading
import time

import pytest
from support.models import PUPPET, base_with, write_model
from support.server import PING_LIMIT, Server, answer, together, until

pytestmark = pytest.mark.usefixtures("engine")

VARIABLES = {"SAGESERVE_CLIENT_TIMEOUT": 5, "TS_JOB_QUEUE_SIZE": 5000}
ENDLESS = {"run": "reply = (time.sleep(0.05) or 'x' for _ in iter(int, 1))"}


@contextlib.contextmanager
def with_unread_output(base):
    """A server whose standard output is a pipe that a script has filled, and that pipe."""
    reader, writer = os.pipe()
    with (
        open(reader, errors="replace") as pipe,
        Server(base, output=writer, SAGEMAKER_TS_MIN_WORKERS=1) as server,
    ):
        os.close(writer)
        fill = (
            "import threading; threading.Thread(target=os.write, args=(1, b'x\\n' * 10**5)).start()"
        )
        assert server.ready().invoke({"run": fill}).status == 200
        # Each of these has some 50 kB logged.
        errors = [server.invoke({"run": "raise ValueError('y' * 50_000)"}) for _ in range(40)]
        assert {reply.status for reply in errors} == {500}
        assert server.get("/ping").status == 200
        yield server, pipe


def test_unread_output_holds_up_neither_replies_nor_a_stop(tmp_path):
    with with_unread_output(base_with(tmp_path, PUPPET)) as (server, _):
        assert server.invoke({"run": "os._exit(1)"}).status == 500
        assert server.invoke({}).status == 200
        assert server.stop() == 0
        assert server.leftovers() == []


@pytest.mark.only_on("direct")
def test_dropped_lines_are_counted_and_the_rest_arrive(tmp_path):
    with with_unread_output(base_with(tmp_path, PUPPET)) as (server, pipe):
        dropped = server.metric("sageserve_log_lines_dropped_total")
        written = 0
        while not (notice := re.search(r"(\d+) log lines were dropped", line := pipe.readline())):
            written += "failed with 500" in line
        assert 0 < dropped == int(notice[1]) == 40 - written


@pytest.mark.only_on("direct")
def test_the_cause_of_a_failure_goes_to_stderr_if_stdout_is_stuck(tmp_path):
    with with_unread_output(base_with(tmp_path, PUPPET)) as (server, _):
        server.child("forkserver").kill()
        assert server.exit_code() == 1
        assert "The fork server was killed" in server.log.splitlines()[-1]


def test_an_unload_cuts_off_streams_and_serves_what_waits_behind_them(endpoint):
    model = endpoint.script(PUPPET)
    streams, behind = [model.send(ENDLESS) for _ in range(2)], model.send({"n": 1})
    until(lambda: model.metric("sageserve_requests_in_flight") == 3)
    for call in (*streams, behind):
        call.sock.settimeout(120)

    def read(stream):
        with pytest.raises(http.client.IncompleteRead) as broken:
            answer(stream)
        return len(broken.value.partial)

    began = time.monotonic()
    unloaded, pieces, _ = together(model.unload, *(lambda s=s: read(s) for s in streams))
    assert time.monotonic() - began > 50
    assert (unloaded.status, answer(behind).json()) == (200, {"n": 1})
    assert pieces > 100


@pytest.mark.parametrize("stage", ["model_fn", "pip"])
def test_an_unload_cancels_a_load_that_hangs(endpoint, tmp_path, stage):
    server, folder = endpoint.server, endpoint.folder()
    processes, files = set(server.children()), set(server.temp.glob("*/*/*"))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        port = silent.getsockname()[1]
        script = f"import socket; socket.create_connection(('127.0.0.1', {port})).recv(1)"
        wheel = f"http://127.0.0.1:{port}/slow-1-py3-none-any.whl"
        write_model(folder, script, {"code/requirements.txt": wheel} if stage == "pip" else {})
        loading = server.send({"model_name": "hung", "url": str(folder)}, path="/models")
        with silent.accept()[0]:
            deletes = together(*[lambda: server.request("DELETE", "/models/hung")] * 2)
    assert 200 in [reply.status for reply in deletes]
    assert {child for child in server.children() if "shim" not in str(child.cmdline())} <= processes
    assert set(server.temp.glob("*/*/*")) <= files
    cancelled = answer(loading)
    assert cancelled.status == 503 and "unloaded before its load had ended" in cancelled.message
    assert endpoint.try_load(write_model(endpoint.folder()), "hung").status == 200
    assert server.request("DELETE", "/models/hung").status == 200


def test_unloads_at_any_moment_of_a_load_leave_nothing(endpoint, size):
    server, folder = endpoint.server, write_model(endpoint.folder())
    processes = set(server.children())
    for step in range(size(20, 200)):
        loading = server.send({"model_name": "brief", "url": str(folder)}, path="/models")
        time.sleep(step % 20 * 0.01)
        until(lambda: server.request("DELETE", "/models/brief").status == 200)
        assert answer(loading).status in (200, 503)
        assert server.get("/models/brief").status == 404
    until(lambda: set(server.children()) <= processes)


@pytest.mark.parametrize("mode", ["loop", "concat"])
def test_thousands_of_callers_hang_up_together(endpoint, tmp_path, mode):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    callers = min(4000, hard * 3 // 4)
    script = f"""
        import os, time
        def predict_fn(data, model):
            while not os.path.exists('{tmp_path}/go'): time.sleep(0.01)
            return data
    """
    yaml = f"{{batchSize: 1000, maxBatchDelay: 100, batchMode: {mode}}}"
    model, slowest = endpoint.script(script, {"model-config.yaml": yaml}), 0
    calls = [model.send([[1]]) for _ in range(callers)]
    until(lambda: model.metric("sageserve_requests_in_flight") == callers)
    leaving = threading.Thread(target=lambda: [call.close() for call in calls])
    leaving.start()
    while model.metric("sageserve_requests_total", status="499") < callers:
        slowest = max(slowest, endpoint.server.time_a_ping())
    leaving.join()
    print(f"{callers} hang-ups: slowest ping {slowest:.3f} s")
    assert slowest < PING_LIMIT
    (tmp_path / "go").touch()
    assert model.invoke([[2]]).json() == [[2]]
    assert model.unload().status == 200


def test_a_slow_but_steady_reader_is_served_whole(endpoint, size):
    model, total = endpoint.script(PUPPET), 10_000_000
    response = model.send({"run": f"reply = bytes({total})"}).getresponse()
    received = 0
    while received < size(1_200_000, total):  # For over twice the timeout, at 100 kB a second.
        received += len(response.read(10_000) or pytest.fail("It was cut off."))
        time.sleep(0.1)
    assert received + len(response.read()) == total
