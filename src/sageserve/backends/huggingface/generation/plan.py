"""Has transformers' `generate` do its set-up for a prompt, and stops it before its loop.

The set-up merges the settings of a request, a pipeline and a model, and makes logits processors of
them. Since version 4.56 it can hand these to a function of ours, in place of its own loop. So
every setting means here what it means to `generate`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_PLAIN_SEARCHES = ("greedy_search", "sample")
_MAX_PHRASES = 32  # transformers 4 compares each in Python, which would slow every step.
_NEED_GENERATE = ("watermarking_config", "return_dict_in_generate")


class Plan(NamedTuple):
    """What `generate` would do with one prompt."""

    prompt: list[int]
    max_length: int  # The prompt counts towards this length.
    sequences: int  # How many sequences there are to be.
    samples: bool  # Otherwise the search is greedy.
    processors: list[Any]
    criteria: list[Any]  # The stopping criteria, apart from the length and the end tokens.
    end_tokens: frozenset[int]
    padding: int  # `generate` fills up the shorter sequences with this token.
    unsupported_reason: str | None  # What `generate` would do that our sequences cannot.


class _Planned(Exception):
    """Carries a plan out of `generate`, and out of any pipeline that has called it."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan


def can_plan() -> bool:
    """Whether transformers is recent enough to hand its set-up to a function of ours."""
    import transformers

    return tuple(map(int, transformers.__version__.split(".")[:2])) >= (4, 56)


def plan_of(generate: Callable[..., object]) -> Plan:
    """Call something that passes its keywords on to `generate`, and stop before the model runs."""
    try:
        generate(custom_generate=_raise_plan, use_cache=False)
    except _Planned as planned:
        return planned.plan
    raise TypeError("The model's own `generate` does not take custom_generate.")


def one_sequence(model: Any, prompt: list[int]) -> dict[str, Any]:
    """Return the arguments for `generate` to continue a prompt once, whatever its config says."""
    options: dict[str, Any] = {"num_beams": 1, "num_return_sequences": 1, "max_length": None}
    options["pad_token_id"] = 0  # No padding is used, but transformers warns if there is none.
    if prompt:  # Otherwise transformers begins with the model's first token.
        options["input_ids"] = ids = torch.tensor([prompt], device=model.device)
        options["attention_mask"] = torch.ones_like(ids)
    return options


def _raise_plan(
    model: Any,
    input_ids: torch.Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **_: Any,
) -> None:
    from transformers import EosTokenCriteria, MaxLengthCriteria

    config = generation_config
    ends, padding = config._eos_token_tensor, config._pad_token_tensor
    handled = (EosTokenCriteria, MaxLengthCriteria)
    raise _Planned(
        Plan(
            prompt=input_ids[0].tolist(),
            max_length=config.max_length,
            sequences=len(input_ids),
            samples=bool(config.do_sample),
            processors=list(logits_processor),
            criteria=[each for each in stopping_criteria if not isinstance(each, handled)],
            end_tokens=frozenset(() if ends is None else ends.tolist()),
            padding=0 if padding is None else int(padding),
            unsupported_reason=_unsupported_reason(config),
        )
    )


def _unsupported_reason(config: Any) -> str | None:
    if (mode := config.get_generation_mode().value) not in _PLAIN_SEARCHES:
        return str(mode).replace("_", " ")
    if config.guidance_scale not in (None, 1):  # Its processor calls the model.
        return "guidance_scale"
    if len(config.bad_words_ids or ()) + len(config.sequence_bias or ()) > _MAX_PHRASES:
        return f"over {_MAX_PHRASES} bad_words_ids or sequence_bias"
    return next((name for name in _NEED_GENERATE if getattr(config, name)), None)
