"""The /v1 routes as the gateway serves them, for a backend that lists one."""

import contextlib
from pathlib import Path

import pytest
from support.cli import serve
from support.models import write_files, write_model
from support.server import Server, answer, until

EMBEDDINGS = "/v1/embeddings"
VARIABLES = {"SAGESERVE_PRELOAD": "support.search_backend", "PYTHONPATH": Path(__file__).parents[1]}
LIMITS = {
    "SAGEMAKER_TS_BATCH_SIZE": 1,
    "TS_JOB_QUEUE_SIZE": 1,
    "TS_MAX_REQUEST_SIZE": 100_000,
    "SAGESERVE_ACCESS_LOG": "true",
}


@pytest.fixture(scope="module")
def server(engine, tmp_path_factory):
    base = tmp_path_factory.mktemp("base")
    write_files(base / "model", {"search.txt": ""})
    with Server(base, **VARIABLES, **LIMITS) as server:
        yield server.ready()


def error_in(reply, status, kind="invalid_request_error"):
    """Check that a reply is an error in OpenAI's shape, and return its message."""
    message = reply.json()["error"]["message"]
    error = {"message": message, "type": kind, "param": None, "code": None}
    assert (reply.status, reply.json()) == (status, {"error": error})
    assert reply.headers["content-type"] == "application/json"
    return message


def test_a_listed_route_reaches_the_worker_and_counts_as_an_invocation(server):
    before = server.metric("sageserve_requests_total", status="200")
    for path in (EMBEDDINGS, f"{EMBEDDINGS}?a=b", "/invocations"):
        for body in ({}, {"text": "x" * 50_000}):
            assert server.invoke(body, path=path).json()["route"] == path.partition("?")[0]
    assert server.metric("sageserve_requests_total", status="200") == before + 6
    assert server.logged(f"POST {EMBEDDINGS} 200")


def test_the_model_is_listed(server):
    listing = server.get("/v1/models").json()
    (entry,) = listing["data"]
    assert listing["object"] == "list"
    assert isinstance(entry["created"], int)
    assert (entry["id"], entry["object"], entry["owned_by"]) == ("model", "model", "sageserve")
    assert server.get("/v1/models/model").json() == entry
    for id in ("org/other", "org%2Fother"):
        assert "'org/other'" in error_in(server.get(f"/v1/models/{id}"), 404)


def test_refusals_have_openais_shape(server):
    missing = error_in(server.invoke({}, path="/v1/rerank"), 404)
    assert "classifier with one label" in missing
    assert "Use POST /v1/embeddings or /invocations." in missing
    assert error_in(server.invoke({"refuse": "No."}, path=EMBEDDINGS), 400) == "No."
    assert "JSONDecodeError" in error_in(server.invoke("{", path=EMBEDDINGS), 500, "server_error")
    assert "POST" in error_in(server.get(EMBEDDINGS), 405)
    assert "GET" in error_in(server.invoke({}, path="/v1/models"), 405)
    assert "TS_MAX_REQUEST_SIZE" in error_in(server.invoke(bytes(100_001), path=EMBEDDINGS), 413)
    assert server.metric("sageserve_requests_total", status="413") == 1
    assert server.invoke({"refuse": "No."}).message == "No."


def test_a_full_queue_is_429_there_and_503_elsewhere(server, tmp_path):
    calls = [server.send({"wait": f"{tmp_path}/go"}, path=EMBEDDINGS) for _ in range(2)]
    until(lambda: server.metric("sageserve_queue_depth") == 1)
    for body in ({}, {"text": "x" * 50_000}):
        refused = server.invoke(body, path=EMBEDDINGS)
        assert "queue is full" in error_in(refused, 429, "rate_limit_error")
        assert refused.headers["retry-after"] == "1"
    assert server.invoke({}).status == 503
    (tmp_path / "go").touch()
    assert [answer(call).status for call in calls] == [200, 200]
    assert server.metric("sageserve_requests_total", status="429") == 2
    assert server.logged("was refused with 429")


def test_a_crash_has_openais_shape(server):
    reply = server.invoke({"crash": True}, path=EMBEDDINGS)
    assert "exited with code 1" in error_in(reply, 500, "server_error")


@pytest.mark.only_on("direct")
def test_the_routes_wait_for_the_load_and_drain_at_a_stop(tmp_path):
    def first_reply():
        with contextlib.suppress(ConnectionError):
            return server.invoke({}, path=EMBEDDINGS)

    write_files(tmp_path / "model", {"search.txt": f"{tmp_path}/loaded"})
    with Server(tmp_path, **VARIABLES, **LIMITS) as server:
        for reply in (until(first_reply), server.get("/v1/models")):
            assert "starting" in error_in(reply, 503, "server_error")
        (tmp_path / "loaded").touch()
        running = server.ready().send({"wait": f"{tmp_path}/go"}, path=EMBEDDINGS)
        until((tmp_path / "go.begun").exists)
        server.process.terminate()
        until(lambda: server.get("/ping").status == 503)
        assert "stopping" in error_in(server.invoke({}, path=EMBEDDINGS), 503, "server_error")
        (tmp_path / "go").touch()
        assert answer(running).status == 200


@pytest.mark.only_on("direct")
def test_a_multi_model_endpoint_has_none_and_names_each_model(endpoint):
    write_files(folder := endpoint.folder(), {"search.txt": ""})
    model = endpoint.load(folder)
    for reply in (endpoint.server.invoke({}, path=EMBEDDINGS), endpoint.server.get("/v1/models")):
        assert "POST /models/<name>/invoke" in error_in(reply, 404)
    assert model.invoke({}).json()["model"] == model.name


@pytest.mark.only_on("direct")
def test_another_model_has_none_also_through_the_serve_command(tmp_path):
    with serve(write_model(tmp_path), "--workers", "1", TS_MAX_REQUEST_SIZE=100) as server:
        assert "no /v1 routes" in error_in(server.ready().get("/v1/models"), 404)
        assert "Use POST /invocations." in error_in(server.invoke({}, path=EMBEDDINGS), 404)
        assert "over 100 bytes" in error_in(server.invoke(bytes(101), path=EMBEDDINGS), 413)
