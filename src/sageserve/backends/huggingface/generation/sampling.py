"""Picks one sequence's tokens from the model's logits."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import torch

from sageserve.backends.huggingface.generation.plan import Plan
from sageserve.errors import BadRequest, SageserveError

# These processors of transformers read only the scores, and not which token has which.
_SCORE_FILTERS = {
    f"{name}LogitsWarper" for name in ("TopP", "MinP", "Typical", "Epsilon", "Eta")
} | {"LogitNormalization"}


class Constraint(Protocol):
    """Changes one sequence's scores, by the tokens that it has generated."""

    def apply(self, scores: torch.Tensor) -> None:
        """Change the scores for the next token in place."""

    def accept(self, token: int) -> None:
        """Take note of the token that was picked."""


class Penalties:
    """OpenAI's `logit_bias`, `frequency_penalty` and `presence_penalty`."""

    def __init__(self, bias: Mapping[int, float], frequency: float, presence: float) -> None:
        self._changes = defaultdict(float, bias)
        self._frequency = frequency
        self._presence = presence
        self._seen: set[int] = set()

    def apply(self, scores: torch.Tensor) -> None:
        if self._changes:
            scores[list(self._changes)] += scores.new_tensor(list(self._changes.values()))

    def accept(self, token: int) -> None:
        if penalty := self._frequency + (0 if token in self._seen else self._presence):
            self._changes[token] -= penalty
        self._seen.add(token)


class Sampler:
    """Applies the constraints and a plan's processors, and draws with a generator of its own."""

    def __init__(self, plan: Plan, seed: int, constraints: Iterable[Constraint]) -> None:
        self._samples = plan.samples
        self._constraints = list(constraints)
        self._generator = torch.Generator().manual_seed(seed % 2**64)
        self._processors, self._top_k, self._score_filters = _split_at_top_k(plan.processors)

    def choose(self, ids: torch.Tensor, logits: torch.Tensor) -> int:
        """Return the token to follow a row of `ids`."""
        scores = logits.clone()[None] if self._constraints or self._processors else logits[None]
        for constraint in self._constraints:
            constraint.apply(scores[0])
        for processor in self._processors:
            scores = processor(ids, scores)
        candidates = None
        if self._top_k:
            scores, candidates = self._best_of(scores)
            for processor in self._score_filters:
                scores = processor(ids, scores)
        token = self._draw(scores[0].cpu())
        token = token if candidates is None else int(candidates[token])
        for constraint in self._constraints:
            constraint.accept(token)
        return token

    def _best_of(self, scores: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Keep the top k scores, so that `top_p` need not sort the whole vocabulary.

        They stay in the order of their tokens, which rounding cannot change.
        """
        candidates = scores[0].topk(min(self._top_k, scores.shape[1])).indices.sort().values
        return scores[:, candidates], candidates

    def _draw(self, scores: torch.Tensor) -> int:
        best = int(scores.numpy().argmax())  # A NaN counts as the largest.
        if (score := float(scores[best])) == -math.inf:
            raise BadRequest("The settings forbid every token that could come next. Allow more.")
        if not math.isfinite(score):
            raise SageserveError(
                f"The best score for the next token is {score}. If the model has overflowed, try "
                "SAGESERVE_DTYPE=float32."
            )
        if not self._samples:
            return best
        return int(torch.multinomial(scores.softmax(0), 1, generator=self._generator))


def draw_seed() -> int:
    """Draw a seed from torch's generator, so that a script's `manual_seed` still counts."""
    return int(torch.randint(2**32, ()))


def _split_at_top_k(processors: list[Any]) -> tuple[list[Any], int, list[Any]]:
    """Return the processors before top-k, its k, and those after it, if they need only k scores."""
    names = [type(each).__name__ for each in processors]
    if "TopKLogitsWarper" in names:
        place = names.index("TopKLogitsWarper")
        if _SCORE_FILTERS.issuperset(names[place + 1 :]):
            return processors[:place], processors[place].top_k, processors[place + 1 :]
    return processors, 0, []
