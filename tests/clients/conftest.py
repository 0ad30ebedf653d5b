"""Two servers for the tests of search, and clients that can reach nothing else."""

import os
import socket

import pytest
from support import cli
from support.mock_server import point_aws_at
from support.search import EMBEDDER, QUEUE_SIZE, RERANKER

# The clients read these as they are imported.
os.environ.update(
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    LANGSMITH_TRACING="false",
    LANGCHAIN_TRACING_V2="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    OTEL_SDK_DISABLED="true",
    no_proxy=",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy")])),
)


@pytest.fixture(scope="session")
def servers():
    """Each model by its Hub id. They start side by side, and each has one of the engines."""
    small = {"SAGEMAKER_TS_MIN_WORKERS": 1, "TS_JOB_QUEUE_SIZE": QUEUE_SIZE}
    with (
        cli.serve(EMBEDDER, SAGESERVE_NEST_EMBEDDINGS="true", **small) as embedder,
        cli.serve(RERANKER, SAGESERVE_ENGINE="direct", **small) as reranker,
    ):
        yield {EMBEDDER: embedder, RERANKER: reranker}


@pytest.fixture
def embedder(servers, monkeypatch):
    """The server, which also becomes the address of AWS."""
    return _as_aws(servers[EMBEDDER], monkeypatch)


@pytest.fixture
def reranker(servers, monkeypatch):
    """The server, which also becomes the address of AWS."""
    return _as_aws(servers[RERANKER], monkeypatch)


def _as_aws(server, monkeypatch):
    point_aws_at(f"http://127.0.0.1:{server.ready().port}", monkeypatch)
    return server


@pytest.fixture(scope="session")
def library(servers):
    """sentence-transformers' answers. It loads while the servers do."""
    from support.search import Library

    return Library()


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    """Refuses to look up any other host, and fails the test even if the client hides that."""
    look_up, others = socket.getaddrinfo, []

    def guarded(host, *arguments, **options):
        if host != "127.0.0.1":
            others.append(host)
            raise socket.gaierror(f"These tests may not reach {host}.")
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert others == []
