"""OpenAI's formats for chat and completions, and the toolkit's beside them, on real servers."""

import json
import random

import pytest
import torch
from support import cli, tiny_tasks
from support import language_models as lm
from support.language_models import WEATHER, events, user
from support.models import write_files
from support.server import Server

from sageserve.testing import Endpoint

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [user(lm.GREETING)]}
WORDS = lm.tokenizer()
PERSON = {
    "type": "object",
    "properties": {
        "name": {"$ref": "#/$defs/name"},
        "age": {"type": "integer", "maximum": 9, "minimum": 1},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
    "$defs": {"name": {"enum": ["Ada", "Bo"]}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return lm.save(lm.trained(), tmp_path_factory.mktemp("base") / "model")


@pytest.fixture(scope="module")
def server(folder):
    """It has no setting but its folder."""
    with Server(folder.parent, SAGESERVE_ENGINE="") as server:
        yield server.ready()


def ask(server, path=CHAT, **body):
    reply = server.invoke(body, path=path)
    assert reply.status == 200, reply.body
    return reply.json()


def stream(server, path=CHAT, **body):
    reply = server.invoke(body | {"stream": True}, accept="application/json", path=path)
    assert (reply.status, reply.headers["content-type"]) == (200, "text/event-stream"), reply.body
    return events(reply.body)


def deltas(chunks, key="content"):
    return [choice["delta"].get(key) for chunk in chunks for choice in chunk["choices"]]


def both_ways(server, **body):
    """Return a chat's content, its calls and its finish_reason, which a stream must repeat."""
    (choice,) = ask(server, **body)["choices"]
    chunks = stream(server, **body)
    assert "".join(filter(None, deltas(chunks))) == (choice["message"]["content"] or "")
    reasons = [each["finish_reason"] for chunk in chunks for each in chunk["choices"]]
    assert reasons == [None] * (len(reasons) - 1) + [choice["finish_reason"]]
    calls = [call["function"] for call in choice["message"].get("tool_calls", [])]
    streamed = [call for each in filter(None, deltas(chunks, "tool_calls")) for call in each]
    assert [(call["index"], call["function"]) for call in streamed] == list(enumerate(calls))
    arguments = [json.loads(call["arguments"]) for call in calls]
    return choice["message"]["content"], arguments, choice["finish_reason"]


def in_process(endpoint, **body):
    reply = endpoint.invoke(body)
    return reply.json() if reply.status == 200 else reply.json()["message"]


def test_a_language_model_chooses_its_engine_and_its_workers(server):
    assert "with the direct engine, the default for a language model" in server.log
    assert "workers 1, " in server.log and "concurrency 64" in server.log
    assert "generations in shared steps" in server.log and "WARNING" not in server.log
    assert server.get("/v1/models").json()["data"][0]["id"] == "model"


@pytest.mark.parametrize("path", [CHAT, "/invocations"])
def test_a_whole_reply(server, path):
    reply = ask(server, path, model="any/name", user="u", **HELLO)
    prompt, new = (
        len(lm.chat_ids(WORDS, HELLO["messages"])),
        len(WORDS(lm.ANSWER + lm.END).input_ids),
    )
    assert reply.pop("id").startswith("chatcmpl-") and reply.pop("created") > 0
    message = {"role": "assistant", "content": lm.ANSWER}
    assert reply == {
        "object": "chat.completion",
        "model": "any/name",
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}],
        "usage": {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new},
    }


@pytest.mark.parametrize("path", [CHAT, "/invocations"])
def test_a_stream(server, path):
    parts = [user([{"type": "text", "text": lm.GREETING}])]
    *chunks, last = stream(
        server, path, messages=parts, model="", stream_options={"include_usage": True}
    )
    assert {(each["id"], each["object"], each["model"]) for each in chunks} == {
        (last["id"], "chat.completion.chunk", "model")
    }
    assert deltas(chunks, "role")[:2] == ["assistant", None]
    assert "".join(filter(None, deltas(chunks))) == lm.ANSWER and "🌉" in deltas(chunks)
    assert (last["choices"], last["usage"]) == ([], ask(server, **HELLO)["usage"])


@pytest.mark.parametrize(
    ("fields", "text", "reason"),
    [
        ({"stop": "od d"}, "Grüße aus Köln 🌉. Go", "stop"),
        ({"stop": ["Bye!", "🌉"]}, "Grüße aus Köln ", "stop"),
        ({"stop": ["Bye.."]}, lm.ANSWER, "stop"),
        ({"stop": lm.GREETING}, lm.ANSWER, "stop"),
        ({"max_tokens": 3}, "Gr", "length"),  # The third token is half of a character.
        ({"max_completion_tokens": 4, "stop": "üß"}, "Grü", "length"),
    ],
)
def test_where_a_reply_ends(server, fields, text, reason):
    assert both_ways(server, **HELLO, **fields) == (text, [], reason)


def test_logprobs_are_the_models_and_show_no_part_of_a_stop(server):
    body = HELLO | {"logprobs": True, "top_logprobs": 2, "stop": " aus", "temperature": 0.1}
    entries = ask(server, **body)["choices"][0]["logprobs"]["content"]
    assert b"".join(bytes(each["bytes"]) for each in entries).decode() == "Grüße"
    prompt, new = lm.chat_ids(WORDS, HELLO["messages"]), WORDS("Grüße").input_ids
    with torch.no_grad():
        logits = lm.trained()(torch.tensor([prompt + new])).logits[0, len(prompt) - 1 : -1]
    for entry, best in zip(entries, logits.log_softmax(1).topk(2).values.tolist(), strict=True):
        assert [each["logprob"] for each in entry["top_logprobs"]] == pytest.approx(best, abs=1e-4)
        assert entry["logprob"] == entry["top_logprobs"][0]["logprob"]
    streamed = [each["choices"][0]["logprobs"] for each in stream(server, **body)]
    assert [entry for each in streamed if each for entry in each["content"]] == entries


def test_choices_differ_and_a_seed_repeats_them(server):
    body = HELLO | {"n": 3, "temperature": 9, "max_tokens": 8, "seed": -5}
    texts = [choice["message"]["content"] for choice in ask(server, **body)["choices"]]
    assert len(set(texts)) == 3
    streamed = ["", "", ""]
    for chunk in stream(server, **body):
        streamed[chunk["choices"][0]["index"]] += chunk["choices"][0]["delta"].get("content", "")
    assert streamed == texts
    del body["seed"]
    assert ask(server, **body)["choices"] != ask(server, **body)["choices"]


def test_bias_and_penalties_follow_openais_formula(server):
    ids, bias = WORDS("the").input_ids, {WORDS.convert_tokens_to_ids(each): 7 for each in "xy"}
    bias[WORDS.eos_token_id], new = -100, []
    for _ in range(10):
        with torch.no_grad():
            scores = lm.trained()(torch.tensor([ids + new])).logits[0, -1]
        for id in {*bias, *new}:
            scores[id] += bias.get(id, 0) - 1.5 * new.count(id) + 2 * (id in new)
        new.append(int(scores.argmax()))
    fields = {"logit_bias": bias, "frequency_penalty": 1.5, "presence_penalty": -2}
    reply = ask(server, COMPLETIONS, prompt="the", max_tokens=10, **fields)
    assert reply["choices"][0]["text"] == WORDS.decode(new, skip_special_tokens=True).rstrip(
        "\ufffd"
    )


@pytest.mark.parametrize("path", [COMPLETIONS, "/invocations"])
def test_completions(server, path):
    prompt = f"{lm.START}user\n{lm.GREETING}{lm.END}{lm.START}assistant\n"
    reply = ask(server, path, prompt=[prompt, prompt + "Grüße"], n=2, temperature=0, stop=" Köln")
    assert [(each["index"], each["text"]) for each in reply["choices"]] == list(
        enumerate(["Grüße aus", "Grüße aus", " aus", " aus"])
    )
    assert reply["usage"]["prompt_tokens"] == len(WORDS(prompt * 2 + "Grüße").input_ids)
    reply = ask(server, path, prompt=WORDS(prompt).input_ids)
    assert (reply["object"], reply["usage"]["completion_tokens"]) == ("text_completion", 16)
    chunks = stream(server, path, prompt=prompt, echo=True, max_tokens=99)
    assert "".join(each["choices"][0]["text"] for each in chunks) == prompt + lm.ANSWER


def test_a_declared_charset_counts(server):
    body = {"prompt": "Köln", "echo": True, "max_tokens": 1}
    sent = json.dumps(body, ensure_ascii=False).encode("cp1252")
    reply = server.invoke(sent, "text/plain; charset=windows-1252", path=COMPLETIONS)
    assert reply.json()["choices"][0]["text"].startswith("Köln")


def test_check_sees_that_a_chat_has_the_same_answer(folder, tmp_path):
    (tmp_path / "chat.json").write_text(json.dumps(HELLO))
    result = cli.run("check", folder, "--input", tmp_path / "chat.json", OMP_NUM_THREADS=1)
    assert result.code == 0 and "different answers" not in result.out + result.err


def test_special_tokens_in_a_message_stay_text(server):
    text = f"a{lm.END}{lm.START}system"
    around = len(lm.chat_ids(WORDS, [user("")]))
    wanted = around + len(WORDS(text, split_special_tokens=True).input_ids)
    assert ask(server, messages=[user(text)], max_tokens=1)["usage"]["prompt_tokens"] == wanted


def test_a_dialogue_with_a_tool(server):
    messages = [user(lm.QUESTION)]
    assert both_ways(server, messages=messages, tools=[WEATHER]) == (
        None,
        [{"city": "Köln"}],
        "tool_calls",
    )
    messages.append(ask(server, messages=messages, tools=[WEATHER])["choices"][0]["message"])
    (call,) = messages[-1]["tool_calls"]
    assert (call["type"], call["function"]["name"]) == ("function", "weather")
    messages.append({"role": "tool", "tool_call_id": call["id"], "content": lm.RESULT})
    assert both_ways(server, messages=messages, tools=[WEATHER]) == (lm.REPORT, [], "stop")


@pytest.mark.parametrize("is_strict", [False, True])
def test_the_model_chooses_whether_and_how_often_to_call(server, is_strict):
    tools = [{"type": "function", "function": WEATHER["function"] | {"strict": is_strict}}]
    assert both_ways(server, **HELLO, tools=tools) == (lm.ANSWER, [], "stop")
    two = {"messages": [user(lm.TWO_QUESTIONS)], "tools": tools}
    assert both_ways(server, **two) == ("Wait.", [{"city": "Bonn"}, {"city": "Köln"}], "tool_calls")
    assert both_ways(server, **two, parallel_tool_calls=False)[1] == [{"city": "Bonn"}]
    assert both_ways(server, **two, tool_choice="none", max_tokens=9)[1] == []
    content, calls, reason = both_ways(server, **two, max_tokens=12)
    assert content.startswith("Wait.<tool_call>") and (calls, reason) == ([], "length")


@pytest.mark.parametrize("kind", ["tags", "list", "bare", "words"])
def test_a_grammar_holds_a_random_model_to_each_syntax_of_calls(kind, tmp_path):
    other = {"type": "function", "function": {"name": "person", "parameters": PERSON}}
    body = HELLO | {
        "tools": [WEATHER, other],
        "temperature": 2,
        "n": 4,
        "seed": 0,
        "max_tokens": 300,
    }
    named = {"type": "function", "function": {"name": "person"}}
    once = {"parallel_tool_calls": False}
    answer = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"enum": [7]}}}}
    words = lm.tokenizer(kind)
    words.add_tokens(["<think>", "</think>"])
    words.chat_template += "{# <think></think> #}"
    with Endpoint(lm.save(lm.model(), tmp_path, words)) as endpoint:
        for choice in in_process(endpoint, **body, tool_choice=named)["choices"]:
            (call,) = choice["message"]["tool_calls"]
            assert json.loads(call["function"]["arguments"]).keys() == {"name", "age"}
        required = in_process(endpoint, **body, **once, tool_choice="required")["choices"]
        assert {choice["finish_reason"] for choice in required} == {"tool_calls"}
        for choice in in_process(endpoint, **body, **once, **answer)["choices"]:
            assert choice["message"]["content"] == "7" or choice["message"]["tool_calls"]
        free = in_process(endpoint, **body | {"max_tokens": 9}, **once)["choices"]
        assert any(choice["message"]["content"] for choice in free)
        if kind == "tags":
            thinking = {
                "logit_bias": {words.convert_tokens_to_ids("<think>"): 100},
                "max_tokens": 1,
            }
            (choice, *_) = in_process(endpoint, **body | thinking, **once)["choices"]
            assert choice["message"]["content"] == "<think>"


