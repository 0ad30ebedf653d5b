"""Cards, with stand-ins for nvidia-smi and for torch's view of CUDA."""

import os
import re

import pytest
import torch
from support.cli import run
from support.endpoint import Endpoint
from support.models import PUPPET, base_with, write_files, write_model
from support.server import Server, together

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="The cards here are real")

NVIDIA_SMI = '#!/bin/sh\n[ "$1" = -L ] && echo "GPU 0: Card" || echo 535.216.01'
# As in torch, a question about CUDA spoils it for every process that is forked later.
FAKE_CUDA = """
    import os, torch
    started_in = set()
    def is_available():
        started_in.add(os.getpid())
        return True
    def init():
        if started_in - {os.getpid()}:
            raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    torch.cuda.is_available, torch.cuda.init = is_available, init
"""
TWO_GPUS = '#!/bin/sh\necho "GPU 0: Card"; echo "GPU 1: Card"'
# A preloaded module that logs which GPUs CUDA would show to the default loader.
WATCH_LOADS = """
    import os, torch
    load = torch.jit.load
    def watched(path, **options):
        print(f"{path} sees [{os.environ.get('CUDA_VISIBLE_DEVICES')}]")
        return load(path, **options)
    torch.jit.load = watched
"""
# CUDA reads its variable once, at a first use that may be the script's import.
REPORT_GPUS = """
import os, time
from pathlib import Path
at_import = os.environ.get("CUDA_VISIBLE_DEVICES")
Path(__file__).with_name(f"import-{time.time_ns()}").touch()
def transform_fn(model, body, content_type, accept, context):
    Path(f"request-{os.getpid()}").touch()
    while len(list(Path().glob("request-*"))) < 2:  # So that each worker takes one request.
        time.sleep(0.01)
    return [at_import, context.system_properties["gpu_id"]]
"""
OWN_LOADER = "def model_fn(model_dir): return None"
# As in CUDA, each thread starts on GPU 0, and selecting a GPU or sending it a tensor makes a
# context there, which takes memory.
FAKE_CONTEXTS = """
import asyncio, threading, torch
contexts, thread, to = set(), threading.local(), torch.Tensor.to
def set_device(gpu):
    thread.gpu = gpu
    contexts.add(gpu)
def move(tensor, *args, **options):
    if not (args and str(args[0]).startswith("cuda")):
        return to(tensor, *args, **options)
    gpu = torch.device(args[0]).index
    contexts.add(torch.cuda.current_device() if gpu is None else gpu)
    return tensor
torch.Tensor.to, torch.cuda.set_device = move, set_device
torch.cuda.is_available = torch.cuda.is_initialized = lambda: True
torch.cuda.device_count = lambda: 2
torch.cuda.current_device = lambda: getattr(thread, "gpu", 0)
torch.cuda.memory_reserved = lambda gpu: 2**20 * (gpu in contexts)
torch.cuda.synchronize = contexts.add
async def predict_fn(data, model):
    if data.sum() < 0:
        raise ValueError("An error makes the worker check CUDA.")
    current = [torch.cuda.current_device(), await asyncio.to_thread(torch.cuda.current_device)]
    return {"contexts": sorted(contexts), "current": current}
"""
VISIBLE = "reply = [os.environ.get('CUDA_VISIBLE_DEVICES'), context.system_properties['gpu_id']]"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = write_files(tmp_path_factory.mktemp("bin"), {"nvidia-smi": NVIDIA_SMI})
    (folder / "nvidia-smi").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


@pytest.fixture(scope="module")
def two_gpus(engine, tmp_path_factory):
    """A multi-model endpoint that may use two GPUs, in the opposite of their usual order."""
    base = write_files(
        tmp_path_factory.mktemp("two"), {"nvidia-smi": TWO_GPUS, "watch_loads.py": WATCH_LOADS}
    )
    (base / "nvidia-smi").chmod(0o755)
    variables = {
        "PATH": f"{base}:{os.environ['PATH']}",
        "PYTHONPATH": base,
        "CUDA_VISIBLE_DEVICES": "1,0",
        "SAGESERVE_PRELOAD": "watch_loads",
    }
    with Endpoint.started(base, **variables) as endpoint:
        yield endpoint


def test_a_worker_with_no_script_sees_only_its_own_gpu(two_gpus):
    model = two_gpus.script(files={"model-config.yaml": "minWorkers: 2"})
    seen = re.findall(rf"{model.folder}/model.pt sees \[(.*)\]", two_gpus.server.log)
    assert sorted(seen) == ["0", "1"]


@pytest.mark.parametrize(
    ("more", "hooks", "seen", "imports"),
    [
        ("", "", [["0", 0], ["1", 0]], 2),
        ("from hooks import *", "", [["0", 0], ["1", 0]], 4),
        ("from hooks import *", OWN_LOADER, [["1,0", 0], ["1,0", 1]], 2),
        (OWN_LOADER, "", [["1,0", 0], ["1,0", 1]], 2),
    ],
    ids=["no model_fn", "none imported", "one imported", "its own"],
)
def test_a_script_sees_other_gpus_only_if_it_loads_the_model(two_gpus, more, hooks, seen, imports):
    files = {"model-config.yaml": "minWorkers: 2", "code/hooks.py": hooks}
    model = two_gpus.script(REPORT_GPUS + more, files)
    assert sorted(reply.json() for reply in together(*[lambda: model.invoke([1])] * 2)) == seen
    assert len(list(model.folder.glob("code/import-*"))) == imports
    model.unload()


