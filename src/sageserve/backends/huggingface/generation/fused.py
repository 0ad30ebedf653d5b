"""Makes the decoder's copy of a model quicker on a CPU, with other kernels and fewer calls.

A step of few tokens spends less time on its arithmetic than on calling some seventy operations for
each layer. So the layers of Llama and its close relatives are run in about twenty.
"""

import math
from collections import OrderedDict
from typing import Any

import torch
from torch.nn.functional import silu

from sageserve.backends.huggingface import attention
from sageserve.backends.huggingface.attention import Masks
from sageserve.backends.huggingface.generation.step_layout import StepLayout
from sageserve.backends.huggingface.kernels import fastest_linear

_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
# Each of these is one product, whose outputs lie side by side.
_PRODUCTS = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)


def can_fuse(model: Any) -> bool:
    """Whether we know a model's layers, and no adapter has changed them."""
    if model.config.model_type not in _MODEL_TYPES or model.config.hidden_act != "silu":
        return False
    names = [name for group in _PRODUCTS for name in group]
    linears = (layer.get_submodule(name) for layer in model.model.layers for name in names)
    return all(type(each) is torch.nn.Linear for each in linears)


def replace_kernels(twin: Any, may_copy: bool, fuses: bool) -> None:
    """Give each linear layer our kernel. With `fuses`, first replace the decoder layers whole.

    With `may_copy`, a kernel may keep a copy of its weight in a quicker layout.
    """
    from transformers.pytorch_utils import Conv1D

    rotation = _Rotation(twin.config)
    if fuses:
        for layer in twin.model.layers:
            layer.forward = _DecoderLayer(layer, twin.config, rotation, may_copy).run
            # A fused layer calls neither its modules nor the lock's hook.
            layer._modules, layer._forward_pre_hooks = {}, OrderedDict()
    for module in twin.modules():
        if type(module) is torch.nn.Linear or (type(module) is Conv1D and may_copy):
            # GPT-2's linear layers are transposed.
            weight = module.weight.T if type(module) is Conv1D else module.weight
            module.forward = fastest_linear([weight], module.bias, may_copy)


class _Norm:
    """An RMS norm over the last axis in four operations, with the width folded into constants."""

    def __init__(self, weight: torch.Tensor, epsilon: float) -> None:
        width = weight.shape[-1]
        self._weight = weight * math.sqrt(width)
        self._floor = torch.tensor(math.sqrt(epsilon * width))

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        lengths = torch.linalg.vector_norm(states, 2, -1, True).hypot_(self._floor)
        return torch.div(states, lengths).mul_(self._weight)


class _Rotation:
    """Applies the rotary positions to a row of queries, keys and values, in place."""

    def __init__(self, config: Any) -> None:
        self._config = config
        self._source: Any = None  # All layers of a step get the same cosines and sines.
        self._factors: tuple[torch.Tensor, ...] = ()

    def __call__(self, row: torch.Tensor, angles: tuple[torch.Tensor, torch.Tensor]) -> None:
        if angles is not self._source:
            self._source, self._factors = angles, self._spread(*angles)
        cosines, sines = self._factors
        halves = row.view(cosines.shape)
        swapped = halves.flip(2)
        halves.mul_(cosines).addcmul_(swapped, sines)

    def _spread(self, cosines: Any, sines: Any) -> tuple[torch.Tensor, ...]:
        """Make factors of (tokens, heads, 2, width / 2), which leave the values as they are."""
        kv_heads = self._config.num_key_value_heads
        heads = self._config.num_attention_heads + 2 * kv_heads
        cosines, sines = (
            each[0, :, None].unflatten(2, (2, -1)).repeat(1, heads, 1, 1)
            for each in (cosines, sines)
        )
        sines[:, :, 0].neg_()
        cosines[:, -kv_heads:], sines[:, -kv_heads:] = 1, 0
        return cosines, sines


class _DecoderLayer:
    """Attention and a gated feed-forward network, each after a norm and with a residual."""

    def __init__(self, module: Any, config: Any, rotation: _Rotation, may_copy: bool) -> None:
        self._rotate = rotation
        self._products = []
        for names in _PRODUCTS:
            linears = list(map(module.get_submodule, names))
            bias = None if linears[0].bias is None else torch.cat([each.bias for each in linears])
            self._products.append(fastest_linear([each.weight for each in linears], bias, may_copy))
        norms = module.input_layernorm, module.post_attention_layernorm
        self._norms = [_Norm(each.weight, config.rms_norm_eps) for each in norms]

        self_attn = module.self_attn
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        self._scale = self_attn.scaling
        self._widths = [heads * self_attn.head_dim, 2 * kv_heads * self_attn.head_dim]
        self._query_shape = -1, kv_heads, heads // kv_heads, self_attn.head_dim
        self._entry_shape = -1, 2, kv_heads, self_attn.head_dim
        self._head_norm = None
        if hasattr(self_attn, "q_norm"):  # Qwen 3 normalises each head of its queries and keys.
            weights = [self_attn.q_norm.weight] * heads + [self_attn.k_norm.weight] * kv_heads
            self._head_norm = _Norm(torch.stack(weights), config.rms_norm_eps)

    def run(
        self, states: torch.Tensor, attention_mask: Masks, position_embeddings: Any, **_: Any
    ) -> torch.Tensor:
        """Stand in for the module's `forward`."""
        step = attention.current_layout()
        assert isinstance(step, StepLayout)
        projection, output, gate_up, down = self._products
        row = projection(self._norms[0](states))
        if self._head_norm:
            kv_heads, width = self._entry_shape[2:]
            heads = torch.unflatten(row, 2, (-1, width))[:, :, :-kv_heads]
            heads.copy_(self._head_norm(heads))
        self._rotate(row, position_embeddings)
        queries, entries = row.split_with_sizes(self._widths, 2)
        queries, entries = queries.view(self._query_shape), entries.view(self._entry_shape)
        attended = step.attend(queries, entries, attention_mask, self._scale)
        states = output(attended.reshape(1, -1, self._widths[0])).add_(states)
        gates, values = gate_up(self._norms[1](states)).chunk(2, 2)
        return down(silu(gates).mul_(values)).add_(states)
