"""Each example through the real server, against its model called directly."""

import json
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from support.server import Server, together
from support.websocket import Socket
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

EXAMPLES = Path(__file__).parents[2] / "examples"
WAVES = EXAMPLES / "classifier" / "request.json"


def run(script, *args):
    command = [sys.executable, EXAMPLES / script, *map(str, args)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def serve_pretrained(example, base, **variables):
    runpy.run_path(str(EXAMPLES / "download.py"))["download"](example, base / "model")
    return Server(base, SAGEMAKER_TS_MIN_WORKERS=1, **variables)


def sample(example):
    return json.loads((EXAMPLES / example / "request.json").read_text())


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    base = tmp_path_factory.mktemp("classifier")
    run("classifier/train.py", base / "model")
    return base


def assert_classifies(reply, base):
    scores = torch.jit.load(base / "model" / "model.pt")(torch.tensor(sample("classifier")))
    assert [wave["shape"] for wave in reply] == ["sine", "square", "sawtooth"]
    assert [wave["confidence"] for wave in reply] == pytest.approx(
        scores.softmax(dim=1).diagonal().tolist(), abs=1e-3
    )


@pytest.mark.only_on("torchserve")
def test_classifier(classifier):
    with Server(classifier) as server:
        assert_classifies(server.ready().invoke(WAVES.read_bytes()).json(), classifier)


@pytest.mark.only_on("torchserve")
def test_embeddings_do_not_depend_on_the_rest_of_the_batch(tmp_path):
    requests = [sample("embeddings"), {"inputs": ["Hi"]}, {"inputs": ["Rain fell all day. " * 9]}]
    with serve_pretrained("embeddings", tmp_path) as server:
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model" / "weights")
        network = AutoModel.from_pretrained(tmp_path / "model" / "weights")
        server.ready()
        bodies = [{"inputs": [1]}, *requests]
        bad, *answers = together(*(partial(server.invoke, body) for body in bodies))

    def embed(sentence):
        mean = network(**tokenizer(sentence, return_tensors="pt")).last_hidden_state[0].mean(dim=0)
        return mean / mean.norm()

    assert bad.status == 400
    for request, answer in zip(requests, answers, strict=True):
        expected = torch.stack([embed(sentence) for sentence in request["inputs"]])
        torch.testing.assert_close(torch.tensor(answer.json()), expected, atol=1e-5, rtol=0)


@pytest.mark.only_on("torchserve")
def test_streaming_sends_what_generate_makes(tmp_path):
    request = sample("streaming")
    with serve_pretrained("streaming", tmp_path) as server:
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model" / "weights")
        network = AutoModelForCausalLM.from_pretrained(tmp_path / "model" / "weights")
        answer = server.ready().invoke(request)
        assert server.invoke(request | {"prompt": ""}).status == 400

    prompt, count = tokenizer(request["prompt"], return_tensors="pt"), request["max_new_tokens"]
    tokens = network.generate(**prompt, max_new_tokens=count, do_sample=False)[0, -count:]
    assert answer.headers["Transfer-Encoding"] == "chunked"
    assert [json.loads(line)["text"] for line in answer.body.splitlines()] == [
        tokenizer.decode([token]) for token in tokens.tolist()
    ]


@pytest.mark.only_on("direct")
def test_chat_reads_only_the_new_turn_and_answers_as_if_it_read_all(tmp_path):
    turns, session = ["My name is Kim. Say hello.", "What is my name?"], "NEW_SESSION"
    with serve_pretrained("chat", tmp_path, SAGEMAKER_ENABLE_STATEFUL_SESSIONS="true") as server:
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model" / "weights")
        network = AutoModelForCausalLM.from_pretrained(tmp_path / "model" / "weights").float()
        server.ready()
        replies = []
        for text in turns:
            answer = server.invoke({"text": text}, headers={"X-Amzn-SageMaker-Session-Id": session})
            session = answer.headers["X-Amzn-SageMaker-New-Session-Id"] or session
            replies.append(answer.json())
        assert server.invoke({"text": "Hi"}).status == 400
        lines = run("chat/client.py", "--port", server.port, *turns).splitlines()

    chat = []
    for text, reply in zip(turns, replies, strict=True):
        chat.append({"role": "user", "content": text})
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        count = prompt["input_ids"].shape[1]
        tokens = network.generate(**prompt, max_new_tokens=64, do_sample=False)[0, count:]
        chat.append({"role": "assistant", "content": tokenizer.decode(tokens, True)})
        assert (reply["text"], reply["cached"] + reply["read"]) == (chat[-1]["content"], count)
        assert reply["text"].splitlines()[0] in lines
    assert replies[0]["cached"] == 0 < replies[1]["read"] < replies[1]["cached"]


@pytest.mark.only_on("direct")
def test_autocomplete_drops_a_suggestion_when_newer_text_comes(tmp_path):
    with serve_pretrained("autocomplete", tmp_path, SAGESERVE_WORKER_CONCURRENCY=8) as server:
        tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model" / "weights")
        network = AutoModelForCausalLM.from_pretrained(tmp_path / "model" / "weights")
        with Socket(server.ready()) as socket:
            socket.send("The river")
            socket.send(b"The river runs to the")
            replies = [json.loads(socket.receive())]
            while not replies[-1]["done"]:
                replies.append(json.loads(socket.receive()))
        printed = run("autocomplete/client.py", "--port", server.port, "The river runs to the")

    prompt = tokenizer("The river runs to the", return_tensors="pt")
    expected = tokenizer.decode(network.generate(**prompt, max_new_tokens=12)[0, -12:])
    assert replies[-1] == {"text": "The river runs to the", "suggestion": expected, "done": True}
    assert sum(reply["text"] == "The river" for reply in replies) < 12
    assert printed.splitlines()[-1] == f"The river runs to the -> {expected!r}"


@pytest.mark.only_on("torchserve")
def test_multi_model_driver_loads_and_evicts(classifier, tmp_path):
    store = tmp_path / "models"
    # The large model fits into the budget only once it is alone.
    for name, mib in {"a": 650, "b": 650, "large": 1300}.items():
        shutil.copytree(classifier, store / name)
        with (store / name / "model/code/inference.py").open("a") as script:
            script.write(f"\nballast = b'x' * {mib} * 2**20\n")

    with Server(tmp_path, SAGEMAKER_MULTI_MODEL="true", SAGESERVE_MEMORY_LIMIT_MB=2048) as server:
        names, port = ["a", "b", "a", "large"], server.ready().port
        lines = run("multi_model/driver.py", "--port", port, store, WAVES, *names).splitlines()

    events, _, replies = zip(*(line.partition(": ") for line in lines), strict=True)
    assert ", ".join(events) == (
        "loaded a, a, loaded b, b, a, evicted b, evicted a, loaded large, large"
    )
    for reply in filter(None, replies):
        assert_classifies(json.loads(reply), classifier)
