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


class StepLayout:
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
            block[:, :, 0, :, start:].permute(0, 3, 1, 2, 4).unbind()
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
        _, heads, tokens, width = query.shape
        queries = query.transpose(1, 2).reshape(tokens, key.shape[1], -1, width)
        entries = torch.cat((key, value)).permute(2, 0, 1, 3)
        return self.attend(queries, entries, masks, scale).reshape(1, tokens, heads, width)

    def attend(self, queries: Any, entries: Any, masks: Masks, scale: float | None) -> torch.Tensor:
        """Do the next layer's attention, and return a result in the shape of the queries.

        That is (tokens, heads of keys, heads that share each, width). The new keys and values are
        the `entries`, of (tokens, 2, heads of keys, width).
        """
        self._on_layer()
        layer, self._layer = self._layer, self._layer + 1
        targets = [each[layer] for each in self._new_entries]
        torch._foreach_copy_(targets, entries.split_with_sizes(self._lengths))
        results = []
        for number, rows in enumerate(queries.split_with_sizes(self._lengths)):
            inputs = self._keys[number][layer], self._values[number][layer], masks[number]
            if self._lengths[number] == 1:  # The heads that share keys act as a row of queries.
                results.append(scaled_dot_product_attention(rows, *inputs, scale=scale))
            else:
                by_head = rows.flatten(1, 2).transpose(0, 1)[None]
                results.append(attention.attend(by_head, *inputs, scale).reshape(rows.shape))
        return torch.cat(results) if len(results) > 1 else results[0]
