"""The layout of an encoder's inputs in one row, in which each sees only itself."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from sageserve.backends.huggingface import attention
from sageserve.backends.huggingface.attention import CannotPack, Masks, Rule


class _FirstTokensAttended(Exception):
    """Ends a layer's pass once the first token of each input has attended to the others."""

    def __init__(self, result: torch.Tensor) -> None:
        self.result = result


class _Span(NamedTuple):
    """Neighbouring inputs that share one call of the attention kernel."""

    tokens: slice
    firsts: list[int]  # Where each input begins, counted from the start of the span.


class PackLayout:
    """The places of the inputs in one row, and the attention within them."""

    def __init__(self, lengths: list[int], span_tokens: int, device: torch.device) -> None:
        """Short inputs share a span of up to `span_tokens`, since each kernel call has a cost."""
        self.starts = [0, *itertools.accumulate(lengths)][:-1]
        self._spans: list[_Span] = []
        for start, length in zip(self.starts, lengths, strict=True):
            if self._spans and start + length - self._spans[-1].tokens.start <= span_tokens:
                tokens, firsts = self._spans.pop()
                span = _Span(slice(tokens.start, start + length), [*firsts, start - tokens.start])
            else:
                span = _Span(slice(start, start + length), [0])
            self._spans.append(span)
        self.positions = torch.tensor([at for each in lengths for at in range(each)], device=device)
        self._owners = (self.positions == 0).cumsum(0)
        self._attends_first_tokens = False
        self._attended: torch.Tensor | None = None
        self.has_attended = False

    @contextlib.contextmanager
    def in_use(self, config: Any) -> Iterator[None]:
        """Have the model with this config attend within this pack's inputs."""
        usual, config._attn_implementation = config._attn_implementation, attention.NAME
        try:
            with attention.using(self):
                yield
        finally:
            config._attn_implementation = usual

    def masks(self, rule: Rule, dtype: torch.dtype) -> Masks:
        masks = Masks()
        zero = self.positions.new_zeros(1, 1)
        for span in self._spans:
            positions, owners = self.positions[span.tokens], self._owners[span.tokens]
            allowed = rule(zero, zero, positions[:, None], positions[None])
            if len(span.firsts) > 1:
                allowed = allowed & (owners[:, None] == owners[None])
            masks.append(attention.as_mask(allowed, dtype))
        return masks

    def attend(
        self,
        query: Any,
        key: Any,
        value: Any,
        masks: Masks,
        scale: float | None = None,
        first_tokens_only: bool = False,
    ) -> torch.Tensor:
        """Take tensors of (1, heads, tokens, width), and give one of (1, tokens, heads, width)."""
        self.has_attended = True
        parts = []
        for (tokens, firsts), mask in zip(self._spans, masks, strict=True):
            queries = query[:, :, tokens]
            if first_tokens_only:
                queries, mask = queries[:, :, firsts], None if mask is None else mask[firsts]
            keys, values = key[:, :, tokens], value[:, :, tokens]
            parts.append(attention.attend(queries, keys, values, mask, scale))
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0].contiguous()

    def attend_for_layer(
        self, query: Any, key: Any, value: Any, masks: Masks, scale: float | None
    ) -> torch.Tensor:
        """Attend for a model's own layer, which `keep_first_tokens` may be running twice."""
        if self._attended is not None:
            return self._attended
        result = self.attend(query, key, value, masks, scale, self._attends_first_tokens)
        if self._attends_first_tokens:
            raise _FirstTokensAttended(result)
        return result

    def keep_first_tokens(self, run_layer: Callable[[], object], states: Any) -> torch.Tensor:
        """Prepare the last layer to run on the first token of each input, and return those tokens.

        The layer first runs on all tokens, but only as far as its attention, which needs their keys
        and values. Three quarters of its arithmetic come after that. Its real pass then gets a
        batch with one token for each input, and the attention's result is ready.
        """
        self._attends_first_tokens = True
        try:
            run_layer()
        except _FirstTokensAttended as stop:
            self._attended = stop.result.transpose(0, 1)
            return torch.as_tensor(states[0, self.starts, None])
        raise CannotPack("its last layer has no attention")
