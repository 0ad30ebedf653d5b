"""The HF_ variables, on an endpoint with one model."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import pretrained as hub
from support.mock_server import mock_server
from support.models import assert_predicts, base_with, write_files
from support.pretrained import (
    SENTENCES,
    SENTIMENT,
    assert_same,
    link_model,
    picture,
    reference,
    saved,
)
from support.server import Server

TOKEN = "hf_madeUpToken"
ONE = {"SAGEMAKER_TS_MIN_WORKERS": 1}

direct = pytest.mark.only_on("direct")
pytestmark = pytest.mark.usefixtures("engine")


@pytest.mark.only_on("torchserve")
def test_a_model_id_is_all_that_an_endpoint_needs(tmp_path):
    variables = {"HF_HUB_CACHE": tmp_path / "cache", "SAGEMAKER_TS_MIN_WORKERS": 2}
    with Server(
        tmp_path, HF_MODEL_ID=SENTENCES, HF_TASK="feature-extraction", **variables
    ) as server:
        answer = server.ready().invoke({"inputs": "Hello"})
        assert server.log.count(f"Downloading {SENTENCES}") == 1
        assert "default hooks for feature-extraction; one copy for all workers" in server.log
    assert_same(answer.json(), reference("feature-extraction", SENTENCES)("Hello"))
    weights = [*tmp_path.rglob("snapshots/*/*.safetensors"), *tmp_path.rglob("snapshots/*/*.bin")]
    assert [file.name for file in weights] == ["model.safetensors"]


@direct
@pytest.mark.parametrize("variable", ["HF_TOKEN", "HF_API_TOKEN"])
def test_the_token_and_the_revision_reach_the_hub_and_not_the_log(tmp_path, variable):
    asked = []

    def refuse(request):
        asked.append((request.path, request.headers["Authorization"]))
        return 403, json.dumps({"error": f"{TOKEN} may not read this"}).encode()

    variables = {variable: TOKEN, "HF_MODEL_ID": "shop/private", "HF_MODEL_REVISION": "v2"}
    with (
        mock_server(refuse) as url,
        Server(tmp_path, HF_ENDPOINT=url, HF_HOME=tmp_path / "home", **variables) as server,
    ):
        assert server.exit_code() == 3
        assert "Could not download shop/private" in server.log
        assert "the token's account may read it" in server.log
        assert TOKEN not in server.log
    assert ("/api/models/shop/private/revision/v2", f"Bearer {TOKEN}") in asked
    command = [Path(sys.executable).with_name("sageserve"), "config"]
    shown = subprocess.check_output(command, env={variable: TOKEN}, text=True)
    assert variable in shown and TOKEN not in shown


@direct
def test_without_transformers_the_error_says_how_to_add_it(tmp_path):
    hiding = "import sys; sys.modules['transformers'] = None\ndef output_fn(data, accept): ..."
    link_model(SENTIMENT, tmp_path / "model", {"code/inference.py": hiding})
    with Server(tmp_path, **ONE) as server:
        assert server.exit_code() == 3
        assert "pip install 'sageserve[huggingface]'" in server.log


@direct
def test_a_script_that_reads_the_variables_itself_is_left_alone(tmp_path):
    script = "import torch\ndef model_fn(folder): return torch.jit.load(f'{folder}/model.pt')"
    variables = {"HF_MODEL_ID": "its own", "HF_TASK": "any", "HF_TRUST_REMOTE_CODE": "maybe"}
    with Server(base_with(tmp_path, script), **variables, **ONE) as server:
        assert_predicts(server.ready().invoke([[1, 2, 3, 4]]).json(), [[1, 2, 3, 4]])
        assert "HF_MODEL_ID is not downloaded" in server.log


@direct
def test_the_toolkit_can_be_named_and_urls_allowed(tmp_path):
    script = """
        import transformers
        def model_fn(model_dir):
            return transformers.pipeline("image-classification", model_dir)
    """
    write_files(tmp_path / "model", {"code/inference.py": script})
    variables = {"SAGESERVE_TOOLKIT": "huggingface", "SAGESERVE_ALLOW_URLS": "true", **ONE}
    with (
        mock_server(lambda _: (200, saved(picture()))) as url,
        Server(tmp_path, HF_MODEL_ID=hub.downloaded(hub.RESNET), **variables) as server,
    ):
        wanted = reference("image-classification", hub.RESNET)(picture())
        assert_same(server.ready().invoke(saved(picture()), "image/png").json(), wanted)
        assert_same(server.invoke({"inputs": f"{url}/a.png"}).json(), wanted)


@direct
def test_a_models_own_code_runs_only_when_trusted(tmp_path):
    code = f"""
        from transformers import DistilBertConfig, DistilBertForSequenceClassification
        open({str(tmp_path / "ran")!r}, "w").close()
        class Config(DistilBertConfig):
            model_type = "own"
        class Network(DistilBertForSequenceClassification):
            config_class = Config
    """
    config = json.loads((hub.downloaded(SENTIMENT) / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForSequenceClassification": "own.Network"}
    files = {
        "own.py": code,
        "config.json": json.dumps(config | {"model_type": "own", "auto_map": classes}),
        "tokenizer_config.json": '{"tokenizer_class": "DistilBertTokenizer"}',
    }
    link_model(SENTIMENT, tmp_path / "model", files)
    with Server(tmp_path, HF_HOME=tmp_path / "home", **ONE) as server:
        assert server.exit_code() == 3
        assert "HF_TRUST_REMOTE_CODE=true" in server.log and not (tmp_path / "ran").exists()
    (tmp_path / "file").touch()  # transformers copies the code to a cache, which cannot be here.
    with Server(tmp_path, HF_HOME=tmp_path / "file", HF_TRUST_REMOTE_CODE="Yes", **ONE) as server:
        answer = server.ready().invoke({"inputs": "good"})
    assert_same(answer.json(), reference("text-classification", SENTIMENT)("good"))
