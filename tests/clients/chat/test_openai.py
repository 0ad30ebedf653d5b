"""The OpenAI SDK, at the container's own path and at SageMaker's."""

import json

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from support import language_models as lm
from support.chat import (
    ASKING,
    HELLO,
    HELLO_PROMPT,
    Place,
    Reply,
    connect,
    counts,
    report,
)

WITH_USAGE = {"stream_options": {"include_usage": True}}
at_both_paths = pytest.mark.parametrize(
    "client", ["/v1", "/endpoints/any/openai/v1"], indirect=True
)


@pytest.fixture
def client(server, request):
    with connect(server, getattr(request, "param", "/v1")) as client:
        yield client


@pytest.fixture(params=["parse", "stream"])
def parse(client, request):
    """Gets a parsed reply, whole or as the SDK's helper joins a stream."""

    def join(**options):
        with client.chat.completions.stream(**options, **WITH_USAGE) as stream:
            return stream.get_final_completion()

    return client.chat.completions.parse if request.param == "parse" else join


@at_both_paths
def test_a_whole_reply_fits_the_sdks_schema(client):
    # The SDK itself builds its reply without validating it.
    reply = ChatCompletion.model_validate(
        client.chat.completions.create(model="", messages=HELLO).to_dict()
    )
    (choice,), wanted = reply.choices, Reply(HELLO)
    assert (choice.message.content, choice.finish_reason) == (wanted.text, "stop")
    assert counts(reply.usage) == wanted.counts


@at_both_paths
def test_each_chunk_fits_the_sdks_schema(client):
    stream = client.chat.completions.create(model="any", messages=HELLO, stream=True, **WITH_USAGE)
    *chunks, last = (ChatCompletionChunk.model_validate(each.to_dict()) for each in stream)
    pieces, wanted = [each.choices[0].delta.content or "" for each in chunks], Reply(HELLO)
    assert "".join(pieces) == wanted.text and wanted.text not in pieces
    assert (chunks[-1].choices[0].finish_reason, counts(last.usage)) == ("stop", wanted.counts)


@at_both_paths
@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK says that of the whole route.
def test_completions(client):
    request, wanted = {"model": "any", "prompt": HELLO_PROMPT, "max_tokens": 99}, Reply(HELLO)
    reply = Completion.model_validate(client.completions.create(**request, logprobs=1).to_dict())
    assert (reply.choices[0].text, counts(reply.usage)) == (wanted.text, wanted.counts)
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx(wanted.logprobs, abs=1e-4)
    chunks = client.completions.create(**request, stream=True)
    assert "".join(each.choices[0].text for each in chunks) == wanted.text


def test_each_choice_has_its_text_and_its_logprobs(parse):
    reply = parse(model="any", messages=HELLO, n=3, temperature=0, logprobs=True, top_logprobs=2)
    wanted = Reply(HELLO)
    assert [choice.message.content for choice in reply.choices] == [wanted.text] * 3
    for choice in reply.choices:
        logprobs = [each.logprob for each in choice.logprobs.content]
        assert logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


def test_hints_for_a_hosted_service_change_nothing(client):
    hints = {"prompt_cache_key": "a", "prompt_cache_retention": "24h", "metadata": {"a": "b"}}
    hints |= {"prompt_cache_options": {"mode": "implicit"}, "store": False, "user": "kim"}
    reply = client.chat.completions.create(model="any", messages=HELLO, **hints)
    assert reply.choices[0].message.content == Reply(HELLO).text


@pytest.mark.parametrize("is_dumped", [False, True])
@pytest.mark.parametrize("tool", [lm.WEATHER, openai.pydantic_function_tool(Place, name="weather")])
def test_a_message_with_a_call_goes_back_as_it_came(client, tool, is_dumped):
    request = {"model": "any", "tools": [tool]}
    (choice,) = client.chat.completions.create(**request, messages=ASKING).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments) == {"city": "Köln"}
    message = choice.message.model_dump() if is_dumped else choice.message
    result = {"role": "tool", "tool_call_id": call.id, "content": lm.RESULT}
    reply = client.chat.completions.create(**request, messages=[*ASKING, message, result])
    wanted = report()
    assert (reply.choices[0].message.content, counts(reply.usage)) == (wanted.text, wanted.counts)


def test_a_message_with_parsed_arguments_goes_back_as_it_came(parse):
    request = {"model": "any", "tools": [openai.pydantic_function_tool(Place, name="weather")]}
    message = parse(**request, messages=ASKING).choices[0].message
    (call,) = message.tool_calls
    assert call.function.parsed_arguments == Place(city="Köln")
    result = {"role": "tool", "tool_call_id": call.id, "content": lm.RESULT}
    reply, wanted = parse(**request, messages=[*ASKING, message, result]), report()
    assert (reply.choices[0].message.content, counts(reply.usage)) == (wanted.text, wanted.counts)


def test_text_and_two_calls(parse):
    tools = [openai.pydantic_function_tool(Place, name="weather")]
    (choice,) = parse(model="any", messages=[lm.user(lm.TWO_QUESTIONS)], tools=tools).choices
    calls = choice.message.tool_calls
    assert [call.function.parsed_arguments.city for call in calls] == ["Bonn", "Köln"]
    assert (choice.message.content, len({call.id for call in calls})) == ("Wait.", 2)


# The SDK warns of its own `parsed` as it sends a message back.
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
def test_a_pydantic_model_as_the_response_format(client, parse):
    message = parse(model="any", messages=HELLO, response_format=Place).choices[0].message
    assert message.parsed == Place.model_validate_json(message.content)
    reply = client.chat.completions.create(
        model="any", messages=[*HELLO, message, *HELLO], max_tokens=1
    )
    said = {"role": "assistant", "content": message.content}
    assert counts(reply.usage) == Reply([*HELLO, said, *HELLO], max_tokens=1).counts
    with pytest.raises(openai.LengthFinishReasonError):
        parse(model="any", messages=HELLO, response_format=Place, max_tokens=3)


@at_both_paths
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "param", "code"),
    [
        ({"messages": HELLO, "reasoning_effort": "low"}, "reasoning_effort", None),
        ({"messages": [lm.user("x" * 3000)]}, "messages", "context_length_exceeded"),
    ],
)
def test_a_bad_request_is_a_typed_error(client, stream, options, param, code):
    with pytest.raises(openai.BadRequestError) as raised:
        client.chat.completions.create(model="any", stream=stream, **options)
    error = raised.value
    assert (error.type, error.param, error.code) == ("invalid_request_error", param, code)
