"""An agent of Strands on its `SageMakerAIModel`, which calls through boto3."""

from typing import Literal

import pytest
from strands import tool
from strands.types.exceptions import MaxTokensReachedException
from support import language_models as lm
from support.chat import HELLO, Place, Reply, make_agent, report

both_ways = pytest.mark.parametrize("payload", [{}, {"stream": False}], ids=["stream", "whole"])
pytestmark = pytest.mark.usefixtures("server")


def counts(result):
    usage = result.metrics.accumulated_usage
    return usage["inputTokens"], usage["outputTokens"]


@both_ways
def test_a_reply(payload):
    result = make_agent(payload)(lm.GREETING)
    assert result.message["content"] == [{"text": Reply(HELLO).text}]
    assert result.stop_reason == "end_turn"


@both_ways
def test_usage(payload):
    """Strands does not ask a stream for its usage by itself."""
    asking = {"additional_args": {"stream_options": {"include_usage": True}}}
    assert counts(make_agent(payload or asking)(lm.GREETING)) == Reply(HELLO).counts


@both_ways
def test_a_system_prompt_and_every_option_of_the_payload(payload):
    options = {"max_tokens": 1, "temperature": 0, "top_p": 0.9, "top_k": 5, "stop": ["Bye"]}
    agent = make_agent(payload | options, system_prompt="Be brief.")
    with pytest.raises(MaxTokensReachedException):
        agent(lm.GREETING)
    wanted = Reply([{"role": "system", "content": "Be brief."}, *HELLO], max_tokens=1)
    assert agent.messages[-1]["content"] == [{"text": wanted.text}]


@both_ways
def test_an_agent_calls_its_tool_and_reports_the_result(payload):
    cities = []

    @tool
    def weather(city: Literal["Bonn", "Köln"]) -> str:
        """Look up the weather."""
        cities.append(city)
        return lm.RESULT

    result = make_agent(payload, tools=[weather])(lm.QUESTION)
    assert (cities, result.message["content"]) == (["Köln"], [{"text": report().text}])


@both_ways
def test_structured_output_is_a_call_of_a_tool(payload):
    output = type("weather", (Place,), {})
    result = make_agent(payload)(lm.QUESTION, structured_output_model=output)
    assert result.structured_output == output(city="Köln")
