"""Generations that share their steps join, hang up, time out and fail, and touch no other."""

import contextlib
import http.client
import json
import random
import time
from functools import partial

import pytest
from support import language_models as lm
from support.server import Server, answer, together, until

CONCURRENCY, QUEUE = 40, 2
WORDS = lm.tokenizer()
NO_END = {"logit_bias": {WORDS.eos_token_id: -100}}
ENDLESS = {"prompt": "the", "max_tokens": 8192, **NO_END}
# Only one token is allowed, and that only once.
FAILING = {
    "inputs": "the",
    "no_repeat_ngram_size": 1,
    "suppress_tokens": [id for id in range(len(WORDS) + 3) if id != WORDS("x").input_ids[0]],
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    base = tmp_path_factory.mktemp("base")
    lm.save(lm.model(max_position_embeddings=16384), base / "model")
    variables = {
        "SAGESERVE_ENGINE": "",
        "SAGEMAKER_TS_RESPONSE_TIMEOUT": 2,
        "SAGESERVE_WORKER_CONCURRENCY": CONCURRENCY,
        "TS_JOB_QUEUE_SIZE": QUEUE,
        "OMP_NUM_THREADS": 1,
    }
    with Server(base, **variables) as server:
        yield server.ready()


def settle(server):
    names = ("sageserve_running_sequences", "sageserve_requests_in_flight")
    until(lambda: not any(map(server.metric, names)), what="all generations to end")


def text_of(reply):
    assert reply.status == 200, reply.body
    chunks = lm.events(reply.body) if reply.body.startswith(b"data") else [reply.json()]
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


def broken_off(response):
    """Return the last line of a stream, which must end without its last chunk."""
    with pytest.raises(http.client.IncompleteRead) as caught:
        response.read()
    return json.loads(caught.value.partial.strip().splitlines()[-1].removeprefix(b"data: "))


@pytest.mark.parametrize("order", range(2))
def test_any_order_of_joins_hangups_and_timeouts(server, order, size, request):
    chance = random.Random(f"{request.config.getoption('--seed')} {order}")
    bodies = [
        {
            "prompt": "ab " * chance.choice([1, 9, 80]),
            "temperature": 1,
            "seed": seed,
            "max_tokens": 30,
        }
        for seed in range(6)
    ]
    alone = [text_of(server.invoke(body)) for body in bodies]
    restarts = server.metric("sageserve_worker_restarts_total")
    for _ in range(size(1, 10)):
        sound, leaving, failing = [], [], []
        events = [*["join"] * 12, *["run on", "hang up"] * 5, "time out", "fail", "fail"]
        for event in chance.sample(events, len(events)):
            is_streamed = {"stream": chance.random() < 0.5}
            if event == "join":
                number = chance.randrange(len(bodies))
                sound.append((number, server.send(bodies[number] | is_streamed)))
            elif event == "run on":  # Nobody reads these.
                leaving.append(server.send(ENDLESS | is_streamed | {"n": chance.choice([1, 3])}))
            elif event == "hang up" and leaving:
                leaving.pop(chance.randrange(len(leaving))).close()
            elif event == "time out":
                failing.append((504, server.send(ENDLESS)))
            elif event == "fail":
                failing.append((400, server.send(FAILING)))
            time.sleep(chance.choice([0, 0.003, 0.03]))
        assert [text_of(answer(call)) for _, call in sound] == [alone[n] for n, _ in sound]
        for call in leaving:
            call.close()
        assert [answer(call).status for _, call in failing] == [status for status, _ in failing]
        settle(server)
    assert server.metric("sageserve_worker_restarts_total") == restarts


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_generation_ends_with_its_caller(server, is_streamed):
    settle(server)
    before = server.metric("sageserve_generated_tokens_total")
    call = server.send(ENDLESS | {"stream": is_streamed, "n": 2})
    until(lambda: server.metric("sageserve_running_sequences") == 2)
    call.close()
    settle(server)
    assert 0 < server.metric("sageserve_generated_tokens_total") - before < 8192


def test_the_steps_of_others_are_no_timeout(server):
    """Together, these take longer than the timeout."""
    settle(server)
    body = ENDLESS | {"max_tokens": 150}
    texts = map(text_of, together(*[partial(server.invoke, body)] * CONCURRENCY))
    assert len(set(texts)) == 1


def test_a_full_queue_is_429_on_every_route(server):
    settle(server)
    with contextlib.ExitStack() as stack:
        for _ in range(CONCURRENCY + QUEUE):
            stack.enter_context(contextlib.closing(server.send(ENDLESS | {"stream": True})))
        until(lambda: server.metric("sageserve_queue_depth") == QUEUE)
        for path in ("/invocations", "/v1/completions"):
            refused = server.invoke({"prompt": "a"}, path=path)
            assert (refused.status, refused.headers["retry-after"]) == (429, "1")


@pytest.mark.parametrize("accept", ["application/jsonlines", "text/event-stream"])
def test_a_failure_in_a_stream_is_its_last_event(server, accept):
    settle(server)
    with contextlib.closing(server.send(FAILING | {"stream": True}, accept=accept)) as call:
        assert "forbid every token" in broken_off(call.getresponse())["error"]["message"]


def test_so_is_the_end_of_its_worker(server):
    settle(server)
    with contextlib.closing(
        server.send(ENDLESS | {"stream": True}, path="/v1/completions")
    ) as call:
        response = call.getresponse()
        server.workers()[0].kill()
        error = broken_off(response)["error"]
    assert error["type"] == "server_error" and "SIGKILL" in error["message"]
    settle(server)
