"""A sequence of tokens that is being generated, and what can generate one."""

import enum
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch

from sageserve.backends.huggingface.generation.plan import Plan
from sageserve.backends.huggingface.generation.sampling import Sampler
from sageserve.backends.request import Request
from sageserve.errors import CallerGone


class FinishReason(enum.Enum):
    """Why a sequence has ended, by the names that the toolkit's `details` give."""

    END_TOKEN = "eos_token"
    STOP = "stop_sequence"
    LENGTH = "length"


class Token(NamedTuple):
    """A generated token."""

    id: int
    made_at: float  # This is from `time.monotonic`.
    finish_reason: FinishReason | None = None
    # These two come from the model's raw logits, if they are asked for.
    logprob: float = 0.0
    top_logprobs: tuple[tuple[int, float], ...] = ()


class Sequence:
    """A prompt and the tokens after it. A runner's thread extends it, and a request's reads."""

    def __init__(
        self,
        plan: Plan,
        sampler: Sampler,
        top_logprobs: int | None,
        request: Request | None,
        deliver: Callable[["Sequence", Token | Exception], None],
    ) -> None:
        """`deliver` gets each token, or the failure. With `top_logprobs`, tokens have logprobs."""
        self.plan = plan
        self.request = request
        self.tokens = list(plan.prompt)
        self.is_over = False
        self._sampler = sampler
        self._top_logprobs = top_logprobs
        self._deliver = deliver
        self._ids: torch.Tensor | None = None  # The tokens, as transformers' processors take them.

    def advance(self, logits: torch.Tensor) -> None:
        """Pick the next token from the model's logits, and deliver it."""
        if self._ids is None:
            self._ids = torch.tensor([self.tokens], device=logits.device)
        id = self._sampler.choose(self._ids, logits)
        self.tokens.append(id)
        self._ids = torch.nn.functional.pad(self._ids, (0, 1), value=id)
        token = Token(id, time.monotonic(), self._finish_reason())
        if self._top_logprobs is not None:
            logprobs = logits.log_softmax(0).clamp(min=-9999)  # JSON has no infinity.
            best = logprobs.topk(self._top_logprobs)
            top_logprobs = tuple(zip(best.indices.tolist(), best.values.tolist(), strict=True))
            token = token._replace(logprob=float(logprobs[id]), top_logprobs=top_logprobs)
        if token.finish_reason:
            self.is_over = True
        self._deliver(self, token)

    def fail(self, error: BaseException) -> None:
        """End the sequence with an error for its request, unless it is over already."""
        if not self.is_over:
            self.is_over = True
            traceback.clear_frames(error.__traceback__)  # They hold the tensors of a whole step.
            failure = error if isinstance(error, Exception) else RuntimeError(repr(error))
            self._deliver(self, failure)

    def fail_if_abandoned(self) -> None:
        if self.request and self.request.is_abandoned:
            self.fail(self.request.cancellation or CallerGone("The caller has hung up."))

    def cancel(self) -> None:
        """Have no more tokens made. One that is under way may still be delivered."""
        self.is_over = True

    def _finish_reason(self) -> FinishReason | None:
        plan = self.plan
        if self.tokens[-1] in plan.end_tokens:
            return FinishReason.END_TOKEN
        for criterion in plan.criteria:
            if criterion(self._ids, None):
                return FinishReason.LENGTH if hasattr(criterion, "max_time") else FinishReason.STOP
        return FinishReason.LENGTH if len(self.tokens) >= plan.max_length else None


class SequenceRunner(Protocol):
    """Extends sequences on a thread of its own, until each is over."""

    def submit(self, sequences: list[Sequence]) -> None: ...
