"""Trials under load. `--long` runs them at full size, and `-rP` shows their figures.

Stops at awkward moments are in `tests/serving/test_lifecycle.py`.
"""

import contextlib
import os
import random
import re
import socket
import struct
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from support.echo import SCRIPT, Load
from support.models import PUPPET, base_with, write_model
from support.server import PING_LIMIT, SERVE, Server, answer, until

pytestmark = pytest.mark.usefixtures("engine")

MIB = 2**20
BATCH = 8
VARIABLES = {
    "SAGEMAKER_TS_MIN_WORKERS": 2,
    "SAGEMAKER_TS_BATCH_SIZE": BATCH,
    "SAGEMAKER_TS_MAX_BATCH_DELAY": 5,
    "SAGEMAKER_TS_RESPONSE_TIMEOUT": 3,
    "SAGESERVE_BATCH_MODE": "concat",
    "TS_JOB_QUEUE_SIZE": 48,
}
CAPACITY = 2 * BATCH + 48
PLENTY = 10_000_000  # For a load that the test ends.


@pytest.fixture(scope="module")
def shared(tmp_path_factory, engine):
    with Server(base_with(tmp_path_factory.mktemp("base"), SCRIPT), **VARIABLES) as server:
        yield server.ready()


@pytest.fixture
def server(shared):
    until(lambda: shared.metric("sageserve_workers") == 2)
    yield shared
    assert Load(shared.port, 8, 100).__enter__().finish().statuses == {200: 100}
    assert "fault in sageserve" not in shared.log


def footprint(server):
    """MiB of memory, and descriptors. Mapped files are left out: other tests share them."""
    processes = [psutil.Process(server.process.pid), *server.children()]
    rollups = "".join(Path(f"/proc/{p.pid}/smaps_rollup").read_text() for p in processes)
    memory = sum(map(int, re.findall(r"Pss_Anon: +(\d+) kB", rollups)))
    return memory // 1024, sum(process.num_fds() for process in processes)


