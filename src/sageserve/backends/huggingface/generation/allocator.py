"""Shares out the memory for caches among the sequences of a worker."""

import math
import time
from collections.abc import Iterable

import torch

from sageserve.backends.failures import is_out_of_memory
from sageserve.backends.huggingface.generation.cache import Cache, CacheShape
from sageserve.backends.huggingface.generation.sequence import Sequence
from sageserve.config.settings import MIB
from sageserve.errors import OutOfResources
from sageserve.system import machine

_SHARE = 0.6  # Caches get this much of the spare memory. The rest is for the steps and requests.
_RESERVE = 512 * MIB  # This stays free for a step's own tensors.
_LONE_RESERVE = 64 * MIB  # A sequence that runs alone may leave only this much.
_SERVER_BYTES = 200 * MIB  # The server's other processes take about so much.
_MIN_LONE_ROOM = 128 * MIB  # A worker's size includes shared libraries, so it overstates its use.
_SPARE_TOKENS = 128  # A cache grows by at least so many, since growing copies it.
_MEMORY_WAIT_SECONDS = 10  # A sequence waits this long for memory that this worker does not hold.


class CacheBudget:
    """Holds a worker's caches to its share of the memory, and to what is free at the moment."""

    def __init__(self, device: torch.device, memory: int | None, workers: int) -> None:
        """`memory` is the bytes for one copy of the model, which so many `workers` share."""
        self._device = device
        self._spare: float = math.inf
        if device.type == "cpu" and memory is not None:
            import psutil

            self._spare = memory - psutil.Process().memory_info().rss - _SERVER_BYTES
        self.limit = max(0, math.floor(_SHARE * min(self._spare, self._free()) / workers))

    def _free(self) -> int:
        """Return the bytes that could be allocated now."""
        device = self._device
        if device.type != "cuda":
            return min(free for _, free in machine.memory_limits())
        kept_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + kept_by_torch

    def room(self, others: int) -> float:
        """Return the largest cache that may be made, beside the bytes of other sequences' caches.

        A lone sequence may exceed the share, so that a request that fits in memory always runs.
        """
        if not others:
            return min(max(self._spare, _MIN_LONE_ROOM), self._free() - _LONE_RESERVE)
        return min(self.limit - others, self._free() - _RESERVE)


class CacheAllocator:
    """Gives caches to sequences in the order of their age, and lets them grow.

    No memory is set aside for tokens that may never come. If an older sequence needs more, the
    youngest loses its cache. That one keeps its tokens, and later reads them again like a prompt.
    """

    def __init__(self, shape: CacheShape, budget: CacheBudget) -> None:
        self._shape = shape
        self._budget = budget
        self._caches: dict[Sequence, Cache] = {}
        self._starved_since: dict[Sequence, float] = {}

    def __getitem__(self, sequence: Sequence) -> Cache:
        return self._caches[sequence]

    def keep_only(self, sequences: Iterable[Sequence]) -> None:
        """Free the caches of all other sequences. These are given with the oldest first."""
        kept = {each: self._caches.pop(each) for each in sequences if each in self._caches}
        for cache in self._caches.values():
            cache.free()
        self._caches = kept
        self._starved_since = {k: v for k, v in self._starved_since.items() if not k.is_over}

    def make_room(self, sequences: list[Sequence]) -> list[Sequence]:
        """Return those of the sequences, oldest first, whose caches have room for their tokens."""
        is_short = False
        for place, sequence in enumerate(sequences):
            if self._has_room(sequence) or (is_short and sequence not in self._caches):
                continue  # A new sequence must not take what an older one is waiting for.
            may_evict = place == 0 or sequence in self._caches
            while not self._grow(sequence):
                is_short = True
                if not (may_evict and self._evict_youngest(spared=sequences[: place + 1])):
                    break
        if self._has_room(oldest := sequences[0]):
            self._starved_since.pop(oldest, None)
        else:
            self._fail_if_starved(oldest)
        return list(filter(self._has_room, sequences))

    def _has_room(self, sequence: Sequence) -> bool:
        return sequence in self._caches and len(sequence.tokens) <= self._caches[sequence].capacity

    def _grow(self, sequence: Sequence) -> bool:
        """Make a sequence's cache, or a larger one, and return whether there was memory for it."""
        capacity = _next_capacity(sequence)
        others = sum(cache.size for owner, cache in self._caches.items() if owner is not sequence)
        if self._shape.size(capacity) > self._budget.room(others):
            return False
        try:
            self._caches[sequence] = Cache(self._shape, capacity, self._caches.get(sequence))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _evict_youngest(self, spared: list[Sequence]) -> bool:
        """Free a cache, and return whether there was one that is not spared."""
        for sequence in reversed(self._caches):
            if sequence not in spared:
                self._caches.pop(sequence).free()
                return True
        return False

    def _fail_if_starved(self, sequence: Sequence) -> None:
        """Fail the oldest sequence if memory has not come, although all others have given way."""
        self._caches.pop(sequence, None)  # Without the old cache, the new one may fit.
        now = time.monotonic()
        if now - self._starved_since.setdefault(sequence, now) > _MEMORY_WAIT_SECONDS:
            size, room = self._shape.size(_next_capacity(sequence)), max(self._budget.room(0), 0)
            sequence.fail(
                OutOfResources(
                    f"A sequence of {len(sequence.tokens)} tokens needs {size // MIB} MiB for its "
                    f"cache, and there is memory for {room // MIB:.0f} MiB. "
                    "Send fewer tokens, or use more memory or fewer workers."
                )
            )


def _next_capacity(sequence: Sequence) -> int:
    """Return the tokens that a sequence's next cache holds. Longer replies grow by more."""
    length = len(sequence.tokens)
    generated = length - len(sequence.plan.prompt)
    return min(length + max(_SPARE_TOKENS, generated // 4), sequence.plan.max_length)
