"""Chooses how a model's inputs share its calls, by proving that each still gets its own output."""

from collections.abc import Iterable
from typing import Any

import torch

from sageserve.backends.failures import is_out_of_memory
from sageserve.backends.huggingface.encoding.encoder import Encoder, OutputKind, PaddedEncoder, Row
from sageserve.backends.huggingface.tasks.limits import embedding_rows, rope_settings
from sageserve.logs.loggers import log

PADDING_MATTERS = "padding would change this model's answers"

_BLOCK_SPARSE_MODELS = ("big_bird", "bigbird_pegasus")


def proven_encoder(pipeline: Any, output: OutputKind, kinds: Iterable[type[Encoder]]) -> Encoder:
    """Return the first of these kinds that agrees with single calls, or else the plain encoder.

    Some networks have no mask, convolve across inputs, or take no attention function.
    """
    plain = Encoder(pipeline, output)
    if _changes_with_length(pipeline.model.config):
        return plain
    for kind in kinds:
        try:
            if _agrees_with(plain, encoder := kind(pipeline, output), pipeline):
                return encoder
            log.debug("The model's answers change with %s.", kind.grouping)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            log.debug("The model cannot run with %s: %r", kind.grouping, error)
    return plain


def unpaddable_reason(pipeline: Any) -> str | None:
    """Say why a pipeline must not pad its inputs, or return None if it may."""
    if pipeline.tokenizer.padding_side != "right":
        return PADDING_MATTERS
    encoder = proven_encoder(pipeline, OutputKind.EVERY_TOKEN, [PaddedEncoder])
    return None if encoder.grouping else PADDING_MATTERS


def _changes_with_length(config: Any) -> bool:
    """Whether a long neighbour would change how a model reads, which no short trial shows."""
    return config.model_type in _BLOCK_SPARSE_MODELS or "longrope" in rope_settings(config)


@torch.no_grad()
def _agrees_with(plain: Encoder, encoder: Encoder, pipeline: Any) -> bool:
    """Compare a pair's output alone with its output between a longer text and a shorter one."""
    model = pipeline.model
    rows = _trial_rows(pipeline.tokenizer, model)
    # A logit or two could agree by chance in half precision, so the states below are compared too.
    states: list[torch.Tensor] = []
    with model.base_model.register_forward_hook(lambda *call: states.append(call[-1][0])):
        together = encoder.run_together(rows)
        with encoder.poisoning_skipped_work():
            (alone,) = plain.run_together(rows[1:2])
    rounding = 3e-5 if model.dtype is torch.float32 else 4 * torch.finfo(model.dtype).eps
    if alone.ndim == 1 and not _is_close(states[0][1, 0], states[-1][0, 0], rounding):
        return False
    return _is_close(together[1], alone, rounding)


def _trial_rows(tokenizer: Any, model: Any) -> list[Row]:
    """Tokenise the trial. An id that the model has no embedding for would break a GPU."""
    known = embedding_rows(model) or len(tokenizer)
    # RoBERTa's positions skip a padding token, and ESM scales all tokens by the share of masks.
    has_mask = tokenizer.mask_token_id is not None and tokenizer.mask_token_id < known
    pair = [
        f"Is it {tokenizer.mask_token if has_mask else ''}?",
        f"It {tokenizer.pad_token or ''} is.",
    ]
    if getattr(model.config, "type_vocab_size", 0) == 1:
        pair = [" ".join(pair)]
    texts = [["This one text is a good deal longer than the pair that follows it."], pair, ["A"]]
    rows = [dict(tokenizer(*each, return_attention_mask=True, verbose=False)) for each in texts]
    if max(max(row["input_ids"]) for row in rows) >= known:
        raise IndexError("The tokenizer has tokens that the model lacks.")
    return rows


def _is_close(got: torch.Tensor, wanted: torch.Tensor, rounding: float) -> bool:
    scale = wanted.abs().max().clamp(min=1)  # A logit near 0 is a sum of much larger terms.
    return got.shape == wanted.shape and bool((got - wanted).abs().max() <= rounding * scale)