@pytest.mark.only_on("direct")
def test_the_default_loader_can_be_told_to_show_every_gpu(tmp_path):
    (write_files(tmp_path, {"nvidia-smi": TWO_GPUS}) / "nvidia-smi").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SAGESERVE_GPU_PER_WORKER": False}
    with Server(base_with(tmp_path, REPORT_GPUS), **variables) as server:
        server.ready()
        replies = together(*[lambda: server.invoke([1])] * 2)
        assert sorted(reply.json() for reply in replies) == [[None, 0], [None, 1]]


@pytest.mark.parametrize(
    ("load", "gpu", "current"),
    [
        ("torch.ones(1).to('cuda:1')", 1, 0),
        ("torch.cuda.set_device(1)", 1, 1),
        ("torch.ones(1).to('cuda')", 0, 0),
    ],
)
def test_a_worker_takes_memory_only_on_the_gpu_that_its_script_uses(
    two_gpus, engine, load, gpu, current
):
    script = f"{FAKE_CONTEXTS}\ndef model_fn(model_dir): return {{'weights': {load}}}"
    threads = {"model-config.yaml": "workerConcurrency: 2"} if engine == "direct" else {}
    model = two_gpus.script(script, threads)
    assert model.invoke([-1.0]).status == 500
    assert model.invoke([1.0]).json() == {"contexts": [gpu], "current": [current] * 2}
    model.unload()


def test_a_card_that_torch_cannot_use_gets_a_warning_unless_the_cpu_is_wanted(tmp_path, path):
    with Endpoint.started(tmp_path, PATH=path) as endpoint:
        on_cpu = endpoint.script(PUPPET, {"model-config.yaml": "deviceType: cpu"})
        assert on_cpu.run(VISIBLE).json() == ["", None]
        assert "WARNING" not in endpoint.server.log
        assert endpoint.script(PUPPET).run(VISIBLE).json() == [None, 0]
        with pytest.raises((AssertionError, RuntimeError)) as reason:
            torch.cuda.init()
        (line,) = [line for line in endpoint.server.log.splitlines() if "WARNING" in line]
        assert "The model is served on the CPU" in line
        assert str(reason.value)[:30] in line


@pytest.mark.only_on("direct")
def test_check_says_so_too(tmp_path, path):
    result = run("check", write_model(tmp_path), "--strict", "--engine", "direct", PATH=path)
    assert result.code == 1
    assert "The model is served on the CPU" in result.out


@pytest.mark.only_on("direct")
@pytest.mark.parametrize(("version", "is_used"), [("580.65.06", True), ("535.300.01", False)])
def test_compatibility_libraries_are_for_an_older_driver(tmp_path, path, version, is_used):
    compat = write_files(tmp_path / "compat", {f"libcuda.so.{version}": ""})
    (compat / "libcuda.so.1").symlink_to(f"libcuda.so.{version}")
    variables = {"SAGESERVE_CUDA_COMPAT_DIR": compat, "LD_LIBRARY_PATH": "/mine", "PATH": path}
    with Server(base_with(tmp_path, PUPPET), **variables) as server:
        found = server.ready().invoke({"run": "reply = [os.environ['LD_LIBRARY_PATH']]"})
        assert found.json() == [f"{compat}:/mine" if is_used else "/mine"]


def test_no_cards_means_that_none_is_seen(tmp_path, path):
    variables = {"PATH": path, "TS_NUMBER_OF_GPU": 0, "SAGEMAKER_TS_MIN_WORKERS": 1}
    with Server(base_with(tmp_path, PUPPET), **variables) as server:
        assert server.ready().invoke({"run": VISIBLE}).json() == ["", None]
        assert "WARNING" not in server.log


@pytest.mark.only_on("direct")
def test_a_preloaded_module_must_not_ask_about_cuda(tmp_path):
    modules = {"cards.py": FAKE_CUDA, "asks.py": "import torch; torch.cuda.is_available()"}
    variables = {"SAGESERVE_PRELOAD": "cards,wave,asks", "PYTHONPATH": tmp_path}
    with Server(write_files(tmp_path, modules), SAGEMAKER_MULTI_MODEL=1, **variables) as server:
        assert server.exit_code() != 0
        assert "names asks, whose import starts CUDA" in server.log.splitlines()[-1]


def test_a_program_that_runs_out_of_memory_in_a_scripts_export_load_is_507(endpoint):
    refusal = endpoint.refusal("""
        import logging; logging.disable()
        import torch, torch.export.pt2_archive._package as package
        def full(*args, **kwargs): raise RuntimeError("CUDA driver error: out of memory")
        package.load_pt2 = full
        def model_fn(model_dir): return torch.export.load(f"{model_dir}/model.pt")
    """)
    assert (refusal.status, "CUDA driver error" in refusal.message) == (507, True)
