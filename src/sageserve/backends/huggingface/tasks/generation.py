"""The tasks that generate text from a text or a chat."""

import dataclasses
import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch

from sageserve.backends.huggingface.lock import checkpoint
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.decoding import DEFAULT_NEW_TOKENS, Decoding
from sageserve.backends.huggingface.tasks.interface import (
    EXAMPLE_TEXT,
    Answer,
    CheckedInput,
    Parameters,
    Task,
    text_of,
)
from sageserve.backends.huggingface.tasks.limits import Budget, OverLimit
from sageserve.backends.huggingface.tasks.parameters import FLAG, ParameterType
from sageserve.backends.huggingface.tasks.tokens import ASK_TO_TRUNCATE, truncates
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest
from sageserve.protocol.messages import Usage

_UNCUT = {"truncation": False, "handle_long_generation": None}
_SHORT = {"max_new_tokens": 8, "min_length": 0}
_OBJECTS = types.list_of(types.where("an object", lambda value: isinstance(value, dict)), 1000)


class Generation(Task):
    """A task that calls `generate` once for each input."""

    can_stream = is_slow = True

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        self.decoding = Decoding(pipeline, settings)
        self.can_pause = not keeps_cache_on_model(pipeline, self.decoding.defaults)

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return self.decoding.declare_parameters() | {
            "truncation": types.TRUNCATION,
            "return_text": FLAG,
            "return_tensors": FLAG,
            "clean_up_tokenization_spaces": FLAG,
        }

    def example(self) -> dict[str, Any] | None:
        return {"inputs": EXAMPLE_TEXT, "parameters": _SHORT}

    def resolve(self, parameters: Parameters) -> Parameters:
        return self.decoding.resolve(parameters)

    def run(self, items: list[CheckedInput], batch_size: int) -> list[Answer]:
        from transformers import StoppingCriteriaList

        (item,) = items
        steps = _StepCounter(self._room(item))
        criteria = StoppingCriteriaList([steps, *item.parameters.get("stopping_criteria", ())])
        results = self.pipeline(item.value, **item.parameters | {"stopping_criteria": criteria})
        return [
            Answer(results, self.usage(item) + Usage(generated_tokens=steps.count * len(results)))
        ]

    def _room(self, item: CheckedInput) -> int:
        raise NotImplementedError


