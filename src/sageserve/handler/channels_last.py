"""Convolutions run much faster on a CPU when channels come last in memory.

The layout changes no value beyond rounding, but code can notice it. So this is only for a
TorchScript model that nothing but our defaults touches, and whose graph we can read.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

log = logging.getLogger(__name__)

_BLIND_TO_LAYOUT = re.compile(r"(prim|aten)::(?!as_strided|stride|is_contiguous|resize|PythonOp)")
# These give a view or a copy, depending on the layout, which an edit in place would show.
_VIEW_OR_COPY = {"aten::reshape", "aten::reshape_as", "aten::flatten", "aten::contiguous"}


class ChannelsLast:
    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._weights = weights
        self._lay_out(torch.channels_last)

    @classmethod
    def apply(cls, model: Any) -> "ChannelsLast | None":
        """Change the model's convolution weights in place, if that is safe."""
        if not isinstance(model, torch.jit.ScriptModule) or not hasattr(model, "forward"):
            return None
        layers = [m for m in model.modules() if getattr(m, "original_name", "") == "Conv2d"]
        weights = [w for layer in layers for w in layer.parameters(recurse=False) if w.ndim == 4]
        if not weights or not all(w.is_cpu and w.dtype is torch.float32 for w in weights):
            return None
        return None if any(map(_sees_layout, _nodes(model.inlined_graph))) else cls(weights)

    def run(self, predict: Callable[[], Any]) -> Any:
        if not self._weights:
            return predict()
        try:
            return pytree.tree_map_only(torch.Tensor, _contiguous, predict())
        except RuntimeError as error:
            if "view size is not compatible" not in str(error):
                raise
        log.info("The model calls view(), so it keeps its own memory layout. reshape() is faster.")
        self._lay_out(torch.contiguous_format)
        self._weights = []
        return predict()

    def _lay_out(self, layout: torch.memory_format) -> None:
        for weight in self._weights:
            weight.data = weight.data.clone(memory_format=layout)


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous() if tensor.layout is torch.strided else tensor


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _sees_layout(node: Any) -> bool:
    kind = node.kind()
    if not _BLIND_TO_LAYOUT.match(kind):
        return True
    if not kind.endswith("_") or kind.endswith("__") or not node.inputsSize():
        return False
    source = node.inputsAt(0).node()
    while source.kind() in ("aten::select", "aten::slice", "aten::view"):
        source = source.inputsAt(0).node()
    return source.kind() in _VIEW_OR_COPY
