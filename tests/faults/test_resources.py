"""Running short of descriptors, processes and memory."""

import contextlib
import os
import resource
import subprocess

import psutil
import pytest
from support.echo import SCRIPT, Load
from support.endpoint import Endpoint
from support.models import PUPPET, base_with, write_files, write_model
from support.server import SERVE, Server, answer, together, until

pytestmark = pytest.mark.usefixtures("engine")

MIB = 2**20


def with_descriptors(count):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))  # For the test's own connections.
    return ["sh", "-c", f"ulimit -n {count} && exec {SERVE}"]


def ballast(mib):
    return f"ballast = [b'x' * 2**20 for _ in range({mib})]"


def test_idle_connections_make_room(tmp_path):
    with (
        Server(base_with(tmp_path, PUPPET), with_descriptors(1024)) as server,
        contextlib.closing(server.ready().connect()) as regular,
        contextlib.ExitStack() as stack,
    ):
        head = b"POST /invocations HTTP/1.1\r\ncontent-type: a/b\r\ncontent-length: 200000\r\n\r\n"
        idle, upload = [], stack.enter_context(server.raw(head + bytes(100_000)))
        for step in range(1, 41):
            idle += [stack.enter_context(server.raw()) for _ in range(50)]
            if step % 20 == 0:  # So that it is the longest silent at times.
                upload.sendall(bytes(50_000))
            regular.request("GET", "/ping")
            assert regular.getresponse().read() == b'{"status": "Healthy"}'
        assert upload.recv(12) == b"HTTP/1.1 200"
        workers = server.workers()
        for worker in workers:
            worker.kill()
        until(lambda: server.metric("sageserve_worker_restarts_total") == len(workers))
        assert server.get("/ping").status == 200
        assert server.invoke(bytes(MIB), "a/b").body == bytes(MIB)
        assert idle[0].recv(1) == b""
        idle[-1].sendall(b"GET /ping HTTP/1.1\r\n\r\n")
        assert idle[-1].recv(12) == b"HTTP/1.1 200"
        assert "failed to load" not in server.log


@pytest.mark.parametrize(
    "body_size", [0, pytest.param(20_000, marks=pytest.mark.only_on("direct"))]
)
def test_busy_callers_cannot_take_the_last_descriptors(tmp_path, body_size):
    base, wait = base_with(tmp_path, PUPPET), f"wait_for('{tmp_path}/go')".ljust(body_size)
    variables = {"TS_JOB_QUEUE_SIZE": 1000, "SAGEMAKER_TS_MIN_WORKERS": 1}
    with Server(base, with_descriptors(256), **variables) as server:
        server.ready()
        calls = []
        for _ in range(300):
            calls.append(server.send({"run": wait}))
            assert server.get("/ping").status == 200
        server.workers()[0].kill()
        until(lambda: server.metric("sageserve_worker_restarts_total") == 1)
        (tmp_path / "go").touch()
        statuses = [answer(call).status for call in calls]
        assert statuses[0] == 500 and set(statuses[1:]) == {200, 503}
        assert "failed to load" not in server.log


def load_until_refused(endpoint):
    folder, names = write_model(endpoint.folder(), PUPPET), []
    while (reply := endpoint.try_load(folder, f"n{len(names)}")).status == 200:
        names.append(f"n{len(names)}")
        assert len(names) < 100
    assert reply.status == 507, reply.message
    server, first = endpoint.server, f"/models/{names[0]}"
    assert server.invoke({"run": "os._exit(1)"}, path=f"{first}/invoke").status == 500
    assert {server.invoke({}, path=f"/models/{name}/invoke").status for name in names} == {200}
    for name in names[:3]:
        assert server.request("DELETE", f"/models/{name}").status == 200
    until(lambda: endpoint.try_load(folder, "after").status == 200)
    return reply.message


