import re
from urllib.parse import quote

import psutil
import pytest
from support.endpoint import Endpoint
from support.models import PUPPET, assert_predicts, write_files, write_model
from support.server import Server, answer, together, until
from support.wheels import build_wheel

ROWS = [[1, 2, 3, 4]]
VARIABLES = {"SAGEMAKER_PROGRAM": "nowhere.py", "SAGEMAKER_SUBMIT_DIRECTORY": "/opt/ml/model/code"}


def load(server, folder, name=None):
    return server.invoke({"model_name": name or folder.name, "url": str(folder)}, path="/models")


def puppet_in(folder, first="", files=None):
    return write_model(folder, files={"code/nowhere.py": f"{PUPPET}\n{first}", **(files or {})})


def test_it_starts_empty_healthy_and_quiet(endpoint):
    assert endpoint.server.get("/models").json() == {"models": []}
    assert "WARNING" not in endpoint.server.log
    assert endpoint.server.invoke(ROWS).status == 404


def test_a_models_life(endpoint):
    server, folder = endpoint.server, write_model(endpoint.folder(), seed=5)
    files, processes = set(server.temp.rglob("*")), len(server.children())
    model = endpoint.load(folder)
    description = {"modelName": model.name, "modelUrl": str(folder)}
    assert server.get(f"/models/{model.name}").json() == description
    assert description in server.get("/models").json()["models"]
    assert endpoint.try_load(folder).status == 409
    assert_predicts(model.invoke(ROWS).json(), ROWS, seed=5)
    assert re.search(rf"Loaded '{model.name}' in .* MiB: .*nowhere.py", server.log)

    (worker,) = server.workers()
    assert model.unload().status == 200
    assert not worker.is_running()
    assert model.unload().status == model.invoke(ROWS).status == 404
    assert server.get(f"/models/{model.name}").status == 404
    assert (folder / "model.pt").exists()
    assert f'"{model.name}"' not in server.get("/metrics").body.decode()
    until(lambda: len(server.children()) == processes)
    assert {f.name for f in set(server.temp.rglob("*")) - files} <= {"models"}

    assert_predicts(endpoint.load(folder).invoke(ROWS).json(), ROWS, seed=5)
    assert "thrashing" in server.log


@pytest.mark.parametrize(
    "name", ["..", "a b/é%2F?#", 'x"\n\\{y}', "$$HOME$$", "invoke", "n" * 1000]
)
def test_names_are_opaque(endpoint, name):
    server, path = endpoint.server, f"/models/{quote(name, safe='')}"
    assert endpoint.try_load(puppet_in(endpoint.folder()), name).status == 200
    reply = server.invoke({"run": "reply = [context.model_name]"}, path=f"{path}/invoke")
    assert reply.json() == [name]
    assert server.metric("sageserve_requests_total", model=name) == 1
    assert repr(name) in server.log
    assert server.request("DELETE", path).status == 200


def test_only_folders_in_the_store_are_loaded(endpoint, tmp_path):
    outside = write_model(tmp_path)
    link = write_model(endpoint.folder()).with_name("link")
    link.symlink_to(outside)
    for url in (outside, link, f"{endpoint.store}/..", endpoint.store, "http://127.0.0.1:1/a.mar"):
        assert load(endpoint.server, url, "outside").status == 400
    assert load(endpoint.server, endpoint.store / "missing").status == 404
    for body in (
        "",
        "[]",
        {"url": "/"},
        {"model_name": 1, "url": "/"},
        {"model_name": "", "url": ""},
    ):
        assert endpoint.server.invoke(body, path="/models").status == 400


@pytest.mark.parametrize(
    ("code", "status", "cause"),
    [
        ("import not_installed", 500, "No module named 'not_installed'"),
        ("raise RuntimeError('CUDA is old')", 500, "CUDA is old"),
        ("sys.exit(4)", 500, "SystemExit: 4"),
        ("os.abort()", 500, "SIGABRT"),
        ("torch.empty(2**50)", 507, "allocate"),
        ("os.kill(os.getpid(), 9)", 507, "SIGKILL"),
    ],
)
def test_a_broken_model_gives_its_cause_and_can_be_tried_again(endpoint, code, status, cause):
    folder, workers = puppet_in(endpoint.folder(), code), endpoint.server.workers()
    refusal = endpoint.try_load(folder)
    assert refusal.status == status
    assert cause in refusal.message
    assert endpoint.server.workers() == workers
    assert endpoint.server.get("/ping").status == 200
    assert endpoint.load(puppet_in(folder)).invoke({}).status == 200


def test_a_slow_load_holds_nothing_up(endpoint, tmp_path):
    slow = puppet_in(
        endpoint.folder(), f"Path('{tmp_path}/begun').touch(); wait_for('{tmp_path}/go')"
    )
    loading = endpoint.server.send({"model_name": "slow", "url": str(slow)}, path="/models")
    until((tmp_path / "begun").exists)
    assert endpoint.try_load(slow, "slow").status == 409
    assert_predicts(endpoint.script().invoke(ROWS).json(), ROWS)
    (tmp_path / "go").touch()
    assert answer(loading).status == 200


def test_an_unload_lets_running_requests_finish(endpoint, tmp_path):
    model = endpoint.load(puppet_in(endpoint.folder()))
    call = model.send({"run": f"Path('{tmp_path}/begun').touch(); wait_for('{tmp_path}/go')"})
    until((tmp_path / "begun").exists)

    def release():
        until(lambda: endpoint.server.get(f"/models/{model.name}").status == 404)
        (tmp_path / "go").touch()

    assert together(model.unload, release)[0].status == answer(call).status == 200


