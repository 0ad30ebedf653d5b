"""Real pip runs, from local wheels and from indexes on loopback."""

import asyncio
import base64
import json
import logging
import os
import subprocess
import threading

import psutil
import pytest
import uvloop
from support.mock_server import mock_server, point_aws_at
from support.trees import read_tree, write_tree
from support.wheels import build_wheel

from sageserve.config.settings import Settings
from sageserve.errors import ModelError
from sageserve.models.requirements.installer import Installer

ARN = "arn:aws:codeartifact:eu-west-1:123456789012:repository/shop/wheels"
TOKEN = "made-up.token"
BACKEND = """
import pathlib, shutil
def build_wheel(folder, *_, **__):
    for place in pathlib.Path(), pathlib.Path.home():
        (place / "build.log").write_text("builds write where they like")
    return pathlib.Path(shutil.copy(next(pathlib.Path().glob("*.whl")), folder)).name
"""
PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'


@pytest.fixture(autouse=True)
def log_progress(caplog):
    caplog.set_level(logging.INFO)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "environments"


def environments(cache, arn=None, keep=8, **environ):
    environ = {"PATH": os.defpath, "HOME": str(cache.with_name("home")), **environ}
    environ.setdefault("PIP_CONFIG_FILE", os.devnull)  # No index but the test's own.
    return Installer(Settings(repository_arn=arn), environ, cache, keep)


def requirements(folder, text):
    return write_tree(folder, {"requirements.txt": text}) / "requirements.txt"


def needing(folder, name, version="1.0"):
    build_wheel(folder / "wheels", name, version)
    return requirements(folder, f"--no-index\n-f wheels\n{name}=={version}")


def version_of(module, python):
    source = f"import sageserve, {module}; print({module}.__version__)"
    return subprocess.check_output([python, "-c", source], text=True, env={}).strip()


def index_of(wheel):
    def answer(request):
        page = f'<a href="/{wheel.name}">{wheel.name}</a>'.encode()
        return 200, wheel.read_bytes() if request.path.endswith(".whl") else page

    return answer


async def until(condition):
    async def poll():
        while not condition():
            await asyncio.sleep(0.01)

    await asyncio.wait_for(poll(), 30)


def test_what_the_image_satisfies_needs_no_pip(tmp_path, cache):
    wanted = requirements(tmp_path, "--no-index\ntorch>=2\nnumpy\n")
    assert uvloop.run(environments(cache, "never used").acquire(wanted)) is None
    assert not cache.exists()


def test_constraints_that_the_image_meets_need_no_index_and_leave_nothing(tmp_path, cache):
    wanted = requirements(write_tree(tmp_path, {"c.txt": "numpy>1"}), "--no-index\n-c c.txt\nnumpy")
    assert uvloop.run(environments(cache).acquire(wanted)) is None
    assert not any(cache.iterdir())


def test_only_what_is_missing_is_installed_and_nothing_else_is_written(tmp_path, cache, caplog):
    code = tmp_path / "mon modèle"
    wheel = build_wheel(code / "more", "alpha", "1.0", requires=["numpy"])
    build_wheel(code / "project", "beta", "2.0")
    files = {
        "more/more.txt": f"./{wheel.name}\r\n".encode("utf-16"),
        "project/backend.py": BACKEND,
        "project/pyproject.toml": PROJECT,
        "logging.py": "raise SystemExit('pip must not import this')",
    }
    wanted = requirements(write_tree(code, files), "--no-index\n-r more/more.txt\n-e ./project")
    before = read_tree(code)
    elsewhere = str(tmp_path / "elsewhere")

    python = uvloop.run(environments(cache, HOME=elsewhere, PIP_TARGET=elsewhere).acquire(wanted))

    assert (version_of("alpha", python), version_of("beta", python)) == ("1.0", "2.0")
    assert "Installed alpha 1.0, beta 2.0 in" in caplog.text
    assert read_tree(code) == before
    assert not os.path.exists(elsewhere)


def test_pips_settings_in_the_home_folder_apply(tmp_path, cache):
    build_wheel(tmp_path / "wheels", "alpha", "1.0")
    settings = f"[global]\nfind-links = {tmp_path}/wheels"
    write_tree(tmp_path / "home", {".config/pip/pip.conf": settings})
    pool = environments(cache, PIP_CONFIG_FILE="")
    python = uvloop.run(pool.acquire(requirements(tmp_path, "--no-index\nalpha")))
    assert version_of("alpha", python) == "1.0"


def test_a_pin_that_the_worker_can_bear_replaces_the_images_package(tmp_path, cache):
    python = uvloop.run(environments(cache).acquire(needing(tmp_path, "click", "0.1")))
    assert version_of("click", python) == "0.1"


def test_a_package_that_hides_one_of_another_name_is_named(tmp_path, cache):
    with pytest.raises(ModelError, match=r"with yaml 0\.1, and then our worker cannot start"):
        build_wheel(tmp_path, "yaml", "0.1", "raise ImportError('old')")
        uvloop.run(environments(cache).acquire(requirements(tmp_path, "--no-index\n-f .\nyaml")))


def test_a_pin_replaces_torch_with_a_warning_and_is_named_if_that_fails(tmp_path, cache, caplog):
    with pytest.raises(ModelError, match=r"with torch 0\.1, and then our worker cannot start"):
        uvloop.run(environments(cache).acquire(needing(tmp_path, "torch", "0.1")))
    assert not any(cache.iterdir())
    assert "replaces the image's torch with version 0.1" in caplog.text


