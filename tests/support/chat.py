"""What transformers makes of a chat, and the clients that send it to a server."""

from typing import Literal

import litellm
import openai
import pydantic
import torch
from strands import Agent
from strands.models.sagemaker import SageMakerAIModel
from support import language_models as lm

WORDS = lm.tokenizer()
HELLO, ASKING = [lm.user(lm.GREETING)], [lm.user(lm.QUESTION)]
HELLO_PROMPT = WORDS.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)


class Place(pydantic.BaseModel):
    """A place with weather."""

    city: Literal["Bonn", "Köln"]


class Reply:
    """The trained model's reply to a chat, by transformers' own greedy search."""

    def __init__(self, messages, tools=None, max_tokens=100):
        self._prompt = lm.chat_ids(WORDS, messages, tools=tools)
        self._new = lm.generate(lm.trained(), self._prompt, max_tokens)
        self.text = WORDS.decode(self._new, skip_special_tokens=True)
        self.counts = len(self._prompt), len(self._new)

    @property
    def logprobs(self):
        """The logprob of each token but the one that ends the turn."""
        with torch.no_grad():
            logits = lm.trained()(torch.tensor([self._prompt + self._new])).logits[0]
        return logits[len(self._prompt) - 1 : -2].log_softmax(1).amax(1).tolist()


def report():
    """The reply that follows the weather tool's result."""
    result = {"role": "tool", "content": lm.RESULT}
    return Reply([*ASKING, lm.calling("Köln"), result], [lm.WEATHER])


def counts(usage):
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    return usage.prompt_tokens, usage.completion_tokens


def connect(server, path="/v1"):
    url = f"http://127.0.0.1:{server.port}{path}"
    return openai.OpenAI(base_url=url, api_key="unused", max_retries=0, timeout=60)


def call_litellm(server, provider, messages, stream, **options):
    """LiteLLM reads none of AWS's variables for an address, and takes only a whole URL."""
    action = "invocations-response-stream" if stream else "invocations"
    url = f"http://127.0.0.1:{server.port}/endpoints/any/{action}"
    return litellm.completion(
        f"{provider}/any", messages, stream=stream, sagemaker_base_url=url, **options
    )


def make_agent(payload, **options):
    """It calls the server that stands for AWS, and does not retry."""
    model = SageMakerAIModel({"endpoint_name": "any", "region_name": "us-east-1"}, dict(payload))
    return Agent(model, **{"callback_handler": None, "retry_strategy": None} | options)
