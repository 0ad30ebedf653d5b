"""States in which the server cannot serve, and has to say so."""

import signal
import sys
import time

import psutil
import pytest
from support.models import PUPPET, base_with, write_files
from support.server import Server, answer, until

pytestmark = pytest.mark.usefixtures("engine")

ASSERT = "CUDA error: device-side assert triggered"
# Like CUDA, `compute` fails in a process for ever once it has failed there.
LIKE_CUDA = f"""
import os, torch
damaged = []
def compute(data):
    if 13 in data: damaged.append(data)
    if damaged: raise RuntimeError("{ASSERT}")
    return data * 2
def model_fn(model_dir): return compute
"""
HOOKS = {
    "loop": "def predict_fn(data, model): return model(data)",
    "concat": "def predict_fn(data, model): return model(data)",
    "list": "def batch_predict_fn(inputs, model): return [model(each) for each in inputs]",
    "input_fn": "def input_fn(body, kind): return compute(torch.tensor(eval(body))) // 2\n"
    "def predict_fn(data, model): return model(data)",
    "output_fn": "def predict_fn(data, model): return data\n"
    "def output_fn(data, accept): return compute(data).tolist()",
}


def test_a_replacement_that_hangs_in_its_load_makes_the_model_unhealthy(tmp_path):
    load = f"while os.path.exists('{tmp_path}/hang'): time.sleep(0.01)"
    variables = {"PUPPET_LOAD": load, "SAGEMAKER_TS_MIN_WORKERS": 1}
    with Server(base_with(tmp_path, PUPPET), **variables) as server:
        crash = server.ready().invoke({"run": f"Path('{tmp_path}/hang').touch(); os._exit(1)"})
        assert (crash.status, server.get("/ping").status) == (500, 200)
        waiting = server.invoke({})
        assert (waiting.status, server.get("/ping").status) == (503, 503)
        assert "has had no loaded worker for over" in waiting.message
        (tmp_path / "hang").unlink()
        assert server.ready().invoke({}).status == 200


@pytest.mark.parametrize(
    ("word", "name", "moment"),
    [
        pytest.param("ModelServer", "JVM", "Ready", marks=pytest.mark.only_on("torchserve")),
        ("forkserver", "fork server", "Ready"),
        pytest.param("forkserver", "fork server", "Loading", marks=pytest.mark.only_on("direct")),
    ],
)
def test_a_frozen_child_is_fatal(tmp_path, word, name, moment):
    load = "" if moment == "Ready" else "time.sleep(600)"
    variables = {"SAGEMAKER_TS_MIN_WORKERS": 1, "PUPPET_LOAD": load}
    with Server(base_with(tmp_path, PUPPET), **variables) as server:
        assert server.logged(moment)
        workers = server.workers()
        (child := server.child(word)).send_signal(signal.SIGSTOP)
        # A signal takes a moment to stop every thread, in which the JVM could still answer.
        until(lambda: {psutil.Process(t.id).status() for t in child.threads()} == {"stopped"})
        if word == "forkserver":  # So that it is needed.
            for worker in workers:
                worker.kill()
        assert server.invoke({}).status == 503
        assert server.exit_code() == 1
        cause = server.log.splitlines()[-1]
        assert name in cause and "was stopped by a signal" in cause
        assert server.leftovers() == []


def test_a_long_load_and_a_pause_of_everything_are_no_freeze(tmp_path, size):
    """Both outlast the watchdog's limit, which is cut from 20 s to 4 s for the quick trial."""
    limit = size(4, 20)
    code = (
        "from sageserve import entrypoint\n"
        "from sageserve.system import watchdog\n"
        f"watchdog._FROZEN_SECONDS, watchdog._PING_SECONDS = {limit}, 0.1\n"
        "entrypoint.main()"
    )
    load = f"end = time.monotonic() + {1.5 * limit}\nwhile time.monotonic() < end: pass"
    variables = {"PUPPET_LOAD": load, "SAGEMAKER_TS_MIN_WORKERS": size(2, 8)}
    with Server(base_with(tmp_path, PUPPET), [sys.executable, "-c", code], **variables) as server:
        supervisor, children = psutil.Process(server.ready().process.pid), server.children()
        # The children stop first and resume last, so that a ping is unanswered throughout.
        for child in children:
            child.suspend()
        time.sleep(0.5)
        supervisor.suspend()
        time.sleep(1.5 * limit)
        supervisor.resume()
        assert server.get("/ping").status == 200
        for child in children:
            child.resume()
        assert server.invoke({}).status == 200
        assert "ERROR" not in server.log


