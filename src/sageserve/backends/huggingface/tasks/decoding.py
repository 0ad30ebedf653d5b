"""The parameters of transformers' `generate`, with their bounds, for every task that generates."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch

from sageserve.backends.huggingface.pipelines.base import DEFAULT_NEW_TOKENS
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.interface import Parameters
from sageserve.backends.huggingface.tasks.limits import OverLimit, output_positions
from sageserve.backends.huggingface.tasks.parameters import (
    FLAG,
    PROBABILITY,
    ParameterType,
    integer,
    number,
)
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest

GREEDY_BELOW = 1e-5  # Dividing the logits by a lower temperature could overflow.
SEED = integer(-(2**63), 2**64 - 1)

_MAX_NGRAM = 64
_MAX_PHRASES, _MAX_PHRASE_TOKENS = 1000, 64  # Each step compares every one of them.
_STOP = types.text(64, shortest=1)
STOPS = types.either(_STOP, types.list_of(_STOP, 16))
# These parameters choose searches that transformers has moved out to code on the Hub.
_MOVED_SEARCHES = (
    "penalty_alpha",
    "dola_layers",
    "num_beam_groups",
    "diversity_penalty",
    "force_words_ids",
    "low_memory",
)
# These parameters can forbid every token, or make a score overflow.
_SCORE_CHANGERS = (
    "suppress_tokens",
    "begin_suppress_tokens",
    "bad_words_ids",
    "exponential_decay_length_penalty",
)
_MAX_SCORE = 1e30  # The lowest temperature still leaves this a number.
_MOVED = "that search needs code from the Hub. For it, pin transformers<4.56 and write a predict_fn"


class Decoding:
    """Holds the length and the number of generated sequences to their limits."""

    def __init__(self, pipeline: Any, settings: Settings) -> None:
        self._pipeline = pipeline
        self._settings = settings
        self.positions = output_positions(pipeline.model)
        self.defaults = _defaults(pipeline)

    @functools.cached_property
    def vocabulary_size(self) -> int:
        """How many logits the model gives for a token."""
        config = self._pipeline.model.config.get_text_config(decoder=True)
        return int(getattr(config, "vocab_size", 2**31))

    def declare_parameters(
        self, own: Mapping[str, ParameterType] | None = None
    ) -> dict[str, ParameterType]:
        """Declare the parameters of `generate`, and a model's own. Unbounded ones are refused."""
        from transformers import GenerationConfig

        size = self.vocabulary_size
        token = integer(0, size - 1)
        tokens = types.list_of(token, 10_000)
        phrase = types.list_of(token, _MAX_PHRASE_TOKENS, 1)
        # transformers refuses the id 0 in `sequence_bias`.
        biased = types.list_of(integer(1, size - 1), _MAX_PHRASE_TOKENS, 1)
        others = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
        declared = dict.fromkeys(others, types.refused("only the model's own config may set it"))
        declared |= dict.fromkeys(_MOVED_SEARCHES, types.refused(_MOVED))
        declared["num_beam_groups"] = types.refused(_MOVED, neutral=1)
        declared |= {
            "max_new_tokens": integer(1, math.inf),
            "max_length": integer(1, math.inf),
            "min_new_tokens": integer(0),
            "min_length": integer(0),
            "max_time": number(0, 1e9),
            "num_beams": integer(1, math.inf),
            "num_return_sequences": integer(1, math.inf),
            "early_stopping": types.either(FLAG, types.word("never")),
            "do_sample": FLAG,
            "temperature": number(0, 1000),
            "top_k": integer(0)._replace(takes_null=True),
            "top_p": PROBABILITY,
            "min_p": PROBABILITY,
            "typical_p": number(1e-9, 1),
            "epsilon_cutoff": PROBABILITY,
            "eta_cutoff": PROBABILITY,
            "repetition_penalty": number(0.001, 1000),
            "encoder_repetition_penalty": number(0.001, 1000),
            "length_penalty": number(-8, 8),
            "exponential_decay_length_penalty": types.pair(integer(0), number(0, 2)),
            "no_repeat_ngram_size": integer(0, _MAX_NGRAM),
            "encoder_no_repeat_ngram_size": integer(0, _MAX_NGRAM),
            "prompt_lookup_num_tokens": types.unused(integer(1)),
            "renormalize_logits": FLAG,
            "remove_invalid_values": FLAG,
            "use_cache": types.unused(FLAG),
            "return_legacy_cache": types.unused(FLAG),
            "stop_strings": STOPS,
            "stop_sequence": STOPS,
            "bad_words_ids": types.list_of(phrase, _MAX_PHRASES, 1),
            "sequence_bias": types.list_of(types.pair(biased, number(-1e9, 1e9)), _MAX_PHRASES, 1),
            "suppress_tokens": tokens,
            "begin_suppress_tokens": tokens,
            "eos_token_id": types.either(token, phrase),
            "forced_eos_token_id": types.either(token, phrase),
            "bos_token_id": token,
            "forced_bos_token_id": token,
            "pad_token_id": token,
            "decoder_start_token_id": token,
        }
        declared |= own or {}
        return declared | {"generate_kwargs": types.nested("generate_kwargs", declared)}

    def resolve(self, parameters: Parameters) -> Parameters:
        """Check what does not depend on an input, and take in what is under `generate_kwargs`."""
        parameters = {**parameters.get("generate_kwargs", {}), **parameters}
        parameters.pop("generate_kwargs", None)
        beams, returned = self._given(parameters, "num_beams", "num_return_sequences")
        asks_for_more = parameters.keys() & {"num_beams", "num_return_sequences"}
        if asks_for_more and beams * returned > (limit := self._settings.max_sequences):
            raise OverLimit(
                f"num_beams times num_return_sequences is {beams} x {returned}, but the limit is "
                f"{limit}. Ask for fewer, or raise SAGESERVE_MAX_SEQUENCES."
            )
        temperature = parameters.get("temperature")
        if isinstance(temperature, float) and temperature < GREEDY_BELOW:
            del parameters["temperature"]
            parameters["do_sample"] = False
        if not parameters.keys().isdisjoint(_SCORE_CHANGERS):
            from transformers import LogitsProcessorList

            parameters["logits_processor"] = LogitsProcessorList([_check_scores])
        stops = [as_list(parameters.pop(name, [])) for name in ("stop_strings", "stop_sequence")]
        if any(stops):
            from transformers import StoppingCriteriaList

            criterion = StopTexts(self._pipeline.tokenizer, stops[0] + stops[1])
            parameters["stopping_criteria"] = StoppingCriteriaList([criterion])
        return parameters

    def room(self, prompt_tokens: int) -> int:
        """Return how many tokens may be generated after a prompt."""
        return int(min(self._settings.max_new_tokens, self.positions - prompt_tokens))

    def with_length(self, parameters: Parameters, prompt_tokens: int) -> Parameters:
        """Refuse a length that there is no room for, and return it as `max_new_tokens`.

        The model's own default is lowered to the limit, and not refused.
        transformers 4.57 would let its default overrule a request's `max_length`.
        """
        parameters = dict(parameters)
        name = "max_new_tokens" if "max_new_tokens" in parameters else "max_length"
        room = self.room(prompt_tokens)
        if name not in parameters:
            usual = self.defaults.get("max_new_tokens") or self.defaults.get("max_length")
            is_over = (usual or DEFAULT_NEW_TOKENS) > self._settings.max_new_tokens
            return parameters | {"max_new_tokens": room} if is_over else parameters
        asked = parameters[name]
        new_tokens = asked - prompt_tokens if name == "max_length" else asked
        if new_tokens < 1:
            raise BadRequest(
                f"max_length is {asked}, but it counts the {prompt_tokens} tokens that come before "
                "the new ones. Raise it, or give max_new_tokens."
            )
        if refusal := self.length_refusal(name, new_tokens, prompt_tokens):
            raise refusal
        parameters.pop("max_length", None)
        return parameters | {"max_new_tokens": new_tokens}

    def length_refusal(self, name: str, new_tokens: int, prompt_tokens: int) -> OverLimit | None:
        """Make the error for a parameter that asks for more new tokens than there is room for."""
        if new_tokens <= (room := self.room(prompt_tokens)):
            return None
        if room == self._settings.max_new_tokens:
            limit = f"the limit is {room}. Ask for fewer, or raise SAGESERVE_MAX_NEW_TOKENS"
        else:
            limit = (
                f"the model's {self.positions} positions leave {room} after the first "
                f"{prompt_tokens} (SAGESERVE_MAX_NEW_TOKENS). Ask for fewer"
            )
        return OverLimit(f"{name} asks for {new_tokens} new tokens, but {limit}.")

    def no_room(self, prompt_tokens: object, advice: str) -> OverLimit:
        """Make the error for a prompt after which nothing can be generated."""
        return OverLimit(
            f"The prompt's {prompt_tokens} tokens fill all of the model's {self.positions} "
            f"positions (SAGESERVE_MAX_NEW_TOKENS). {advice}."
        )

    def _given(self, parameters: Parameters, *names: str) -> list[int]:
        return [parameters.get(name) or self.defaults.get(name) or 1 for name in names]


