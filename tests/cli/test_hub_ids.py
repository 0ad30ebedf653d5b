"""A Hub id in place of a model's path."""

import json
import threading

import click
import pytest
from support import cli
from support.mock_server import mock_server
from support.models import write_files, write_model

from sageserve.cli import hub_model

TOKEN = "hf_madeUpToken"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A Hub that has only shop/private. Yields the path and the token of each request."""
    asked = []

    def answer(request):
        asked.append((request.path.partition("?")[0], request.headers["Authorization"]))
        if "shop/private" in request.path:
            return 200, b'{"id": "shop/private"}'
        return 404, json.dumps({"error": f"Nothing here for {TOKEN}"}).encode()

    with mock_server(answer, "application/json") as url:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "home"))
        monkeypatch.delenv("HF_HUB_CACHE", raising=False)
        yield asked


def test_the_token_and_the_revision_reach_the_hub(hub):
    result = cli.run("config", "shop/private", "-e", "HF_MODEL_REVISION=v2", HF_API_TOKEN=TOKEN)
    assert result.code == 0
    assert ["HF_MODEL_ID", "shop/private", "command", "line"] in map(
        str.split, result.out.split("\n")
    )
    assert ("/api/models/shop/private/revision/v2", f"Bearer {TOKEN}") in hub


@pytest.mark.parametrize(
    "command",
    [
        "serve",
        "tune -i rows.csv --max-p99-ms 9",
        "transform rows.csv -o scored",
        "compare --capture rows.csv",
    ],
)
def test_a_mistyped_path_is_explained_both_ways(hub, tmp_path, command):
    write_files(tmp_path, {"rows.csv": "1,2,3,4", "scored/rows.csv.out": "earlier"})
    name, *rest = command.split()
    result = cli.run(name, "modles/mine", *rest, HF_TOKEN=TOKEN)
    assert result.code == 2
    assert "no file or folder modles/mine" in result.err and "the Hub has no such" in result.err
    assert TOKEN not in result.err
    assert (tmp_path / "scored/rows.csv.out").exists()


@pytest.mark.parametrize(
    "path", ["./x", "../x", "/x", "~/x", "x/", "x.tar.gz", "a/X.MAR", "a/model.pt", "a/b/c", "a b"]
)
def test_what_is_plainly_a_path_is_no_id(hub, path):
    with pytest.raises(click.BadParameter, match="does not exist"):
        hub_model.ModelArgument().convert(path, None, None)


def test_an_existing_path_wins(hub, tmp_path):
    write_model(tmp_path / "shop/private")
    assert cli.run("config", "shop/private").code == 0
    assert hub == []


def test_commands_that_need_files_refuse_an_id(hub, tmp_path):
    packaged = cli.run("package", "shop/private", "-o", "model.tar.gz")
    assert packaged.code == 2 and "HF_MODEL_ID=shop/private" in packaged.err
    served = cli.run("serve", "shop/private", "--multi-model")
    assert served.code == 2 and "needs a folder of models" in served.err
    write_files(tmp_path, {"mine.py": ""})
    checked = cli.run("check", "shop/private", "--program", "mine.py")
    assert checked.code == 2 and "SAGEMAKER_SUBMIT_DIRECTORY" in checked.err
    assert hub == []


def test_a_hub_that_never_answers_is_given_up(tmp_path, monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(hub_model, "_LOOKUP_SECONDS", 2)
    with mock_server(lambda _: (ended.wait(30) and 500, b"")) as url:
        variables = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path)}
        with pytest.raises(click.UsageError, match=r"no file or folder a/b.* not answered in 2 s"):
            hub_model.resolve_model(hub_model.HubId("a/b"), variables)
        ended.set()