def test_a_response_format_is_enforced(server):
    schema = {"type": "json_schema", "json_schema": {"name": "p", "strict": True, "schema": PERSON}}
    for choice in ask(server, **HELLO, response_format=schema, n=8, temperature=5)["choices"]:
        person = json.loads(choice["message"]["content"])
        assert person.pop("name") in ("Ada", "Bo") and person.pop("age") in range(1, 10)
        assert (person, choice["finish_reason"]) == ({}, "stop")
    closing = {WORDS.convert_tokens_to_ids("}"): 100}
    body = HELLO | {"response_format": {"type": "json_object"}, "logit_bias": closing}
    assert both_ways(server, **body) == ("{}", [], "stop")


def test_only_a_strict_function_needs_a_schema_that_can_be_enforced_in_full(server):
    unique = {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    for is_strict, status in [(False, 200), (True, 400)]:
        function = {"name": "f", "parameters": unique, "strict": is_strict}
        body = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
        assert server.invoke(HELLO | body | {"max_tokens": 2}).status == status


def test_a_stop_may_be_a_special_token(server):
    body = {
        "prompt": "a",
        "stop": lm.START,
        "logit_bias": {WORDS.convert_tokens_to_ids(lm.START): 100},
    }
    (choice,) = ask(server, COMPLETIONS, **body)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("", "stop")


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"temprature": 1}, "temprature", "Did you mean temperature?"),
        ({"temperature": -1}, "temperature", "must be a number from 0"),
        ({"n": 65}, "n", "SAGESERVE_MAX_SEQUENCES"),
        (
            {"max_tokens": 2048},
            "max_tokens",
            "2048 new tokens, but the model's 2048 positions leave",
        ),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens", "differs"),
        ({"top_logprobs": 2}, "top_logprobs", 'needs "logprobs"'),
        ({"logit_bias": {"99999": 1}}, "logit_bias", "token ids below"),
        ({"stop": ""}, "stop", "1 to"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "cannot be honoured"),
        ({"modalities": ["audio"]}, "modalities", "only writes text"),
        ({"functions": [{}]}, "functions", "tools replace it"),
        ({"store": True}, "store", "stores nothing"),
        (
            {"chat_template_kwargs": {"enable_thinking": False}},
            "enable_thinking",
            "has no parameter",
        ),
        ({"messages": None}, "messages", 'has no "messages"'),
        ({"messages": []}, "messages", "a list such as"),
        ({"messages": ["Hi"]}, "messages[0]", "an object"),
        ({"messages": [{"role": "a\nb", "content": ""}]}, "messages[0].role", "one of system"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "a text"),
        ({"messages": [user("\ud83d")]}, "messages[0].content", "half of a character"),
        ({"messages": [user([{"type": "image_url"}])]}, "messages[0].content[0]", '"text"'),
        ({"messages": [user("a") | {"audio": {"id": "a"}}]}, "messages[0]", "'audio'"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type", '"function"'),
        ({"messages": [user("a")] * 20_000}, "messages", "over 2048 tokens"),
        (with_schema({"enum": list(range(30_000))}), "response_format", "over 20000 values"),
        ({"tools": [WEATHER, WEATHER]}, "tools", "same name"),
        ({"tool_choice": "required"}, "tool_choice", "no such function"),
        ({"response_format": {"type": "xml"}}, "response_format.type", "json_schema"),
        (with_schema({"type": "array", "uniqueItems": True}), "response_format", "uniqueItems"),
        (with_schema({"$ref": "#/nothing"}), "response_format", "cannot be enforced"),
        (with_schema({"not": {}, "x-guidance": {"lenient": True}}), "response_format", "enforced"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_its_name(server, fields, param, words):
    reply = server.invoke(HELLO | fields | {"stream": True}, path=CHAT)
    error = reply.json()["error"]
    assert (reply.status, error["param"], error["type"]) == (400, param, "invalid_request_error")
    assert words in error["message"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"suffix": "a"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"echo": True, "logprobs": 1}, "echo"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": ["a", 1]}, "prompt"),
    ],
)
def test_what_a_completion_refuses(server, fields, param):
    reply = server.invoke({"prompt": "a"} | fields, path=COMPLETIONS)
    assert (reply.status, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize("characters", [2100, 100_000])
def test_a_prompt_that_does_not_fit_is_refused_with_both_counts(server, characters):
    before, messages = server.metric("sageserve_input_tokens_total"), [user("x" * characters)]
    error = server.invoke({"messages": messages}, path=CHAT).json()["error"]
    count = len(lm.chat_ids(WORDS, messages))
    assert f"has {count} tokens, but the model takes at most 2048" in error["message"]
    assert error["code"] == "context_length_exceeded"
    assert server.metric("sageserve_input_tokens_total") == before


def test_any_value_in_any_place_gets_an_answer_or_400(server, size):
    calls = lm.calling("Bonn")
    calls["tool_calls"][0]["function"]["arguments"] = '{"city": "Bonn"}'
    result = {"role": "tool", "content": [{"type": "text", "text": "a"}], "tool_call_id": "a"}
    common = {"n": 1, "seed": 1, "stop": ["a"], "top_k": 3, "top_p": 0.5, "min_p": 0.1, "model": ""}
    common |= {"temperature": 1, "logit_bias": {"5": 1}, "repetition_penalty": 1.1, "stream": False}
    common |= {"stream_options": {"include_usage": True}, "presence_penalty": 1}
    chat = {"messages": [user("a"), calls, result], "tools": [WEATHER], "logprobs": True}
    chat |= {"tool_choice": {"type": "function", "function": {"name": "weather"}}}
    bodies = [common | chat, common | HELLO | with_schema(PERSON), common | {"prompt": ["a", [4]]}]
    values = [
        None,
        True,
        0,
        -1,
        2,
        1e-30,
        1e30,
        2**64,
        "",
        "a",
        "\ud800",
        "\0",
        [],
        [[]],
        [None],
        {},
    ]
    values += [{"a": {}}, {"\ud800": 1}, {"type": []}, ["a", 1], "null", "[" * 5000, lm.END]
    chance = random.Random(0)
    for _ in range(size(300, 4000)):
        body = holder = json.loads(json.dumps(chance.choice(bodies)))
        while True:
            key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not isinstance(holder[key], dict | list) or chance.random() < 0.2:
                break
            holder = holder[key]
        holder[key] = chance.choice(values)
        reply = server.invoke(body | {"max_tokens": 2})
        assert reply.status in (200, 400), (body, reply.body)
        assert b"pipeline refused" not in reply.body, (body, reply.body)


def test_the_toolkits_format_takes_stop_seed_and_details(server):
    prompt = f"{lm.START}user\n{lm.GREETING}{lm.END}{lm.START}assistant\n"
    body = {"inputs": prompt, "parameters": {"temperature": 0, "stop": [" aus"], "details": True}}
    (result,) = ask(server, "/invocations", **body)
    details, ids = result["details"], WORDS("Grüße aus").input_ids
    assert result["generated_text"] == prompt + "Grüße"
    assert [token["id"] for token in details["tokens"]] == ids
    assert (details["finish_reason"], details["generated_tokens"]) == ("stop_sequence", len(ids))
    *pieces, last = map(json.loads, server.invoke(body | {"stream": True}).body.splitlines())
    assert ("".join(each["token"]["text"] for each in pieces), last) == ("Grüße", result)

    (result,) = ask(server, "/invocations", inputs=HELLO["messages"], temperature=0, stop="aus")
    assert result["generated_text"][-1] == {"role": "assistant", "content": "Grüße "}
    wild = {"inputs": "a", "do_sample": True, "temperature": 9, "max_new_tokens": 9}
    (first,) = ask(server, "/invocations", **wild, details=True)
    (again,) = ask(server, "/invocations", **wild, seed=first["details"]["seed"])
    assert again["generated_text"] == first["generated_text"]


def test_a_beam_search_keeps_generate_and_the_log_says_so(server):
    body = {"inputs": HELLO["messages"], "num_beams": 2, "do_sample": False, "stop": " aus"}
    assert ask(server, "/invocations", **body)[0]["generated_text"][-1]["content"] == "Grüße"
    assert server.logged("Requests with beam search run one by one")
    assert "details cannot be given with beam" in server.invoke(body | {"details": True}).message


def test_json_lines_may_mix_the_formats(server):
    lines = [HELLO, {"inputs": HELLO["messages"], "do_sample": False}, {"prompt": "a"}]
    body = "\n".join(map(json.dumps, lines))
    reply = server.invoke(body, "application/jsonlines", "application/jsonlines")
    chat, toolkit, completion = map(json.loads, reply.body.splitlines())
    assert chat["choices"][0]["message"] == toolkit[0]["generated_text"][-1]
    assert completion["object"] == "text_completion"


def test_metrics_count_and_time_the_tokens(server):
    names = ["input_tokens_total", "generated_tokens_total", "first_token_seconds_count"]
    names += ["token_gap_seconds_count", "running_sequences"]
    before = [server.metric(f"sageserve_{name}") for name in names]
    usage = ask(server, **HELLO, n=2, temperature=0)["usage"]
    gains = [
        server.metric(f"sageserve_{name}") - old for name, old in zip(names, before, strict=True)
    ]
    new = usage["completion_tokens"]
    assert gains == [usage["prompt_tokens"], new, 1, new - 2, 0]


def test_the_format_works_on_torchserve(folder):
    variables = {"SAGESERVE_ENGINE": "torchserve", "SAGEMAKER_TS_MIN_WORKERS": 1}
    with Server(folder.parent, **variables) as server:
        assert both_ways(server.ready(), **HELLO) == (lm.ANSWER, [], "stop")
        assert "with the torchserve engine" in server.log


def test_a_model_without_shared_steps_gets_the_usual_workers_and_the_same_format(tmp_path):
    model = lm.model("mamba")
    lm.save(model, tmp_path / "model")
    with Server(tmp_path, SAGESERVE_ENGINE="", SAGESERVE_PRELOAD="transformers") as server:
        server.ready()
        assert "loaded again" in server.log and "because it has recurrent layers" in server.log
        assert "concurrency" not in server.log.rpartition("Loading")[2]
        new = lm.generate(model, lm.chat_ids(WORDS, HELLO["messages"]), 9)
        text = WORDS.decode(new, skip_special_tokens=True).rstrip("\ufffd")
        assert both_ways(server, **HELLO, max_tokens=9) == (text, [], "length")
        content, _, _ = both_ways(server, **HELLO, **with_schema(PERSON), seed=1, temperature=1)
        assert json.loads(content).keys() == {"name", "age"}


def test_the_config_command_shows_a_language_models_defaults(tmp_path):
    write_files(lm.save(lm.model(), tmp_path), {"model-config.yaml": "workerConcurrency: 16"})
    rows = json.loads(cli.run("config", tmp_path, "--json").out)["settings"]
    values = {row["variable"]: row["value"] for row in rows}
    names = ("SAGESERVE_ENGINE", "SAGEMAKER_TS_MIN_WORKERS", "SAGESERVE_WORKER_CONCURRENCY")
    assert [values[name] for name in names] == ["direct", 1, 16]


def test_what_is_not_given_comes_from_the_generation_config(tmp_path):
    model = lm.model()
    model.generation_config.update(max_new_tokens=11, repetition_penalty=0.2, eos_token_id=[0, 3])
    new = lm.generate(model, [9, 9], 11, repetition_penalty=1.0), lm.generate(model, [9, 9], 11)
    assert new[0] != new[1]
    with Endpoint(lm.save(model, tmp_path)) as endpoint:
        for fields, ids in zip([{"repetition_penalty": 1}, {}], new, strict=True):
            (choice,) = in_process(endpoint, prompt=[9, 9], **fields)["choices"]
            assert choice["text"] == WORDS.decode(ids, skip_special_tokens=True).rstrip("\ufffd")


@pytest.mark.parametrize(
    ("template", "fields", "words"),
    [
        (None, {}, "has no chat template"),
        (lm.template(None), {"tools": [WEATHER]}, "tools needs a chat template that shows tools"),
        (lm.template(None), {"messages": [user("a"), lm.calling("Bonn")]}, "messages[1] needs"),
        ("{{ raise_exception('Roles must alternate.') }}", {}, "Roles must alternate."),
        (
            "{{ messages[-1].content }}",
            {"messages": [{"role": "developer", "content": "a"}, user("b")]},
            "would leave out messages[0]",
        ),
    ],
)
def test_what_a_template_cannot_write_is_refused(template, fields, words, tmp_path):
    tokenizer = lm.tokenizer()
    tokenizer.chat_template = template
    with Endpoint(lm.save(lm.model(), tmp_path, tokenizer)) as endpoint:
        assert words in in_process(endpoint, **HELLO | fields)
        assert in_process(endpoint, prompt="a")["choices"]


def test_a_scripts_pipeline_takes_the_format(folder, tmp_path):
    script = (
        "import transformers\n"
        f"def model_fn(_): return transformers.pipeline('text-generation', {str(folder)!r})"
    )
    with Endpoint(write_files(tmp_path, {"code/inference.py": script})) as endpoint:
        assert in_process(endpoint, **HELLO)["choices"][0]["message"]["content"] == lm.ANSWER


def test_a_model_with_an_encoder_takes_stop_and_seed_but_no_messages(tmp_path):
    folder = tiny_tasks.save("summarization", tmp_path)
    body = {
        "inputs": "a",
        "do_sample": True,
        "num_beams": 1,
        "min_new_tokens": 12,
        "max_new_tokens": 12,
    }
    with Endpoint(folder) as endpoint:
        assert "needs a model for text-generation" in in_process(endpoint, **HELLO)
        texts = [in_process(endpoint, **body, seed=seed)[0]["summary_text"] for seed in (1, 1, 2)]
        assert texts[0] == texts[1] != texts[2]
        stop = texts[0][5:8]
        (result,) = in_process(endpoint, **body, seed=1, stop=stop)
        assert result["summary_text"] == texts[0].partition(stop)[0]
