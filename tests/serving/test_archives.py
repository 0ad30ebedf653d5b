"""Prebuilt archives with native handlers, odd folders and requirements, through the real server."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.models import PUPPET, assert_predicts, base_with, write_files, write_model
from support.old_archives import OLD_ARCHIVES
from support.server import Server, answer
from support.wheels import build_wheel

from sageserve.testing import Endpoint

ROWS = [[1.0, 2.0, 3.0, 4.0]]
BASE_HANDLER = """
    import torch
    from ts.torch_handler.base_handler import BaseHandler
    class Handler(BaseHandler):
        def preprocess(self, data): return torch.tensor([row["body"] for row in data])
"""
MIRROR = """
    def handle(data, context):
        if data is None: return
        assert all(row.get("body") != "bad" for row in data), "bad row"
        show = lambda v: [type(v).__name__, v.decode() if hasattr(v, "decode") else v]
        return [{key: show(value) for key, value in row.items()} for row in data]
"""


def archive(folder, handler, *options, files=None):
    """Build with torch-model-archiver itself."""
    source = write_model(folder.parent / "source", files={"handler.py": handler, **(files or {})})
    folder.mkdir(exist_ok=True)
    command = [Path(sys.executable).with_name("torch-model-archiver"), "--export-path", folder]
    command += [
        "--model-name",
        f"a{abs(hash(folder))}",
        "--version",
        "7",
        "--handler",
        "handler.py",
    ]
    subprocess.run([*command, "--serialized-file", "model.pt", *options], cwd=source, check=True)
    return folder


def test_a_single_archive_runs_under_our_settings(tmp_path):
    yaml = {"own.yaml": "batchSize: 50\nminWorkers: 3\nmaxWorkers: 3\nmaxBatchDelay: 50000"}
    options = ["--runtime", "python3", "--config-file", "own.yaml"]
    archive(tmp_path / "model", BASE_HANDLER, *options, files=yaml)
    with Server(tmp_path, SAGEMAKER_TS_BATCH_SIZE=2, SAGEMAKER_TS_MIN_WORKERS=1) as server:
        server.ready()
        calls = [server.send([n, 2.0, 3, 4]) for n in range(2)]
        assert_predicts([answer(call).json() for call in calls], [[0, 2, 3, 4], [1, 2, 3, 4]])
        assert len(server.workers()) == 1
        assert "sageserve_custom_gauge_HandlerTime" in server.get("/metrics").body.decode()
        assert "[METRICS]" not in server.log


@pytest.mark.parametrize("commit", OLD_ARCHIVES)
def test_an_archive_of_an_earlier_version_serves(endpoint, commit):
    folder = endpoint.folder()
    folder.mkdir(parents=True)
    shutil.copy(OLD_ARCHIVES[commit], folder)
    reply = endpoint.load(folder).invoke([1])
    assert (reply.status, reply.body) == (200, b"format 1")


def test_a_native_handler_gets_what_torchserve_would_give_it(endpoint):
    model = endpoint.load(archive(endpoint.folder(), MIRROR))
    assert model.invoke({"a": 1}).json() == {"body": ["dict", {"a": 1}]}
    assert model.invoke([1], "application/json; charset=utf-8").json() == {"body": ["list", [1]]}
    assert model.invoke("é", "text/plain").json() == {"body": ["str", "é"]}
    assert model.invoke("{", "application/json").json() == {"body": ["bytearray", "{"]}
    form = model.invoke("a=1&b=%C3%A9", "application/x-www-form-urlencoded").json()
    assert form == {"a": ["bytearray", "1"], "b": ["bytearray", "é"]}
    part = 'Content-Disposition: form-data; name="data"; filename="f"\r\n\r\nx\r\ny\nz\r\r\n'
    upload = model.invoke(f"--B\r\n{part}--B--\r\n", "multipart/form-data; boundary=B").json()
    assert upload == {"data": ["bytearray", "x\r\ny\nz\r"]}
    query = endpoint.server.invoke("x", "a/b", path=f"{model.path}?top=3").json()
    assert query == {"top": ["bytearray", "3"], "body": ["bytearray", "x"]}


def test_one_bad_request_fails_alone_in_a_native_batch(endpoint):
    yaml = {"own.yaml": "batchSize: 2\nmaxBatchDelay: 50000"}
    model = endpoint.load(archive(endpoint.folder(), MIRROR, "-c", "own.yaml", files=yaml))
    good, bad = map(answer, [model.send(text, "text/plain") for text in ("good", "bad")])
    assert good.json() == {"body": ["str", "good"]}
    assert (bad.status, endpoint.server.cause_of(bad)) == (500, "AssertionError: bad row")


def test_a_handler_that_wants_bytes_is_pointed_to_the_setting_once(endpoint):
    handler = "def handle(data, context): return data and [data[0].pop('body').decode('ascii')]"
    model, before = endpoint.load(archive(endpoint.folder(), handler)), len(endpoint.server.log)
    assert model.invoke(b"\xff", "a/b").status == 500
    assert "TS_DECODE_INPUT_REQUEST" not in endpoint.server.log[before:]
    assert model.invoke({}).status == model.invoke({}).status == 500
    assert endpoint.server.log[before:].count("set TS_DECODE_INPUT_REQUEST=false") == 1


@pytest.mark.parametrize("indent", ["", "    "], ids=["at import", "in the load"])
def test_a_handler_may_turn_parsing_off_itself(endpoint, indent):
    handler = (
        "import os\n"
        "def handle(data, context):\n"
        "    if data: return [type(data[0]['body']).__name__]\n"
        f"{indent}os.environ['TS_DECODE_INPUT_REQUEST'] = 'false'"
    )
    model = endpoint.load(archive(endpoint.folder(), handler))
    assert model.invoke({}).body == model.invoke("a", "text/plain").body == b"bytearray"


@pytest.mark.only_on("direct")
@pytest.mark.parametrize(("value", "kind"), [("True", "dict"), ("1", "dict"), ("0", "bytearray")])
def test_the_endpoints_own_parsing_variable_takes_every_spelling(tmp_path, value, kind):
    with Endpoint(archive(tmp_path / "model", MIRROR), {"TS_DECODE_INPUT_REQUEST": value}) as local:
        assert local.invoke({}).json()["body"][0] == kind


def test_an_unzipped_archive(endpoint):
    folder = archive(endpoint.folder(), BASE_HANDLER, "--archive-format", "no-archive")
    assert_predicts([endpoint.load(folder).invoke(ROWS[0]).json()], ROWS)


@pytest.mark.only_on("direct")
def test_a_missing_import_is_reported_and_the_archives_requirements_mend_it(endpoint):
    handler = "import dep\ndef handle(data, context): return [dep.word]"
    message = endpoint.try_load(archive(endpoint.folder(), handler)).message
    assert "No module named 'dep'" in message
    assert "handler.py imports" in message
    assert "--requirements-file" in message

    folder = endpoint.folder()
    (folder.parent / "source").mkdir(parents=True)
    wheel = build_wheel(folder.parent / "source", "dep", "1.0", "word = 'installed'")
    files = {"needs.txt": f"--no-index\n./{wheel.name}"}
    archive(folder, handler, "-r", "needs.txt", "--extra-files", wheel.name, files=files)
    assert endpoint.load(folder).invoke("").body == b"installed"


@pytest.mark.parametrize(
    "line",
    [
        "parallelType: tp",
        "asyncCommunication: true",
        "continuousBatching: true",
        "sequenceBatching: 1",
    ],
)
def test_modes_that_need_the_stock_worker_are_refused_by_name(endpoint, line):
    folder = archive(endpoint.folder(), MIRROR, "-c", "own.yaml", files={"own.yaml": line})
    message = endpoint.try_load(folder).message
    assert line.partition(":")[0] in message
    assert "SAGESERVE_STOCK_WORKER=true" in message


def test_a_truncated_archive_is_named(endpoint):
    (file,) = archive(endpoint.folder(), MIRROR).iterdir()
    file.write_bytes(file.read_bytes()[:500])
    assert file.name in endpoint.try_load(file.parent).message


def test_an_extra_top_folder_with_litter_spaces_and_accents(endpoint):
    folder = endpoint.folder()
    inner = write_model(
        folder / "mon modèle", PUPPET, {"._model.pt": b"\0", "code/._inference.py": b"\0"}
    )
    write_files(folder, {".DS_Store": b"\0", "__MACOSX/._x": b"\0"})
    reply = endpoint.load(folder).run("reply = [context.system_properties['model_dir']]")
    assert reply.json() == [str(inner)]


def test_a_folder_that_holds_only_code(endpoint):
    folder = write_files(endpoint.folder(), {"code/inference.py": PUPPET})
    assert endpoint.load(folder).run("reply = [os.getcwd()]").json() == [str(folder)]


def test_a_state_dict_gets_the_model_fn_to_write(endpoint):
    import torch

    folder = write_files(endpoint.folder(), {"notes.txt": ""})
    torch.save({"weight": torch.ones(1)}, folder / "weights.pth")
    message = endpoint.try_load(folder).message
    assert "weights.pth" in message
    assert "def model_fn(model_dir):\n" in message


@pytest.mark.only_on("direct")
def test_a_named_program_that_is_missing_is_fatal(tmp_path):
    with Server(base_with(tmp_path, PUPPET), SAGEMAKER_PROGRAM="serve.py") as server:
        assert server.exit_code() == 3
        assert "code/inference.py" in server.log.splitlines()[-1]


@pytest.mark.only_on("direct")
def test_an_unnamed_script_is_fatal(tmp_path):
    with Server(base_with(tmp_path, files={"code/serve.py": PUPPET})) as server:
        assert server.exit_code() == 3
        assert "set SAGEMAKER_PROGRAM=serve.py" in server.log.splitlines()[-1]


@pytest.mark.only_on("direct")
def test_a_program_in_a_subfolder_with_requirements(tmp_path):
    base_with(tmp_path, files={"code/src/run.py": PUPPET, "code/src/sibling.py": "word = 'near'"})
    wheel = build_wheel(tmp_path / "model/code", "dep", "1.0", "word = 'installed'")
    lines = f"--no-index\r\ntorch\r\n./{wheel.name}\r\n".encode("utf-16")
    write_files(tmp_path, {"model/code/requirements.txt": lines})
    variables = {
        "SAGEMAKER_PROGRAM": "run.py",
        "SAGEMAKER_SUBMIT_DIRECTORY": "file:///on/the/client",
    }
    with Server(tmp_path, **variables) as server:
        reply = server.ready().invoke(
            {"run": "import dep, sibling; reply = [dep.word, sibling.word]"}
        )
        assert reply.json() == ["installed", "near"]


@pytest.mark.only_on("direct")
@pytest.mark.parametrize("install", [True, False])
def test_a_requirement_that_cannot_be_met(tmp_path, install):
    base_with(tmp_path, PUPPET, {"code/requirements.txt": "--no-index\nabsent==9"})
    with Server(tmp_path, SAGESERVE_INSTALL_REQUIREMENTS=install) as server:
        if install:
            assert server.exit_code() == 3
            assert "absent==9" in server.log.splitlines()[-1]
            assert "SAGESERVE_INSTALL_REQUIREMENTS" in server.log.splitlines()[-1]
        else:
            assert server.ready().invoke({}).status == 200
