"""What each client raises for a full queue and for a dead worker. They share each of those."""

import litellm
import openai
import pytest
from botocore.exceptions import EventStreamError
from strands.types.exceptions import ModelThrottledException
from support import language_models as lm
from support.chat import HELLO, WORDS, call_litellm, connect, make_agent
from support.server import answer, until

# With these fields a reply takes seconds, so that its worker can be killed in the middle.
ENDLESS = {"max_tokens": 2000, "logit_bias": {str(WORDS.convert_tokens_to_ids("x")): 100}}


@pytest.fixture
def worker(server):
    fork_server = next(each for each in server.children() if "forkserver" in str(each.cmdline()))
    (worker,) = fork_server.children()
    return worker


@pytest.fixture
def full_queue(server, worker):
    """Holds the worker still, with all of its slots and the whole queue taken."""
    calls, refused = [], server.metric("sageserve_requests_total", status="429")

    def fill():
        calls.extend(server.send({"prompt": "a", "max_tokens": 1}) for _ in range(8))
        return server.metric("sageserve_requests_total", status="429") > refused

    worker.suspend()
    try:
        until(fill, 30)
        yield
    finally:
        worker.resume()
        statuses = {answer(call).status for call in calls}
    assert statuses == {200, 429}


def test_a_full_queue_is_throttling(server, full_queue):
    for stream in (False, True):
        for path in ("/v1", "/endpoints/any/openai/v1"):
            with connect(server, path) as client, pytest.raises(openai.RateLimitError):
                client.chat.completions.create(model="any", messages=HELLO, stream=stream)
        with pytest.raises(ModelThrottledException):
            make_agent({"stream": stream})(lm.GREETING)


def test_no_stream_of_a_killed_worker_passes_for_a_whole_one(server, worker):
    alive = [worker]

    def kill_at_the_first_text(data="", **_):
        if data and alive:
            alive.pop().kill()

    agent = make_agent({"additional_args": ENDLESS}, callback_handler=kill_at_the_first_text)
    with connect(server) as client:
        create = client.chat.completions.create
        litellms = call_litellm(server, "sagemaker_chat", HELLO, True, **ENDLESS)
        sdks = create(model="any", messages=HELLO, stream=True, **ENDLESS)
        # Strands overlooks the error event, so it needs the broken connection.
        with pytest.raises(EventStreamError, match="broke off"):
            agent(lm.GREETING)
        with pytest.raises(openai.APIError) as raised:
            list(sdks)
    assert (type(raised.value), raised.value.type) == (openai.APIError, "server_error")
    with pytest.raises(litellm.ServiceUnavailableError, match="streamed an error"):
        list(litellms)
