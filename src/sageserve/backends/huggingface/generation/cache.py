"""The keys and values that a sequence keeps between steps, and the memory for them."""

import math
import mmap
from typing import NamedTuple

import psutil
import torch

from sageserve.config.settings import MIB
from sageserve.system import machine

_SHARE = 0.6  # Caches get this much of the spare memory. The rest is for the steps and requests.
_RESERVE = 512 * MIB  # This stays free for a step's own tensors.
_LAST_RESERVE = 32 * MIB  # A sequence that runs alone may leave only this much.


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


class CacheBudget:
    """Holds a worker's caches to its share of the memory, and to what is free at the moment."""

    def __init__(self, device: torch.device, memory: int | None, workers: int) -> None:
        """`memory` is the bytes for one copy of the model, which so many `workers` share."""
        self._device = device
        spare = self.free()
        if device.type == "cpu" and memory is not None:
            spare = min(spare, memory - psutil.Process().memory_info().rss)
        self.limit = max(0, math.floor(_SHARE * spare / workers))

    def free(self) -> int:
        """Return the bytes that could be allocated now."""
        device = self._device
        if device.type != "cuda":
            return min(free for _, free in machine.memory_limits())
        kept_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + kept_by_torch

    def allows(self, size: int, others: int) -> bool:
        """Whether a cache of this size may be made, beside the bytes of other sequences' caches.

        A lone sequence may exceed the share, so that a request that fits in memory always runs.
        """
        if not others:
            return size + _LAST_RESERVE <= self.free()
        return size + others <= self.limit and size + _RESERVE <= self.free()
