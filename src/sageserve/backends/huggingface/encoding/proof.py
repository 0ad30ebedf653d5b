"""Chooses how a model's inputs share its calls, by proving that each still gets its own output."""

from collections.abc import Iterable
from typing import Any

import torch

from sageserve.backends.failures import is_out_of_memory
from sageserve.backends.huggingface.encoding.encoder import Encoder, Output, PaddedEncoder
from sageserve.logs.loggers import log

PADDING_MATTERS = "padding would change this model's answers"

_BIG_BIRDS = ("big_bird", "bigbird_pegasus")


def proven_encoder(pipeline: Any, output: Output, kinds: Iterable[type[Encoder]]) -> Encoder:
    """Return the first of these kinds that agrees with single calls, or else the plain encoder.

    Some networks have no mask, convolve across inputs, or take no attention function.
    """
    plain = Encoder(pipeline, output)
    if _changes_with_length(pipeline.model.config):
        return plain
    wanted: dict[int, torch.Tensor] = {}
    for kind in kinds:
        try:
            with torch.no_grad():
                rows = _trial_rows(pipeline.tokenizer)
                encoder = kind(pipeline, output)
                outputs = encoder.run_together(rows)
                wanted = wanted or dict(plain.run(rows))
            if _agree(outputs, [wanted[index] for index in range(len(rows))], pipeline.model.dtype):
                return encoder
            log.debug("The model's answers change with %s.", kind.manner)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            log.debug("The model cannot run with %s: %r", kind.manner, error)
    return plain


def padding_objection(pipeline: Any) -> str | None:
    """Say why a pipeline must not pad its inputs, or return None if it may."""
    if pipeline.tokenizer.padding_side != "right":
        return PADDING_MATTERS
    encoder = proven_encoder(pipeline, Output.EVERY_TOKEN, [PaddedEncoder])
    return None if encoder.manner else PADDING_MATTERS


def _changes_with_length(config: Any) -> bool:
    """Whether a long neighbour would change how a model reads, which no short trial shows."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    return config.model_type in _BIG_BIRDS or "longrope" in str(rope)


def _trial_rows(tokenizer: Any) -> list[dict[str, list[int]]]:
    """Tokenise a short text, a long one and a pair. One of them spells the padding token."""
    longer = f"This text is a good deal {tokenizer.pad_token or ''} longer than the first one is."
    texts = [["A short one."], [longer], ["Is it good?", "It is bad."]]
    return [dict(tokenizer(*each, return_attention_mask=True)) for each in texts]


def _agree(outputs: Any, wanted: list[torch.Tensor], dtype: torch.dtype) -> bool:
    if [each.shape for each in outputs] != [each.shape for each in wanted]:
        return False
    got, exact = torch.cat(list(outputs)), torch.cat(wanted)
    rounding = 3e-5 if dtype is torch.float32 else 4 * torch.finfo(dtype).eps
    return bool((got - exact).abs().max() <= rounding * exact.abs().max())
