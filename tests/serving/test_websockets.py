"""Bidirectional streaming, through `stream_fn`."""

import asyncio
import contextlib
import signal

import aiohttp
import pytest
from support.models import PUPPET, base_with, write_files
from support.server import Server, until
from support.websocket import PATH, Socket, frame, handshake, refusal

pytestmark = pytest.mark.only_on("direct")

LIMIT = 2**20
# The query string names one of these. It has no other hook but model_fn.
SCRIPT = """
    import asyncio, os, time
    from pathlib import Path

    def model_fn(model_dir): return Path(model_dir).parent

    def stream_fn(messages, model, context):
        return globals()[context.query_string.partition("&")[0]](messages, model, context)

    def echo(messages, folder, context):
        try:
            yield context.query_string
            for message in messages:
                if message == "end": return
                if isinstance(message, str) and message.startswith("!"): message = eval(message[1:])
                yield message
        finally:
            (folder / f"ended-{context.query_string}").touch()

    async def ticks(messages, folder, context):
        while True:
            try:
                yield await asyncio.wait_for(anext(messages), 0.05)
            except asyncio.TimeoutError:
                yield "tick"
            except StopAsyncIteration:
                return

    async def deaf(messages, folder, context):
        yield "hello"
        await asyncio.sleep(600)

    def talker(messages, folder, context):
        for n in range(200):
            (folder / "said").write_text(str(n))
            yield bytes([n]) * 2**20

    def late(messages, folder, context):
        while not (folder / "listen").exists():
            time.sleep(0.01)
        yield sum(map(len, iter(messages.__next__, "all")))
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("base"), {"model/code/inference.py": SCRIPT})


@pytest.fixture(
    scope="module",
    params=[{"SAGEMAKER_TS_MIN_WORKERS": 2}, {"SAGESERVE_WORKER_CONCURRENCY": 2}],
    ids=["two workers", "one worker of two places"],
)
def shared(base, engine, request):
    variables = {"SAGEMAKER_TS_MIN_WORKERS": 1, "SAGEMAKER_TS_RESPONSE_TIMEOUT": 3, **request.param}
    with Server(base, TS_MAX_REQUEST_SIZE=LIMIT, SAGESERVE_CLIENT_TIMEOUT=3, **variables) as server:
        server.size = variables["SAGEMAKER_TS_MIN_WORKERS"]
        yield server.ready()


@pytest.fixture
def server(shared, base):
    until(lambda: shared.metric("sageserve_workers") == shared.size)
    yield shared
    until(lambda: shared.metric("sageserve_websockets") == 0)
    for file in [file for file in base.iterdir() if file.is_file()]:
        file.unlink()
    assert "fault in sageserve" not in shared.log


@contextlib.contextmanager
def echo(server, more=""):
    with Socket(server, f"{PATH}?echo{more}") as socket:
        assert socket.receive() == f"echo{more}"
        yield socket


def read_until(connection, end):
    data = b""
    while end not in data:
        data += (part := connection.recv(4096))
        assert part, data
    return data


def test_it_speaks_first_keeps_each_kind_and_closes_with_1000(server):
    with echo(server, "&a=%20b") as socket:
        for message in ("é", b"\xff\x00", "", b"", "x" * LIMIT, bytes(LIMIT)):
            assert socket.ask(message) == message
        assert socket.ask("!{'a': 1}") == '{"a":1}'
        assert server.metric("sageserve_websockets") == 1
        assert socket.ask("end") == (1000, "")


def test_the_async_form_sends_while_it_waits_and_loses_nothing(server):
    with Socket(server, f"{PATH}?ticks") as socket:
        assert socket.receive() == "tick"
        for n in range(30):
            socket.send(str(n))
            assert until(lambda: (message := socket.receive()) != "tick" and message) == str(n)


def test_the_gateway_answers_pings_while_the_hook_is_busy(server, base):
    with Socket(server, f"{PATH}?late") as socket:
        socket.wait(socket.client.ping(b"there?"))
        pong = socket.wait(socket.client.receive())
        assert (pong.type, pong.data) == (aiohttp.WSMsgType.PONG, b"there?")
        (base / "listen").touch()
        assert socket.ask("all") == "0"


def test_a_hook_that_neither_listens_nor_speaks_times_out(server):
    restarts = server.metric("sageserve_worker_restarts_total")
    with Socket(server, f"{PATH}?late") as socket:
        code, reason = socket.receive()
    assert (code, "timeout of 3 s" in reason) == (1011, True)
    until(lambda: server.metric("sageserve_worker_restarts_total") == restarts + 1)


def test_fragments_are_joined_even_if_they_come_with_the_handshake(server):
    e_acute = [frame(1, b"a\xc3", False), frame(9, b"p"), frame(0, b"\xa9b")]
    with server.raw(handshake(f"{PATH}?echo") + b"".join(e_acute)) as connection:
        data = read_until(connection, b"\x81\x04a\xc3\xa9b")
    assert data.startswith(b"HTTP/1.1 101")
    assert b"\x8a\x01p" in data


@pytest.mark.parametrize(
    ("data", "code"), [(frame(1, b"\xff"), 1007), (frame(0, b"a"), 1002), (b"\x81\x01a", 1002)]
)
def test_a_breach_of_the_protocol_closes_with_its_code(server, data, code):
    with server.raw(handshake(f"{PATH}?echo")) as connection:
        read_until(connection, b"\x81\x04echo")
        connection.sendall(data)
        close = b"".join(iter(lambda: connection.recv(4096), b""))
    assert (close[0], int.from_bytes(close[2:4], "big")) == (0x88, code)


def test_a_message_over_the_body_limit_closes_with_1009(server):
    with echo(server) as socket:
        code, reason = socket.ask(bytes(LIMIT + 1))
    assert (code, "TS_MAX_REQUEST_SIZE" in reason) == (1009, True)


def test_an_exception_closes_with_1011_and_its_words(server):
    with echo(server) as socket:
        code, reason = socket.ask("!1 / 0")
    assert (code, reason.partition(".")[0]) == (1011, "stream_fn raised ZeroDivisionError")
    with echo(server) as socket:
        refusal = "from ts.utils.util import *; raise PredictionException('é' * 500)"
        code, reason = socket.ask(f"!exec({refusal!r})")
    assert (code, reason) == (1011, "é" * 61)
    assert server.logged("Traceback")


def test_a_crash_closes_with_1011(server):
    with echo(server) as socket:
        code, reason = socket.ask("!os.abort()")
    assert (code, "SIGABRT" in reason) == (1011, True)


def test_a_quiet_caller_is_no_timeout(server):
    with echo(server) as socket:
        socket.wait(asyncio.sleep(4.5))
        assert socket.ask("still") == "still"


def test_with_no_place_free_the_handshake_gets_503(server, base):
    with echo(server), echo(server, "&n=2") as second:
        assert refusal(server, f"{PATH}?echo") == 503
        second.wait(second.client.close())
        until((base / "ended-echo&n=2").exists)
        assert refusal(server, f"{PATH}?echo") is None


def test_while_idle_connections_hold_every_place_an_invocation_gets_503(server):
    with echo(server):
        with echo(server, "&n=2"):
            refused = server.invoke([[1]])
            assert (refused.status, "WebSockets fill" in refused.message) == (503, True)
            assert server.get("/ping").status == 200
        assert server.invoke("?", "a/b").status == 415  # A worker has read it.


def test_a_model_grows_for_an_invocation_that_connections_shut_out(base):
    with Server(base, SAGEMAKER_TS_MAX_WORKERS=2) as server, echo(server.ready()):
        assert server.invoke("?", "a/b").status == 415


def test_a_dropped_connection_frees_the_place_of_a_hook_that_never_listens(server):
    restarts = server.metric("sageserve_worker_restarts_total")
    for _ in range(2):
        with server.raw(handshake(f"{PATH}?deaf")) as connection:
            read_until(connection, b"hello")
    until(lambda: refusal(server, f"{PATH}?echo") is None)
    with contextlib.ExitStack() as stack:
        until(lambda: refusal(server, f"{PATH}?echo") is None and stack.enter_context(echo(server)))
        until(lambda: refusal(server, f"{PATH}?echo") is None)
    assert server.metric("sageserve_worker_restarts_total") == restarts


def test_a_slow_reader_holds_the_hook_back_and_no_other(server, base):
    with Socket(server, f"{PATH}?talker") as slow:
        with echo(server) as other:
            assert all(other.ask(str(n)) == str(n) for n in range(100))
        assert int(until((base / "said").read_text)) < 100
        assert all(slow.receive() == bytes([n]) * 2**20 for n in range(200))


def test_a_slow_hook_holds_the_caller_back_and_loses_nothing(server, base):
    with Socket(server, f"{PATH}?late") as socket:
        sent = 0
        with pytest.raises(asyncio.TimeoutError):
            for sent in range(1, 200):  # noqa: B007
                socket.send(bytes(LIMIT), seconds=0.5)
        (base / "listen").touch()
        assert socket.ask("all") == str(sent * LIMIT)


def test_other_requests_behave_as_before(server):
    assert [refusal(server, path) for path in ("/ping", "/metrics", "/models")] == [200, 200, 404]
    assert server.get(PATH).status == 426
    with server.raw(handshake(version=7)) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 426")
    with server.raw(handshake().replace(b"Sec-WebSocket-Key", b"Other")) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 400")


def test_a_stop_closes_with_1001_and_lets_the_hook_end(base):
    with Server(base, SAGEMAKER_TS_MIN_WORKERS=1) as server, echo(server.ready()) as socket:
        server.process.send_signal(signal.SIGTERM)
        assert socket.receive() == (1001, "The server is stopping.")
        assert server.exit_code() == 0
        assert (base / "ended-echo").exists()
        assert server.leftovers() == []


def test_a_model_without_the_hook_has_no_such_route(tmp_path):
    script = f"{PUPPET}\ndef stream_fn(text): pass"
    with Server(base_with(tmp_path, script), SAGEMAKER_TS_MIN_WORKERS=1) as server:
        assert refusal(server.ready()) == 404
        assert "serves no WebSocket" in server.log
