"""What a script finds in its process: logging, `__main__`, the import path and its requirements."""

import os

import pytest
from support.endpoint import Endpoint
from support.mock_server import mock_server
from support.models import PUPPET, assert_predicts, base_with, write_model
from support.server import Server
from support.wheels import build_wheel

pytestmark = pytest.mark.only_on("direct")

ROWS = [[1.0, 2.0, 3.0, 4.0]]
TOKEN = "made-up-session-token"
USE_BOTO3 = """
import boto3, logging
logging.debug("own" + "debug")
keys = dict(aws_access_key_id="fake", aws_secret_access_key="fake", aws_session_token={token!r})
boto3.client("s3", endpoint_url={url!r}, **keys).get_object(Bucket="b", Key="k")
"""


def needing(folder, *wheels):
    """A puppet whose requirements are these wheels, each given as `build_wheel`'s arguments."""
    names = [build_wheel(folder / "code", *arguments).name for arguments in wheels]
    lines = ["--no-index", *(f"./{name}" for name in names)]
    return write_model(folder, PUPPET, {"code/requirements.txt": "\n".join(lines)})


@pytest.mark.parametrize(
    ("level", "script"),
    [
        (10, ""),
        *((20, f"import logging; logging.basicConfig(level=10, force={f})") for f in (0, 1)),
    ],
)
def test_the_debug_level_keeps_secrets_out_of_the_log_unless_they_are_asked_for(
    tmp_path, level, script
):
    with (
        mock_server(lambda _: (200, b"")) as url,
        Endpoint.started(tmp_path, SAGEMAKER_CONTAINER_LOG_LEVEL=level) as endpoint,
    ):
        model, code = endpoint.script(PUPPET + script), USE_BOTO3.format(token=TOKEN, url=url)
        assert model.run(code).status == 200
        assert "owndebug" in endpoint.server.log
        assert TOKEN not in endpoint.server.log
        model.run("import logging; logging.getLogger('botocore').setLevel(10)" + code)
        assert TOKEN in endpoint.server.log


@pytest.mark.parametrize(
    "code",
    [
        "logging.config.dictConfig({'version': 1})",
        "logging.disable()",
        "logging.basicConfig(force=True, level='CRITICAL')",
        "logging.getLogger('sageserve').handlers.clear(); logging.shutdown()",
        "logging.getLogger('sageserve').propagate = True",
        "for name in [None, *logging.root.manager.loggerDict]: "
        "logging.getLogger(name).addHandler(logging.StreamHandler())",
    ],
)
def test_no_change_to_logging_silences_or_doubles_our_lines(endpoint, code):
    reply = endpoint.script(f"{PUPPET}\nimport logging.config\n{code}").run("1 / 0")
    assert endpoint.server.log.count(f"Request {reply.json()['requestId']} failed with 500") == 1


def test_a_scripts_log_format_takes_effect_and_its_log_file_does_not(endpoint):
    setup = "logging.basicConfig(format='<{levelname}|{message}>', style='{', filename='a.log')"
    model = endpoint.script(f"{PUPPET}\nimport logging; {setup}")
    model.run("logging.info('formatted')")
    assert endpoint.server.log.count("formatted") == endpoint.server.log.count("<INFO|formatted>")
    assert endpoint.server.log.count("formatted") == 1
    assert not (model.folder / "a.log").exists()


def test_dotenv_finds_the_file_beside_the_script(endpoint):
    script = f"{PUPPET}\nfrom dotenv import load_dotenv\nload_dotenv()"
    model = endpoint.script(script, {"code/.env": "THRESHOLD=0.9"})
    assert model.run("reply = [os.environ.get('THRESHOLD')]").json() == ["0.9"]


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_runs_a_scripts_functions(endpoint, method):
    model = endpoint.script(PUPPET, {"code/work.py": "def double(n): return 2 * n"})
    code = f"""if True:
        import multiprocessing, work
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            reply = pool.map(work.double, [1, 2])
    """
    assert model.run(code).json() == [2, 4]


def test_a_lib_that_is_a_package_hides_nothing_that_is_installed(endpoint):
    files = {f"code/lib/{name}.py": "" for name in ("__init__", "yaml/__init__", "numpy", "extra")}
    code = """if True:
        import extra, lib.yaml, subprocess, yaml
        child = subprocess.run([sys.executable, "-c", "import yaml; yaml.safe_load"])
        reply = [yaml.safe_load("1"), hasattr(lib.yaml, "safe_load"), child.returncode]
    """
    assert endpoint.script(PUPPET, files).run(code).json() == [1, False, 0]


def test_a_script_without_hooks_gets_a_warning_and_is_named_in_a_load_error(endpoint):
    model = endpoint.script("def load_model(folder): ...")
    assert_predicts(model.invoke(ROWS).json(), ROWS)
    assert f"WARNING The script {model.folder}/code/inference.py has no" in endpoint.server.log

    message = endpoint.refusal(
        "def load(folder): ...\ndef model_df(folder): ...", {"model.pt": b"\x80"}
    ).message
    assert "inference.py has no hooks" in message
    assert "Did you mean model_fn?" in message


@pytest.mark.parametrize(
    "alone",
    [pytest.param(True, marks=pytest.mark.only_on("torchserve")), False],
    ids=["single", "multi"],
)
def test_the_models_environment_is_active(request, tmp_path, alone):
    wheel = ("tool", "1.0", "def main(): print('built')", (), {"tool": "tool:main"})
    code = """if True:
        from subprocess import check_output as ask
        prefix = ask(["python", "-c", "import sys; print(sys.prefix)"], text=True).strip()
        reply = [ask("tool", text=True), os.environ["VIRTUAL_ENV"] == sys.prefix == prefix]
    """
    if alone:
        needing(tmp_path / "model", wheel)
        with Server(tmp_path, SAGEMAKER_TS_MIN_WORKERS=1) as server:
            reply = server.ready().invoke({"run": code})
    else:
        endpoint = request.getfixturevalue("endpoint")
        reply = endpoint.load(needing(endpoint.folder(), wheel)).run(code)
    assert reply.json() == ["built\n", True]


def test_pins_that_our_worker_cannot_run_with_give_way(endpoint):
    pins = [("sagemaker-inference", "1.5.0"), ("orjson", "2.0"), ("other", "1.0")]
    model = endpoint.load(needing(endpoint.folder(), *pins))
    code = "import orjson, other; reply = [orjson.dumps(1).decode(), other.__version__]"
    assert model.run(code).json() == ["1", "1.0"]
    assert "asks for orjson 2.0, sagemaker-inference 1.5.0, which" in endpoint.server.log


def test_a_pin_that_breaks_the_worker_is_named(endpoint):
    pins = [("typing-extensions", "3.7"), ("iniconfig", "0.1")]
    message = endpoint.try_load(needing(endpoint.folder(), *pins)).message
    assert "with typing-extensions 3.7, and then our worker cannot start: " in message


def test_a_missing_wheel_gets_one_sentence_with_its_path(tmp_path):
    files = {"code/requirements.txt": "--no-index\nwheels/gone-1.0-py3-none-any.whl"}
    with Server(base_with(tmp_path, files=files)) as server:
        assert server.exit_code() == 3
        line = server.log.splitlines()[-1].replace(str(tmp_path), "")
        assert "No such file or directory: '/model/code/wheels/gone-1.0-py3-none-any.whl'" in line
        assert len(line) < 400
        assert os.path.basename(server.temp.parent) not in line
