"""The layout of one step, whose row holds the new tokens of several sequences."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from sageserve.backends.huggingface import attention
from sageserve.backends.huggingface.attention import Masks, Rule
from sageserve.backends.huggingface.generation.cache import Cache


class Chunk(NamedTuple):
    """The tokens that a step reads of one sequence: its latest, or the next part of its prompt."""

    cache: Cache
    tokens: list[int]
    is_last: bool  # The sequence has no more, so it needs the logits for its next token.


class Step:
    """Writes each chunk's keys and values into its cache, and lets it attend to all of that."""

    def __init__(self, chunks: Sequence[Chunk], on_layer: Callable[[], None]) -> None:
        self._on_layer = on_layer
        self._layer = 0
        self._lengths = [len(chunk.tokens) for chunk in chunks]
        self._spans = [(each.length, each.length + len(tokens)) for each, tokens, _ in chunks]
        self._device = chunks[0].cache.block.device
        # The views are made for all layers at once, which costs much less than one by one.
        blocks = [
            each.cache.block[..., :end, :]
            for each, (_, end) in zip(chunks, self._spans, strict=True)
        ]
        self._keys = [block[:, 0].unbind() for block in blocks]
        self._values = [block[:, 1].unbind() for block in blocks]
        self._new_entries = [
            block[..., start:, :].unbind()
            for block, (start, _) in zip(blocks, self._spans, strict=True)
        ]

    @property
    def positions(self) -> list[int]:
        return [position for span in self._spans for position in range(*span)]

    def masks(self, rule: Rule, dtype: torch.dtype) -> Masks:
        positions = torch.arange(max(end for _, end in self._spans), device=self._device)
        zero = positions.new_zeros(1, 1)
        tables = (
            rule(zero, zero, positions[start:end, None], positions[None, :end])
            for start, end in self._spans
        )
        return Masks(attention.as_mask(allowed, dtype) for allowed in tables)

    def attend_for_layer(
        self, query: Any, key: Any, value: Any, masks: Masks, scale: float | None
    ) -> torch.Tensor:
        self._on_layer()
        layer, self._layer = self._layer, self._layer + 1
        entries = torch.stack((key, value)).split_with_sizes(self._lengths, 3)
        torch._foreach_copy_([each[layer] for each in self._new_entries], entries)

        _, heads, tokens, width = query.shape
        # For a single token, the heads that share their keys can stand in for a row of queries.
        folded = query.transpose(1, 2).reshape(tokens, key.shape[1], -1, width)
        results, start = [], 0
        for number, rows in enumerate(folded.split_with_sizes(self._lengths)):
            inputs = self._keys[number][layer], self._values[number][layer], masks[number]
            end = start + self._lengths[number]
            if end - start == 1:
                results.append(scaled_dot_product_attention(rows, *inputs, scale=scale))
            else:
                result = attention.attend(query[:, :, start:end], *inputs, scale)
                results.append(result.reshape(rows.shape))
            start = end
        joined = torch.cat(results) if len(results) > 1 else results[0]
        return joined.reshape(1, tokens, heads, width)
