"""Finds out at the load whether a model can generate in shared steps, by trying it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from sageserve.backends.failures import is_out_of_memory
from sageserve.backends.huggingface import kernels
from sageserve.backends.huggingface.attention import CannotPack
from sageserve.backends.huggingface.generation.cache import Cache
from sageserve.backends.huggingface.generation.decoder import Decoder
from sageserve.backends.huggingface.generation.fused import can_fuse, replace_kernels
from sageserve.backends.huggingface.generation.one_by_one import generate_with
from sageserve.backends.huggingface.generation.step_layout import Chunk
from sageserve.backends.huggingface.tasks.limits import is_library_class, rope_settings
from sageserve.logs.loggers import log

_TEXT = "Anna liked the new bridge in Cologne, and so she walked across it twice on that same day."
_PROMPT_TOKENS, _NEW_TOKENS = 9, 3
_RECURRENT = ("linear_attention", "mamba", "conv")
# With these, a token's encoding depends on the length of its row, which no short trial shows.
_BY_LENGTH = ("dynamic", "longrope", "llama_4_scaling")


def proven_decoder(model: Any, tokenizer: Any, room: float) -> tuple[Decoder, str]:
    """Return the quickest decoder that agrees with `generate`, and what it uses, for the log.

    Raises `CannotPack` if none does. `room` is the bytes that the weights and a copy may take.
    """
    _check_kind(model)
    ids = (tokenizer(_TEXT)["input_ids"] * _PROMPT_TOKENS)[: _PROMPT_TOKENS + _NEW_TOKENS]
    wanted = None
    for name, adapt in _candidates(model, room):
        try:
            with torch.no_grad():
                decoder = Decoder(model, adapt)
                wanted = _logits_of_generate(model, ids) if wanted is None else wanted
                if _is_close(_logits_in_shared_steps(decoder, ids), wanted, model.dtype):
                    return decoder, name
            reason = "its answers would change"
        except CannotPack:
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            reason = f"a trial has failed with {type(error).__name__}: {error!s:.200}"
        log.debug("Shared steps cannot use %s, because %s.", name, reason)
    raise CannotPack(reason)


def _check_kind(model: Any) -> None:
    """Raise `CannotPack` for a kind of model whose faults a short trial would not show."""
    config = model.config.get_text_config(decoder=True)
    if not is_library_class(model):
        raise CannotPack("its class is not one of transformers' own")
    if (model.generation_config.num_beams or 1) > 1:
        raise CannotPack("its config asks for a beam search")
    if "prepare_inputs_for_generation" in vars(model):
        raise CannotPack("its adapter adds virtual tokens")
    layers = str(getattr(config, "layer_types", None))
    if getattr(model, "_is_stateful", False) or any(name in layers for name in _RECURRENT):
        raise CannotPack("it has recurrent layers")
    if getattr(model, "is_quantized", False):  # Some methods scale over all the rows of a call.
        raise CannotPack("it is quantized")
    scales_rope = any(name in rope_settings(config) for name in _BY_LENGTH)
    if scales_rope or getattr(config, "floor_scale", None):
        raise CannotPack("its positions are scaled by the length of a call")


def _candidates(model: Any, room: float) -> Iterator[tuple[str, Callable[[Any], None]]]:
    """Yield the ways to adapt the model's twin, the quickest first, each with its name."""
    if kernels.has_onednn(model):
        may_copy = 2 * sum(4 * each.numel() for each in model.parameters()) <= room
        replace = functools.partial(replace_kernels, may_copy=may_copy)
        if can_fuse(model):
            yield "fused layers", functools.partial(replace, fuses=True)
        yield "oneDNN's products", functools.partial(replace, fuses=False)
    yield "the model's own layers", lambda _: None


def _logits_of_generate(model: Any, ids: list[int]) -> torch.Tensor:
    """Have `generate` continue the prompt with the other ids, and return its logits for each."""
    rows: list[torch.Tensor] = []

    def choose(logits: torch.Tensor) -> tuple[int, bool]:
        rows.append(logits)
        return ids[_PROMPT_TOKENS + len(rows) - 1], len(rows) == _NEW_TOKENS

    generate_with(model, ids[:_PROMPT_TOKENS], _NEW_TOKENS, choose, disable_compile=True)
    return torch.stack(rows)


def _logits_in_shared_steps(decoder: Decoder, ids: list[int]) -> torch.Tensor:
    """Return the decoder's logits, with the prompt in two chunks and between other sequences."""
    cache, before, after = (Cache(decoder.cache_shape, 2 * len(ids)) for _ in range(3))
    rows = []
    for end in (_PROMPT_TOKENS // 2, *range(_PROMPT_TOKENS, len(ids))):
        chunks = [
            Chunk(before, ids[-3:], False),
            Chunk(cache, ids[cache.length : end], end >= _PROMPT_TOKENS),
            Chunk(after, [ids[-end]], False),
        ]
        rows.append(decoder.run(chunks))
    return torch.cat(rows)


def _is_close(got: torch.Tensor, wanted: torch.Tensor, dtype: torch.dtype) -> bool:
    rounding = 1e-4 if dtype is torch.float32 else 8 * torch.finfo(dtype).eps
    error = (got - wanted).abs().max()
    return got.shape == wanted.shape and bool(error <= rounding * wanted.abs().max())
