"""The parameters of transformers' `generate`, with their bounds, for every task that generates."""

from collections.abc import Mapping
from typing import Any

import torch

from sageserve.backends.huggingface.tasks import parameters as kinds
from sageserve.backends.huggingface.tasks.interface import Parameters
from sageserve.backends.huggingface.tasks.limits import output_positions
from sageserve.backends.huggingface.tasks.parameters import FLAG, PROBABILITY, Kind, number, whole
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest

_GREEDY_BELOW = 1e-5  # Dividing the logits by a lower temperature could overflow.
_MAX_NGRAM = 64
_MAX_PHRASES, _MAX_PHRASE_TOKENS = 1000, 64  # Each step compares every one of them.
_STOP = kinds.text(64, shortest=1)
_STOPS = kinds.either(_STOP, kinds.list_of(_STOP, 16))
# These parameters choose searches that transformers has moved out to code on the Hub.
_MOVED_SEARCHES = (
    "penalty_alpha",
    "dola_layers",
    "num_beam_groups",
    "diversity_penalty",
    "force_words_ids",
    "low_memory",
)
_MOVED = "that search needs code from the Hub. For it, pin transformers<4.56 and write a predict_fn"


class Decoding:
    """Holds the length and the number of generated sequences to their limits."""

    def __init__(self, pipeline: Any, settings: Settings) -> None:
        self._pipeline = pipeline
        self._settings = settings
        self.positions = output_positions(pipeline.model)
        self.defaults = _defaults(pipeline)

    def declare_parameters(self) -> dict[str, Kind]:
        """Declare every parameter of `generate`. Those that have no bound here are refused."""
        from transformers import GenerationConfig

        config = self._pipeline.model.config.get_text_config(decoder=True)
        token = whole(0, getattr(config, "vocab_size", 2**31) - 1)
        tokens = kinds.list_of(token, 10_000)
        phrase = kinds.list_of(token, _MAX_PHRASE_TOKENS, 1)
        others = [name for name in vars(GenerationConfig()) if not name.startswith("_")]
        declared = dict.fromkeys(others, kinds.refused("only the model's own config may set it"))
        declared |= dict.fromkeys(_MOVED_SEARCHES, kinds.refused(_MOVED))
        declared["num_beam_groups"] = kinds.refused(_MOVED, neutral=1)
        return declared | {
            "max_new_tokens": whole(1, 2**63),
            "max_length": whole(1, 2**63),
            "min_new_tokens": whole(0),
            "min_length": whole(0),
            "max_time": number(0, 1e9),
            "num_beams": whole(1, 2**63),
            "num_return_sequences": whole(1, 2**63),
            "early_stopping": kinds.either(FLAG, kinds.word("never")),
            "do_sample": FLAG,
            "temperature": number(0, 1000),
            "top_k": whole(0)._replace(takes_null=True),
            "top_p": PROBABILITY,
            "min_p": PROBABILITY,
            "typical_p": number(1e-9, 1),
            "epsilon_cutoff": PROBABILITY,
            "eta_cutoff": PROBABILITY,
            "repetition_penalty": number(0.001, 1000),
            "encoder_repetition_penalty": number(0.001, 1000),
            "length_penalty": number(-8, 8),
            "exponential_decay_length_penalty": kinds.pair(whole(0), number(0, 2)),
            "no_repeat_ngram_size": whole(0, _MAX_NGRAM),
            "encoder_no_repeat_ngram_size": whole(0, _MAX_NGRAM),
            "prompt_lookup_num_tokens": whole(1, _MAX_NGRAM),
            "renormalize_logits": FLAG,
            "remove_invalid_values": FLAG,
            "use_cache": kinds.unused(FLAG),
            "return_legacy_cache": kinds.unused(FLAG),
            "stop_strings": _STOPS,
            "stop_sequence": _STOPS,
            "bad_words_ids": kinds.list_of(phrase, _MAX_PHRASES, 1),
            "sequence_bias": kinds.list_of(kinds.pair(phrase, number(-1e9, 1e9)), _MAX_PHRASES, 1),
            "suppress_tokens": tokens,
            "begin_suppress_tokens": tokens,
            "eos_token_id": kinds.either(token, phrase),
            "forced_eos_token_id": kinds.either(token, phrase),
            "bos_token_id": token,
            "forced_bos_token_id": token,
            "pad_token_id": token,
            "decoder_start_token_id": token,
        }

    def read(self, parameters: Parameters) -> Parameters:
        """Check what does not depend on an input, and return the arguments of `generate`."""
        parameters = dict(parameters)
        beams, returned = self._given(parameters, "num_beams", "num_return_sequences")
        asks_for_more = parameters.keys() & {"num_beams", "num_return_sequences"}
        if asks_for_more and beams * returned > (limit := self._settings.max_sequences):
            raise BadRequest(
                f"num_beams times num_return_sequences is {beams} x {returned}, but the limit is "
                f"{limit}. Ask for fewer, or raise SAGESERVE_MAX_SEQUENCES."
            )
        temperature = parameters.get("temperature")
        if isinstance(temperature, float) and temperature < _GREEDY_BELOW:
            del parameters["temperature"]
            parameters["do_sample"] = False
        stops = [_as_list(parameters.pop(name, [])) for name in ("stop_strings", "stop_sequence")]
        if any(stops):
            from transformers import StoppingCriteriaList

            criterion = _StopTexts(self._pipeline.tokenizer, stops[0] + stops[1])
            parameters["stopping_criteria"] = StoppingCriteriaList([criterion])
        return parameters

    def room(self, prompt_tokens: int) -> int:
        """Return how many tokens may be generated after a prompt."""
        return int(min(self._settings.max_new_tokens, self.positions - prompt_tokens))

    def with_length(self, parameters: Parameters, prompt_tokens: int) -> Parameters:
        """Refuse a length that there is no room for, and return it as `max_new_tokens`.

        transformers 4.57 would let its own default of that overrule a request's `max_length`.
        """
        parameters = dict(parameters)
        name = "max_new_tokens" if "max_new_tokens" in parameters else "max_length"
        if name not in parameters:
            return parameters
        asked, room = parameters[name], self.room(prompt_tokens)
        new_tokens = asked - prompt_tokens if name == "max_length" else asked
        if new_tokens < 1:
            raise BadRequest(
                f"max_length is {asked}, but it counts the {prompt_tokens} tokens that come before "
                "the new ones. Raise it, or give max_new_tokens."
            )
        if new_tokens > room:
            if room == self._settings.max_new_tokens:
                limit = f"the limit is {room}. Ask for fewer, or raise SAGESERVE_MAX_NEW_TOKENS"
            else:
                limit = (
                    f"the model's {self.positions} positions leave {room} after the first "
                    f"{prompt_tokens} (SAGESERVE_MAX_NEW_TOKENS). Ask for fewer"
                )
            raise BadRequest(f"{name} asks for {new_tokens} new tokens, but {limit}.")
        parameters.pop("max_length", None)
        return parameters | {"max_new_tokens": new_tokens}

    def _given(self, parameters: Parameters, *names: str) -> list[int]:
        return [parameters.get(name) or self.defaults.get(name) or 1 for name in names]


class _StopTexts:
    """A stopping criterion that ends a sequence once its last token completes one of some texts.

    transformers' own first matches each text with the whole vocabulary, which can take seconds.
    """

    def __init__(self, tokenizer: Any, stops: list[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = stops
        self._span = max(len(stop.encode()) for stop in stops) + 2  # A token has at least one byte.

    def __call__(self, tokens: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        ends = tokens[:, -self._span :].tolist()
        return torch.tensor(list(map(self._has_stopped, ends)), device=tokens.device)

    def _has_stopped(self, ids: list[int]) -> bool:
        before, text = (
            self._tokenizer.decode(each, clean_up_tokenization_spaces=False)
            for each in (ids[:-1], ids)
        )
        known = len(before.rstrip("\N{REPLACEMENT CHARACTER}"))  # A character may be incomplete.
        return any(stop in text[max(known - len(stop) + 1, 0) :] for stop in self._stops)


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


def _as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value
