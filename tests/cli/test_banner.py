"""The curl command that `sageserve serve` prints, typed into a shell."""

import dataclasses
import json
import re
import shlex
import subprocess

import pytest
import transformers
from support import cli
from support.defaults import executor_for
from support.models import assert_predicts, write_files, write_model
from support.pretrained import SENTENCES, picture, saved

from sageserve.cli.serve.example import ANY_REQUEST, example_request
from sageserve.testing import Endpoint

FLAGS = ("--engine", "direct", "--workers", "1")


def try_it(server, folder):
    """Run the banner's command in a folder, and return the reply, which must have status 200."""
    server.logged("boto3.client")
    command = re.search(r"^  (curl .*)", server.log, re.MULTILINE)[1]
    command += r" --silent --noproxy '*' --max-time 60 --write-out '\n%{http_code}'"
    output = subprocess.check_output(command, shell=True, cwd=folder, text=True)
    body, _, status = output.rpartition("\n")
    assert status == "200", body
    return body


def test_a_warm_up_request_is_shown(tmp_path):
    yaml = """warmupRequests: [{file: "it's $a.csv", accept: text/csv}]"""
    files = {"model-config.yaml": yaml, "it's $a.csv": "1,2,3,4\n5,6,7,8\n"}
    with cli.serve(write_model(tmp_path / "model", files=files), *FLAGS) as server:
        rows = [list(map(float, line.split(","))) for line in try_it(server, tmp_path).split()]
    assert_predicts(rows, [[1, 2, 3, 4], [5, 6, 7, 8]])


def test_a_hub_model_gets_a_request_for_its_task_and_no_local_code(tmp_path, monkeypatch):
    names = ["inference.py", "code/inference.py", "huggingface_hub.py", "transformers.py"]
    monkeypatch.chdir(write_files(tmp_path, dict.fromkeys(names, "raise SystemExit(9)")))
    with cli.serve(SENTENCES, *FLAGS, HF_TASK="feature-extraction") as server:
        (tokens,) = json.loads(try_it(server, tmp_path))
        assert {len(vector) for vector in tokens} == {384}
        assert f"Serving {SENTENCES} on" in server.log
        assert re.search("Loaded: .*feature-extraction; weights in float32", server.log)


def test_an_image_model_gets_a_file(tmp_path):
    config = transformers.ViTConfig(
        hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8
    )
    transformers.set_seed(0)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path / "model")
    processor = {"image_processor_type": "ViTImageProcessor"}
    folder = write_files(tmp_path / "model", {"preprocessor_config.json": json.dumps(processor)})
    executor, _ = executor_for(None, folder)
    example = example_request(facts(**dataclasses.asdict(executor.backend.capabilities)))
    assert example.arguments == ["-H", "Content-Type: image/jpeg", "--data-binary", "@photo.jpg"]
    with Endpoint(folder) as endpoint:
        assert "score" in endpoint.invoke(saved(picture(), "JPEG"), "image/jpeg").json()[0]


def facts(**load):
    return {"config": {"warmup": []}, "load": {"hooks": [], "task": None, "example": None} | load}


def test_an_example_stays_text_in_the_shell():
    body = {"inputs": "It's $(here) `now` \\ \x1b[2J é\n"}
    example = example_request(facts(example=json.dumps(body, ensure_ascii=False, indent=1)))
    command = shlex.join(["printf", "%s", example.arguments[-1]])
    assert command.isprintable()
    assert json.loads(subprocess.check_output(command, shell=True)) == body


@pytest.mark.parametrize(
    "load",
    [
        {"example": '{"inputs": "a"}', "hooks": ["input_fn"]},
        {"task": "image-classification", "hooks": ["predict_fn"]},
        {"task": "zero-shot-image-classification"},
    ],
)
def test_no_request_is_shown_that_may_fail(load):
    assert example_request(facts(**load)) == ANY_REQUEST