def test_each_model_has_its_own_modules_and_package_versions(endpoint):
    def with_version(version):
        folder = endpoint.folder()
        files = {"code/utils.py": f"name = {version!r}", "code/requirements.txt": ""}
        puppet_in(folder, "", files)
        wheel = build_wheel(folder / "code", "dep", version, f"version = {version!r}")
        write_files(folder, {"code/requirements.txt": f"--no-index\n./{wheel.name}"})
        return endpoint.load(folder)

    models = together(lambda: with_version("1.0"), lambda: with_version("2.0"))
    code = "import dep, utils; reply = [dep.version, utils.name]"
    assert [model.run(code).json() for model in models] == [["1.0"] * 2, ["2.0"] * 2]


@pytest.mark.only_on("torchserve")
def test_listing_pages_through_many_models(tmp_path):
    folder = write_model(tmp_path / "models/one")
    with Server(tmp_path, SAGEMAKER_MULTI_MODEL="true") as server:
        names = [f"é {n}" for n in range(103)]
        server.ready()
        loaders = [
            lambda k=k: [load(server, folder, n).status for n in names[k::4]] for k in range(4)
        ]
        assert {status for part in together(*loaders) for status in part} == {200}
        first = server.get("/models").json()
        second = server.get(f"/models?next_page_token={first['nextPageToken']}").json()
        assert "nextPageToken" not in second
        assert [m["modelName"] for m in first["models"] + second["models"]] == sorted(names)
        assert server.get("/models?next_page_token=zz").status == 400
        assert server.stop() == 0
        assert server.leftovers() == []


@pytest.mark.only_on("torchserve")
def test_the_shared_script_and_variables_are_defaults_for_every_model(tmp_path):
    script = """
        import sys
        preloaded = "wave" in sys.modules
        import dep
        def predict_fn(data, model, context):
            return [dep.version, context.system_properties["batch_size"], preloaded, model(data)]
    """
    shared = write_files(tmp_path / "shared", {"shared.py": script})
    wheel = build_wheel(shared, "dep", "3.0", "version = '3.0'")
    write_files(shared, {"requirements.txt": f"--no-index\n./{wheel.name}"})
    variables = {
        "SAGEMAKER_MULTI_MODEL": "TRUE",
        "SAGEMAKER_PROGRAM": "shared.py",
        "SAGEMAKER_SUBMIT_DIRECTORY": shared,
        "SAGEMAKER_TS_BATCH_SIZE": 2,
        "SAGEMAKER_TS_MAX_BATCH_DELAY": 1,
        "SAGESERVE_PRELOAD": "wave",
    }
    with Server(tmp_path, **variables) as server:
        server.ready()
        for seed, yaml, batch_size in [(1, "", 2), (2, "batchSize: 5", 5)]:
            folder = write_model(
                tmp_path / f"models/{seed}", None, {"model-config.yaml": yaml}, seed
            )
            assert load(server, folder).status == 200
            *facts, values = server.invoke(ROWS, path=f"/models/{seed}/invoke").json()
            assert facts == ["3.0", batch_size, True]
            assert_predicts(values, ROWS, seed)


@pytest.mark.only_on("direct")
@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("import not_installed", "cannot be imported"),
        ("import torch; torch.ones(10**6).exp()", "runs a parallel tensor operation"),
    ],
)
def test_a_bad_preload_is_named_at_the_start(tmp_path, source, complaint):
    variables = {
        "SAGESERVE_PRELOAD": "mine",
        "PYTHONPATH": write_files(tmp_path, {"mine.py": source}),
    }
    with Server(tmp_path, SAGEMAKER_MULTI_MODEL="true", OMP_NUM_THREADS=2, **variables) as server:
        assert server.exit_code() != 0
        assert re.search(
            f"SAGESERVE_PRELOAD names mine, .*{complaint}", server.log.splitlines()[-1]
        )


@pytest.mark.only_on("direct")
def test_a_preloaded_module_may_replace_standard_output(tmp_path):
    source = "import sys, types\nsys.stdout = types.SimpleNamespace(write=len, flush=int)"
    path = write_files(tmp_path, {"mine.py": source})
    with Endpoint.started(tmp_path, SAGESERVE_PRELOAD="mine", PYTHONPATH=path) as endpoint:
        assert endpoint.script().invoke([[1, 2, 3, 4]]).status == 200


def test_507_keeps_the_processes_within_their_budget(tmp_path):
    budget = 900
    small = puppet_in(tmp_path / "models/small", "ballast = torch.ones(150 * 2**18)")
    huge = puppet_in(tmp_path / "models/huge", "ballast = [torch.ones(2**18) for _ in range(4000)]")
    unread = write_model(tmp_path / "models/unread")
    with (unread / "sparse.bin").open("wb") as file:
        file.truncate(2**32)
    variables = {"SAGEMAKER_PROGRAM": "nowhere.py", "SAGESERVE_MEMORY_LIMIT_MB": budget}
    with Server(tmp_path, SAGEMAKER_MULTI_MODEL="true", **variables) as server:
        assert load(server.ready(), write_model(tmp_path / "models/first")).status == 200
        assert load(server, unread).status == load(server, unread, "again").status == 200
        assert load(server, huge).status == 507

        statuses = [load(server, small, f"s{n}").status for n in range(6)]
        assert statuses == sorted(statuses)
        assert (statuses[1], statuses[-1]) == (200, 507)
        processes = [psutil.Process(server.process.pid), *server.children()]
        assert sum(p.memory_full_info().pss for p in processes) < budget * 2**20
        assert server.request("DELETE", "/models/s0").status == 200
        assert load(server, small, "after").status == 200

        # What a folder took last time refuses it without a load, until the folder changes.
        assert "It needs about 1" in load(server, small, "known").message
        assert load(server, puppet_in(small), "changed").status == 200
