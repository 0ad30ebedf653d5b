"""What is downloaded before the workers start, from a Hub on loopback."""

import asyncio
import functools
import json
import logging
import shutil

import pytest
import torch
import transformers
from support.endpoint import Endpoint
from support.mock_hub import mock_hub
from support.models import write_files
from support.server import Server
from support.tiny_models import LABELS, TEXT, bert, lora, save, scores

from sageserve.config.model_yaml import near_misses
from sageserve.config.settings import Settings
from sageserve.errors import ModelError
from sageserve.models.huggingface.adapter import Adapter
from sageserve.models.huggingface.download import writable_caches
from sageserve.models.huggingface.hub import Downloads, with_download
from sageserve.models.layout.contents import Layout, Script

REQUEST = {"inputs": TEXT, "parameters": {"top_k": None}}

direct = pytest.mark.only_on("direct")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The folders of a base and of an adapter that names it as shop/base, and peft's scores."""
    root = tmp_path_factory.mktemp("hub")
    base = save(bert(transformers.BertForPreTraining), root / "base")
    torch.save({}, base / "head.pt")
    model = lora(transformers.BertForSequenceClassification.from_pretrained(base, id2label=LABELS))
    model.peft_config["default"].base_model_name_or_path = "shop/base"
    model.save_pretrained(root / "adapter", save_embedding_layers=False)
    model.config.save_pretrained(root / "adapter")
    return base, root / "adapter", pytest.approx(scores(model), abs=1e-5)


@pytest.fixture
def hub(trained, tmp_path, monkeypatch):
    """Points the servers and the downloads of a test at the mock, with a cache of their own."""
    with mock_hub({"shop/base": trained[0], "shop/adapter": trained[1]}) as url:
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.delenv("HF_HUB_CACHE", raising=False)
        yield


def scores_in(answer):
    results = answer.json()
    results = results[0] if isinstance(results[0], list) else results
    return {each["label"]: each["score"] for each in results}


def name_base(adapter, base):
    file = adapter / "adapter_config.json"
    changes = {"base_model_name_or_path": str(base)}
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def download(root, script=None, **settings):
    root.mkdir(exist_ok=True)
    return asyncio.run(with_download(Layout(root, script), Settings(**settings), None, root.parent))


@direct
def test_an_adapter_on_the_hub_is_served_with_a_cache_that_cannot_be_written(
    engine, hub, trained, tmp_path
):
    write_files(tmp_path / "home", {"hub": ""})  # Permissions would not stop root.
    with Server(tmp_path, HF_MODEL_ID="shop/adapter", SAGEMAKER_TS_MIN_WORKERS=2) as server:
        assert scores_in(server.ready().invoke(REQUEST)) == trained[2]
        assert server.log.count("Downloading shop/base") == 1
        assert "one copy for all workers" in server.log and "WARNING" not in server.log


@direct
def test_a_multi_model_endpoint_downloads_an_adapters_base(engine, hub, trained, tmp_path):
    with Endpoint.started(tmp_path) as endpoint:
        model = endpoint.load(shutil.copytree(trained[1], endpoint.folder()))
        assert scores_in(model.invoke(REQUEST)) == trained[2]
        assert "Downloading shop/base" in endpoint.server.log


def with_yaml(adapter, root, yaml, **settings):
    """Return the base that the server gives a copy of an adapter with this model-config.yaml."""
    shutil.copytree(adapter, root, dirs_exist_ok=True)
    file = write_files(root, {"model-config.yaml": yaml}) / "model-config.yaml"
    layout = Layout(root, config_file=file)
    return asyncio.run(with_download(layout, Settings(**settings), None, root.parent)).adapter_base


def test_the_yaml_names_the_base_and_wins_among_many_models(trained, tmp_path):
    own, common = (shutil.copytree(trained[0], tmp_path / name) for name in ("own", "common"))
    base = functools.partial(with_yaml, trained[1], tmp_path / "model", f"baseModel: {own}")
    assert base() == own
    assert base(hf_model_id=str(common)) == common
    assert base(hf_model_id=str(common), multi_model=True) == own
    assert base(hf_model_id=str(tmp_path / "model")) == own


@pytest.mark.parametrize(
    ("yaml", "revision"),
    [
        ({"baseModel": "shop/base"}, "trained"),
        ({"baseModel": "shop/other"}, None),
        ({"baseModel": "shop/other", "baseModelRevision": "v2"}, "v2"),
        ({"baseModelRevision": "v2"}, "v2"),
    ],
)
def test_a_revision_belongs_to_its_own_base(tmp_path, yaml, revision):
    adapter = Adapter(tmp_path, {"base_model_name_or_path": "shop/base"}, None, "trained")
    settings = Settings(multi_model=True, hf_revision="of-the-model-id").for_model(yaml)
    assert adapter.base_source(settings).revision == revision


@pytest.mark.parametrize(
    ("yaml", "complaint"),
    [
        ("baseModel: /not/here", "'/not/here', and there is no such folder"),
        ("baseModel: ../base", "must be a Hub id or a folder's full path"),
        ("baseModel: [a, b]", "baseModel is .* must be text"),
        ("baseModelRevision: 1.10", "Put a number in quotes"),
    ],
)
def test_a_bad_base_is_named(trained, tmp_path, yaml, complaint):
    with pytest.raises(ModelError, match=complaint):
        with_yaml(trained[1], tmp_path / "model", yaml)


