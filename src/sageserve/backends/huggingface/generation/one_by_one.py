"""The generator for a model that cannot share its steps."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from sageserve.backends.huggingface.generation.plan import generate_with
from sageserve.backends.huggingface.generation.sequence import Sequence
from sageserve.backends.huggingface.lock import checkpoint


class OneByOne:
    """Runs one request's sequences through transformers' `generate`, one after another."""

    def __init__(
        self, pipeline: Any, take_turn: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> None:
        self._pipeline = pipeline
        self._take_turn = take_turn
        self._thread = ThreadPoolExecutor(1, "generate")  # It starts with the first sequence.

    def submit(self, sequence: Sequence) -> None:
        self._thread.submit(self._run, sequence)

    def close(self) -> None:
        """Wait until the model is free again. All sequences must be over."""
        self._thread.shutdown()

    def _run(self, sequence: Sequence) -> None:
        def choose(logits: torch.Tensor) -> tuple[int, bool]:
            checkpoint()  # A compiled model skips the one before each of its calls.
            sequence.advance(logits)
            return sequence.tokens[-1], sequence.is_over

        if sequence.is_over:
            return
        prompt, max_length = sequence.plan.prompt, sequence.plan.max_length
        try:
            with self._take_turn(), self._pipeline.device_placement():
                generate_with(self._pipeline.model, prompt, max_length - len(prompt), choose)
        except Exception as error:
            sequence.fail(error)
