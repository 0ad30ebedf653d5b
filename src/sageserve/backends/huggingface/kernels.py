"""The matrix products that torch has for an x86 CPU beside its usual one."""

import os
import platform
from collections.abc import Callable
from typing import Any

import torch

Product = Callable[[torch.Tensor], torch.Tensor]  # It is a linear layer's `forward`.

_USUAL_TOKENS = 256  # oneDNN chooses a layout for calls of about this size. Any size can use it.
_FEW_ROWS = 24  # Up to so many rows, reading the weights takes longer than multiplying by them.
# Each new count of tokens makes four kernels of 300 kB, and by default two caches keep 1024 each.
# The second is torch's own for each thread, and need only last through the layers of one call.
_CACHE_SIZES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "96", "LRU_CACHE_CAPACITY": "8"}


def bound_caches() -> None:
    """Keep a worker from growing with each length of input. This must precede any computing."""
    for name, size in _CACHE_SIZES.items():
        os.environ.setdefault(name, size)


def has_onednn(model: Any) -> bool:
    """Whether a model's type and its processor suit these products."""
    is_plain = (model.device.type, model.dtype) == ("cpu", torch.float32)
    return is_plain and platform.machine() == "x86_64"


def in_onednn_layout(weight: torch.Tensor) -> torch.Tensor:
    """Copy a weight into the order in which oneDNN reads it."""
    copy: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_TOKENS)
    return copy


def product_for(weight: torch.Tensor, bias: torch.Tensor | None, may_copy: bool) -> Product:
    """Return the quickest product with a weight of (outputs, inputs), for any number of rows.

    All of them compute in float32. Most models are saved in 16 bits, and FBGEMM can read such
    weights in that size, which halves the time for a few rows.
    """
    onednn = torch.ops.mkldnn._linear_pointwise.default
    if not (may_copy and weight.is_contiguous() and _fits_in_16_bits(weight)):
        weight = in_onednn_layout(weight.contiguous()) if may_copy else weight
        return lambda rows: onednn(rows, weight, bias, "none", [], "")
    fbgemm = torch.ops.quantized.linear_dynamic_fp16.default
    narrow = torch.ops.quantized.linear_prepack_fp16(weight, bias)

    def product(rows: torch.Tensor) -> Any:
        if rows.shape[-2] <= _FEW_ROWS:
            return fbgemm(rows, narrow)
        return onednn(rows, weight, bias, "none", [], "")

    return product


def _fits_in_16_bits(weight: torch.Tensor) -> bool:
    """Whether float16 changes each output's weights by less than float32's own rounding does."""
    rounding = torch.finfo(torch.float32).eps
    return all(
        ((part.half().float() - part).norm(dim=1) <= rounding * part.norm(dim=1)).all()
        for part in torch.split(weight, 1024)
    )