class StopTexts:
    """A stopping criterion that ends a sequence once its last token completes one of some texts.

    transformers' own first matches each text with the whole vocabulary, which can take seconds.
    """

    def __init__(self, tokenizer: Any, stops: list[str], start: int = 0) -> None:
        """The tokens before `start` are no part of any match. transformers' own reads them too."""
        self._tokenizer = tokenizer
        self._start = start
        self._stops = stops
        self._span = max(len(stop.encode()) for stop in stops) + 2  # A token has at least one byte.

    def __call__(self, tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        ends = tokens[:, self._start :][:, -self._span :].tolist()
        return torch.tensor(list(map(self._has_stopped, ends)), device=tokens.device)

    def _has_stopped(self, ids: list[int]) -> bool:
        before, text = (
            self._tokenizer.decode(each, clean_up_tokenization_spaces=False)
            for each in (ids[:-1], ids)
        )
        known = len(before.rstrip("\N{REPLACEMENT CHARACTER}"))  # A character may be incomplete.
        return any(stop in text[max(known - len(stop) + 1, 0) :] for stop in self._stops)


def _check_scores(tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Refuse scores from which no token can be chosen. This is a logits processor.

    transformers would pick a forbidden token, or fail in its draw, which would break a GPU.
    """
    if not (scores.amax(-1).abs() < _MAX_SCORE).all():
        raise BadRequest(
            "The settings forbid every token that could come next, or make a score overflow. "
            f"Ask for less with {', '.join(_SCORE_CHANGERS)}."
        )
    return scores


def _defaults(pipeline: Any) -> Mapping[str, Any]:
    """Collect the settings of generation, from the places where 4, 5 and our own keep them."""
    configs = [getattr(each, "generation_config", None) for each in (pipeline.model, pipeline)]
    sources = [
        getattr(pipeline, "_generation_defaults", {}),
        *(config.to_diff_dict() for config in configs if config is not None),
        getattr(pipeline, "generation_defaults", {}),
        getattr(pipeline, "_generate_kwargs", {}),
        pipeline._forward_params,
    ]
    return {name: value for source in sources for name, value in source.items()}


def as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
