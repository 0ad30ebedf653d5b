"""The keys and values that a sequence keeps between steps."""

import mmap
from typing import NamedTuple

import torch


class CacheShape(NamedTuple):
    """What a model keeps for each token."""

    layers: int
    heads: int
    width: int
    dtype: torch.dtype
    device: torch.device

    def size(self, tokens: int) -> int:
        """Return the bytes for so many tokens."""
        return 2 * self.layers * self.heads * self.width * self.dtype.itemsize * tokens


class Cache:
    """One sequence's keys and values, in one block with room for more."""

    def __init__(self, shape: CacheShape, capacity: int, smaller: "Cache | None" = None) -> None:
        """Make room for so many tokens, and take over those of a smaller cache."""
        self.capacity = capacity
        self.size = shape.size(capacity)
        self.length: int = smaller.length if smaller else 0  # The tokens that the model has read.
        sizes = (shape.layers, 2, 1, shape.heads, capacity, shape.width)
        if shape.device.type == "cpu":
            # A mapping counts as used at once, and is free at once, which malloc's memory is not.
            memory = mmap.mmap(-1, self.size, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
            self.block = torch.frombuffer(memory, dtype=shape.dtype).view(sizes)
        else:
            self.block = torch.empty(sizes, dtype=shape.dtype, device=shape.device)
        if smaller:
            self.block[..., : self.length, :] = smaller.block[..., : self.length, :]

    def extend(self, tokens: int) -> None:
        """Count the tokens whose keys and values a step has written."""
        self.length += tokens

    def free(self) -> None:
        """Give up the memory now. The traceback of a request's failure may hold this object."""
        del self.block
