"""OpenAI's format for completing a prompt."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from sageserve.backends.huggingface.formats.interface import is_token_ids
from sageserve.backends.huggingface.formats.openai import (
    TOP_LOGPROBS,
    Fields,
    OpenAIFormat,
    Writer,
    openai_reason,
)
from sageserve.backends.huggingface.generation.choice import Delta, PlacedToken
from sageserve.backends.huggingface.generation.text import Vocabulary
from sageserve.backends.huggingface.runner import RawInput
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.interface import prefixing_refusals, text_of
from sageserve.backends.huggingface.tasks.limits import Budget
from sageserve.backends.huggingface.tasks.parameters import ParameterType
from sageserve.errors import BadRequest
from sageserve.protocol.frames import COMPLETIONS

_MAX_PROMPTS = 2048


class CompletionsFormat(OpenAIFormat):
    """Takes `prompt`, as a text, as token ids, or as a list of either."""

    route = COMPLETIONS
    key = "prompt"
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def own_fields(self) -> Mapping[str, ParameterType]:
        return {
            "prompt": types.ANYTHING,
            "logprobs": TOP_LOGPROBS,
            "echo": types.FLAG,
            "best_of": types.refused("choices are not ranked. Use n", neutral=1),
            "suffix": types.refused("the model is only asked to continue a text"),
        }

    def read_inputs(
        self, fields: Fields, place: str
    ) -> tuple[list[RawInput], Callable[[int], Writer]]:
        given, top_logprobs = fields["prompt"], fields.get("logprobs")
        if fields.get("echo") and top_logprobs is not None:
            reason = "A prompt's own tokens get no logprobs. Leave out echo or logprobs."
            raise BadRequest(reason, param="echo")
        is_list = isinstance(given, list) and not is_token_ids(given)
        if is_list and not 0 < len(given) <= _MAX_PROMPTS:
            raise BadRequest(f"prompt must list 1 to {_MAX_PROMPTS} prompts.", param="prompt")
        prompts = [self._checked(prompt) for prompt in (given if is_list else [given])]
        entries = [
            RawInput(
                self._completion(prompt, fields, top_logprobs=top_logprobs),
                {},
                f"{place}Prompt {number}: " if is_list else place,
            )
            for number, prompt in enumerate(prompts, 1)
        ]

        count = fields.get("n", 1)
        echoes = [self._text_of(prompt) if fields.get("echo") else "" for prompt in prompts]
        with prefixing_refusals("echo repeats each prompt n times. "):
            Budget(self._task.settings).add_reply(count * sum(map(len, echoes)))

        vocabulary = None if top_logprobs is None else self._completer.vocabulary
        return entries, lambda index: _Writer(vocabulary, echoes[index // count])

    def _text_of(self, prompt: str | list[int]) -> str:
        return prompt if isinstance(prompt, str) else self._completer.vocabulary.decode(prompt)

    def _checked(self, prompt: Any) -> str | list[int]:
        if isinstance(prompt, str):
            return text_of(prompt, "prompt")
        size = self._task.counter.vocabulary_size
        if not (is_token_ids(prompt) and min(prompt) >= 0 and max(prompt) < size):
            raise BadRequest(
                f"prompt holds {prompt!r:.100}, but it must be a text, or token ids from 0 to "
                f"{size - 1}, or a list of those.",
                param="prompt",
            )
        return list(prompt)


class _Writer:
    """Writes one choice of a completion, which has the same shape in a stream."""

    def __init__(self, vocabulary: Vocabulary | None, echo: str) -> None:
        """With a vocabulary, the choice has logprobs. The echo goes before its first text."""
        self._vocabulary = vocabulary
        self._echo = echo

    def chunks(self, delta: Delta) -> list[Fields]:
        return [self.whole(delta)]

    def whole(self, delta: Delta) -> Fields:
        text, self._echo = self._echo + delta.text, ""
        logprobs = _logprobs(self._vocabulary, delta.tokens) if self._vocabulary else None
        return {"text": text, "logprobs": logprobs, "finish_reason": openai_reason(delta)}


def _logprobs(vocabulary: Vocabulary, placed: Sequence[PlacedToken]) -> Fields:
    def name(id: int) -> str:
        spelling = vocabulary.spelling(id)
        try:
            return spelling.decode()
        except UnicodeDecodeError:  # Different parts of characters need different names.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    tokens = [each.token for each in placed]
    return {
        "tokens": [name(token.id) for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [
            {name(id): value for id, value in (*token.top_logprobs, (token.id, token.logprob))}
            for token in tokens
        ],
        "text_offset": [each.offset for each in placed],
    }
