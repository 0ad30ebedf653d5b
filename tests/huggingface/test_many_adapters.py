"""Many adapters on one base, and the preload that makes their loads quick."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import pretrained as hub
from support.endpoint import Endpoint
from support.mock_hub import mock_hub
from support.models import write_files
from support.server import until
from support.tiny_models import LABELS, TEXT, bert, lora, save, scores

from sageserve.backends.huggingface.loading.shared_base import link_mappable_weights
from sageserve.protocol.spec import WORKSPACE_VARIABLE
from sageserve.worker.spawn.held_modules import HeldModules

pytestmark = pytest.mark.only_on("direct")

CLASSIFIER = transformers.AutoModelForSequenceClassification
REQUEST = {"inputs": TEXT, "parameters": {"top_k": None}}
# This script answers with the files in which the largest weights lie.
WHERE = """
def predict_fn(data, pipeline):
    rows = [line.split() for line in open("/proc/self/maps")]
    spans = [(*(int(end, 16) for end in row[0].split("-")), row[5:]) for row in rows]
    weights = [each for name, each in pipeline.model.named_parameters() if "dense.weight" in name]
    files = {"".join(f) for w in weights for low, high, f in spans if low <= w.data_ptr() < high}
    return {"files": sorted(files), "scores": pipeline(data["inputs"], top_k=None)}
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save(bert(transformers.BertForPreTraining), tmp_path_factory.mktemp("hub") / "base")


