"""One server with the tiny trained model, for all of the clients."""

import pytest
from support import cli
from support import language_models as lm
from support.chat import HELLO
from support.mock_server import point_aws_at
from support.server import until


@pytest.fixture(scope="session")
def chat_server(tmp_path_factory):
    folder = lm.save(lm.trained(), tmp_path_factory.mktemp("chat"))
    with cli.serve(folder, TS_JOB_QUEUE_SIZE=2, OMP_NUM_THREADS=1) as server:
        yield server


@pytest.fixture
def server(chat_server, monkeypatch):
    """The server, once any worker that a test has killed is replaced. It stands for AWS too."""
    request = {"messages": HELLO, "max_tokens": 1}
    until(lambda: chat_server.ready().invoke(request).status == 200)
    point_aws_at(f"http://127.0.0.1:{chat_server.port}", monkeypatch)
    return chat_server
