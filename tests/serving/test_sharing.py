"""One copy of the weights: workers that are forked from a model's template."""

import signal
import tempfile
import textwrap

import psutil
import pytest
import torch
from support.endpoint import Endpoint, Loaded
from support.models import PUPPET, assert_predicts, base_with, network, write_files, write_model
from support.server import Server, answer, together, until
from support.wheels import build_wheel

from sageserve.config.settings import MIB

VARIABLES = {"OMP_NUM_THREADS": 2}  # With one thread, no fork could hang for want of the others.
ROWS = [[1.0, 2.0, 3.0, 4.0]]
TWO = "minWorkers: 2\n"
SHARED = f"{TWO}shareModel: true\n"
PARALLEL = "torch.ones(1_000_000).exp().sum()"
WEIGHTS = "reply = torch.ones(50 * 2**20)"  # 200 MiB.
PID = "reply = os.getpid()"
NOTE_LOAD = "Path(model_dir).with_name(f'load-{os.getpid()}').touch()\n"


def puppet(folder, load="", yaml=SHARED, first="", files=None):
    """Each load leaves a file with its pid beside the folder."""
    code = NOTE_LOAD + textwrap.dedent(load)
    script = f"{PUPPET}\nos.environ['PUPPET_LOAD'] = {code!r}\n{first}"
    return write_model(folder, script, {"model-config.yaml": yaml, **(files or {})})


def loads(folder):
    return [int(file.name.removeprefix("load-")) for file in folder.parent.glob("load-*")]


def in_each(model, code, workers=2):
    """What each worker replies. None answers before all have begun, so none answers twice."""
    with tempfile.TemporaryDirectory() as meeting:
        meet = (
            f"Path({meeting!r}, str(os.getpid())).touch()\n"
            f"while len(os.listdir({meeting!r})) < {workers}: time.sleep(0.01)\n"
        )
        answers = together(*[lambda: model.run(meet + code)] * workers)
    assert [each.status for each in answers] == [200] * workers, answers
    return [each.json() for each in answers]


def replace_a_worker(model):
    before = model.server.log.count(f"A replacement worker for {model.name!r} has loaded")
    death = model.run("os.abort()")
    until(lambda: model.server.log.count(f"worker for {model.name!r} has loaded") > before)
    return death


@pytest.fixture(autouse=True)
def leaves_no_process(endpoint):
    yield
    server = endpoint.server
    for model in server.get("/models").json()["models"]:
        assert server.request("DELETE", f"/models/{model['modelName']}").status == 200
    assert server.child("forkserver").children() == []


@pytest.mark.parametrize(
    ("script", "yaml", "templates"),
    [
        (None, TWO, 1),
        (None, "maxWorkers: 2", 1),
        (None, "", 0),
        (None, f"{TWO}shareModel: false", 0),
        ("def output_fn(prediction, accept): return prediction.tolist()", TWO, 0),
        ("def output_fn(prediction, accept): return prediction.tolist()", SHARED, 1),
    ],
)
def test_it_is_the_default_only_with_no_script_and_several_workers(
    endpoint, script, yaml, templates
):
    model = endpoint.script(script, {"model-config.yaml": yaml})
    assert_predicts(model.invoke(ROWS).json(), ROWS)
    assert len(endpoint.server.templates()) == templates


@pytest.mark.only_on("direct")
def test_an_exported_program_is_shared(endpoint):
    folder = write_files(endpoint.folder(), {"model-config.yaml": TWO})
    torch.export.save(torch.export.export(network(), (torch.zeros(1, 4),)), folder / "model.pt2")
    assert_predicts(endpoint.load(folder).invoke(ROWS).json(), ROWS)
    assert len(endpoint.server.templates()) == 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_single_model_is_shared_by_default_and_leaves_nothing_when_killed(tmp_path):
    torch.manual_seed(0)
    layer, images = torch.nn.Conv2d(3, 8, 3).eval(), torch.randn(2, 3, 48, 48)
    (tmp_path / "model").mkdir()
    torch.jit.script(torch.nn.Sequential(layer)).save(tmp_path / "model/model.pt")
    with Server(tmp_path, SAGEMAKER_TS_MIN_WORKERS=2, **VARIABLES) as server:
        reply = server.ready().invoke(images.tolist()).json()
        torch.testing.assert_close(torch.tensor(reply), layer(images).detach())
        assert (len(server.templates()), len(server.workers())) == (1, 2)
        server.process.kill()
        until(lambda: not server.leftovers())


