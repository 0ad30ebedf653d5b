"""A worker that is stopped, and is not stuck, saves a script's work as Python's own exit would."""

import gzip
import json
import os
import signal
import subprocess
import sys
import textwrap
import zipfile

import pytest
from support.endpoint import Endpoint
from support.models import PUPPET, base_with, write_files, write_model
from support.server import SERVE, Server, answer, together, until

# Each line that this script is sent goes into every kind of buffer.
SAVER = """
    import atexit, concurrent.futures, ctypes, gzip, logging.handlers, os, tempfile, time, zipfile

    class Saver:
        def __init__(self, folder):
            self.folder, self.lines = folder, []
            self.plain = open(f"{folder}/plain", "a")
            self.packed = gzip.open(f"{folder}/packed.gz", "wt")
            self.zipped = zipfile.ZipFile(f"{folder}/zipped.zip", "w")
            self.scratch = tempfile.TemporaryDirectory(dir=folder)
            self.log = logging.Logger("audit")
            file = logging.FileHandler(f"{folder}/logged")
            self.log.addHandler(logging.handlers.MemoryHandler(100, target=file))
            self.libc = ctypes.CDLL(None)
            self.libc.fopen.restype = ctypes.c_void_p
            self.native = ctypes.c_void_p(self.libc.fopen(f"{folder}/native".encode(), b"w"))
            self.executor = concurrent.futures.ThreadPoolExecutor(1)
            self.deleted = SavesWhenDeleted(open(f"{folder}/deleted", "w"), self.lines)
            atexit.register(save, f"{folder}/hooked", self.lines)

        def add(self, line):
            self.lines.append(line)
            self.plain.write(line)
            self.packed.write(line)
            self.zipped.writestr(str(len(self.lines)), line)
            self.log.info(line.strip())
            self.libc.fputs(line.encode(), self.native)
            self.executor.submit(save, f"{self.folder}/queued", [line], 0.05)

    class SavesWhenDeleted:
        def __init__(self, file, lines):
            self.file, self.lines = file, lines

        def __del__(self):
            self.file.writelines(self.lines)
            self.file.close()

    def save(path, lines, delay=0):
        time.sleep(delay)
        with open(path, "a") as file:
            file.writelines(lines)

    savers = {}

    def transform_fn(model, body, content_type, accept):
        folder, line = body.split(",")
        if folder not in savers:
            savers[folder] = Saver(folder)
        savers[folder].add(line)
        return "ok"

    def handle(data, context):
        return data and [transform_fn(None, data[0]["body"], None, None)]
"""
LINES = ["one\n", "two\n", "three\n"]


def saved_in(folder):
    """What each file holds. A temporary folder that is left over fails this."""

    def text_of(file):
        if file.suffix == ".zip":
            with zipfile.ZipFile(file) as archive:
                return b"".join(map(archive.read, archive.namelist()))
        return gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()

    return {file.name: text_of(file).decode() for file in folder.iterdir()}


@pytest.fixture(scope="module")
def as_python_does(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    calls = "".join(f"transform_fn(0, {f'{folder},{line}'!r}, 0, 0)\n" for line in LINES)
    subprocess.run([sys.executable, "-c", textwrap.dedent(SAVER) + calls], check=True)
    saved = saved_in(folder)
    assert list(saved.values()) == ["".join(LINES)] * 8
    return saved


def send_lines(model, folder):
    folder.mkdir()
    for line in LINES:
        assert model.invoke(f"{folder},{line}", "text/csv").body == b"ok"
    assert (folder / "plain").read_text() == ""


def test_at_an_unload(endpoint, tmp_path, as_python_does):
    model = endpoint.script(SAVER)
    send_lines(model, tmp_path / "out")
    assert model.unload().status == 200
    assert saved_in(tmp_path / "out") == as_python_does


@pytest.mark.only_on("direct")
@pytest.mark.parametrize("config", ["workerConcurrency: 4", "workerConcurrency: 4\nbatchSize: 2"])
def test_with_concurrency(endpoint, tmp_path, as_python_does, config):
    model = endpoint.script(SAVER, {"model-config.yaml": config})
    send_lines(model, tmp_path / "out")
    assert model.unload().status == 200
    assert saved_in(tmp_path / "out") == as_python_does


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGHUP, marks=pytest.mark.only_on("direct"))]
)
def test_at_a_stop(tmp_path, as_python_does, number):
    command = ["env", "--default-signal=HUP", SERVE]  # The tests may be running under `nohup`.
    with Server(base_with(tmp_path, SAVER), command, SAGEMAKER_MODEL_SERVER_WORKERS=1) as server:
        send_lines(server.ready(), tmp_path / "out")
        assert server.stop(number) == 0
        assert saved_in(tmp_path / "out") == as_python_does
        assert "Traceback" not in server.log and not server.leftovers()


@pytest.mark.only_on("torchserve")
def test_on_torchserves_own_worker(tmp_path, as_python_does):
    model = {"modelName": "n", "modelVersion": "1", "handler": "handler.py"}
    files = {"handler.py": SAVER, "MAR-INF/MANIFEST.json": json.dumps({"model": model})}
    with Endpoint.started(tmp_path, SAGESERVE_STOCK_WORKER="true") as stock:
        model = stock.load(write_files(stock.folder(), files))
        send_lines(model, tmp_path / "out")
        assert model.unload().status == 200
        assert saved_in(tmp_path / "out") == as_python_does


SLOW_EXIT = "import atexit; atexit.register(time.sleep, 2); atexit.register(print, 'exit' + 'ing')"


