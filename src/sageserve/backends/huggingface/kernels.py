"""Linear layers through oneDNN and FBGEMM, which beat torch's usual kernel on an x86 CPU."""

import os
import platform
from collections.abc import Callable
from typing import Any

import torch

LinearFunction = Callable[[torch.Tensor], torch.Tensor]  # This replaces a linear layer's `forward`.

_USUAL_TOKENS = 256  # oneDNN chooses a layout for calls of about this size. Any size can use it.
# Above so many rows, oneDNN's quicker arithmetic outweighs its reading twice the bytes.
_MAX_FBGEMM_ROWS = 80
# Each new count of tokens makes four kernels of 300 kB, and by default two caches keep 1024 each.
# The second is torch's own for each thread, and need only last through the layers of one call.
_CACHE_SIZES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96", "LRU_CACHE_CAPACITY": "8"}


def bound_caches() -> None:
    """Keep a worker from growing with each length of input. This must precede any computing."""
    for name, size in _CACHE_SIZES.items():
        os.environ.setdefault(name, size)


def has_onednn(model: Any) -> bool:
    """Whether a model's type and its processor suit these kernels."""
    is_plain = (model.device.type, model.dtype) == ("cpu", torch.float32)
    return is_plain and platform.machine() == "x86_64"


def in_onednn_layout(weight: torch.Tensor) -> torch.Tensor:
    """Copy a weight into the order in which oneDNN reads it."""
    copy: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_TOKENS)
    return copy


def fastest_linear(
    weights: list[torch.Tensor], bias: torch.Tensor | None, may_copy: bool
) -> LinearFunction:
    """Return the quickest linear layer for weights of (outputs, inputs), stacked as one.

    Every choice computes in float32. Most models are saved in 16 bits, and FBGEMM can read such
    weights in that size, which halves the time for a few rows.
    """
    if not may_copy:
        return _with_onednn(weights, bias)
    joined = torch.cat(weights).contiguous()
    if not (weights[0].is_contiguous() and _fits_in_16_bits(joined)):
        return _with_onednn([in_onednn_layout(joined)], bias)
    for_many = _with_onednn(weights, bias)
    fbgemm = torch.ops.quantized.linear_dynamic_fp16.default
    narrow = torch.ops.quantized.linear_prepack_fp16(joined, bias)

    def product(rows: torch.Tensor) -> Any:
        return fbgemm(rows, narrow) if rows.shape[-2] <= _MAX_FBGEMM_ROWS else for_many(rows)

    return product


def _with_onednn(weights: list[torch.Tensor], bias: torch.Tensor | None) -> LinearFunction:
    onednn = torch.ops.mkldnn._linear_pointwise.default
    if len(weights) == 1:
        return lambda rows: onednn(rows, weights[0], bias, "none", [], "")

    def product(rows: torch.Tensor) -> torch.Tensor:
        outputs = torch.cat([onednn(rows, each, None, "none", [], "") for each in weights], -1)
        return outputs if bias is None else outputs.add_(bias)

    return product


def _fits_in_16_bits(weight: torch.Tensor) -> bool:
    """Whether float16 changes each output's weights by less than float32's own rounding does."""
    rounding = torch.finfo(torch.float32).eps
    return all(
        ((part.half().float() - part).norm(dim=1) <= rounding * part.norm(dim=1)).all()
        for part in torch.split(weight, 1024)
    )