def test_a_load_that_lacks_descriptors_is_507(tmp_path):
    with Endpoint.started(tmp_path, with_descriptors(200)) as endpoint:
        assert "ulimit -n" in load_until_refused(endpoint)


def test_a_load_that_lacks_processes_is_507(tmp_path, engine):
    # The limit is for each user, and root has none.
    user = ["setpriv", f"--reuid={100_000 + os.getpid()}"]
    user += [f"--{kind}-caps=+dac_override" for kind in ("inh", "ambient")]
    if subprocess.run([*user, "true"], capture_output=True).returncode:
        pytest.skip("This system lets us become no user of our own.")
    most = 40 if engine == "direct" else 90 + 2 * os.cpu_count()
    with Endpoint.started(tmp_path, [*user, "prlimit", f"--nproc={most}", SERVE]) as endpoint:
        assert "No more processes or threads" in load_until_refused(endpoint)


@pytest.mark.parametrize(
    "code",
    [
        "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0)); open('model.pt')",
        "import resource; os.getuid() or os.setuid(65534)\n"  # Root has no limit on processes.
        "resource.setrlimit(resource.RLIMIT_NPROC, (0, 0)); os.fork()",
        'raise RuntimeError("can\'t start new thread")',
    ],
)
def test_a_script_that_meets_such_a_limit_in_its_load_is_507(endpoint, code):
    assert endpoint.refusal(f"{PUPPET}\n{code}").status == 507


def test_a_busy_lock_is_no_such_limit(endpoint):
    code = "from fcntl import *\nfor f in open('a', 'w'), open('a'): flock(f, LOCK_EX | LOCK_NB)"
    refusal = endpoint.refusal(f"{PUPPET}\n{code}")
    assert refusal.status == 500 and "BlockingIOError" in refusal.message


@pytest.mark.only_on("direct")
def test_what_a_slow_load_has_taken_is_not_counted_twice(tmp_path):
    with Endpoint.started(tmp_path, SAGESERVE_MEMORY_LIMIT_MB=1000) as endpoint:
        endpoint.script(PUPPET)
        waits = f"os.mkdir('{tmp_path}/begun'); wait_for('{tmp_path}/go')"
        slow = write_model(endpoint.folder(), f"{PUPPET}\n{ballast(300)}\n{waits}")
        quick = write_model(endpoint.folder(), PUPPET)
        (tmp_path / "go").touch()
        for folder in (slow, quick):  # Their next loads claim what these have taken.
            assert endpoint.load(folder).unload().status == 200
        (tmp_path / "go").unlink()
        (tmp_path / "begun").rmdir()
        loading = endpoint.server.send({"model_name": "slow", "url": str(slow)}, path="/models")
        until((tmp_path / "begun").exists)
        endpoint.load(quick)
        (tmp_path / "go").touch()
        assert answer(loading).status == 200
        assert "waits for the others" not in endpoint.server.log


@pytest.mark.only_on("direct")
def test_loads_at_once_fare_as_they_would_one_by_one(tmp_path, size):
    with Endpoint.started(tmp_path, SAGESERVE_MEMORY_LIMIT_MB=1000) as endpoint:
        server, script = endpoint.server, f"{PUPPET}\n{ballast(150)}"

        def loads(scripts):
            folders = [write_model(endpoint.folder(), each) for each in scripts]
            return [lambda folder=folder: endpoint.try_load(folder).status for folder in folders]

        def unload_all():
            for model in server.get("/models").json()["models"]:
                assert server.request("DELETE", f"/models/{model['modelName']}").status == 200

        one_by_one = sorted(load() for load in loads([script] * 8))
        assert one_by_one[1] == 200 and one_by_one[-1] == 507
        for _ in range(size(2, 20)):
            unload_all()
            assert sorted(together(*loads([script] * 8))) == one_by_one
            assert server.metric("sageserve_memory_bytes") < 1000 * MIB
        print(f"Of 8 loads, {one_by_one.count(200)} fit")

        # The innocent one is in its load throughout, and must not even have to begin again.
        unload_all()
        waits = f"os.mkdir('{tmp_path}/begun'); wait_for('{tmp_path}/go')"
        grows = f"wait_for('{tmp_path}/begun'); {ballast(4000)}"
        innocent, hog = loads([f"{script}\n{waits}", f"{PUPPET}\n{grows}"])
        refusals = server.log.count("It does not fit")

        def release():
            until(lambda: server.log.count("It does not fit") > refusals)
            (tmp_path / "go").touch()

        assert together(innocent, hog, release)[:2] == [200, 507]


