"""What OpenAI's formats for chat and for completions have in common."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from sageserve.backends.huggingface.bodies import ServerSentEvents
from sageserve.backends.huggingface.formats.interface import (
    CLIENT_KEYS,
    LITELLM_ADDRESS,
    BodyFormat,
    Record,
    given_keys,
)
from sageserve.backends.huggingface.generation.choice import Delta, GeneratedChoice
from sageserve.backends.huggingface.generation.plan import can_plan
from sageserve.backends.huggingface.generation.sequence import FinishReason
from sageserve.backends.huggingface.runner import RawInput
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.completion import Completer, Completion
from sageserve.backends.huggingface.tasks.decoding import GREEDY_BELOW, SEED, STOPS, as_list
from sageserve.backends.huggingface.tasks.generation import Generation
from sageserve.backends.huggingface.tasks.limits import OverLimit
from sageserve.backends.huggingface.tasks.parameters import FLAG, ParameterType, integer, number
from sageserve.backends.huggingface.tasks.text_generation import TextGeneration
from sageserve.errors import BadRequest

Fields = dict[str, Any]

TOP_LOGPROBS = integer(0, 20)

_MAX_BIASED = 1000
_SAMPLING = ("temperature", "top_p", "top_k", "min_p")
# These fields are for a hosted service's own records and caches, and change no answer.
_UNUSED = (
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
)


class Writer(Protocol):
    """Writes one choice, either in a stream or in a whole reply."""

    def chunks(self, delta: Delta) -> list[Fields]:
        """Return the choice's entries in the chunks for its next delta."""

    def whole(self, delta: Delta) -> Fields:
        """Return the choice's entry in a whole reply, for a delta with all of its text."""


