"""Generates with transformers' own loop, for a model that cannot share its steps."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from sageserve.backends.huggingface.generation.plan import one_sequence
from sageserve.backends.huggingface.generation.sequence import Sequence
from sageserve.backends.huggingface.lock import checkpoint


class OneByOne:
    """Runs one request's sequences through transformers' `generate`, one after another."""

    def __init__(
        self, pipeline: Any, take_turn: Callable[[], contextlib.AbstractContextManager[Any]]
    ) -> None:
        self._pipeline = pipeline
        self._take_turn = take_turn
        # The thread starts only with the first sequence.
        self._thread = ThreadPoolExecutor(1, "generate")

    def submit(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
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
        except BaseException as error:
            sequence.fail(error)


def generate_with(
    model: Any,
    prompt: list[int],
    max_new_tokens: int,
    choose: Callable[[torch.Tensor], tuple[int, bool]],
    **settings: Any,
) -> None:
    """Run `generate`, and let `choose` pick each from the raw logits.

    `choose` also says whether its token is the last.
    """
    from transformers import StoppingCriteriaList

    is_last = False

    def force_token(ids: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        nonlocal is_last
        if is_last:  # On a GPU, transformers may learn of the end a step late.
            return logits
        token, is_last = choose(logits[0])
        forced = torch.zeros_like(logits)
        forced[0, token] = 1
        return forced

    def has_ended(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.tensor([is_last], device=ids.device)

    def run_loop(model: Any, input_ids: torch.Tensor, **options: Any) -> Any:
        options["logits_processor"] = force_token
        lengths = (each for each in options["stopping_criteria"] if hasattr(each, "max_length"))
        options["stopping_criteria"] = StoppingCriteriaList([*lengths, has_ended])
        return model._sample(input_ids, **options)

    options = {"max_new_tokens": max_new_tokens, "do_sample": False, "custom_generate": run_loop}
    model.generate(**one_sequence(model, prompt), **options, **settings)
