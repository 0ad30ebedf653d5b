"""Calls a causal language model on the chunks of one step."""

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from sageserve.backends.huggingface import attention
from sageserve.backends.huggingface.attention import CannotPack, Masks, RowLayout, Rule
from sageserve.backends.huggingface.generation.cache import CacheShape
from sageserve.backends.huggingface.generation.step_layout import Chunk, StepLayout


class Decoder:
    """Runs a twin of the model, which has the same weights and our attention.

    The model itself stays as it is, so `generate` can use it at the same time.
    """

    def __init__(self, model: Any, adapt: Callable[[Any], None]) -> None:
        """`adapt` may change the twin's modules, for speed."""
        attention.register()
        self._device = model.device
        self._twin = _twin_of(model, {})
        self.cache_shape = self._find_cache_shape()
        adapt(self._twin)

    def run(self, chunks: Sequence[Chunk], on_layer: Callable[[], None] = lambda: None) -> Any:
        """Read the chunks into their caches, and return a row of logits for each last one.

        After a failure, every cache is as it was before.
        """
        ends = itertools.accumulate(len(chunk.tokens) for chunk in chunks)
        wanted = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.is_last]
        tokens = [token for chunk in chunks for token in chunk.tokens]
        step = StepLayout(chunks, on_layer)
        logits = self._forward(step, tokens, step.positions, wanted)
        for chunk in chunks:
            chunk.cache.extend(len(chunk.tokens))
        return logits

    def _forward(
        self, layout: RowLayout, ids: list[int], places: list[int], wanted: list[int]
    ) -> Any:
        input_ids, position_ids = torch.tensor([[ids], [places]], device=self._device)
        with attention.using(layout):
            output = self._twin(
                input_ids=input_ids,
                position_ids=position_ids,
                # Without a mask, transformers would take the positions for a packing of its own.
                attention_mask=torch.ones_like(input_ids),
                use_cache=False,
                logits_to_keep=torch.tensor(wanted or [0], device=self._device),
            )
        return output.logits[0, : len(wanted)].float()

    def _find_cache_shape(self) -> CacheShape:
        probe = _ShapeProbe()
        self._forward(probe, [0], [0], [0])
        if not probe.seen:
            raise CannotPack("it has an attention of its own")
        if len(set(probe.seen)) > 1:
            raise CannotPack("its keys and values differ in their shape or their device")
        return CacheShape(len(probe.seen) // 2, *probe.seen[0])


class _ShapeProbe:
    """A layout for one token, which only records what each layer would keep."""

    def __init__(self) -> None:
        self.seen: list[tuple[int, int, torch.dtype, torch.device]] = []

    def masks(self, rule: Rule, dtype: torch.dtype) -> Masks:
        return Masks()

    def attend_for_layer(
        self, query: Any, key: Any, value: Any, masks: Masks, scale: float | None
    ) -> torch.Tensor:
        self.seen += [(x.shape[1], x.shape[3], x.dtype, x.device) for x in (key, value)]
        return attention.attend(query, key, value, None, scale)


def _twin_of(module: Any, configs: dict[int, Any]) -> Any:
    """Copy a tree of modules without its tensors. `configs` gets the copy of each config."""
    twin = copy.copy(module)
    twin._modules = {
        name: None if child is None else _twin_of(child, configs)
        for name, child in module._modules.items()
    }
    if hasattr(config := vars(module).get("config"), "_attn_implementation"):
        twin.config = copy.deepcopy(config, configs)
        twin.config._attn_implementation = attention.NAME
    return twin
