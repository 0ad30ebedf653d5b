import json
import tarfile
import zipfile

import pytest
from support.cli import run
from support.models import write_files


def test_a_tarball_gets_the_code_and_can_become_a_mar(model, tmp_path):
    code = write_files(tmp_path / "src", {"inference.py": "", ".DS_Store": ""})
    tarball, mar = tmp_path / "model.tar.gz", tmp_path / "shop.mar"
    written = run("package", model, "--code", code, "--output", tarball, "--json").json()
    assert written["files"] == ["code/inference.py", "model.pt"]
    assert written["size"] == tarball.stat().st_size
    with tarfile.open(tarball) as tar:
        assert [entry.name for entry in tar if entry.isfile()] == written["files"]

    assert f"Wrote {mar}" in run("package", tarball, "--output", mar).out
    with zipfile.ZipFile(mar) as zipped:
        assert zipped.read("model.pt") == (model / "model.pt").read_bytes()
        assert json.loads(zipped.read("MAR-INF/MANIFEST.json"))["model"]["modelName"] == "shop"


@pytest.mark.parametrize(
    ("output", "more", "code", "words"),
    [
        ("model.zip", [], 2, "must end in .tar.gz or .mar"),
        ("model.tar.gz", ["--program", "absent.py"], 3, "'absent.py' was not found"),
    ],
)
def test_a_refusal_writes_nothing(model, tmp_path, output, more, code, words):
    result = run("package", model, "--output", tmp_path / output, *more)
    assert result.code == code
    assert words in result.err
    assert list(tmp_path.iterdir()) == [model]