class Continuation(Generation):
    """Continues a prompt or a chat."""

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        declared = {
            **super().declare_parameters(),
            "return_full_text": FLAG,
            "prefix": types.text(100_000),
            "handle_long_generation": types.word("hole"),
            "add_special_tokens": FLAG,
            "padding": types.unused(types.PADDING),
            "continue_final_message": FLAG,
            "guidance_scale": types.number(-100, 100),
        }
        template = {"enable_thinking": FLAG, "add_special_tokens": FLAG}
        newer = {
            "skip_special_tokens": FLAG,
            "tokenizer_encode_kwargs": types.nested("tokenizer_encode_kwargs", template),
            "tools": _OBJECTS,
            "documents": _OBJECTS,
        }
        named = inspect.signature(self.pipeline._sanitize_parameters).parameters
        too_old = types.refused("it needs a later version of transformers")
        return declared | {name: kind if name in named else too_old for name, kind in newer.items()}

    def is_list(self, inputs: Any, parameters: Parameters) -> bool:
        return isinstance(inputs, list) and not is_chat(inputs)

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        if is_chat(value):  # Cutting off a chat's end would lose its question.
            parameters = parameters | {"truncation": False}
        options = self.defaults | parameters
        keeps_end = options.get("handle_long_generation") == "hole"
        advice = "Send fewer or shorter messages" if is_chat(value) else ASK_TO_TRUNCATE
        text = self._render(value, options) if is_chat(value) else text_of(value)
        short = self.counter.shorten(text, "left" if keeps_end else None)
        if len(short) < len(text) and (is_chat(value) or not (keeps_end or truncates(options))):
            raise self.counter.refusal([text], 0, advice)
        prompt = value if is_chat(value) else short

        ids = uncut = self._tokenize(prompt, parameters | _UNCUT)
        cutting: Parameters = {}
        if keeps_end or truncates(options):
            parameters = self._with_default_length(parameters)
            if truncates(options) and len(uncut) > (kept := self._kept_tokens(parameters)):
                cutting["max_length"] = kept  # Here the pipeline hands it to the tokenizer.
            ids = self._tokenize(prompt, parameters | cutting)
        if len(ids) > self.counter.limit.tokens:
            raise self.counter.refusal([text], len(ids), advice)
        if self.decoding.room(len(ids)) < 1:
            raise OverLimit(
                f"The prompt's {len(ids)} tokens fill all of the model's {self.decoding.positions} "
                f"positions (SAGESERVE_MAX_NEW_TOKENS). {advice}."
            )
        self.counter.check_ids(ids)
        parameters = self.decoding.with_length(parameters, max(len(ids), 1)) | cutting
        is_cut = len(ids) < len(uncut)
        return CheckedInput(prompt, parameters, len(ids), is_cut=is_cut, original=value)

    def run(self, items: list[CheckedInput], batch_size: int) -> list[Answer]:
        (item,), (answer,) = items, super().run(items, batch_size)
        echoes = item.parameters.get("return_full_text", True) and item.value is not item.original
        for result in answer.value if echoes else ():
            if result.get("generated_text", "").startswith(item.value):
                new_text = result["generated_text"][len(item.value) :]
                result["generated_text"] = item.original + new_text
        return [answer]

    def _room(self, item: CheckedInput) -> int:
        return self.decoding.room(item.tokens)

    def _with_default_length(self, parameters: Parameters) -> Parameters:
        """Fix the number of new tokens, since it decides how much of a long prompt is kept."""
        if parameters.keys() & {"max_new_tokens", "max_length"}:
            return parameters
        usual = self.decoding.defaults.get("max_new_tokens") or DEFAULT_NEW_TOKENS
        most = self.decoding.room(self.pipeline.tokenizer.model_max_length // 2)
        return parameters | {"max_new_tokens": min(usual, most)}

    def _kept_tokens(self, parameters: Parameters) -> int:
        """Return the length to cut a prompt to. The pipeline would leave no room for new tokens."""
        longest = self.pipeline.tokenizer.model_max_length
        new_tokens = parameters.get("max_new_tokens")
        left = self.decoding.positions - (new_tokens or 1)
        asked = parameters.get("max_length", math.inf) - (0 if new_tokens else 1)
        return int(max(min(longest, left, asked), 1))

    def _render(self, chat: list[Any], options: Parameters) -> str:
        """Write a chat as the text that is to be tokenised, to learn whether it is far too long."""
        if not self.pipeline.tokenizer.chat_template:
            raise BadRequest('This model has no chat template. Send a text under "inputs".')
        if len(chat) > self.counter.limit.tokens:
            raise self.counter.limit.refusal(f"over {len(chat)}", "Send fewer messages")
        extras = {name: options[name] for name in ("tools", "documents") if name in options}
        try:
            return str(self.pipeline.tokenizer.apply_chat_template(chat, tokenize=False, **extras))
        except Exception as error:  # A template may raise anything for a chat that it cannot write.
            raise BadRequest(
                f"The model's chat template cannot write these messages: {error!s:.300}. "
                'Each needs a "role" and, for most models, a text as its "content".'
            ) from None

    def _tokenize(self, prompt: Any, parameters: Parameters) -> list[int]:
        """Tokenise through the pipeline, whose rules for prefixes and chats vary by version."""
        from transformers.pipelines.text_generation import Chat

        pipeline = self.pipeline
        options = pipeline._preprocess_params | pipeline._sanitize_parameters(**parameters)[0]
        options |= {name: parameters[name] for name in _UNCUT if name in parameters}
        encoding = pipeline.preprocess(Chat(prompt) if is_chat(prompt) else prompt, **options)
        return list(encoding["input_ids"][0].tolist())


class TextToText(Generation):
    """Summarises, translates or otherwise rewrites a text, with an encoder and a decoder."""

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        languages = dict.fromkeys(("src_lang", "tgt_lang"), types.text(100))
        return {**super().declare_parameters(), **(languages if self._translates else {})}

    def example(self) -> dict[str, Any] | None:
        return None if None in self._languages({}) else super().example()

    def resolve(self, parameters: Parameters) -> Parameters:
        # The decoder's first token counts towards `max_length` and the positions.
        return self.decoding.with_length(super().resolve(parameters), 1)

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        pipeline, counter = self.pipeline, self.counter
        self._check_languages(parameters)
        short = counter.shorten(text_of(value))
        options = pipeline._preprocess_params | pipeline._sanitize_parameters(**parameters)[0]
        ids = pipeline.preprocess(short, **options)["input_ids"][0].tolist()
        if len(ids) > counter.limit.tokens:
            raise counter.refusal([value], len(ids), ASK_TO_TRUNCATE)
        counter.check_ids(ids)
        is_cut = truncates(options) and len(counter.ids(short)) > len(ids)
        return CheckedInput(short, parameters, len(ids), is_cut=is_cut)

    def join(self, answers: list[Any], inputs: Any, parameters: Parameters, is_list: bool) -> Any:
        if is_list and all(len(each) == 1 for each in answers):
            return [each[0] for each in answers]
        return super().join(answers, inputs, parameters, is_list)

    def _room(self, item: CheckedInput) -> int:
        return self.decoding.room(1)

    @property
    def _translates(self) -> bool:
        return str(self.name).startswith("translation")

    def _languages(self, parameters: Parameters) -> list[str | None]:
        """Return the source and the target language, if this is a model of many languages."""
        if not (self._translates and hasattr(self.pipeline.tokenizer, "_build_translation_inputs")):
            return []
        named = dict(zip(("src_lang", "tgt_lang"), str(self.name).split("_")[1::2], strict=False))
        return list(map((named | self.defaults | parameters).get, ("src_lang", "tgt_lang")))

    def _check_languages(self, parameters: Parameters) -> None:
        tokenizer = self.pipeline.tokenizer
        for code in self._languages(parameters):
            if code is None:
                raise BadRequest('Name the languages: "parameters": {"src_lang", "tgt_lang"}.')
            is_listed = code in getattr(tokenizer, "lang_code_to_id", ())
            if not is_listed and tokenizer.convert_tokens_to_ids(code) == tokenizer.unk_token_id:
                raise BadRequest(f"The model has no language {code!r}. See its card for the codes.")


@dataclasses.dataclass
class _StepCounter:
    """A stopping criterion that counts new tokens, and holds a model's own default to the limit."""

    limit: int
    count: int = 0
    _start: int | None = None

    def __call__(self, tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        checkpoint()  # A compiled model skips the one before each of its calls.
        if self._start is None:
            self._start = tokens.shape[1] - 1
        self.count = tokens.shape[1] - self._start
        return torch.full((len(tokens),), self.count >= self.limit, device=tokens.device)


def is_chat(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and isinstance(value[0], dict)
        and "role" in value[0]
    )


def keeps_cache_on_model(pipeline: Any, defaults: Mapping[str, Any]) -> bool:
    """Whether the model may hold the cache, which another call between tokens would overwrite."""
    return bool(defaults.get("cache_implementation") or getattr(pipeline.model, "_is_stateful", 0))
