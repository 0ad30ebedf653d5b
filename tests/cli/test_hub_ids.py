"""A Hub id in place of a model's path."""

import json
import threading

import click
import pytest
from support import cli
from support.mock_server import mock_server
from support.models import write_files, write_model

from sageserve.cli import hub_model
from sageserve.cli.main import main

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


def refusal(command):
    """Run a command in this process, and return the message with which it refuses to start."""
    name, *arguments = command.split()
    with pytest.raises(click.UsageError) as raised:
        main.commands[name].main(arguments, standalone_mode=False)
    return raised.value.format_message()


def test_the_token_and_the_revision_reach_the_hub(hub):
    result = cli.run("config", "shop/private", "-e", "HF_MODEL_REVISION=v2", HF_API_TOKEN=TOKEN)
    assert result.code == 0
    assert ["HF_MODEL_ID", "shop/private", "command", "line"] in map(
        str.split, result.out.split("\n")
    )
    assert ("/api/models/shop/private/revision/v2", f"Bearer {TOKEN}") in hub


def test_a_mistyped_path_is_explained_both_ways(hub):
    result = cli.run("serve", "modles/mine", HF_TOKEN=TOKEN)
    assert result.code == 2
    assert "no file or folder modles/mine" in result.err and "the Hub has no such" in result.err
    assert TOKEN not in result.err


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("tune a/b -i rows.csv --max-p99-ms 9 -e HF_MODEL_ID=c/d", "Leave out one"),
        ("transform a/b rows.csv -o scored -e HF_MODEL_ID=c/d", "Leave out one"),
        ("compare a/b --capture rows.csv -e SAGESERVE_TOOLKIT=pytorch", "Unset it"),
        ("check a/b --program mine.py", "SAGEMAKER_SUBMIT_DIRECTORY"),
        ("package a/b -o model.tar.gz", "HF_MODEL_ID=a/b"),
        ("serve a/b --multi-model", "needs a folder of models"),
    ],
)
def test_an_id_that_cannot_be_used_is_refused_before_any_work(hub, tmp_path, command, advice):
    write_files(tmp_path, {"rows.csv": "1,2,3,4", "scored/rows.csv.out": "earlier", "mine.py": ""})
    assert advice in refusal(command)
    assert (tmp_path / "scored/rows.csv.out").exists()
    assert hub == []


@pytest.mark.parametrize(
    "path",
    [
        "./x",
        "../x",
        "/x",
        "~/x",
        "x/",
        "x.tar.gz",
        "a/X.MAR",
        "a/model.pt",
        "a/b/c",
        "a b",
        "here/x",
    ],
)
def test_what_is_plainly_a_path_is_not_sent_to_the_hub(hub, tmp_path, path):
    (tmp_path / "here").mkdir()
    with pytest.raises(click.BadParameter, match="does not exist"):
        hub_model.ModelArgument().convert(path, None, None)


def test_a_saved_token_that_cannot_be_read_is_named(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    write_files(tmp_path, {"home": "a file in place of a folder"})
    assert str(tmp_path / "home/token") in refusal("config shop/private")


def test_an_existing_path_wins(hub, tmp_path):
    write_model(tmp_path / "shop/private")
    main.commands["config"].main(["shop/private"], standalone_mode=False)
    assert hub == []


def test_a_hub_that_never_answers_is_given_up(tmp_path, monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(hub_model, "_LOOKUP_SECONDS", 1)
    with mock_server(lambda _: (ended.wait(30) and 500, b"")) as url:
        variables = {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path)}
        with pytest.raises(click.UsageError, match=r"no file or folder a/b.* not answered in 1 s"):
            hub_model.resolve_model(hub_model.HubId("a/b"), variables)
        ended.set()
