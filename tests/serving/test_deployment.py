"""Sharing a machine, starting on a broken one, and starting again after a crash."""

import contextlib
import os
import random
import signal
import socket
import sys
import sysconfig
import venv

import psutil
import pytest
from support.models import assert_predicts, base_with, write_files
from support.seccomp import PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG, refusing
from support.server import SERVE, Server, until

ROWS = [[1.0, 2.0, 3.0, 4.0]]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return base_with(tmp_path_factory.mktemp("base"))


def free_range(size):
    """Neighbouring free ports, below those that the kernel hands out."""
    while True:
        low = random.randrange(20_000, 30_000)
        with contextlib.suppress(OSError), contextlib.ExitStack() as held:
            for port in range(low, low + size):
                held.enter_context(socket.socket()).bind(("127.0.0.1", port))
            return range(low, low + size)


def private_listeners(server):
    processes = [psutil.Process(server.process.pid), *server.children()]
    sockets = [found for process in processes for found in process.net_connections("inet")]
    addresses = [found.laddr for found in sockets if found.status == psutil.CONN_LISTEN]
    return {(ip.removeprefix("::ffff:"), port) for ip, port in addresses if port != server.port}


def only_line(server):
    assert server.exit_code() == 1
    assert server.leftovers() == []
    (line,) = [line for line in server.log.splitlines() if " INFO " not in line]
    return line


@pytest.mark.only_on("torchserve")
def test_two_servers_share_a_temp_folder_and_a_tight_port_range(base, tmp_path):
    ports = free_range(4)
    shared = {
        "SAGEMAKER_SAFE_PORT_RANGE": f"{ports[0]}-{ports[-1]}",
        "SAGEMAKER_MODEL_SERVER_WORKERS": 1,
        "TMPDIR": tmp_path,
    }
    with Server(base, **shared) as first, Server(base, **shared) as second:
        listeners = private_listeners(first.ready()) | private_listeners(second.ready())
        assert listeners == {("127.0.0.1", port) for port in ports}

        # A third finds no port, but has looked for leftovers by then.
        with Server(base, **shared) as third:
            assert "has fewer than the two free ports" in only_line(third)
        assert len(list(tmp_path.iterdir())) == 2
        assert_predicts(first.invoke(ROWS).json(), ROWS)
        assert first.stop() == 0
        assert_predicts(second.invoke(ROWS).json(), ROWS)
    assert list(tmp_path.iterdir()) == []


def test_a_restart_clears_what_a_crash_left(base, tmp_path):
    ports = free_range(3)
    same = {
        "SAGEMAKER_BIND_TO_PORT": ports[0],
        "SAGEMAKER_SAFE_PORT_RANGE": f"{ports[0]}-{ports[-1]}",
        "SAGEMAKER_MODEL_SERVER_WORKERS": 1,
        "TMPDIR": tmp_path,
    }
    with Server(base, **same) as crashed, crashed.ready().raw():
        # All at once, as when a container is killed, so that none can clean up.
        everything = [psutil.Process(crashed.process.pid), *crashed.children()]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in everything:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        assert crashed.exit_code() == -signal.SIGKILL
    (left,) = tmp_path.iterdir()
    os.utime(left, (0, 0))  # A folder is spared in its first second.
    with Server(base, **same) as restarted:
        assert_predicts(restarted.ready().invoke(ROWS).json(), ROWS)
        assert not left.exists()


@pytest.mark.only_on("direct")
def test_a_python_without_memfd_create_as_conda_builds_it(base):
    code = "import os, sageserve.entrypoint as e; vars(os).pop('memfd_create', 0); e.main()"
    with Server(base, (sys.executable, "-c", code), SAGEMAKER_MODEL_SERVER_WORKERS=1) as server:
        many = ROWS * 2000  # A body of this size goes through a memory file.
        assert_predicts(server.ready().invoke(many).json(), many)


def test_a_sandbox_that_refuses_prctl_shares_no_model_and_still_replaces_workers(base):
    command = (*refusing(PR_SET_CHILD_SUBREAPER, PR_SET_PDEATHSIG), SERVE)
    with Server(base, command, SAGEMAKER_TS_MIN_WORKERS=2) as server:
        workers = server.ready().workers()
        assert (len(workers), server.templates()) == (2, [])
        assert "for itself, because the system refuses prctl(PR_SET_CHILD_SUBREAPER)" in server.log
        for worker in workers:
            worker.kill()
        until(lambda: server.log.count("A replacement worker for 'model' has loaded") == 2)
        assert_predicts(server.invoke(ROWS).json(), ROWS)
        assert (server.stop(), server.leftovers()) == (0, [])


@pytest.mark.only_on("torchserve")
def test_python_m_starts_us_and_notices_that_serve_is_overwritten(base, tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    site = next(tmp_path.glob("env/lib/python*/site-packages"))
    ours = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    theirs = "from sagemaker_huggingface_inference_toolkit.serving import main"
    write_files(tmp_path, {site / "a.pth": ours, "env/bin/serve": theirs, "uvloop.py": "1 / 0"})
    command = ("env", "-C", tmp_path, tmp_path / "env/bin/python", "-m", "sageserve", "serve")
    with Server(base, command, SAGEMAKER_MODEL_SERVER_WORKERS=1) as server:
        assert_predicts(server.ready().invoke(ROWS).json(), ROWS)
        assert "serve has been overwritten, and starts sagemaker_huggingface" in server.log
        assert server.stop() == 0


@pytest.mark.only_on("torchserve")
def test_a_missing_java(base, tmp_path):
    with Server(base, PATH=tmp_path, JAVA_HOME="") as server:
        line = only_line(server)
        assert "TorchServe needs Java, and none was found. Install Java 11" in line
        assert line.endswith("To serve without a JVM, set SAGESERVE_ENGINE=direct.")


@pytest.mark.only_on("torchserve")
def test_an_old_java(base, tmp_path):
    java = """\
        #!/bin/sh
        [ "$1" = -version ] && echo 'openjdk version "1.8.0_412"' >&2 && exit
        echo java.lang.UnsupportedClassVersionError >&2; exit 1
    """
    (write_files(tmp_path, {"bin/java": java}) / "bin/java").chmod(0o755)
    with Server(base, JAVA_HOME=tmp_path) as server:
        assert "bin/java is Java 8, too old for TorchServe. Install Java 11" in only_line(server)


def test_a_port_in_use(base):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with Server(base, SAGEMAKER_BIND_TO_PORT=port) as server:
            assert f"Cannot listen on 127.0.0.1:{port}: the port is in use." in only_line(server)


def test_a_temp_folder_that_cannot_be_written(base, tmp_path):
    with Server(base, TMPDIR=tmp_path / "absent") as server:
        assert f"Cannot write to the temp folder {tmp_path}/absent" in only_line(server)