def test_a_frozen_worker_is_replaced_and_its_request_is_served(endpoint):
    model = endpoint.script(PUPPET, {"model-config.yaml": "responseTimeout: 2"})
    frozen = psutil.Process(model.run("reply = os.getpid()").json())
    frozen.suspend()
    until(lambda: frozen.status() == psutil.STATUS_STOPPED)  # Or it may still take a request.
    assert model.invoke({"n": 1}).json() == {"n": 1}
    assert not frozen.is_running()
    assert f"Worker {frozen.pid} of {model.name!r} was stopped: It is frozen" in endpoint.server.log


def test_a_model_whose_replacements_keep_failing_is_dropped(endpoint):
    server, before = endpoint.server, endpoint.server.workers()
    model = endpoint.script(f"{PUPPET}\nassert not os.path.exists('ruined'), 'it is ruined'")
    assert model.run("Path('ruined').touch(); os._exit(1)").status == 500
    refused = model.invoke({})
    assert (refused.status, server.get("/ping").status) == (503, 200)
    assert "keep failing to load" in refused.message and "ruined" not in refused.message
    assert "failed to load: AssertionError: it is ruined" in server.log
    assert model.invoke({}).status == server.get(f"/models/{model.name}").status == 404
    assert f"The model {model.name!r} is dropped" in server.log
    assert endpoint.try_load(model.folder).status == 500
    assert server.workers() == before
    (model.folder / "ruined").unlink()
    assert endpoint.load(model.folder).invoke({}).status == 200


@pytest.mark.parametrize("place", HOOKS)
def test_after_a_lasting_cuda_error_only_the_culprit_fails(endpoint, place):
    mode = "loop" if place == "loop" else "concat"
    yaml = f"{{batchSize: 4, maxBatchDelay: 100000, batchMode: {mode}}}"
    model = endpoint.script(LIKE_CUDA + HOOKS[place], {"model-config.yaml": yaml})
    first, culprit, *last = map(answer, [model.send([[n]]) for n in (1, 13, 3, 4)])
    assert (culprit.status, model.server.cause_of(culprit)) == (500, f"RuntimeError: {ASSERT}")
    assert [reply.json() for reply in (first, *last)] == [[[2]], [[6]], [[8]]]
    assert [answer(call).json() for call in [model.send([[5]]) for _ in range(4)]] == [[[10]]] * 4
    assert f"of {model.name!r} was stopped: CUDA is unusable" in endpoint.server.log


def test_a_native_handlers_batch_survives_a_lasting_cuda_error(endpoint):
    handler = f"""{LIKE_CUDA}
def handle(data, context):
    return data and [compute(row["body"]) for row in data]
"""
    manifest = '{"model": {"modelName": "m", "handler": "h.py", "configFile": "c.yaml"}}'
    files = {
        "h.py": handler,
        "MAR-INF/MANIFEST.json": manifest,
        "c.yaml": "{batchSize: 3, maxBatchDelay: 100000}",
    }
    model = endpoint.load(write_files(endpoint.folder(), files))
    first, culprit, last = map(answer, [model.send([n]) for n in (1, 13, 3)])
    assert (first.json(), culprit.status, last.json()) == ([1, 1], 500, [3, 3])