def leaves_a_mark(file):
    return f"import atexit; atexit.register(Path({str(file)!r}).touch)"


@pytest.mark.only_on("direct")
def test_at_a_scale_down(tmp_path):
    variables = {
        "SAGEMAKER_TS_MAX_WORKERS": 2,
        "SAGESERVE_WORKER_IDLE_SECONDS": 1,
        "PUPPET_LOAD": leaves_a_mark(tmp_path / "exited"),
    }
    with Server(base_with(tmp_path, PUPPET), **variables) as server:
        waits = {"run": f"wait_for({str(tmp_path / 'go')!r}); reply = 1"}
        calls = [server.ready().send(waits) for _ in range(3)]
        assert server.logged("now has 2 workers")
        (tmp_path / "go").touch()
        assert [answer(call).status for call in calls] == [200] * 3
        until((tmp_path / "exited").exists)
        assert server.invoke({}).status == 200


def test_a_second_signal_interrupts_a_running_hook_and_still_runs_exit_hooks(tmp_path):
    variables = {"SAGEMAKER_MODEL_SERVER_WORKERS": 1}
    with Server(base_with(tmp_path, PUPPET), **variables) as server:
        code = f"{leaves_a_mark(tmp_path / 'exited')}; print('be' + 'gun'); time.sleep(600)"
        call = server.ready().send({"run": code})
        assert server.logged("begun")
        server.process.terminate()
        assert server.logged("Stopping on SIGTERM") and server.stop() == 0
        assert answer(call).status == 503 and (tmp_path / "exited").exists()


def test_endless_threads_and_hooks_do_not_keep_a_model_loaded(endpoint, tmp_path):
    threaded, hung = endpoint.script(PUPPET), endpoint.script(PUPPET)
    endless = "import threading; threading.Thread(target=time.sleep, args=[600]).start()"
    threaded.run(f"{leaves_a_mark(tmp_path / 'exited')}; {endless}")
    pid = hung.run(f"""if True:
        import atexit; atexit.register(time.sleep, 600)
        sys.kept = open({str(tmp_path / "kept")!r}, "w"); sys.kept.write("saved")
        reply = os.getpid()
    """).json()
    assert [reply.status for reply in together(threaded.unload, hung.unload)] == [200, 200]
    assert (tmp_path / "exited").exists() and (tmp_path / "kept").read_text() == "saved"
    assert endpoint.server.logged(f"Process {pid} has not exited within 4 s")
    assert not os.path.exists(f"/proc/{pid}")


SHARED = """
    import atexit, os, tempfile

    events = open({events!r}, "a")
    scratch = tempfile.TemporaryDirectory(dir=os.path.dirname(events.name))

    def note(event):
        events.write(f"{{event}} {{os.path.exists(scratch.name)}}\\n")

    class Noted:
        def __del__(self):
            note("template-finalized")

    kept = Noted()
    note("loaded")
    atexit.register(note, "template-ended")
    os.register_at_fork(after_in_child=lambda: atexit.register(note, "worker-ended"))

    def predict_fn(data, model):
        note("predicted")
        return data
"""


def test_what_a_template_has_registered_runs_once_and_after_its_workers(endpoint, tmp_path):
    files = {"model-config.yaml": "shareModel: true\nminWorkers: 2"}
    script = SHARED.format(events=str(tmp_path / "events"))
    model = endpoint.load(write_model(endpoint.folder(), script, files))
    assert model.invoke([1]).status == model.unload().status == 200
    *lines, ended, finalized = (tmp_path / "events").read_text().splitlines()
    assert sorted(lines) == ["loaded True", "predicted True", *["worker-ended True"] * 2]
    assert [ended.split()[0], finalized.split()[0]] == ["template-ended", "template-finalized"]
    assert [file.name for file in tmp_path.iterdir()] == ["events"]


def test_a_template_that_cannot_be_shared_also_runs_its_hooks(endpoint, tmp_path):
    script = f"""
        import atexit, gzip
        packed = gzip.open({str(tmp_path / "packed.gz")!r}, "at")
        packed.write("y")
        atexit.register(open({str(tmp_path / "ends")!r}, "a").write, "x")
        predict_fn = lambda data, model: data
    """
    model = endpoint.script(script, {"model-config.yaml": "shareModel: true"})
    assert (tmp_path / "ends").read_text() == "x"
    assert model.unload().status == 200
    assert (tmp_path / "ends").read_text() == "xx"
    assert gzip.decompress((tmp_path / "packed.gz").read_bytes()) == b"yy"
    assert endpoint.server.logged("has left a compressed file open for writing")


def test_a_stop_waits_for_an_unload_whose_caller_has_left(tmp_path):
    with Endpoint.started(tmp_path) as endpoint:
        model, server = endpoint.script(PUPPET), endpoint.server
        model.run(f"{leaves_a_mark(tmp_path / 'exited')}; {SLOW_EXIT}")
        with server.raw(f"DELETE /models/{model.name} HTTP/1.1\r\n\r\n".encode()):
            assert server.logged("exiting")
        assert server.stop() == 0 and (tmp_path / "exited").exists()


@pytest.mark.only_on("direct")
def test_a_failure_while_workers_exit_is_reported(tmp_path):
    with Server(base_with(tmp_path, PUPPET), SAGEMAKER_MODEL_SERVER_WORKERS=1) as server:
        server.ready().invoke({"run": SLOW_EXIT})
        fork_server = server.child("forkserver")
        server.process.terminate()
        assert server.logged("exiting")
        fork_server.kill()
        assert server.exit_code() == 1 and "The fork server was killed" in server.log
