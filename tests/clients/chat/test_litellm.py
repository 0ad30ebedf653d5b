"""LiteLLM's `sagemaker_chat/`, in OpenAI's format, and its `sagemaker/`, in the toolkit's."""

import json

import litellm
import pytest
from support import language_models as lm
from support.chat import (
    ASKING,
    HELLO,
    HELLO_PROMPT,
    WORDS,
    Place,
    Reply,
    call_litellm,
    counts,
    report,
)

both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(autouse=True)
def plain_prompts(monkeypatch):
    """Without a template of its own, `sagemaker/` asks the Hub for one by the endpoint's name."""
    monkeypatch.setattr(litellm, "custom_prompt_dict", {})
    litellm.register_prompt_template("any", roles={"user": {}})


def chat(server, messages, stream, **options):
    if not stream:
        return call_litellm(server, "sagemaker_chat", messages, stream, **options)
    options["stream_options"] = {"include_usage": True}
    chunks = call_litellm(server, "sagemaker_chat", messages, stream, **options)
    return litellm.stream_chunk_builder(list(chunks))


def complete(server, stream, **options):
    reply = call_litellm(server, "sagemaker", [lm.user(HELLO_PROMPT)], stream, **options)
    if stream:
        return "".join(chunk.choices[0].delta.content or "" for chunk in reply)
    return reply.choices[0].message.content


@both_ways
def test_a_chat(server, stream):
    reply, wanted = chat(server, HELLO, stream, aws_region_name="us-east-1"), Reply(HELLO)
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == (wanted.text, "stop")
    assert counts(reply.usage) == wanted.counts


@both_ways
def test_a_chat_that_is_cut_off(server, stream):
    (choice,) = chat(server, HELLO, stream, max_tokens=9, temperature=0, seed=1).choices
    wanted = Reply(HELLO, max_tokens=9)
    assert (choice.message.content, choice.finish_reason) == (wanted.text, "length")


@both_ways
def test_a_message_with_a_call_goes_back_as_it_came(server, stream):
    (choice,) = chat(server, ASKING, stream, tools=[lm.WEATHER]).choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert json.loads(call.function.arguments) == {"city": "Köln"}
    result = {"role": "tool", "tool_call_id": call.id, "name": "weather", "content": lm.RESULT}
    reply = chat(server, [*ASKING, choice.message, result], stream, tools=[lm.WEATHER])
    wanted = report()
    assert (reply.choices[0].message.content, counts(reply.usage)) == (wanted.text, wanted.counts)


@both_ways
def test_a_pydantic_model_as_the_response_format(server, stream):
    (choice,) = chat(server, HELLO, stream, response_format=Place).choices
    assert json.loads(choice.message.content) in ({"city": "Bonn"}, {"city": "Köln"})


@both_ways
def test_a_chat_that_does_not_fit_is_a_typed_error(server, stream):
    messages = [lm.user("x" * 3000)]
    with pytest.raises(
        litellm.BadRequestError, match=f"{len(lm.chat_ids(WORDS, messages))} tokens"
    ):
        chat(server, messages, stream)
    # Only its provider for OpenAI knows our words for this.
    route = {"api_base": f"http://127.0.0.1:{server.port}/v1", "api_key": "unused"}
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion("openai/any", messages, stream=stream, **route)


@both_ways
def test_the_toolkits_format_with_tgis_parameters(server, stream):
    options = {"temperature": 0, "top_p": 0.9, "n": 1, "details": True, "return_full_text": False}
    wanted = Reply(HELLO).text
    assert complete(server, stream, **options) == wanted
    assert complete(server, stream, **options, stop=[" aus"]) == wanted.partition(" aus")[0]
    assert complete(server, stream, **options, max_tokens=9) == Reply(HELLO, max_tokens=9).text


@both_ways
def test_by_default_only_a_whole_reply_of_the_toolkit_repeats_the_prompt(server, stream):
    echo = "" if stream else HELLO_PROMPT
    assert complete(server, stream, temperature=0) == echo + Reply(HELLO).text
