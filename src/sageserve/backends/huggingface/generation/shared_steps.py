"""The loop that generates for all of a worker's requests at once.

A step is one call of the model. It reads the latest token of each running sequence, and a chunk of
the prompts that have come, so that a long prompt holds up no stream. Between two steps, sequences
join and leave.

transformers' `generate_batch` would not do. Its constructor differs between versions, and all of
its requests share one random generator, so that no seed could repeat a text.
"""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from sageserve.backends import cuda
from sageserve.backends.huggingface.generation.allocator import CacheAllocator, CacheBudget
from sageserve.backends.huggingface.generation.decoder import Decoder
from sageserve.backends.huggingface.generation.sequence import Sequence
from sageserve.backends.huggingface.generation.step_layout import Chunk
from sageserve.backends.request import Request

_MAX_SEQUENCES = 128  # Each sequence of a step has a row of logits, of up to 1 MB.
_MEMORY_POLL_SECONDS = 0.05


class _PromptTokens(NamedTuple):
    """How many tokens of prompts one step reads."""

    beside_streams: int
    otherwise: int


_ON_CPU, _ON_GPU = _PromptTokens(64, 256), _PromptTokens(512, 2048)


class SharedSteps:
    """Generates on one thread, which runs for as long as there are sequences."""

    def __init__(self, decoder: Decoder, budget: CacheBudget) -> None:
        self._decoder = decoder
        self._caches = CacheAllocator(decoder.cache_shape, budget)
        self._prompt_tokens = _ON_CPU if decoder.cache_shape.device.type == "cpu" else _ON_GPU
        # The thread starts with the first sequence, which is after any fork.
        self._thread = ThreadPoolExecutor(1, "steps")
        self._lock = threading.Lock()  # The lock guards the next two fields.
        self._arrivals: list[Sequence] = []
        self._is_running = False
        self._sequences: list[Sequence] = []  # The oldest is first.
        self._step_number = 0

    def submit(self, sequences: list[Sequence]) -> None:
        with self._lock:
            if not self._is_running:
                self._thread.submit(self._run)
                self._is_running = True
            self._arrivals += sequences

    def _run(self) -> None:
        while True:
            try:
                if not self._update_sequences():
                    return
                with torch.inference_mode():
                    self._take_step()
            except BaseException as error:  # No caller must be left waiting.
                for sequence in self._sequences:
                    sequence.fail(error)

    def _update_sequences(self) -> bool:
        """Drop the sequences that are over and add the new ones. Return whether there are any."""
        with self._lock:
            self._sequences += self._arrivals
            self._arrivals.clear()
            self._fail_abandoned()
            before = _requests_of(self._sequences)
            self._sequences = [each for each in self._sequences if not each.is_over]
            for request in before - _requests_of(self._sequences):
                request.mark_blocked(False)
            self._caches.keep_only(self._sequences)
            self._is_running = bool(self._sequences)
            return self._is_running

    def _fail_abandoned(self) -> None:
        """Let go of callers who have left. This runs at each layer, since a step may be slow."""
        for sequence in self._sequences:
            sequence.fail_if_abandoned()

    def _take_step(self) -> None:
        self._step_number += 1
        chunks = self._choose_chunks(self._caches.make_room(self._fair_share()))
        self._charge_one(list(chunks) or self._sequences[:1])
        if chunks:
            self._advance(chunks)
        else:
            time.sleep(_MEMORY_POLL_SECONDS)

    def _fair_share(self) -> list[Sequence]:
        """Return the sequences for this step. If there are too many, each request gets as many."""
        if len(self._sequences) <= _MAX_SEQUENCES:
            return self._sequences
        ranks, counts = {}, Counter[Request | None]()
        for sequence in self._sequences:
            ranks[sequence] = counts[sequence.request]
            counts[sequence.request] += 1
        chosen = set(sorted(ranks, key=ranks.__getitem__)[:_MAX_SEQUENCES])
        return [sequence for sequence in self._sequences if sequence in chosen]

    def _choose_chunks(self, sequences: list[Sequence]) -> dict[Sequence, Chunk]:
        """Take the latest token of each running sequence, and as much of the prompts as fits."""
        unread = {each: len(each.tokens) - self._caches[each].length for each in sequences}
        counts = {each: 1 for each in sequences if unread[each] == 1}
        left = self._prompt_tokens.beside_streams if counts else self._prompt_tokens.otherwise
        prompts = [each for each in sequences if each not in counts]
        if self._step_number % 2:  # Short prompts pass a long one, which gets every other step.
            prompts.sort(key=unread.__getitem__)
        for sequence in prompts:
            if count := min(unread[sequence], left):
                counts[sequence] = count
                left -= count
        chunks = {}
        for sequence, count in counts.items():
            cache = self._caches[sequence]
            tokens = sequence.tokens[cache.length : cache.length + count]
            chunks[sequence] = Chunk(cache, tokens, is_last=count == unread[sequence])
        return chunks

    def _charge_one(self, served: list[Sequence]) -> None:
        """Count a step towards the timeout of only one request that it serves, each in its turn.

        A request thus uses up its time no faster than it would alone.
        """
        candidates = list(dict.fromkeys(each.request for each in served))
        charged = candidates[self._step_number % len(candidates)]
        for request in _requests_of(self._sequences):
            request.mark_blocked(request is not charged)

    def _advance(self, chunks: dict[Sequence, Chunk]) -> None:
        """Run a step. If it fails, run its sequences singly to find those at fault."""
        logits = None
        try:
            logits = self._decoder.run(list(chunks.values()), self._fail_abandoned)
        except Exception as error:
            if cuda.find_sticky_error(error):
                raise
            if len(chunks) == 1:
                next(iter(chunks)).fail(error)
                return
        if logits is None:  # Inside the `except`, the failed step's memory would still be held.
            for sequence, chunk in chunks.items():
                self._advance({sequence: chunk})
            return
        ready = [sequence for sequence, chunk in chunks.items() if chunk.is_last]
        for sequence, row in zip(ready, logits, strict=True):
            try:
                if not sequence.is_over:
                    sequence.advance(row)
            except BaseException as error:  # A panic in a library in Rust is no `Exception`.
                sequence.fail(error)


def _requests_of(sequences: list[Sequence]) -> set[Request]:
    return {each.request for each in sequences if each.request}
