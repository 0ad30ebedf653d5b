"""Runs the layers of BERT and its close relatives on a CPU, in few kernels.

With no padding left, a call's time goes to rearranging the weights for each product, to passes over
the activations, and to the Python between a hundred modules. So the weights are copied once into
oneDNN's own layout, and its products also apply the bias and the residual.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import gelu, layer_norm

from sageserve.backends.huggingface.attention import CannotPack, Masks
from sageserve.backends.huggingface.encoding.encoder import OutputKind
from sageserve.backends.huggingface.encoding.pack_layout import PackLayout
from sageserve.backends.huggingface.encoding.packed import PackedEncoder, layers_of
from sageserve.backends.huggingface.kernels import has_onednn, in_onednn_layout

# The names of a layer's projections (query, key, value, output, up and down) and of its two norms.
_BERT = (
    "attention.self.query attention.self.key attention.self.value attention.output.dense "
    "intermediate.dense output.dense attention.output.LayerNorm output.LayerNorm"
)
_DISTILBERT = (
    "attention.q_lin attention.k_lin attention.v_lin attention.out_lin "
    "ffn.lin1 ffn.lin2 sa_layer_norm output_layer_norm"
)
_PARTS = {
    **dict.fromkeys(("bert", "camembert", "electra", "roberta", "xlm-roberta"), _BERT),
    "distilbert": _DISTILBERT,
}


def is_known(config: Any) -> bool:
    """Whether we know the layers of a model with this config."""
    activation = getattr(config, "hidden_act", None) or getattr(config, "activation", None)
    return config.model_type in _PARTS and activation == "gelu"


def can_fuse(model: Any, room: float) -> bool:
    """Whether we know a model's layers, and `room` bytes hold it beside a copy of their weights."""
    if not (is_known(model.config) and has_onednn(model)):
        return False
    parts = (model, layers_of(model))
    return sum(4 * each.numel() for part in parts for each in part.parameters()) <= room


class FusedEncoder(PackedEncoder):
    """Packs its rows, and has the model run our layers in place of its own."""

    grouping = "inputs packed with no padding, in fused layers"

    def __init__(self, pipeline: Any, output: OutputKind) -> None:
        super().__init__(pipeline, output)
        self._layers = {
            layer: _EncoderLayer(layer, self._model.config) for layer in layers_of(self._model)
        }

    @contextlib.contextmanager
    def _adapting_layers(self, pack: PackLayout) -> Iterator[None]:
        for module, layer in self._layers.items():
            module.forward = functools.partial(layer.run, pack, module is self._last_layer)
        try:
            yield
        finally:
            for module in self._layers:
                del module.forward


class _EncoderLayer:
    """Attention and a feed-forward network, each followed by its residual and a norm."""

    def __init__(self, module: torch.nn.Module, config: Any) -> None:
        parts: list[Any] = list(map(module.get_submodule, _PARTS[config.model_type].split()))
        *self._linears, first_norm, second_norm = parts
        if any(type(each) is not torch.nn.Linear for each in self._linears):
            raise CannotPack("it has an adapter's layers")
        self._heads = config.num_attention_heads
        self._norms = [
            (each.normalized_shape, each.weight, each.bias, each.eps)
            for each in (first_norm, second_norm)
        ]

    @functools.cached_property
    def _weights(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The weights and biases of four products. The first makes the queries, keys and values.

        The load's proof makes this copy, so workers that are forked after the load share it.
        """
        groups = [self._linears[:3], *([each] for each in self._linears[3:])]
        return [
            (
                in_onednn_layout(torch.cat([each.weight for each in group])),
                torch.cat([each.bias for each in group]),
            )
            for group in groups
        ]

    def run(
        self,
        pack: PackLayout,
        keeps_first_tokens: bool,
        states: Any,
        masks: Any,
        *_: Any,
        **__: Any,
    ) -> torch.Tensor:
        """Stand in for the module's `forward`. With `keeps_first_tokens`, give only those."""
        if not isinstance(masks, Masks):
            raise CannotPack("it has masks of its own")
        linear, tokens = torch.ops.mkldnn._linear_pointwise, states[0]
        projection, output, up, down = self._weights
        projected = linear(tokens, *projection, "none", [], "")
        by_head = projected.view(1, len(tokens), 3, self._heads, -1)
        query, key, value = by_head.permute(2, 0, 3, 1, 4)
        attended = pack.attend(query, key, value, masks, first_tokens_only=keeps_first_tokens)
        if keeps_first_tokens:
            tokens = tokens[pack.starts]
        tokens = linear.binary(attended.view_as(tokens), tokens, *output, "add")
        tokens = layer_norm(tokens, *self._norms[0])
        hidden = gelu(linear(tokens, *up, "none", [], ""))  # A fused GELU is slower.
        tokens = linear.binary(hidden, tokens, *down, "add")
        tokens = layer_norm(tokens, *self._norms[1])
        return tokens[:, None] if keeps_first_tokens else tokens[None]