class OpenAIFormat(BodyFormat):
    """Reads the fields that say how to generate, and writes the frame of a reply or a chunk."""

    key: str  # The field that holds the input, by which /invocations knows the format.
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, task: Generation, model_name: str) -> None:
        self._task = task
        self._model_name = model_name
        if not isinstance(task, TextGeneration):
            self.unsupported_reason = (
                f'"{self.key}" needs a model for text-generation, but this one is loaded for '
                f'{task.name}. Put the text under "inputs".'
            )
        elif not can_plan():
            self.unsupported_reason = (
                f'"{self.key}" needs transformers 4.56 or later. Install that, or put the text '
                'under "inputs".'
            )

    def recognizes(self, data: Any) -> bool:
        keys = given_keys(data)
        return self.key in keys and "inputs" not in keys

    def read(self, data: Any, place: str) -> Record:
        given = given_keys(data)
        if self.key not in given:
            raise BadRequest(f'The request has no "{self.key}".', param=self.key)
        declared = {**self._common_fields(), **self.own_fields()}
        fields = types.read_parameters(given, declared, "The request")
        entries, make_writer = self.read_inputs(fields, place)
        head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": fields.get("model") or self._model_name,
        }

        def reply(answers: list[list[GeneratedChoice]], tokens: int) -> Fields:
            choices = [choice for answer in answers for choice in answer]
            generated = sum(len(choice.tokens) for choice in choices)
            usage = {"prompt_tokens": tokens, "completion_tokens": generated}
            usage["total_tokens"] = tokens + generated
            if fields.get("stream"):  # The choices have been sent.
                return {"choices": [], "usage": usage}
            return head | {
                "object": self.whole_object,
                "choices": [
                    {"index": index} | make_writer(index).whole(choice.whole)
                    for index, choice in enumerate(choices)
                ],
                "usage": usage,
            }

        def chunks(deltas: Iterator[Delta], whole: Callable[[], Fields]) -> Iterator[Fields]:
            frame = head | {"object": self.chunk_object}
            writers: dict[int, Writer] = {}
            for delta in deltas:
                if delta.number not in writers:
                    writers[delta.number] = make_writer(delta.number)
                for part in writers[delta.number].chunks(delta):
                    yield frame | {"choices": [{"index": delta.number} | part]}
            if fields.get("stream_options", {}).get("include_usage"):
                yield frame | whole()

        return Record(entries, reply, chunks if fields.get("stream") else None, ServerSentEvents)

    @abstractmethod
    def own_fields(self) -> Mapping[str, ParameterType]:
        """Declare the fields that only this format has."""

    @abstractmethod
    def read_inputs(
        self, fields: Fields, place: str
    ) -> tuple[list[RawInput], Callable[[int], Writer]]:
        """Return the inputs, and what makes the writer for the choice with an index."""

    @property
    def _completer(self) -> Completer:
        assert isinstance(self._task, TextGeneration)
        return self._task.completer

    def _common_fields(self) -> dict[str, ParameterType]:
        return {
            **CLIENT_KEYS,
            **dict.fromkeys((*_UNUSED, LITELLM_ADDRESS), CLIENT_KEYS["user"]),
            "store": types.refused("this server stores nothing"),
            "max_tokens": integer(1),
            "n": integer(1),
            "temperature": number(0, 1000),
            "top_p": types.PROBABILITY,
            "top_k": integer(-1),
            "min_p": types.PROBABILITY,
            "repetition_penalty": number(0.001, 1000),
            "frequency_penalty": number(-2, 2),
            "presence_penalty": number(-2, 2),
            "logit_bias": _logit_bias(self._task.decoding.vocabulary_size),
            "seed": SEED,
            "stop": STOPS,
            "stream": FLAG,
            "stream_options": types.nested(
                "stream_options",
                {"include_usage": FLAG, "include_obfuscation": types.refused("it is not offered")},
            ),
        }

    def _completion(self, prompt: Any, fields: Fields, **own: Any) -> Completion:
        """Make an input from the common fields, and from those that a format has read itself."""
        if (count := fields.get("n", 1)) > (limit := self._task.settings.max_sequences):
            advice = "Ask for fewer, or raise SAGESERVE_MAX_SEQUENCES"
            raise OverLimit(f"n is {count}, but the limit is {limit}. {advice}.", param="n")
        length = "max_completion_tokens" if "max_completion_tokens" in fields else "max_tokens"
        if fields.get("max_tokens", fields.get(length)) != fields.get(length):
            raise BadRequest(f"max_tokens differs from {length}. Give one.", param="max_tokens")
        return Completion(
            prompt,
            max_tokens=fields.get(length),
            max_tokens_field=length,
            count=count,
            seed=fields.get("seed"),
            sampling=_sampling(fields),
            stops=as_list(fields.get("stop", [])),
            logit_bias=fields.get("logit_bias", {}),
            frequency_penalty=fields.get("frequency_penalty", 0),
            presence_penalty=fields.get("presence_penalty", 0),
            **own,
        )


def openai_reason(delta: Delta) -> str | None:
    """Return OpenAI's `finish_reason`, which does not tell an end token from a stop string."""
    if delta.finish_reason is None:
        return None
    return "length" if delta.finish_reason is FinishReason.LENGTH else "stop"


def _sampling(fields: Fields) -> dict[str, Any]:
    """Translate the fields for `generate`. One that only matters for sampling turns that on."""
    options = {name: fields[name] for name in fields.keys() & {"repetition_penalty"}}
    if fields.get("temperature", 1) < GREEDY_BELOW:
        return options | {"do_sample": False}
    # A `top_k` of -1 is none, as one of 0 is.
    given = {name: max(fields[name], 0) for name in _SAMPLING if name in fields}
    if given or fields.get("n", 1) > 1:
        options["do_sample"] = True
    return options | given


def _logit_bias(vocabulary_size: int) -> ParameterType:
    token, bias = integer(0, vocabulary_size - 1), number(-100, 100)
    return types.where(
        f"an object with up to {_MAX_BIASED} token ids below {vocabulary_size}, and for each "
        f"{bias.allowed}",
        lambda value: isinstance(value, dict) and len(value) <= _MAX_BIASED,
        lambda value: {token.convert(int(id)): bias.convert(each) for id, each in value.items()},
    )
