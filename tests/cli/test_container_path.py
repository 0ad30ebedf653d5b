"""A model that names /opt/ml/model, as the script that ModelBuilder generates does."""

import shlex
import subprocess
import tarfile
from pathlib import Path

import pytest
from support.capture import event
from support.cli import run, serve
from support.models import write_files, write_model

from sageserve.models.container_path import container_path_advice
from sageserve.testing import Endpoint

QUICK = ("--engine", "direct")
OPENING = 'open("/opt/ml/model/code/absent.pkl", "rb")'
IN_A_HOOK = f"def predict_fn(data, model): {OPENING}"
WHY = "The model names /opt/ml/model, which is its folder only inside the container."


def test_a_failed_load_says_why_and_how_to_try_the_image(tmp_path):
    archive = tmp_path / "my model.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(write_model(tmp_path / "model", OPENING), ".")

    result = run("check", archive, "--json")

    cause, why, unpacking, docker = result.json()["error"]["message"].splitlines()
    assert (result.code, "FileNotFoundError" in cause, why.startswith(WHY)) == (3, True, True)
    subprocess.run(unpacking, shell=True, check=True)
    words = shlex.split(docker)
    folder, mounted_at, _ = words[words.index("-v") + 1].split(":")
    assert (Path(folder, "code/inference.py").read_text(), mounted_at) == (OPENING, "/opt/ml/model")


@pytest.mark.parametrize("command", ["check", "transform", "compare", "tune"])
def test_a_failed_request_says_why(tmp_path, sample, command):
    capture = write_files(tmp_path, {"c.jsonl": event("e", [[1]], [1]) * 2}) / "c.jsonl"
    options = {
        "check": ["-i", sample],
        "transform": [sample, "-o", tmp_path / "out"],
        "compare": ["--capture", capture],
        "tune": ["-i", sample, "--max-p99-ms", 5],
    }
    result = run(command, write_model(tmp_path / "model", IN_A_HOOK), *options[command], *QUICK)
    assert (result.code > 0, (result.out + result.err).count(WHY)) == (True, 1)


def test_serve_says_why_beside_its_log(tmp_path):
    with serve(write_model(tmp_path / "model", IN_A_HOOK), *QUICK) as server:
        assert server.ready().invoke([[1]]).status == 500
        server.logged(WHY)


def test_an_endpoints_exception_gets_a_note(tmp_path, caplog):
    with pytest.raises(FileNotFoundError) as caught, Endpoint(write_model(tmp_path / "a", OPENING)):
        pass
    with Endpoint(write_model(tmp_path / "b", IN_A_HOOK)) as endpoint:
        failed = endpoint.invoke([[1]]).exception
    for error, name in ((caught.value, "a"), (failed, "b")):
        (note,) = error.__notes__
        assert note.startswith(WHY)
        assert f"-v {tmp_path / name}:/opt/ml/model:ro" in note
    assert caplog.text.count(WHY) == 2


def test_another_failure_is_not_blamed_on_an_unused_default(tmp_path):
    script = 'import os\nHOME = os.getenv("MODEL_HOME", "/opt/ml/model")\n1 / 0'
    result = run("check", write_model(tmp_path / "model", script), *QUICK)
    assert (result.code, WHY in result.out) == (3, False)


@pytest.mark.parametrize(
    ("failure", "model", "is_advised"),
    [
        ("No such file: '/opt/ml/model'", "m", True),
        ("cannot open file:///opt/ml/model/a.pt", "m", True),
        ("No such file: '/opt/ml/models/a'", "m", False),
        ("No such file: '/home/kim/opt/ml/model/a'", "m", False),
        ("No such file: '/opt/ml/model/a'", "/opt/ml/model", False),
    ],
)
def test_only_the_containers_own_folder_counts(failure, model, is_advised):
    assert bool(container_path_advice(failure, Path(model))) == is_advised
