"""A worker or a load that ends before its time loses nothing and holds nothing up."""

import pytest
from support.endpoint import Endpoint
from support.models import PUPPET, write_model
from support.server import answer, until

pytestmark = pytest.mark.only_on("direct")

SAVES = """
import atexit, tempfile
sys.scratch = tempfile.TemporaryDirectory(dir={folder!r})
sys.kept = open({folder!r} + "/kept", "a")
sys.kept.write("buffered;")
atexit.register(sys.kept.write, "hooked;")
"""


def files_in(folder):
    return {file.name: file.is_file() and file.read_text() for file in folder.iterdir()}


def test_a_hook_that_calls_sys_exit_gets_pythons_exit(endpoint, tmp_path):
    model = endpoint.script(PUPPET)
    reply = model.run(SAVES.format(folder=str(tmp_path)) + "sys.exit(7)")
    assert reply.status == 500 and "exited with code 7" in reply.message
    assert files_in(tmp_path) == {"kept": "buffered;hooked;"}


def test_such_an_exit_has_a_time_limit(endpoint):
    model = endpoint.script(PUPPET)
    reply = model.run("import atexit; atexit.register(time.sleep, 600); sys.exit()")
    assert reply.status == 500 and "exited with code 1" in reply.message


def test_a_scripts_own_fork_leaves_the_exit_hooks_to_the_worker(endpoint, tmp_path):
    model = endpoint.script(PUPPET)
    code = "reply = os.waitstatus_to_exitcode(os.waitpid(os.fork() or sys.exit(3), 0)[1])"
    assert model.run(SAVES.format(folder=str(tmp_path)) + code).json() == 3
    assert model.unload().status == 200
    assert files_in(tmp_path) == {"kept": "buffered;hooked;"}


@pytest.mark.parametrize("config", ["shareModel: false", "shareModel: true"])
def test_a_failed_load_runs_its_exit_hooks_and_keeps_its_cause(endpoint, tmp_path, config):
    script = f"import sys\n{SAVES.format(folder=str(tmp_path))}\nraise KeyError('weights')"
    refusal = endpoint.refusal(script, {"model-config.yaml": config})
    assert refusal.status == 500 and "KeyError: 'weights'" in refusal.message
    assert files_in(tmp_path) == {"kept": "buffered;hooked;"}


@pytest.mark.only_on("torchserve", "direct")
def test_a_stop_cancels_a_load(tmp_path):
    script = f"import time; open({str(tmp_path / 'begun')!r}, 'w'); time.sleep(600)"
    with Endpoint.started(tmp_path) as endpoint:
        folder, server = write_model(endpoint.folder(), script), endpoint.server
        loading = server.send({"model_name": "slow", "url": str(folder)}, path="/models")
        until((tmp_path / "begun").exists)
        assert server.stop() == 0
        reply = answer(loading)
        assert reply.status == 503 and reply.message.endswith("The server is stopping.")
        assert "cut off" not in server.log and not server.leftovers()
