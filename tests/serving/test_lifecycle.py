"""Starting, failing and stopping with a single model."""

import json
import os
import signal
import socket

import psutil
import pytest
from support.models import PUPPET, base_with, write_files
from support.server import Server, answer, together, until

from sageserve.config import properties


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return base_with(tmp_path_factory.mktemp("base"), PUPPET)


def run(code):
    return {"run": code}


def held(tmp_path, name, then=""):
    """A request that says when it has begun, and runs until the file `go` appears."""
    return run(f"Path('{tmp_path}/{name}').touch(); wait_for('{tmp_path}/go'); reply = 1; {then}")


def in_every_worker(server, tmp_path, workers, expression):
    calls = [server.send(held(tmp_path, n, f"reply = {expression}")) for n in range(workers)]
    until(lambda: all((tmp_path / str(n)).exists() for n in range(workers)))
    (tmp_path / "go").touch()
    return [answer(call).json() for call in calls]


def model_block(server):
    return json.loads(properties.loads(server.config)["models"])["model"]["1.0"]


def test_ping_waits_for_every_worker_and_the_load_has_its_own_timeout(base, tmp_path):
    load = (
        f"try: os.mkdir('{tmp_path}/first'); print('one is in')\n"
        f"except OSError: time.sleep(1.5); print('one waits'); wait_for('{tmp_path}/loaded')"
    )
    variables = {"SAGEMAKER_MODEL_SERVER_WORKERS": 2, "SAGEMAKER_TS_RESPONSE_TIMEOUT": 1}
    with Server(base, PUPPET_LOAD=load, **variables) as server:
        assert server.logged("one waits")
        assert server.get("/ping").status == server.invoke({}).status == 503
        (tmp_path / "loaded").touch()
        assert len(server.ready().workers()) == 2


def test_by_default_each_core_has_a_worker_with_one_thread_and_its_own_seed(base, tmp_path):
    from sageserve.system.machine import usable_cores

    with Server(base) as server:
        facts = (
            "[torch.get_num_threads(), torch.rand(1).item(),"
            "__import__('numpy').random.rand(), __import__('random').random()]"
        )
        cores = usable_cores()
        threads, *draws = zip(*in_every_worker(server.ready(), tmp_path, cores, facts), strict=True)
        assert set(threads) == {1}
        assert [len(set(draw)) for draw in draws] == [cores] * 3


def test_settings_from_every_source(base, tmp_path):
    file = """
        # Baked into the image.
        inference_address=http://0.0.0.0:1
        max_request_size=$$LIMIT$$
        vmargs=-Dmine=yes -XX:+UseG1GC
        models={"model": {"1.0": {\\
            "batchSize": 4, "maxBatchDelay": 7, "responseTimeout": 33}}}
    """
    variables = {
        "TS_CONFIG_FILE": write_files(tmp_path, {"ts.properties": file}) / "ts.properties",
        "LIMIT": 200,
        "TS_MANAGEMENT_ADDRESS": "http://0.0.0.0:2",
        "TS_BLACKLIST_ENV_VARS": "SECRET.*",
        "SECRET_KEY": "hidden",
        "SAGEMAKER_TS_BATCH_SIZE": 2,
        "SAGEMAKER_TS_MAX_WORKERS": "",
        "SAGEMAKER_TS_BATCHSIZE": 9,
        "SAGEMAKER_MODEL_SERVER_WORKERS": 2,
        "SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT": "text/x",
        "SAGEMAKER_CONTAINER_LOG_LEVEL": 30,
        "OMP_NUM_THREADS": 2,
        "TMPDIR": tmp_path / f"a long, odd $$name$$ é {'x' * 80}",
    }
    variables["TMPDIR"].mkdir()
    with Server(base, **variables) as server:
        server.ready().temp = variables["TMPDIR"]
        wanted = {"batchSize": 2, "maxBatchDelay": 7, "minWorkers": 2, "responseTimeout": 33}
        in_force = server.invoke(run("reply = context.model_yaml_config")).json()
        assert wanted.items() <= in_force.items()
        assert server.invoke("x" * 201).status == 413
        reply = server.invoke(
            run("reply = [os.getenv('SECRET_KEY'), os.getenv('OMP_NUM_THREADS')]")
        )
        assert (reply.json(), reply.headers["Content-Type"]) == ([None, "2"], "text/x")
        if server.engine == "torchserve":
            assert wanted.items() <= model_block(server).items()
            assert "-Dmine=yes" in server.child("ModelServer").cmdline()
        assert "batchSize in models= (4) is overruled by SAGEMAKER_TS_BATCH_SIZE" in server.log
        assert "overruled: inference_address, management_address" in server.log
        assert "Did you mean SAGEMAKER_TS_BATCH_SIZE?" in server.log
        assert " INFO " not in server.log