@pytest.fixture(scope="module")
def endpoint(engine, base, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    with mock_hub({"shop/base": base}) as url:
        variables = {"HF_ENDPOINT": url, "HF_HOME": home, "HF_HUB_CACHE": home / "hub"}
        with Endpoint.started(home, SAGESERVE_TOOLKIT="huggingface", **variables) as started:
            yield started


def adapter(folder, base, seed, files=None):
    """Write an adapter whose config names only a training's path, and return peft's scores."""
    model = lora(CLASSIFIER.from_pretrained(base, id2label=LABELS).float())
    torch.manual_seed(seed)
    for parameter in filter(lambda each: each.requires_grad, model.parameters()):
        torch.nn.init.normal_(parameter, std=0.5)
    model.peft_config["default"].base_model_name_or_path = "/opt/ml/input/data/base"
    model.save_pretrained(folder, save_embedding_layers=False)
    model.config.save_pretrained(folder)
    write_files(folder, {"model-config.yaml": f"baseModel: {base}", **(files or {})})
    return pytest.approx(scores(model), abs=1e-5)


def by_label(results):
    results = results[0] if isinstance(results[0], list) else results
    return {each["label"]: each["score"] for each in results}


def load_together(endpoint, folders):
    with ThreadPoolExecutor(len(folders)) as pool:
        return list(pool.map(endpoint.load, folders))


def test_a_base_is_fetched_once_and_outlasts_each_of_its_adapters(endpoint, base):
    folders, yaml = [endpoint.folder() for _ in range(4)], "baseModel: shop/base"
    wanted = [adapter(f, base, n, {"model-config.yaml": yaml}) for n, f in enumerate(folders)]
    first, *models = load_together(endpoint, folders[:3])
    assert by_label(first.invoke(REQUEST).json()) == wanted[0] != wanted[1].expected
    first.unload()
    shutil.rmtree(first.folder)
    models.append(endpoint.load(folders[3]))
    assert [by_label(model.invoke(REQUEST).json()) for model in models] == wanted[1:]
    log = endpoint.server.log
    assert log.count("Downloading shop/base") == 1 and log.count("It is not merged") == 4
    assert "WARNING" not in log and "starts again" not in log


def save_as(form, folder):
    model = bert(transformers.BertForPreTraining)
    save(model.half() if form.startswith("half") else model, folder)
    file = folder / "model.safetensors"
    if form == "half shards":
        file.unlink()
        model.save_pretrained(folder, max_shard_size="10KB")
    elif form == "unaligned":
        content = file.read_bytes()
        end = 8 + int.from_bytes(content[:8], "little")
        file.write_bytes((end - 7).to_bytes(8, "little") + content[8:end] + b" " + content[end:])
    elif form.endswith("pickle"):
        file.unlink()
        is_zip = form == "pickle"
        weights = model.state_dict()
        torch.save(weights, folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    return folder


def test_a_base_of_any_form_is_mapped_by_all_its_adapters(endpoint, tmp_path):
    for form in ("half shards", "unaligned", "pickle", "old pickle"):
        base, folders = save_as(form, tmp_path / form), [endpoint.folder(), endpoint.folder()]
        yaml = f"baseModel: {base}\nweightDtype: float32"
        files = {"code/inference.py": WHERE, "model-config.yaml": yaml}
        wanted = [adapter(folder, base, seed, files) for seed, folder in enumerate(folders)]
        models = load_together(endpoint, folders)
        answers = [model.invoke(REQUEST).json() for model in models]
        assert [by_label(answer["scores"]) for answer in answers] == wanted, form
        (file,) = {file for answer in answers for file in answer["files"]}
        assert file.endswith((".safetensors", ".bin")), form
        for model in models:
            model.unload()
    # The last conversion has removed the first, which no model uses any more.
    assert [str(each) for each in endpoint.server.temp.glob("*/bases/*")] == [file]


def test_a_further_distilbert_adapter_takes_under_60_mb(endpoint):
    base, folders = hub.downloaded(hub.MASKED), [endpoint.folder() for _ in range(2)]
    config = peft.LoraConfig(target_modules=["q_lin", "v_lin"])
    trained = lora(CLASSIFIER.from_pretrained(base), config=config)
    for folder in folders:
        trained.save_pretrained(folder)
        trained.config.save_pretrained(folder)

    def serve(folder):
        model = endpoint.load(folder)
        assert model.invoke({"inputs": "a good day " * 100}).status == 200
        return model

    first, earlier = serve(folders[0]), endpoint.server.workers()
    second = serve(folders[1])
    (worker,) = set(endpoint.server.workers()) - set(earlier)
    until(lambda: sum(each.private_dirty for each in worker.memory_maps()) < 60e6)
    until(lambda: second.metric("sageserve_model_memory_bytes") < 60e6)
    second.unload()
    assert first.metric("sageserve_model_memory_bytes") > 250e6  # The base is now its alone.
    first.unload()


def test_a_load_finds_its_imports_done(endpoint, base):
    script = """
        import sys
        was_hidden = "transformers" not in sys.modules
        import transformers
        before = set(sys.modules)
        def predict_fn(data, model):
            return [was_hidden, sorted(set(sys.modules) - before)]
    """
    adapter(folder := endpoint.folder(), base, 0, {"code/inference.py": script})
    was_hidden, imported = endpoint.load(folder).invoke(REQUEST).json()
    assert was_hidden and len(imported) < 10, imported


def test_a_variable_that_a_script_sets_before_its_import_of_transformers_counts(endpoint):
    model = endpoint.script("""
        import os
        def model_fn(model_dir):
            os.environ["HF_HUB_CACHE"] = "/the/scripts/own"
            from huggingface_hub.constants import HF_HUB_CACHE
            return HF_HUB_CACHE
        def predict_fn(data, model): return [model]
    """)
    assert model.invoke(REQUEST).json() == ["/the/scripts/own"]
    assert "The model sets HF_HUB_CACHE, so it starts again" in endpoint.server.log


@pytest.mark.parametrize(
    ("variable", "files", "change"),
    [
        ("HF_TASK", {"helpers.py": ""}, None),
        ("TRANSFORMERS_OFFLINE", {}, "sets TRANSFORMERS_OFFLINE"),
        ("HF_TOKEN", {"held_dependency.py": ""}, "has its own held_dependency"),
        ("HF_TOKEN", {"sentencepiece-9.dist-info/METADATA": ""}, "finds other packages"),
    ],
)
def test_what_outdates_a_held_module(engine, tmp_path, monkeypatch, variable, files, change):
    site = {"held_package.py": "import held_dependency", "held_dependency.py": ""}
    monkeypatch.syspath_prepend(write_files(tmp_path / "site", site))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    held, changes = HeldModules(), []
    with held.holding(["held_package"]):
        import held_package as preloaded
    monkeypatch.setenv(variable, "changed")
    monkeypatch.syspath_prepend(write_files(tmp_path / "model", files))
    with held.watching(changes.append):
        import held_package
    del sys.modules["held_package"], sys.modules["held_dependency"]
    assert held_package is preloaded
    assert [each[: len(change)] for each in changes] == ([change] if change else [])


# This stands in for the two libraries and for torch's CUDA, and runs a preload in a fresh Python.
TRIAL = """
import json, os, sys, threading, torch
from sageserve.worker.spawn import huggingface_preload as preload
asked_in = set()
def init():
    if asked_in - {os.getpid()}:
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
torch.cuda.is_available, torch.cuda.init = lambda: asked_in.add(os.getpid()), init
results = []
for code in json.loads(sys.argv[1]):
    done = []
    steps = {"transformers": lambda: done.append(1), "peft": lambda: (exec(code), done.append(2))}
    preload._STEPS = steps
    results.append([preload.preload(), done])
sys.modules["transformers"] = None
print(json.dumps([*results, [preload.preload(), []]]))
"""
HARMS = {
    "torch.cuda.is_available()": "starts CUDA",
    "threading.Thread(target=threading.Event().wait, daemon=True).start()": "starts threads",
    "import a_missing_module": "fails (ModuleNotFoundError",
    "os.kill(os.getpid(), 9)": "crashes",
}


def test_an_import_that_would_harm_forks_is_left_out(engine):
    command = [sys.executable, "-c", TRIAL, json.dumps([*HARMS, "pass"])]
    *harmed, harmless, absent = json.loads(subprocess.check_output(command, timeout=120))
    for ((warning,), done), harm in zip(harmed, HARMS.values(), strict=True):
        assert f"peft is not preloaded, since its import {harm}" in warning and done == [1]
    assert (harmless, absent) == ([[], [1, 2]], [[], []])


def test_a_held_module_that_was_found_before_the_release_is_whole(engine, tmp_path, monkeypatch):
    write_files(tmp_path, {"held_one.py": "", "held_two.py": "value = 2"})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    with HeldModules().holding(["held_one", "held_two"]):
        __import__("held_one"), __import__("held_two")
    spec = importlib.util.find_spec("held_two")
    __import__("held_one")
    sys.modules["held_two"] = blank = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(blank)
    del sys.modules["held_one"]
    assert sys.modules.pop("held_two").value == 2


def test_a_base_in_the_place_of_another_is_converted_anew(engine, tmp_path, monkeypatch):
    monkeypatch.setenv(WORKSPACE_VARIABLE, str(tmp_path))
    weights = tmp_path / "weights.safetensors"
    for value in (1.0, 2.0):
        time.sleep(0.02)  # A file's times are no finer than the kernel's tick.
        weights.write_bytes(safetensors.torch.save({"w": torch.full([4], value).half()}))
        os.utime(weights, (0, 0))
        (folder := tmp_path / str(value)).mkdir()
        (folder / "model.safetensors").symlink_to(weights)
        link_mappable_weights(folder, torch.float32)
        converted = safetensors.torch.load_file(folder / "model.safetensors")["w"]
        assert (converted.dtype, converted.tolist()) == (torch.float32, [value] * 4)
