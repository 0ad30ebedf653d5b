"""Our attention function, for a row of tokens that holds several inputs with no padding.

transformers lets a model's config name an attention function, and a function that makes the masks.
Ours hand both jobs to a *layout*, which knows where each input lies in the row. No mask of the
whole row is made. The model's own rule for which position may see which, such as a causal order or
a sliding window, is applied within each input.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Protocol

import torch
from torch.nn.functional import scaled_dot_product_attention

NAME = "sageserve_packed"  # A config names our functions by this, in `_attn_implementation`.

# These options of a layer leave its attention as it is, or only repeat what its mask's rule says.
# A model with no token types hands those on too.
_KNOWN_OPTIONS = {
    "cache_position",
    "deterministic",
    "is_causal",
    "position_ids",
    "sliding_window",
    "token_type_ids",
}

# A rule gets the indexes of a batch, a head, the queries and the keys, and says which may attend.
Rule = Callable[[Any, Any, Any, Any], torch.Tensor]


class CannotPack(Exception):
    """The model's attention does more than ours can. The message completes "because ..."."""


class Masks(list[torch.Tensor | None]):
    """A layout's masks. They take the place of a model's own mask on the way to its layers."""


class RowLayout(Protocol):
    """The inputs of one call of the model."""

    def masks(self, rule: Rule, dtype: torch.dtype) -> Masks:
        """Make the masks for the layers that follow this rule."""

    def attend_for_layer(
        self, query: Any, key: Any, value: Any, masks: Masks, scale: float | None
    ) -> torch.Tensor:
        """Take tensors of (1, heads, tokens, width), and give one of (1, tokens, heads, width)."""


_current: ContextVar[RowLayout] = ContextVar("layout")


def register() -> None:
    """Make our functions known to transformers. Versions before 4.53 raise ImportError."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attend)
    AttentionMaskInterface.register(NAME, _make_masks)


@contextlib.contextmanager
def using(layout: RowLayout) -> Iterator[None]:
    """Have this thread's calls of our functions go to a layout."""
    token = _current.set(layout)
    try:
        yield
    finally:
        _current.reset(token)


def current_layout() -> RowLayout:
    return _current.get()


def as_mask(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor | None:
    """Turn a table of which query may see which key into what is added to their scores."""
    return None if allowed.all() else torch.where(allowed, 0.0, -torch.inf).to(dtype)


def attend(query: Any, key: Any, value: Any, mask: Any, scale: float | None) -> torch.Tensor:
    """Attend within one input, with the shapes of `RowLayout.attend_for_layer`."""
    if (sharing := query.shape[1] // key.shape[1]) == 1:
        return scaled_dot_product_attention(query, key, value, mask, scale=scale).transpose(1, 2)
    # The heads that share their keys become one entry of a batch, so that no key is copied.
    query = query[0].unflatten(0, (-1, sharing))
    key, value = (each.transpose(0, 1).expand(-1, sharing, -1, -1) for each in (key, value))
    result = scaled_dot_product_attention(query, key, value, mask, scale=scale)
    return result.permute(2, 0, 1, 3).flatten(1, 2)[None]


def _make_masks(*, mask_function: Rule, dtype: torch.dtype, **options: Any) -> Masks:
    if options.get("use_vmap"):  # Such a rule may look things up by their place in the whole row.
        raise CannotPack("it has masks of its own")
    return _current.get().masks(mask_function, dtype)


def _attend(
    module: Any,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any,
    scaling: float | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if not isinstance(attention_mask, Masks):
        raise CannotPack("it has masks of its own")
    for name in options.keys() - _KNOWN_OPTIONS:
        if torch.is_tensor(options[name]) or options[name]:
            raise CannotPack(f"its attention takes {name}")
    return _current.get().attend_for_layer(query, key, value, attention_mask, scaling), None