def test_one_load_serves_first_added_and_replacement_workers(endpoint):
    load = f"""
        from tqdm.auto import trange
        for _ in trange(2): {PARALLEL}
        context.metrics.add_counter("Loads", 1)
        print("Loading", model_dir, end="")
        reply = os.getpid()
    """
    model = endpoint.load(puppet(endpoint.folder(), load, f"{SHARED}maxWorkers: 3"))
    (template,) = endpoint.server.templates()
    death = replace_a_worker(model)
    assert (death.status, "was killed by SIGABRT" in death.message) == (500, True)
    found = in_each(model, f"{PARALLEL}; reply = [model, torch.get_num_threads()]", workers=3)
    assert found == [[template.pid, 2]] * 3
    in_each(model, "print()", workers=3)
    assert loads(model.folder) == [template.pid]
    assert model.metric("sageserve_custom_counter_Loads_total") == 1
    assert endpoint.server.log.count(f"Loading {model.folder}") == 1


def test_workers_have_their_own_seeds_weights_and_file_offsets(endpoint):
    load = """
        import random, numpy
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
        torch.save(torch.zeros(9), path := Path(model_dir).with_name("weights"))
        text = open("text", "rb", buffering=0)
        text.read(1)
        log = open(Path(model_dir).with_name("log"), "a")
        reply = torch.zeros(9), torch.load(path, mmap=True), text, log
        os.register_at_fork(after_in_child=lambda: setattr(sys, "drawn", torch.rand(1)[0]))
    """
    model = endpoint.load(puppet(endpoint.folder(), load, files={"text": "abcdef"}))
    draw = "import numpy, random; reply = [random.random(), numpy.random.rand(), torch.rand(1)[0]]"
    one, other = in_each(model, f"{draw}; reply = list(map(float, [*reply, sys.drawn]))")
    assert set(one).isdisjoint(other)
    write = "reply = [float(weight.add_(1)[0]) for weight in model[:2]]"
    assert in_each(model, write) == [[1, 1]] * 2
    assert in_each(model, "reply = [model[2].read(2).decode()]") == [["bc"]] * 2
    in_each(model, "print('x', file=model[3], flush=True)")
    assert model.folder.with_name("log").read_text() == "x\nx\n"
    replace_a_worker(model)
    assert sorted(in_each(model, write)) == [[1, 1], [2, 2]]
    assert len(loads(model.folder)) == 1


def test_a_script_sees_and_sets_the_workers_threads(endpoint):
    load = f"reply = torch.get_num_threads(); torch.set_num_threads(3); {PARALLEL}"
    model = endpoint.load(puppet(endpoint.folder(), load))
    assert in_each(model, f"{PARALLEL}; reply = [model, torch.get_num_threads()]") == [[2, 3]] * 2
    assert len(loads(model.folder)) == 1