@pytest.mark.only_on("direct")
def test_memory_figures_follow_writes_to_shared_pages_and_forks(tmp_path):
    write_files(tmp_path, {"shared.py": "table = bytearray(b'x') * 300 * 2**20"})
    with Endpoint.started(tmp_path, SAGESERVE_PRELOAD="shared", PYTHONPATH=tmp_path) as endpoint:
        writer, forker = endpoint.script(PUPPET), endpoint.script(f"{PUPPET}\n{ballast(200)}")
        before = endpoint.server.metric("sageserve_memory_bytes")
        assert writer.metric("sageserve_model_memory_bytes") < 50 * MIB
        code = "from shared import table\nfor at in range(0, len(table), 4096): table[at] = 1"
        assert writer.run(code).status == forker.run("os.fork() or time.sleep(600)").status == 200
        until(lambda: writer.metric("sageserve_model_memory_bytes") > 300 * MIB, seconds=10)
        assert forker.metric("sageserve_model_memory_bytes") > 190 * MIB
        assert endpoint.server.metric("sageserve_memory_bytes") > before + 280 * MIB


def test_a_worker_that_leaks_past_the_budget_is_replaced_between_requests(tmp_path):
    with Endpoint.started(tmp_path, SAGESERVE_MEMORY_LIMIT_MB=1000) as endpoint:
        server = endpoint.server
        large, leaky = endpoint.script(f"{PUPPET}\n{ballast(200)}"), endpoint.script(SCRIPT)
        pid = large.run("reply = os.getpid()").json()
        (first,) = {worker.pid for worker in server.workers()} - {pid}
        # The server is paused meanwhile, or it may look when only part of this has been taken.
        leak = (
            f"import psutil; (server := psutil.Process({server.process.pid})).suspend()\n"
            "sys.leaked = [b'x' * 2**20 for _ in range(600)]\n"
            "server.resume()"
        )
        code = lambda id: leak if id == 20 else "time.sleep(0.02)"  # noqa: E731
        with Load(server.port, 4, 10**7, code=code, path=leaky.path) as load:
            until(lambda: leaky.metric("sageserve_worker_restarts_total") == 1)
            until(lambda goal=load.answered + 10: load.answered > goal)
        assert load.statuses.keys() == {200}
        assert f"Worker {first} of {leaky.name!r} has grown most, by 60" in server.log
        assert server.metric("sageserve_memory_bytes") < 1000 * MIB
        assert large.run("reply = os.getpid()").json() == pid


@pytest.mark.parametrize(
    "start",
    [
        "subprocess.Popen(['sleep', '600'], start_new_session=True, env={}).pid",
        "int(subprocess.check_output('setsid sleep 600 >/dev/null & echo $!', shell=True))",
    ],
    ids=["in its own session", "as a daemon"],
)
def test_a_helper_ends_with_its_worker_and_no_sooner(endpoint, start):
    models = [endpoint.script(PUPPET) for _ in range(3)]
    code = f"import subprocess; reply = {start}"
    helpers = [psutil.Process(model.run(code).json()) for model in models]
    assert models[0].run("os.abort()").status == 500
    assert [helper.is_running() for helper in helpers] == [False, True, True]
    assert models[1].unload().status == 200
    assert [helper.is_running() for helper in helpers] == [False, False, True]
