"""The one event loop: no connection may hold it, and no exception in it may go unnoticed."""

import contextlib
import itertools
import re
import socket
import sys
import threading

import psutil
import pytest
from support.models import PUPPET, base_with
from support.server import Server, answer, until
from support.websocket import PATH, frame, handshake

pytestmark = pytest.mark.usefixtures("engine")

SCRIPT = f"""{PUPPET}
def stream_fn(messages, model):
    yield "ready"
    yield sum(1 for _ in iter(messages.__next__, "end"))
"""
CHUNKED = b"POST /invocations HTTP/1.1\r\ncontent-type: a/b\r\ntransfer-encoding: chunked\r\n\r\n"
PING = b"GET /ping HTTP/1.1\r\n\r\n"
OFFERS_HTTP2 = b"GET /ping HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n"
# Each flood is an opening, and then a piece that is repeated.
FLOODS = {
    "pings": (handshake(), frame(9, b"")),
    "pongs": (handshake(), frame(10, b"")),
    "messages": (handshake(), frame(2, b"")),
    "fragments": (handshake() + frame(2, b"", False), frame(0, b"", False)),
    "requests": (b"", PING),
    "upgrade offers": (b"", OFFERS_HTTP2),
    "chunks": (CHUNKED, b"1\r\nx\r\n"),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory, engine):
    base = base_with(tmp_path_factory.mktemp("base"), SCRIPT)
    with Server(base, SAGEMAKER_TS_MIN_WORKERS=1, SAGESERVE_WORKER_CONCURRENCY=16) as server:
        yield server.ready()
        assert "fault in sageserve" not in server.log


@contextlib.contextmanager
def flooding(server, opening, piece):
    """Send up to 16 MiB of pieces on one connection, and read whatever comes back."""

    def send():
        with contextlib.suppress(OSError):
            connection.sendall(piece * (2**24 // len(piece)))

    def read():
        with contextlib.suppress(OSError):
            while connection.recv(2**20):
                pass

    with server.raw(opening) as connection:
        if PATH.encode() in opening:
            assert connection.recv(12) == b"HTTP/1.1 101"
        threads = [threading.Thread(target=work) for work in (send, read)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            connection.shutdown(socket.SHUT_RDWR)
            for thread in threads:
                thread.join()


@pytest.mark.only_on("direct")
@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_on_one_connection_does_not_hold_up_a_ping(server, kind):
    """A ping's wait is measured in the server's CPU time, which other programs do not add to."""
    gateway = psutil.Process(server.process.pid)
    used = [sum(gateway.cpu_times()[:2])]
    with flooding(server, *FLOODS[kind]):
        while used[-1] - used[0] < 1:
            assert server.get("/ping").status == 200
            used.append(sum(gateway.cpu_times()[:2]))
    longest = max(after - before for before, after in itertools.pairwise(used))
    print(f"{kind}: at most {longest:.2f} s of CPU time for each of {len(used) - 1} pings")
    assert longest < 0.3


def received(connection, data):
    """Send all this while reading, and return what has come by the end of the connection."""
    sender = threading.Thread(target=connection.sendall, args=[data])
    sender.start()
    with connection:
        reply = b"".join(iter(lambda: connection.recv(2**20), b""))
        sender.join()
    return reply


@pytest.mark.only_on("direct")
def test_input_that_takes_many_turns_is_all_served_in_order(server):
    pings = [b"%d" % n for n in range(5000)]
    frames = b"".join(frame(9, ping) + frame(2, b"x") for ping in pings) + frame(1, b"end")
    reply = received(server.raw(handshake()), frames)
    assert re.findall(rb"\x8a[\x01-\x04](\d+)", reply) == pings
    assert b"\x81\x045000" in reply

    body = bytes(range(256)) * 200
    upload = CHUNKED + b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    requests = (PING + OFFERS_HTTP2 + b"GET /nowhere HTTP/1.1\r\n\r\n") * 1500
    reply = received(server.raw(), requests + upload + requests + b"GET /ping HTTP/1.0\r\n\r\n")
    statuses = [b"200", b"200", b"404"] * 1500 + [b"200"]
    assert re.findall(rb"HTTP/1.1 (\d+)", reply) == statuses * 2
    assert body in reply


def with_a_fault_in(module, method, trigger):
    """The command of a server in which this method raises, once the trigger file exists."""
    code = f"""
import os, sageserve.entrypoint, sageserve.server.{module} as module
owner, name = getattr(module, {method!r}.split(".")[0]), {method!r}.split(".")[1]
sound = getattr(owner, name)
def faulty(*args, **kwargs):
    if os.path.exists("{trigger}"):
        raise RuntimeError("planted")
    return sound(*args, **kwargs)
setattr(owner, name, faulty)
sageserve.entrypoint.main()
"""
    return [sys.executable, "-c", code]


@pytest.mark.parametrize(
    "method",
    [
        "Pool._on_frame",
        pytest.param("Pool.hand_over", marks=pytest.mark.only_on("torchserve")),
        *(
            pytest.param(f"Pool.{name}", marks=pytest.mark.only_on("direct"))
            for name in ("run_turn", "_cancel", "_on_exit")
        ),
    ],
)
def test_an_exception_in_a_callback_of_the_pool_stops_the_server(tmp_path, method):
    command = with_a_fault_in("pool.pool", method, tmp_path / "go")
    with Server(base_with(tmp_path, PUPPET), command, SAGEMAKER_TS_MIN_WORKERS=1) as server:
        then = "os._exit(1)" if method == "Pool._on_exit" else "pass"
        server.ready()
        codes = [f"wait_for('{tmp_path}/go'); {then}", *["time.sleep(600)"] * 2]
        calls = [server.send({"run": code}) for code in codes]
        until(lambda: server.metric("sageserve_requests_in_flight") == 3)
        (tmp_path / "go").touch()
        calls[2].close()
        assert server.exit_code(20) == 1
        bystander = answer(calls[1])
        assert (bystander.status, "planted" in bystander.message) == (503, True)
        assert "A fault in sageserve: RuntimeError('planted')" in server.log.splitlines()[-1]
        assert server.leftovers() == []


@pytest.mark.only_on("direct")
def test_an_exception_in_reading_a_connection_drops_only_that_connection(tmp_path):
    command = with_a_fault_in("gateway.connection", "Connection._on_upgrade", tmp_path)
    with Server(base_with(tmp_path, PUPPET), command, SAGEMAKER_TS_MIN_WORKERS=1) as server:
        for data in (OFFERS_HTTP2, b"\r\n" * 10_000 + OFFERS_HTTP2):
            with server.ready().raw(data) as connection, contextlib.suppress(ConnectionError):
                assert connection.recv(1) == b""
        assert server.invoke({}).status == 200
        assert server.logged("planted")