@pytest.mark.only_on("direct")
def test_a_model_that_needs_a_fresh_python_is_shared_too(endpoint):
    folder = endpoint.folder()
    files = {"code/requirements.txt": "--no-index\n--find-links .\nextra"}
    puppet(folder, "import extra", first="os.environ['OMP_NUM_THREADS'] = '1'", files=files)
    build_wheel(folder / "code", "extra", "1.0")
    model = endpoint.load(folder)
    replace_a_worker(model)
    assert in_each(model, "reply = 'extra' in sys.modules") == [True] * 2
    assert len(loads(folder)) == 1


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (
            "torch.cuda.is_initialized = lambda: True; torch.cuda.current_device = lambda: None",
            "has started CUDA",
        ),
        (
            "import threading; threading.Thread(target=time.sleep, args=[600], name='a').start()",
            "has left threads running (a)",
        ),
        (f"torch._C.set_num_threads(2); {PARALLEL}", "has left threads running (a library's own)"),
        ("import socket; reply = socket.socket(socket.AF_UNIX)", "has left an open socket"),
        ("os.pipe()", "has left an open pipe"),
        ("import subprocess; subprocess.Popen(['sleep', '600'])", "process running (sleep)"),
        ("reply = open(Path(model_dir).with_name('db'), 'w')", "db open for writing"),
        ("import mmap; reply = mmap.mmap(-1, 10)", "has left writable shared memory"),
        ("reply = torch.zeros(1).share_memory_()", "/dev/shm/torch_"),
        ("os.register_at_fork(after_in_child=lambda: os._exit(7))", "exited with code 7"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_load_that_is_unsafe_to_fork_is_repeated_in_each_worker(endpoint, load, reason):
    counted = f"context.metrics.add_counter('Loads', 1)\n{load}"
    model = endpoint.load(puppet(endpoint.folder(), counted))
    warning = f"WARNING Each worker of {model.name!r} loads the model for itself, because "
    (line,) = [line for line in endpoint.server.log.splitlines() if warning in line]
    assert reason in line
    assert set(in_each(model, f"{PARALLEL}; {PID}")) < set(loads(model.folder))
    assert model.metric("sageserve_custom_counter_Loads_total") == 2
    assert not endpoint.server.templates()


@pytest.mark.only_on("direct")
def test_a_trial_fork_that_hangs_does_not_use_up_the_workers_time(endpoint):
    load = """
        os.register_at_fork(after_in_child=lambda: time.sleep(600))
        if Path("/proc/self/comm").read_text() != "template\\n": time.sleep(6)
    """
    model = endpoint.load(puppet(endpoint.folder(), load, f"{SHARED}startupTimeout: 15"))
    assert "because a trial fork after its load hung" in endpoint.server.log
    assert len(set(in_each(model, PID))) == 2


@pytest.mark.parametrize(
    ("load", "status", "message"),
    [
        ("raise KeyError('no weights')", 500, "KeyError: 'no weights'"),
        ("raise MemoryError", 507, "MemoryError"),
        ("os._exit(5)", 500, "Its worker exited with code 5."),
        ("os.kill(os.getpid(), 9)", 507, "killed by SIGKILL, which usually means that memory ran"),
        ("wait_for('never')", 500, "It was still loading after 2 s."),
        (f"os.kill(os.getpid(), {signal.SIGSTOP:d})", 500, "It was still loading after 2 s."),
    ],
)
def test_a_failed_load_is_reported_as_a_workers_would_be(endpoint, load, status, message):
    refusal = endpoint.try_load(puppet(endpoint.folder(), load, f"{SHARED}startupTimeout: 2"))
    assert (refusal.status, message in refusal.message) == (status, True), refusal.body
    if "wait_for" in load:
        assert "in wait_for" in endpoint.server.log  # Where it was.


def test_a_single_models_failed_load_shows_its_traceback_and_exits_with_3(tmp_path):
    base = base_with(tmp_path, PUPPET, {"model-config.yaml": SHARED})
    with Server(base, PUPPET_LOAD="1 / 0") as server:
        assert server.exit_code() == 3
        assert "The model failed to load: ZeroDivisionError" in server.log.splitlines()[-1]
        assert "in model_fn" in server.log
        assert not server.leftovers()


def test_an_unload_ends_a_template_that_is_still_loading(endpoint):
    folder, server = puppet(endpoint.folder(), "time.sleep(600)"), endpoint.server
    loading = server.send({"model_name": folder.parent.name, "url": str(folder)}, path="/models")
    until(lambda: loads(folder))
    assert Loaded(server, folder).unload().status == 200
    assert (answer(loading).status, server.templates()) == (503, [])


@pytest.mark.parametrize(
    ("number", "warning"),
    [(signal.SIGKILL, "was killed by SIGKILL"), (signal.SIGSTOP, "has not answered")],
    ids=["killed", "frozen"],
)
def test_workers_outlive_their_template_and_a_new_one_takes_its_place(endpoint, number, warning):
    model = endpoint.load(puppet(endpoint.folder(), WEIGHTS))
    (template,), workers = endpoint.server.templates(), set(in_each(model, PID))
    template.send_signal(number)
    assert set(in_each(model, PID)) == workers
    assert "SIGABRT" in replace_a_worker(model).message
    assert "could not be forked" not in endpoint.server.log
    assert f"The template of {model.name!r} {warning}" in endpoint.server.log
    assert len(set(in_each(model, PID)) & workers) == 1
    assert (len(loads(model.folder)), template.is_running()) == (2, False)
    until(lambda: 390 * MIB < model.metric("sageserve_model_memory_bytes") < 480 * MIB)


def test_shared_pages_count_once_and_a_workers_own_copy_counts_again(endpoint):
    server = endpoint.server
    before = server.metric("sageserve_memory_bytes")
    model = endpoint.load(puppet(endpoint.folder(), WEIGHTS, "minWorkers: 3\nshareModel: true"))

    def holds(least, most):
        in_each(model, "sys.touched = bytearray(b'x') * 2**20", workers=3)
        return least * MIB < model.metric("sageserve_model_memory_bytes") < most * MIB

    assert holds(195, 280)
    assert server.metric("sageserve_memory_bytes") - before < 350 * MIB
    writer = model.run(f"model.add_(1); {PID}").json()
    until(lambda: holds(390, 490))
    psutil.Process(writer).kill()
    server.logged(f"A replacement worker for {model.name!r} has loaded")
    server.templates()[0].kill()
    until(lambda: not server.templates())
    assert 195 * MIB < model.metric("sageserve_model_memory_bytes") < 280 * MIB


@pytest.mark.only_on("direct")
def test_weights_that_stay_in_their_file_count_once(endpoint):
    load = """
        torch.save(torch.ones(50 * 2**20), path := Path(model_dir).with_name("weights"))
        reply = torch.load(path, mmap=True)
    """
    model = endpoint.load(puppet(endpoint.folder(), load))
    in_each(model, "model.sum()")
    assert 195 * MIB < model.metric("sageserve_model_memory_bytes") < 280 * MIB


@pytest.mark.only_on("direct")
def test_workers_load_for_themselves_when_the_template_cannot_fork(endpoint):
    load = """
        def refuse(fork=os.fork, getpid=os.getpid, template=os.getpid()):
            if getpid() == template: return fork()
            raise BlockingIOError(11, "no more processes")
        os.fork = refuse
    """
    model = endpoint.load(puppet(endpoint.folder(), load))
    assert (
        "because its template cannot fork (Resource temporarily unavailable)" in endpoint.server.log
    )
    assert set(in_each(model, PID)) < set(loads(model.folder))


@pytest.mark.only_on("direct")
def test_under_a_budget_only_shared_weights_fit_and_a_worker_that_copies_them_is_replaced(tmp_path):
    with Endpoint.started(tmp_path, SAGESERVE_MEMORY_LIMIT_MB=1000) as endpoint:
        server, load = endpoint.server, "reply = torch.ones(120 * 2**20)"
        folder = puppet(endpoint.folder(), load, "minWorkers: 3")
        assert "It does not fit" in endpoint.try_load(folder).message
        before = len(loads(folder))
        model = endpoint.load(write_files(folder, {"model-config.yaml": f"{SHARED}maxWorkers: 3"}))
        assert len(set(in_each(model, PID, workers=3))) == 3
        pid = model.run(f"model.add_(1); {PID}").json()
        assert server.logged(f"Worker {pid} of {model.name!r} has grown most, by 4")
        until(lambda: not psutil.pid_exists(pid) and model.metric("sageserve_workers") == 3)
        assert len(loads(model.folder)) == before + 1
        too_large = puppet(endpoint.folder(), "reply = torch.ones(150 * 2**20)")
        assert endpoint.try_load(too_large).status == 507
        assert len(server.templates()) == 1