def test_a_bad_value_stops_the_start(base):
    with Server(base, SAGEMAKER_TS_BATCH_SIZE="many") as server:
        assert server.exit_code() == 2
        assert "SAGEMAKER_TS_BATCH_SIZE is 'many', but it must be a whole number" in server.log


@pytest.mark.parametrize("own", [False, pytest.param(True, marks=pytest.mark.only_on("direct"))])
def test_each_worker_gets_a_card(base, tmp_path, own):
    tool = '#!/bin/sh\nfor n in 0 1 2; do echo "GPU $n: Card (UUID: GPU-$n)"; done\n'
    (write_files(tmp_path, {"nvidia-smi": tool}) / "nvidia-smi").chmod(0o755)
    variables = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "GPU-2,GPU-0",
        "SAGESERVE_GPU_PER_WORKER": own,
    }
    with Server(base, **variables) as server:
        facts = "[context.system_properties['gpu_id'], os.environ['CUDA_VISIBLE_DEVICES']]"
        seen = sorted(in_every_worker(server.ready(), tmp_path, 2, facts))
        shared = [[0, "GPU-2,GPU-0"], [1, "GPU-2,GPU-0"]]
        assert seen == ([[0, "GPU-0"], [0, "GPU-2"]] if own else shared)


def test_a_failed_load_ends_the_log_with_the_traceback_and_the_cause(tmp_path):
    script = "def model_fn(model_dir):\n    raise KeyError('weights')"
    with Server(base_with(tmp_path, script)) as server:
        assert server.exit_code() == 3
        *_, header, place, _, error, cause = server.log.splitlines()
        assert header == "Traceback (most recent call last):"
        assert place == f'  File "{tmp_path}/model/code/inference.py", line 2, in model_fn'
        assert error == "KeyError: 'weights'"
        assert cause.endswith("ERROR The model failed to load: KeyError: 'weights'")
        assert server.leftovers() == []


def test_a_load_past_its_limit_is_fatal_and_shows_where_it_was(base):
    variables = {"SAGEMAKER_STARTUP_TIMEOUT": 6, "SAGEMAKER_TS_MIN_WORKERS": 1}
    with Server(base, PUPPET_LOAD="time.sleep(600)", **variables) as server:
        assert server.exit_code() == 3
        assert "raise SAGEMAKER_STARTUP_TIMEOUT" in server.log.splitlines()[-1]


@pytest.mark.parametrize("recovers", [True, False])
def test_a_worker_that_loses_a_race_tries_once_more(base, tmp_path, recovers):
    load = (
        f"try: os.mkdir('{tmp_path}/lock')\n"
        f"except OSError:\n"
        f"    if not ({recovers} and os.path.exists('{tmp_path}/lost')):\n"
        f"        Path('{tmp_path}/lost').touch(); raise ValueError('half' + 'written')"
    )
    with Server(base, PUPPET_LOAD=load, SAGEMAKER_TS_MIN_WORKERS=2) as server:
        if recovers:
            assert len(server.ready().workers()) == 2
        else:
            assert server.exit_code() == 3
            assert server.log.endswith("The model failed to load: ValueError: halfwritten\n")