def test_a_base_key_that_does_nothing_gets_a_warning(trained, tmp_path, caplog):
    assert with_yaml(trained[0], tmp_path / "whole", "baseModel: shop/base") is None
    assert "the model has no adapter" in caplog.text
    for slip in ("base_model", "baseModle"):
        assert "Did you mean baseModel?" in next(near_misses({slip: "a/b"}, "yaml", []))


def test_loads_share_a_download_and_its_failure_but_not_its_cancellation(trained, tmp_path):
    downloads, folder, calls = Downloads(), tmp_path / "cached", []

    async def fetch(fails=False):
        calls.append(fails)
        await asyncio.sleep(0.01)
        if fails:
            raise ModelError("The Hub is down.")
        return shutil.copytree(trained[0], folder)

    def three(*arguments):
        once = functools.partial(downloads.once, "base", lambda: fetch(*arguments))
        return [asyncio.create_task(once()) for _ in range(3)]

    async def run():
        errors = await asyncio.gather(*three(True), return_exceptions=True)
        assert ([*map(str, errors)], len(calls)) == (["The Hub is down."] * 3, 1)
        first, *others = three()
        await asyncio.sleep(0)
        first.cancel()
        assert (await asyncio.gather(*others, *three()), len(calls)) == ([folder] * 5, 3)
        shutil.rmtree(folder)
        assert (await asyncio.gather(*three()), len(calls)) == ([folder] * 3, 4)

    asyncio.run(run())


def test_the_model_id_names_the_base_of_an_adapter_in_the_folder(trained, tmp_path):
    root = shutil.copytree(trained[1], tmp_path / "model/checkpoint-2").parent
    layout = download(root, hf_model_id=str(trained[0]))
    assert (layout.pretrained, layout.adapter_base) == (None, trained[0])

    write_files(root, {"code/inference.py": "def model_fn(model_dir): ..."})
    script = Script("inference", root / "code/inference.py")
    layout = download(root, script, hf_model_id=str(trained[0]), toolkit="huggingface")
    assert (layout.pretrained, layout.adapter_base) == (trained[0], None)


def test_the_model_id_never_passes_by_a_folders_weights_in_silence(trained, tmp_path, caplog):
    root = shutil.copytree(trained[0], tmp_path / "whole")
    assert download(root, hf_model_id=str(trained[0])).pretrained == trained[0]
    assert "are not loaded: head.pt, model.safetensors" in caplog.text

    for name in ("english", "german"):
        shutil.copytree(trained[1], tmp_path / "several" / name)
    with pytest.raises(ModelError, match="english, german"):
        download(tmp_path / "several", hf_model_id=str(trained[0]))


def test_the_model_id_may_lie_in_the_models_own_folder(trained, tmp_path, caplog):
    whole = shutil.copytree(trained[0], tmp_path / "whole")
    assert download(whole, hf_model_id=str(whole)).pretrained == whole
    assert "not loaded" not in caplog.text

    root = tmp_path / "several"
    for name in ("english", "german"):
        name_base(shutil.copytree(trained[1], root / name), trained[0])
    for folder in (root, root / "german"):
        layout = download(folder, hf_model_id=str(root / "german"))
        assert (layout.pretrained, layout.adapter_base) == (root / "german", trained[0])
    assert "are not loaded: english/adapter_model.safetensors." in caplog.text


def test_the_base_has_the_revision_that_mlflow_recorded(hub, trained, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    shutil.copytree(trained[1], tmp_path / "model/peft")
    flavor = {"peft_adaptor": "peft", "source_model_revision": "v2"}
    write_files(tmp_path / "model", {"MLmodel": json.dumps({"flavors": {"transformers": flavor}})})
    assert (download(tmp_path / "model").adapter_base / "config.json").is_file()
    assert "Downloading shop/base at revision v2." in caplog.text


def test_torch_files_are_kept_for_a_script_and_not_needed_offline(hub, tmp_path, monkeypatch):
    root = write_files(
        tmp_path / "model", {"code/inference.py": "def output_fn(data, accept): ..."}
    )
    script = Script("inference", root / "code/inference.py")
    folder = download(root, hf_model_id="shop/base").pretrained
    assert json.loads((folder / "config.json").read_text())["model_type"] == "bert"
    assert not (folder / "head.pt").exists()
    with monkeypatch.context() as offline:
        offline.setenv("HF_HUB_OFFLINE", "1")
        assert download(root, script, hf_model_id="shop/base").pretrained == folder
    assert (download(root, script, hf_model_id="shop/base").pretrained / "head.pt").is_file()


def test_a_relative_path_is_told_from_a_hub_id(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/final").mkdir(parents=True)
    with pytest.raises(ModelError, match=f"give its full path, {tmp_path}/runs/final"):
        download(tmp_path / "model", hf_model_id="runs/final")


def test_only_the_caches_that_cannot_be_written_are_moved(tmp_path):
    (tmp_path / "file").touch()
    spare, blocked = tmp_path / "spare", {"HF_HOME": str(tmp_path / "file/home")}
    assert writable_caches({"HF_HOME": str(tmp_path / "new/home")}, spare) == {}
    assert writable_caches(blocked | {"HF_XET_CACHE": "/chosen"}, spare) == {
        "HF_MODULES_CACHE": str(spare / "modules")
    }
    assert writable_caches(blocked, spare)["HF_XET_CACHE"] == str(spare / "xet")
