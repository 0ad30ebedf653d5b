"""Sessions and WebSockets, through `sageserve serve`."""

import json

import pytest
from support.cli import client, serve
from support.models import PUPPET, write_model
from support.server import until
from support.websocket import PATH, Socket, refusal

COUNT = "context.session['n'] = context.session.get('n', 0) + 1; reply = [context.session['n']]"
STREAM_FN = """
def stream_fn(messages, model, context):
    yield context.query_string
    for message in messages:
        if message == "end":
            return
        yield 1 / 0 if message == "fail" else message
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_model(tmp_path_factory.mktemp("model"), PUPPET + STREAM_FN)
    flags = (
        "--workers",
        "1",
        "--concurrency",
        "2",
        "-e",
        "SAGEMAKER_ENABLE_STATEFUL_SESSIONS=true",
    )
    with serve(model, *flags) as server:
        yield server.ready()


def test_boto3_opens_uses_and_closes_a_session(server):
    runtime = client(server)

    def call(order, id, method=runtime.invoke_endpoint):
        body = json.dumps(order)
        return method(EndpointName="e", ContentType="application/json", Body=body, SessionId=id)

    id, expiry = call({"requestType": "NEW_SESSION"}, "NEW_SESSION")["NewSessionId"].split("; ")
    assert expiry.startswith("Expires=")
    assert [json.load(call({"run": COUNT}, id)["Body"]) for _ in range(2)] == [[1], [2]]
    events = call({"run": COUNT}, id, runtime.invoke_endpoint_with_response_stream)["Body"]
    assert [event["PayloadPart"]["Bytes"] for event in events] == [b"[3]"]
    other = call({"run": COUNT}, "NEW_SESSION")
    assert (json.load(other["Body"]), other["NewSessionId"].startswith(id)) == ([1], False)

    assert call({"requestType": "CLOSE"}, id)["ClosedSessionId"] == id
    with pytest.raises(runtime.exceptions.ModelError) as refused:
        call({"run": COUNT}, id)
    assert refused.value.response["OriginalStatusCode"] == 400


def test_a_websocket_is_passed_through_with_its_close(server):
    for last, close in (
        ("end", (1000, "")),
        ("fail", (1011, "ZeroDivisionError: division by zero")),
    ):
        with Socket(server, f"{PATH}?a=%20") as socket:
            assert socket.receive() == "a=%20"
            for message in ("é", bytes(5_000_000)):
                assert socket.ask(message) == message
            assert socket.ask(last) == close


def test_a_caller_who_leaves_frees_the_place(server):
    with Socket(server), Socket(server):
        assert refusal(server) == 503
    until(lambda: server.metric("sageserve_websockets") == 0)
    assert refusal(server) is None
