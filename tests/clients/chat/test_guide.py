"""The guide to chat, from its curl to its last block of Python."""

import functools
import json
import subprocess

import litellm
import pytest
import torch
import transformers
from support import cli
from support import language_models as lm
from support.chat import report
from support.guides import MockSageMaker, shown_output, with_real_ports
from support.mock_server import mock_server, point_aws_at
from support.pages import blocks
from support.pretrained import downloaded

BLOCKS = blocks("docs/guides/chat.md")
MODEL, WITH_TOOLS = "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen2.5-0.5B-Instruct"
QUESTION, ASKING = "What is the capital of France?", "What is the weather in Köln?"


@pytest.fixture(scope="module")
def served():
    with cli.serve(MODEL, OMP_NUM_THREADS=1) as server:
        yield server


@pytest.fixture(scope="module", autouse=True)
def wanted(served, chat_server):
    """transformers' answer, and the counts of its tokens. It is made while the servers load."""
    folder = downloaded(MODEL)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompt = lm.chat_ids(words, [lm.user(QUESTION)])
    new = lm.generate(model, prompt, 30)
    return words.decode(new, skip_special_tokens=True), len(prompt), len(new)


def test_curl_gets_the_reply_that_the_guide_shows(served, wanted):
    ((command, shown),) = next(block.commands for block in BLOCKS if block.language == "console")
    command = command.replace(":8080/", f":{served.ready().port}/")
    reply = json.loads(subprocess.check_output(["bash", "-c", command], timeout=120))
    assert reply == json.loads(shown) | {"id": reply["id"], "created": reply["created"]}
    text, usage = reply["choices"][0]["message"]["content"], reply["usage"]
    assert (text, usage["prompt_tokens"], usage["completion_tokens"]) == wanted


def test_the_guide_prints_what_it_shows(served, server, wanted, monkeypatch, capsys):
    """The tiny model stands in for the one with tools, and gets the question that it has learnt."""
    servers = {MODEL: served, WITH_TOOLS: server}
    code = with_real_ports(BLOCKS, servers).replace(ASKING, lm.QUESTION)
    aws, names = MockSageMaker(servers), {}
    with mock_server(aws.answer, "application/json") as url:
        point_aws_at(url, monkeypatch)
        address = {"sagemaker_base_url": f"{url}/endpoints/chat/invocations"}
        monkeypatch.setattr(litellm, "completion", functools.partial(litellm.completion, **address))
        exec(code, names)

    shown = shown_output(code)
    assert capsys.readouterr().out.splitlines() == shown
    assert shown[0] == wanted[0]
    assert json.loads(names["call"].function.arguments) == {"city": "Köln"}
    assert names["report"] == report().text
    assert aws.endpoints == {}