def test_health_follows_the_replacements(base, tmp_path):
    broken = tmp_path / "broken"
    load = f"assert not os.path.exists('{broken}'), 'the disk is gone'"
    with Server(base, PUPPET_LOAD=load, SAGEMAKER_TS_MIN_WORKERS=1) as server:
        crash = server.ready().invoke(run("os.kill(os.getpid(), 9)"))
        assert (crash.status, server.get("/ping").status) == (500, 200)
        assert "SIGKILL, which usually means that memory ran out" in crash.message
        assert server.logged("SIGKILL, which usually means")
        assert server.invoke({"next": 1}).json() == {"next": 1}

        broken.touch()
        assert "SIGSEGV" in server.invoke(run("import ctypes; ctypes.string_at(0)")).message
        waiting = server.invoke({})
        assert (waiting.status, server.get("/ping").status) == (503, 503)
        assert "keep failing to load" in waiting.message and "disk" not in waiting.message
        assert "failed to load: AssertionError: the disk is gone" in server.log
        broken.unlink()
        assert server.ready().invoke({}).status == 200


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.only_on("direct"))]
)
def test_a_stop_finishes_running_and_queued_requests(base, tmp_path, number):
    with Server(base, SAGEMAKER_TS_MIN_WORKERS=1) as server:
        stray = "import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)"
        assert server.ready().invoke(run(stray)).status == 200
        calls = [server.send(held(tmp_path, n)) for n in range(5)]
        until(lambda: server.metric("sageserve_queue_depth") == 4)
        assert server.get("/ping").status == 200
        server.process.send_signal(number)
        until(lambda: server.get("/ping").status == 503)
        assert server.invoke({}).status == 503
        (tmp_path / "go").touch()
        assert [answer(call).status for call in calls] == [200] * 5
        assert server.exit_code() == 0
        assert server.leftovers() == []


@pytest.mark.parametrize("moment", ["Loading", "stuck"])
def test_a_stop_during_the_start(base, moment):
    with Server(base, PUPPET_LOAD="print('stuck'); time.sleep(600)") as server:
        assert server.logged(moment)
        assert server.stop() == 0
        assert server.leftovers() == []


def test_a_stop_during_an_install(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        wheel = f"http://127.0.0.1:{silent.getsockname()[1]}/slow-1-py3-none-any.whl"
        with Server(base_with(tmp_path, PUPPET, {"code/requirements.txt": wheel})) as server:
            silent.settimeout(60)
            with silent.accept()[0]:
                assert server.get("/ping").status == 503
                assert server.stop() == 0
            assert server.leftovers() == []


def test_a_stop_with_a_hung_request_releases_its_caller_in_time(base, tmp_path):
    with Server(base, SAGEMAKER_TS_MIN_WORKERS=1) as server:
        call = server.ready().send(held(tmp_path, "begun"))
        until((tmp_path / "begun").exists)
        code, reply = together(server.stop, lambda: answer(call))
        assert (code, reply.status) == (0, 503)
        assert server.leftovers() == []


@pytest.mark.parametrize(
    ("word", "name"),
    [
        pytest.param("ModelServer", "JVM", marks=pytest.mark.only_on("torchserve")),
        ("forkserver", "fork server"),
    ],
)
def test_the_death_of_a_pillar_is_fatal(base, tmp_path, word, name):
    with Server(base) as server:
        call = server.ready().send(held(tmp_path, "begun"))
        until((tmp_path / "begun").exists)
        server.child(word).kill()
        assert answer(call).status in (500, 503)
        assert server.exit_code() == 1
        assert f"{name} was killed by SIGKILL" in server.log.splitlines()[-1]
        assert server.leftovers() == []


def test_nothing_outlives_a_killed_entrypoint(base):
    with Server(base) as server:
        stray = "import subprocess; subprocess.Popen(['sleep', '600'], start_new_session=True)"
        assert server.ready().invoke(run(stray)).status == 200
        assert not any("torch" in m.path for m in psutil.Process(server.process.pid).memory_maps())
        server.process.kill()
        until(lambda: server.leftovers() == [])