def test_soak(server, size):
    requests = size(10_000, 1_000_000)
    with Load(server.port, 32, requests // 10) as warm_up:
        warm_up.finish()
    before = footprint(server)
    with Load(server.port, 32, requests) as load:
        assert load.finish().statuses == {200: requests}
    until(lambda: footprint(server)[1] <= before[1] + 4)
    after = footprint(server)
    print(f"{requests} right answers; (MiB, descriptors) from {before} to {after}")
    assert 0 < after[0] < before[0] + 25


def test_workers_killed_under_load(server, size):
    kills, chance = size(3, 50), random.Random(0)
    restarts = server.metric("sageserve_worker_restarts_total")
    with Load(server.port, 32, PLENTY, code=lambda id: "time.sleep(0.001)") as load:
        for kill in range(1, kills + 1):
            until(lambda goal=load.answered + 100: load.answered > goal)
            chance.choice(server.workers()).kill()
            until(lambda n=kill: server.metric("sageserve_worker_restarts_total") == restarts + n)
            assert server.get("/ping").status == 200
            until(lambda: server.metric("sageserve_workers") == 2)
    print(f"{kills} kills: {dict(load.statuses)}")
    assert load.statuses.keys() <= {200, 500}
    assert len(load.errors) <= kills * BATCH
    assert all("running the request was killed by SIGKILL" in text for _, text in load.errors)


def test_timeouts_under_load(server, size):
    hangs = ["while True: pass", "os.fork(); time.sleep(600)", "time.sleep(3.2)"] * size(1, 5)
    planted = {500 * (n + 1): code for n, code in enumerate(hangs)}
    processes = len(server.children())
    with Load(server.port, 32, max(planted) + 500, code=lambda id: planted.get(id, "")) as load:
        load.finish()
    print(f"{len(hangs)} hangs: {dict(load.statuses)}")
    assert load.statuses.keys() == {200, 504}
    assert planted.keys() <= {id for id, _ in load.errors}
    assert len(load.errors) <= len(hangs) * BATCH
    until(lambda: server.metric("sageserve_workers") == 2 and len(server.children()) == processes)


def test_a_quick_model_without_batches_loses_only_the_culprits(tmp_path):
    """Such a model's requests are handed over by the handful, which must not show."""
    waits = f"[time.sleep(0.01) for _ in iter(lambda: os.path.exists('{tmp_path}/go'), True)]"
    planted = {1000: "os._exit(1)", 2000: "1 / 0", 3000: waits}
    with (
        Server(base_with(tmp_path, SCRIPT), SAGEMAKER_TS_MIN_WORKERS=2) as server,
        Load(server.ready().port, 32, 5000, code=lambda id: planted.get(id, "")) as load,
    ):
        until(lambda: load.answered == 4999)  # All but the one that waits.
        (tmp_path / "go").touch()
        assert sorted(id for id, _ in load.finish().errors) == [1000, 2000]
        assert server.metric("sageserve_batch_size_bucket", le="1") == server.metric(
            "sageserve_batch_size_count"
        )


@pytest.mark.only_on("direct")
def test_callers_that_stall_hang_up_or_reset(size, tmp_path):
    each = size(40, 200)
    body = f"1 open('{tmp_path}/ran', 'w')".encode().ljust(400)
    request = b"POST /invocations HTTP/1.1\r\nContent-Length: 401\r\n\r\n" + body
    slowest_ping = 0
    with (
        Server(base_with(tmp_path, SCRIPT), SAGESERVE_CLIENT_TIMEOUT=5, **VARIABLES) as server,
        Load(server.ready().port, 8, PLENTY) as load,
        contextlib.ExitStack() as stack,
    ):
        stalled = []
        for _ in range(each):
            stalled += [stack.enter_context(server.raw(part)) for part in (request[:30], request)]
            server.raw(request).close()
            server.send("2", None).close()
            with server.raw(request) as reset:
                reset.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            slowest_ping = max(slowest_ping, server.time_a_ping())
        assert {connection.recv(1) for connection in stalled} == {b""}
    print(f"{5 * each} bad callers: {dict(load.statuses)}; slowest ping {slowest_ping:.3f} s")
    assert load.statuses.keys() == {200}
    assert slowest_ping < PING_LIMIT
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "body_size", [0, pytest.param(2 * MIB, marks=pytest.mark.only_on("direct"))]
)
def test_ten_times_more_callers_than_capacity(size, body_size, tmp_path):
    callers = 10 * CAPACITY
    requests = callers * (size(1, 5) if body_size else size(5, 50))
    # The workers wait for the first refusal, since a busy client might never outrun them.
    code = f"while not os.path.exists('{tmp_path}/go'): time.sleep(0.01)\ntime.sleep(0.005)"
    variables = VARIABLES | {"SAGEMAKER_TS_RESPONSE_TIMEOUT": 120}
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(Server(base_with(tmp_path, SCRIPT), **variables)).ready()
        gateway = psutil.Process(server.process.pid)
        before, peak = gateway.memory_info().rss, 0
        load = stack.enter_context(Load(server.port, callers, requests, body_size, lambda id: code))
        until(lambda: 503 in load.statuses)
        (tmp_path / "go").touch()
        while load.is_running:
            held = 0  # Large bodies lie in memory files, which no process's size includes.
            for fd in os.scandir(f"/proc/{gateway.pid}/fd"):
                with contextlib.suppress(OSError):
                    held += fd.stat().st_size * ("memfd:request" in os.readlink(fd))
            peak = max(peak, gateway.memory_info().rss - before + held)
            time.sleep(0.05)
    print(f"{callers} callers, {body_size} bytes: {dict(load.statuses)}; {peak // MIB} MiB more")
    assert load.statuses.keys() == {200, 503}
    assert load.answered == requests
    # The bodies of the admitted requests, those on their way in, and the connections' own state.
    assert peak < (512 + 32 if body_size else 32) * MIB