@pytest.mark.parametrize(
    ("code", "is_replaced"),
    [
        ("raise RuntimeError('CUDA error: an illegal memory access was encountered')", True),
        (f"try: raise RuntimeError('{ASSERT}')\nexcept Exception: raise KeyError('wrapped')", True),
        (f"def pieces(): yield 'a'; raise RuntimeError('{ASSERT}')\nreply = pieces()", True),
        (
            "def fail(gpu): raise RuntimeError('CUDA error: unknown error')\n"
            "vars(torch.cuda).update(is_initialized=lambda: True, device_count=lambda: 1,"
            " memory_reserved=lambda gpu: 1, synchronize=fail)\n"
            "context.set_response_status(400); reply = 'The script has caught it.'",
            True,
        ),
        ("raise torch.cuda.OutOfMemoryError('CUDA out of memory. Tried to allocate')", False),
        ("raise RuntimeError('CUDA error: out of memory')", False),
        ("raise RuntimeError('CUDA error: invalid device ordinal')", False),
        (f"raise ValueError('Unknown label: {ASSERT}')", False),
    ],
)
def test_which_errors_end_a_worker(endpoint, code, is_replaced):
    model = endpoint.script(PUPPET)
    pid = model.run("reply = os.getpid()").json()
    failing = model.send({"run": code})
    until(lambda: model.metric("sageserve_requests_total") == 2)
    failing.close()
    assert model.metric("sageserve_requests_total", status="200") == 1
    assert (model.run("reply = os.getpid()").json() != pid) == is_replaced
    assert model.unload().status == 200


@pytest.mark.parametrize("victim", ["first", "added"])
def test_a_model_shrinks_to_the_workers_that_load_and_can_grow_again(tmp_path, victim):
    load = f"assert not os.path.exists('{tmp_path}/full'), 'no room for another copy'"
    variables = {"SAGEMAKER_TS_MIN_WORKERS": 1, "SAGEMAKER_TS_MAX_WORKERS": 2}
    with Server(base_with(tmp_path, PUPPET), PUPPET_LOAD=load, **variables) as server:

        def grow(signal_file):
            """Returns the pids of the two workers that answer a backlog."""
            code = f"Path(f'{signal_file}-{{os.getpid()}}').touch(); wait_for('{signal_file}')"
            code += "; reply = os.getpid()"
            calls = [server.send({"run": code}) for _ in range(4)]
            until(lambda: len(list(tmp_path.glob(f"{signal_file.name}-*"))) == 2)
            signal_file.touch()
            return {answer(call).json() for call in calls}

        first = server.ready().invoke({"run": "reply = os.getpid()"}).json()
        (added,) = grow(tmp_path / "go") - {first}
        killed, survivor = (first, added) if victim == "first" else (added, first)
        (tmp_path / "full").touch()
        psutil.Process(killed).kill()
        until(lambda: server.log.count("failed to load") == 3)
        assert server.get("/ping").status == 200
        assert server.logged("A worker cannot be replaced, so 'model' is down to 1.")
        assert server.invoke({"run": "reply = os.getpid()"}).json() == survivor

        (tmp_path / "full").unlink()
        assert len(grow(tmp_path / "again") - {survivor}) == 1
        assert len(server.workers()) == 2


@pytest.mark.only_on("direct")
@pytest.mark.parametrize("obstacle", ["none", "memory", "a lock"])
def test_a_hung_hook_beside_a_long_stream_keeps_no_caller_waiting(tmp_path, obstacle):
    loads = {
        "none": "",
        "memory": "reply = b'x' * 400 * 2**20",
        "a lock": "from fcntl import *; flock(reply := open('lock', 'w'), LOCK_EX | LOCK_NB)",
    }
    variables = {
        "PUPPET_LOAD": loads[obstacle],
        "SAGEMAKER_TS_MIN_WORKERS": 1,
        "SAGEMAKER_TS_RESPONSE_TIMEOUT": 2,
        "SAGESERVE_MEMORY_LIMIT_MB": 1000,
        "SAGESERVE_WORKER_CONCURRENCY": 4,
    }
    with Server(base_with(tmp_path, PUPPET), **variables) as server:
        (old,), pid = server.ready().workers(), {"run": "reply = os.getpid()"}
        pieces = f"(time.sleep(0.05) or 'x' for _ in iter(Path('{tmp_path}/go').exists, True))"
        stream = server.send({"run": f"reply = {pieces}"})
        assert server.invoke({"run": "time.sleep(600)"}).status == 504
        reply = server.invoke(pid)
        assert old.is_running()
        if obstacle == "none":
            assert reply.json() != old.pid and reply.status == 200
        else:
            assert (reply.status, "no replacement" in reply.message) == (503, True)
            assert server.workers() == [old]
        assert server.get("/ping").status == 200

        (tmp_path / "go").touch()
        assert set(answer(stream).body) == set(b"x")
        until(lambda: not old.is_running())
        assert [server.invoke(pid).json()] == [worker.pid for worker in server.workers()]
