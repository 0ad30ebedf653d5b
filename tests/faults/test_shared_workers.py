"""Faults in workers that hold requests, sessions and WebSockets at once.

Every message carries an id, so an answer that reached the wrong caller would show.
"""

import asyncio
import contextlib
import itertools
import random
import signal
import threading
import time
from collections import Counter

import aiohttp
import psutil
import pytest
from support.echo import SCRIPT, Load
from support.models import base_with
from support.server import PING_LIMIT, Server, answer, until
from support.websocket import PATH

pytestmark = [pytest.mark.usefixtures("engine"), pytest.mark.only_on("direct")]

SESSION = "X-Amzn-SageMaker-Session-Id"
HOOKS = """
    import asyncio
    {kind} output_fn(prediction, accept, context):
        if context.session is None:
            return prediction.tolist()
        context.session.setdefault("ids", []).append(int(prediction[0, 0]))
        {pause}
        return context.session["ids"]
    {kind} stream_fn(messages, model, context):
        {loop} message in messages:
            {pause}
            yield f"{{context.query_string}} {{message}}"
"""
FORMS = {
    "threads": HOOKS.format(kind="def", loop="for", pause="time.sleep(0.001)"),
    "async": HOOKS.format(kind="async def", loop="async for", pause="await asyncio.sleep(0.001)"),
}
VARIABLES = {
    "SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "true",
    "SAGEMAKER_TS_MIN_WORKERS": 2,
    "SAGEMAKER_TS_RESPONSE_TIMEOUT": 3,
    "SAGESERVE_WORKER_CONCURRENCY": 16,
}
BATCHED = {"SAGEMAKER_TS_BATCH_SIZE": 4, "SAGESERVE_BATCH_MODE": "concat"}


class Conversations:
    """Callers that hold sessions and WebSockets, until the `with` block ends."""

    def __init__(self, port):
        self.ends = Counter()
        self._url, self._ids = f"http://127.0.0.1:{port}", itertools.count()
        self._deadline, self._fault = time.monotonic() + 1800, None
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._deadline = 0
        self._thread.join()
        if self._fault:
            raise self._fault

    async def _run(self):
        async def repeat(conversation):
            while time.monotonic() < self._deadline:
                self.ends[conversation.__name__, await conversation(client)] += 1
                await asyncio.sleep(0.01)

        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(60)) as client:
            try:
                await asyncio.gather(*map(repeat, [self.session, self.websocket] * 4))
            except BaseException as error:
                self._fault = error

    async def session(self, client):
        url, id, sent = f"{self._url}/invocations", "NEW_SESSION", []
        for number in itertools.islice(self._ids, 10):
            sent.append(number)
            async with client.post(url, data=str(number), headers={SESSION: id}) as reply:
                if reply.status != 200:
                    assert reply.status != 400 or "state is lost" in await reply.text()
                    break
                assert await reply.json() == sent
                id = reply.headers.get(SESSION, id)
        async with client.post(url, json={"requestType": "CLOSE"}, headers={SESSION: id}):
            return reply.status

    async def websocket(self, client):
        name = next(self._ids)
        try:
            async with client.ws_connect(f"{self._url}{PATH}?{name}") as socket:
                for number in range(10):
                    with contextlib.suppress(ConnectionError):
                        await socket.send_str(str(number))
                    if (message := await socket.receive(60)).type is not aiohttp.WSMsgType.TEXT:
                        return socket.close_code
                    assert message.data == f"{name} {number}"
        except aiohttp.WSServerHandshakeError as refusal:
            return refusal.status
        return 1000


@pytest.fixture(scope="module", params=["threads", "async", "threads in batches"])
def shared(request, tmp_path_factory, engine):
    script = SCRIPT + FORMS[request.param.split()[0]]
    variables = VARIABLES | (BATCHED if "batches" in request.param else {})
    with Server(base_with(tmp_path_factory.mktemp("base"), script), **variables) as server:
        yield server.ready()


@pytest.fixture
def server(shared):
    until(lambda: shared.metric("sageserve_workers") == 2)
    yield shared
    for gauge in ("requests_in_flight", "sessions", "websockets"):
        until(lambda gauge=gauge: shared.metric(f"sageserve_{gauge}") == 0, what=gauge)
    assert "fault in sageserve" not in shared.log


def test_no_answer_is_crossed(server, size):
    requests = size(2000, 200_000)
    with Conversations(server.port) as others, Load(server.port, 16, requests) as load:
        assert load.finish().statuses == {200: requests}
    assert others.ends.keys() == {("session", 200), ("websocket", 1000)}


def test_nor_when_workers_crash_hang_and_freeze(server, size, request):
    chance, calls = random.Random(request.config.getoption("--seed")), []
    faults = ["os.abort()", "time.sleep(600)", "1 / 0", signal.SIGKILL, signal.SIGSTOP] * size(
        1, 15
    )
    chance.shuffle(faults)
    with Conversations(server.port) as others, Load(server.port, 16, 10**8, 20_000) as load:
        for fault in faults:
            time.sleep(0.2 + chance.random())
            if isinstance(fault, str):
                calls.append(server.send(f"1 {fault}", "a/b"))
            else:
                with contextlib.suppress(psutil.Error):
                    chance.choice(until(server.workers)).send_signal(fault)
            assert server.time_a_ping() < PING_LIMIT
            while len(calls) > 1:
                assert answer(calls.pop(0)).status in (500, 503, 504)
        assert {answer(call).status for call in calls} <= {500, 503, 504}
    print(load.statuses, others.ends)
    assert 200 in load.statuses.keys() <= {200, 500, 503, 504}
    assert {end for kind, end in others.ends if kind == "session"} <= {200, 400, 500, 503, 504}
    assert {end for kind, end in others.ends if kind == "websocket"} <= {1000, 1011, 500, 503, 504}
    until(lambda: server.invoke("7", "a/b").body == b"[[7,1]]")