def test_equal_requirements_share_one_run_even_if_a_caller_leaves(tmp_path, cache, caplog):
    async def scenario():
        pool = environments(cache)
        files = [needing(tmp_path / name, "alpha") for name in "abc"]
        first, *others = [asyncio.create_task(pool.acquire(file)) for file in files]
        await until(lambda: "pip: " in caplog.text)
        first.cancel()
        return [*await asyncio.gather(*others), await pool.acquire(files[0])]

    pythons = uvloop.run(scenario())
    assert len(set(pythons)) == 1
    assert version_of("alpha", pythons[0]) == "1.0"
    assert caplog.text.count("Installing collected") == 1


def test_a_base_is_visible_and_outlives_what_stands_on_it(tmp_path, cache):
    async def scenario():
        pool = environments(cache, keep=0)
        base = await pool.acquire(needing(tmp_path / "shared", "alpha"))
        assert await pool.acquire(requirements(tmp_path, "alpha"), base=base) is None
        python = await pool.acquire(needing(tmp_path / "own", "beta"), base=base)
        pool.release(base)
        assert version_of("alpha", python) == version_of("beta", python) == "1.0"
        pool.release(python)
        await until(lambda: not any(cache.iterdir()))

    uvloop.run(scenario())


def test_the_longest_unused_environment_goes_first(tmp_path, cache):
    async def scenario():
        pool = environments(cache, keep=1)
        files = [needing(tmp_path / version, "alpha", version) for version in ("1", "2")]
        one, two = await asyncio.gather(*map(pool.acquire, files))
        assert (version_of("alpha", one), version_of("alpha", two)) == ("1", "2")
        pool.release(two)
        pool.release(one)
        await until(lambda: not two.parents[1].exists())
        assert await pool.acquire(files[0]) == one

    uvloop.run(scenario())


def test_a_failure_is_explained_leaves_nothing_and_can_be_mended(tmp_path, cache, caplog):
    async def scenario():
        pool = environments(cache)
        wanted = requirements(tmp_path / "code", f"--no-index\n-f {tmp_path}/later\nalpha==7")
        with pytest.raises(ModelError) as failure:
            await pool.acquire(wanted)
        assert "No matching distribution found for alpha==7" in str(failure.value)
        assert str(wanted) in str(failure.value)
        assert "SAGESERVE_INSTALL_REQUIREMENTS=false" in str(failure.value)
        assert "Trying again" not in caplog.text
        assert not any(cache.iterdir())
        build_wheel(tmp_path / "later", "alpha", "7")
        assert version_of("alpha", await pool.acquire(wanted)) == "7"

    uvloop.run(scenario())


def test_a_failed_build_shows_its_output(tmp_path, cache):
    write_tree(tmp_path / "project", {"pyproject.toml": PROJECT, "backend.py": "exit('no gcc')"})
    with pytest.raises(ModelError, match="no gcc"):
        uvloop.run(environments(cache).acquire(requirements(tmp_path, "--no-index\n./project")))


def test_a_passing_network_failure_is_retried(tmp_path, cache, caplog):
    index, failures = index_of(build_wheel(tmp_path, "alpha", "1.0")), [(504, b"")]
    with mock_server(lambda request: failures.pop() if failures else index(request)) as url:
        wanted = requirements(tmp_path, f"--index-url {url}/simple\nalpha")
        assert version_of("alpha", uvloop.run(environments(cache).acquire(wanted))) == "1.0"
    assert "Trying again" in caplog.text


def test_cancelling_ends_pip_and_removes_its_work(tmp_path, cache):
    asked, finished = threading.Event(), threading.Event()

    def hang(_):
        asked.set()
        finished.wait(30)
        return 404, b""

    async def scenario(url):
        wanted = requirements(tmp_path, f"-i {url}\nalpha")
        task = asyncio.create_task(environments(cache).acquire(wanted))
        await until(asked.is_set)
        [pip] = [p for p in psutil.Process().children() if str(cache) in " ".join(p.cmdline())]
        task.cancel()
        await asyncio.wait([task])
        finished.set()
        assert not pip.is_running()
        assert not any(cache.iterdir())

    with mock_server(hang) as url:
        uvloop.run(scenario(url))


def test_codeartifact_without_showing_its_token(tmp_path, cache, caplog, monkeypatch):
    index = index_of(build_wheel(tmp_path, "alpha", "1.0"))
    command_lines = []

    def answer(request):
        if request.path.startswith("/v1/authorization-token?domain=shop"):
            return 200, json.dumps({"authorizationToken": TOKEN}).encode()
        if request.path.startswith("/v1/repository/endpoint"):
            return 200, json.dumps({"repositoryEndpoint": f"{url}/pypi/wheels/"}).encode()
        command_lines.extend(child.cmdline() for child in psutil.Process().children())
        expected = f"Basic {base64.b64encode(f'aws:{TOKEN}'.encode()).decode()}"
        return index(request) if request.headers["Authorization"] == expected else (401, b"")

    with mock_server(answer) as url:
        point_aws_at(url, monkeypatch)
        python = uvloop.run(environments(cache, ARN).acquire(requirements(tmp_path, "alpha")))
    assert version_of("alpha", python) == "1.0"
    assert command_lines
    assert TOKEN not in f"{command_lines} {caplog.text}"
    assert not any(TOKEN.encode() in data for data in read_tree(cache).values())


@pytest.mark.parametrize(
    ("arn", "message"), [("wheels", "Its form is"), (ARN, "codeartifact:GetAuthorizationToken")]
)
def test_codeartifact_failures(tmp_path, cache, monkeypatch, arn, message):
    with mock_server(lambda _: (403, b"{}")) as url:
        point_aws_at(url, monkeypatch)
        with pytest.raises(ModelError, match=f"CA_REPOSITORY_ARN.*{message}.*INSTALL_REQUIREMENTS"):
            uvloop.run(environments(cache, arn).acquire(requirements(tmp_path, "alpha")))
