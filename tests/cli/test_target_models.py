import json
import tarfile

import pytest
from support.cli import client, serve
from support.models import PUPPET, assert_predicts, write_model
from support.server import together

ROWS = [[1, 2, 3, 4]]
# It fits only once the worker of the model named in its folder's `rival` file has gone.
CROWDED = """
import os, pathlib

def model_fn(model_dir):
    if os.path.exists("/proc/" + pathlib.Path(model_dir, "rival").read_text()):
        raise MemoryError

def predict_fn(data, model):
    return ["fits"]
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def server(models):
    with serve(models, "--multi-model") as server:
        yield server.ready()


@pytest.fixture(scope="module")
def runtime(server):
    return client(server)


@pytest.fixture
def invoke(runtime):
    def invoke(target, body=ROWS):
        answer = runtime.invoke_endpoint(
            EndpointName="any",
            TargetModel=target,
            ContentType="application/json",
            Body=json.dumps(body),
        )
        return json.load(answer["Body"])

    return invoke


def loaded(server):
    return {model["modelName"] for model in server.get("/models").json()["models"]}


def test_folders_and_tarballs_load_once_on_first_use(models, server, invoke, tmp_path):
    write_model(models / "shop a" / "v1", seed=1)
    with tarfile.open(models / "b.tar.gz", "w:gz") as tar:
        tar.add(write_model(tmp_path, seed=2), ".")
    before = server.metric("sageserve_model_loads_total")
    answers = together(*[lambda: invoke("shop a/v1"), lambda: invoke("/b.tar.gz")] * 3)
    for number, answer in enumerate(answers):
        assert_predicts(answer, ROWS, seed=1 + number % 2)
    assert server.metric("sageserve_model_loads_total") == before + 2


def test_the_containers_own_routes_take_the_users_paths(models, server, invoke):
    order = {"model_name": "c", "url": str(write_model(models / "c", seed=3))}
    assert server.invoke(order, path="/models").status == 200
    assert_predicts(server.invoke(ROWS, path="/models/c/invoke").json(), ROWS, seed=3)
    assert server.request("DELETE", "/models/c").status == 200
    assert_predicts(invoke("c"), ROWS, seed=3)


def test_the_single_models_route_names_the_one_that_loads_models(server):
    reply = server.invoke(ROWS)
    assert reply.status == 404
    assert "POST /endpoints/local/invocations" in reply.json()["message"]


def test_a_wrong_target_is_a_validation_error(models, runtime, invoke):
    (models / "junk.tar.gz").write_text("junk")
    for target, words in [
        ("absent", "there is no"),
        ("..", "there is no"),
        ("junk.tar.gz", "corrupt"),
    ]:
        with pytest.raises(runtime.exceptions.ValidationError, match=words):
            invoke(target)
    with pytest.raises(runtime.exceptions.ValidationError, match="must have a TargetModel"):
        runtime.invoke_endpoint(EndpointName="any", Body="[]")


def test_a_failed_load_is_a_model_error_until_it_is_mended(models, runtime, invoke):
    write_model(models / "bad", "import helper")
    with pytest.raises(runtime.exceptions.ModelError, match="No module named 'helper'"):
        invoke("bad")
    write_model(models / "bad", files={"code/helper.py": ""})
    assert_predicts(invoke("bad"), ROWS)


def test_a_507_evicts_the_longest_idle_until_the_model_fits(models, server, runtime, invoke):
    pid = {"run": "reply = [os.getpid()]"}
    write_model(models / "recent", PUPPET)
    write_model(models / "idle", PUPPET)
    invoke("recent", pid)
    write_model(models / "large", CROWDED, {"rival": str(invoke("idle", pid)[0])})
    invoke("recent", pid)
    assert invoke("large") == ["fits"]
    assert loaded(server) == {"recent", "large"}

    write_model(models / "huge", CROWDED, {"rival": "self"})
    with pytest.raises(runtime.exceptions.ModelError) as caught:
        invoke("huge")
    assert caught.value.response["OriginalStatusCode"] == 507
    assert loaded(server) == set()
