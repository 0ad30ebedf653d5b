import http.client
import textwrap

import psutil
import pytest
from support.models import PUPPET
from support.server import answer, until

VARIABLES = {"SAGESERVE_CLIENT_TIMEOUT": 4}


@pytest.fixture(scope="module")
def puppet(endpoint):
    return endpoint.script(PUPPET, {"model-config.yaml": "responseTimeout: 2"})


def generator(body):
    code = textwrap.indent(textwrap.dedent(body), "    ")
    return {"run": f"def pieces():\n{code}\nreply = pieces(), 'text/plain'"}


def test_each_piece_is_sent_as_soon_as_it_is_made(puppet, tmp_path):
    call = puppet.send(
        generator(f"yield 'a'; wait_for('{tmp_path}/go'); yield b''; yield {{'b': 1}}")
    )
    response = call.getresponse()
    assert (response.chunked, response.headers["Content-Type"]) == (True, "text/plain")
    assert response.read1() == b"a"
    (tmp_path / "go").touch()
    assert response.read() == b'{"b":1}'
    call.request("GET", "/ping")  # The connection can go on.
    assert answer(call).status == 200


def test_a_bare_generator_from_output_fn_and_an_empty_one(endpoint):
    model = endpoint.script("""
        def predict_fn(data, model): return int(data[0])
        def output_fn(count, accept): yield from "x" * count
    """)
    reply = model.invoke([3], accept="a/b")
    assert (reply.body, reply.headers["Content-Type"]) == (b"xxx", "a/b")
    assert (model.invoke([0]).status, model.invoke([0]).body) == (200, b"")


def test_a_stream_with_status_204_has_no_body(puppet):
    call = puppet.send(generator("context.set_response_status(204); yield 'a'"))
    with call.sock as connection:
        reply = b"".join(iter(lambda: connection.recv(4096), b""))
    assert reply.startswith(b"HTTP/1.1 204")
    assert reply.partition(b"\r\n\r\n")[2] == b""


def test_no_header_value_makes_a_large_reply_pass_for_a_stream(puppet):
    code = (
        "context.set_response_content_type(0, 'a/b'); reply = bytes(50_000);"
        "context.set_response_header(0, 'echo', 'transfer-encoding: chunked')"
    )
    assert puppet.run(code).body == bytes(50_000)


def test_an_error_before_the_first_chunk_is_an_ordinary_error(puppet):
    reply = puppet.invoke(generator("raise ValueError('early'); yield"))
    assert (reply.status, puppet.server.cause_of(reply)) == (500, "ValueError: early")


@pytest.mark.parametrize("failure", ["raise ValueError('late')", "os._exit(1)", "time.sleep(60)"])
def test_a_later_failure_breaks_the_connection(puppet, failure):
    with pytest.raises(http.client.IncompleteRead) as broken:
        puppet.invoke(generator(f"yield 'a'; {failure}"))
    assert broken.value.partial == b"a"
    assert puppet.invoke({}).status == 200


def test_a_failure_breaks_the_connection_though_forked_children_live_on(endpoint):
    code = """
        from concurrent.futures import ProcessPoolExecutor
        yield 'a'
        context.kept = ProcessPoolExecutor(2)
        yield str(context.kept.submit(abs, -7).result())
        raise ValueError('late')
    """
    model = endpoint.script(PUPPET)  # Its timeout is longer than the client's.
    with pytest.raises(http.client.IncompleteRead) as broken:
        model.invoke(generator(code))
    assert broken.value.partial == b"a7"
    assert model.invoke({}).status == 200


def test_the_timeout_limits_the_gap_not_the_whole(puppet):
    assert (
        puppet.invoke(generator("for _ in range(6): time.sleep(0.5); yield 'x'")).body == b"x" * 6
    )


def test_empty_pieces_count_as_progress(puppet):
    reply = puppet.invoke(generator("for text in 'a', *[''] * 5, 'b': time.sleep(0.5); yield text"))
    assert reply.body == b"ab"


def test_a_hangup_closes_the_generator_and_frees_the_worker(puppet, tmp_path):
    code = f"""
        try:
            while True: yield 'x'; time.sleep(0.01)
        finally: Path('{tmp_path}/closed').touch()
    """
    pid = puppet.run("reply = os.getpid()").json()
    call = puppet.send(generator(code))
    response = call.getresponse()
    response.close()
    call.close()
    until((tmp_path / "closed").exists)
    assert puppet.run("reply = os.getpid()").json() == pid


def test_a_slow_reader_holds_the_generator_back_and_a_stalled_one_is_dropped(puppet, tmp_path):
    code = f"""
        try:
            for n in range(2000): yield bytes(2**20)
        finally: Path('{tmp_path}/made').write_text(str(n))
    """
    gateway = psutil.Process(puppet.server.process.pid)
    pid, before = puppet.run("reply = os.getpid()").json(), gateway.memory_info().rss
    call = puppet.send(generator(code))
    response = call.getresponse()
    assert response.read(50 * 2**20) == bytes(50 * 2**20)
    made = until(lambda: (tmp_path / "made").exists() and (tmp_path / "made").read_text())
    assert int(made) < 100
    assert gateway.memory_info().rss - before < 50 * 2**20
    assert puppet.run("reply = os.getpid()").json() == pid
    call.close()


def test_streams_inside_a_batch(endpoint, tmp_path):
    model = endpoint.script(PUPPET, {"model-config.yaml": "{batchSize: 4, maxBatchDelay: 50000}"})
    plain = model.send({"n": 1})
    failing = model.send(generator("yield 'a'; 1 / 0"))
    slow = model.send(generator(f"yield 'b'; wait_for('{tmp_path}/go'); yield 'c'"))
    last = model.send(generator("yield 'd'"))
    assert answer(plain).json() == {"n": 1}  # While the batch is still running.
    with pytest.raises(http.client.IncompleteRead):
        answer(failing)
    (tmp_path / "go").touch()
    assert (answer(slow).body, answer(last).body) == (b"bc", b"d")


def test_no_request_waits_behind_a_steady_stream_while_a_worker_is_free(endpoint):
    model = endpoint.script(PUPPET, {"model-config.yaml": "minWorkers: 2"})
    for _ in range(30):  # So quick a model gets its requests by the handful.
        model.invoke({})
    endless = model.send(generator("while True: yield ''; time.sleep(0.001)"))
    for _ in range(5):
        calls = [model.send({"n": n}) for n in range(20)]
        assert [answer(call).json()["n"] for call in calls] == list(range(20))
    endless.close()


INTERMEDIATE = """
from ts.handler_utils.utils import send_intermediate_predict_response
def send(text): send_intermediate_predict_response([text], context.request_ids, "", 200, context)
"""


def test_torchserves_intermediate_responses(puppet, tmp_path):
    code = f"send('a'); wait_for('{tmp_path}/go'); send('b'); reply = 'c'"
    call = puppet.send({"run": INTERMEDIATE + code})
    response = call.getresponse()
    assert response.read1() == b"a"
    assert "ts_stream_next" not in response.headers
    (tmp_path / "go").touch()
    assert response.read() == b"bc"
    call.close()
    with pytest.raises(http.client.IncompleteRead):
        puppet.run(INTERMEDIATE + "send('a'); 1 / 0")


def test_a_hangup_stops_intermediate_responses(puppet):
    call = puppet.send({"run": INTERMEDIATE + "while True: send('x'); time.sleep(0.01)"})
    call.getresponse().close()
    call.close()
    assert puppet.invoke({}).status == 200