@pytest.mark.only_on("direct")
def test_unread_replies_are_bounded(tmp_path):
    """Callers who read nothing ask for ten times the budget, and are all admitted beforehand."""
    budget, each, callers = 50 * MIB, 20 * MIB, 25  # The budget is twice the request limit.
    variables = {"SAGESERVE_MEMORY_LIMIT_MB": 100, "SAGESERVE_CLIENT_TIMEOUT": 120}
    with Server(base_with(tmp_path, PUPPET), SAGEMAKER_TS_MIN_WORKERS=1, **variables) as server:
        status = Path(f"/proc/{server.ready().process.pid}/status")

        def peak():
            return int(re.search(r"VmHWM:\s+(\d+) kB", status.read_text())[1]) * 1024

        code = f"wait_for('{tmp_path}/go'); reply = bytes({each})"
        deaf = [server.send({"run": code}) for _ in range(callers)]
        until(lambda: server.metric("sageserve_requests_in_flight") == callers)
        before, descriptors = peak(), psutil.Process(server.process.pid).num_fds
        connected = descriptors()
        (tmp_path / "go").touch()
        # This request is too large, so it cannot join the queue before the budget is used up.
        until(lambda: server.invoke(b"", headers={"Content-Length": 2**30}).status == 503)
        assert server.logged("was refused with 503: Too many large replies")
        # The first callers are dropped for being in the way, and then the next have their turn.
        until(lambda: descriptors() < connected - 2)
        until(lambda: server.metric("sageserve_requests_total", status="200") > 6)
        print(f"The gateway's peak rose by {(peak() - before) // MIB} MiB")
        # Beyond the budget come the reply that passes it, the worker's next, and copies in transit.
        assert peak() - before < budget + 7 * each
        for connection in deaf:
            connection.close()
        until(lambda: server.invoke({}).status == 200)


@pytest.mark.only_on("direct")
def test_a_full_budget_for_bodies_is_logged(tmp_path):
    # The budget is then twice the request limit, which Multi Model Server's variable sets here.
    variables = {"SAGESERVE_MEMORY_LIMIT_MB": 8, "MMS_MAX_REQUEST_SIZE": MIB}
    with Server(base_with(tmp_path, PUPPET), SAGEMAKER_TS_MIN_WORKERS=1, **variables) as server:
        order = {"run": f"wait_for('{tmp_path}/go'); reply = 1", "ballast": "x" * 900_000}
        admitted = [server.ready().send(order) for _ in range(2)]
        until(lambda: server.metric("sageserve_requests_in_flight") == 2)
        refused = server.invoke(order)
        assert refused.status == 503
        assert server.logged(f"was refused with 503: {refused.message}")
        (tmp_path / "go").touch()
        assert [answer(call).status for call in admitted] == [200, 200]


@pytest.mark.only_on("direct")
def test_a_script_that_prints_without_end(tmp_path):
    with Server(base_with(tmp_path, PUPPET), SAGEMAKER_TS_MIN_WORKERS=1) as server:
        pid = server.ready().invoke({"run": "reply = os.getpid()"}).json()
        for code in (
            "print('x' * 50 * 2**20, end='')",
            "sys.stderr.buffer.write(bytes(range(256)) * 50 * 2**12)",
            "print('\\udc80[PID]1\\n[METRICS]broken' + ' ' * 30_000)",
        ):
            assert server.invoke({"run": f"{code}; reply = os.getpid()"}).json() == pid


def test_a_full_temp_disk(tmp_path):
    mount = 'mount -t tmpfs -o size=16m tmpfs "$TMPDIR"'
    isolate = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*isolate, f"TMPDIR={tmp_path}; {mount}"], capture_output=True).returncode:
        pytest.skip("This system lets us mount no small disk of our own.")
    folder = write_model(tmp_path / "models/a", PUPPET)
    command = [*isolate, f"{mount} && exec {SERVE}"]
    with Server(tmp_path, command, SAGEMAKER_MULTI_MODEL="true") as server:

        def load(name):
            return server.invoke({"model_name": name, "url": str(folder)}, path="/models")

        def invoke(*args):
            return server.invoke(*args, path="/models/a/invoke")

        server.ready()
        assert load("a").status == 200
        filler = "Path(os.environ['TMPDIR'], 'filler')"
        filling = invoke({"run": f"{filler}.write_bytes(bytes(2**25))"})
        assert "No space left" in server.cause_of(filling)
        refusal = load("b")
        assert refusal.status == 507
        assert "No space left" in refusal.message
        assert invoke(bytes(5 * MIB), "a/b").body == bytes(5 * MIB)
        assert invoke({"run": "os._exit(1)"}).status == 500
        assert invoke({"run": f"{filler}.unlink()"}).status == load("b").status == 200
