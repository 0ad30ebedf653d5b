"""Describes the generation for one input as a job, and runs the jobs of one request."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any

from sageserve.backends.huggingface.generation.choice import Delta, GeneratedChoice
from sageserve.backends.huggingface.generation.meter import Meter
from sageserve.backends.huggingface.generation.plan import Plan
from sageserve.backends.huggingface.generation.sampling import Constraint, Sampler
from sageserve.backends.huggingface.generation.sequence import Sequence, SequenceRunner, Token
from sageserve.backends.huggingface.generation.text import Detokenizer
from sageserve.backends.request import Request
from sageserve.protocol.messages import Usage


@dataclass(frozen=True)
class GenerationJob:
    """All that is needed to generate for one input, and to answer it."""

    plan: Plan
    seed: int  # The first sequence has this one, and each further sequence the next.
    stops: Collection[str]
    make_detokenizer: Callable[[], Detokenizer]
    answer: Callable[[list[GeneratedChoice]], Any]
    make_constraints: Callable[[], list[Constraint]] = list
    top_logprobs: int | None = None  # With a number, tokens get logprobs and so many others.


class RunningJobs:
    """Starts a request's jobs, and reads their tokens on the request's own thread.

    The runner never waits for that thread, so a slow reader holds up nobody and keeps no cache.
    """

    def __init__(self, runner: SequenceRunner, request: Request | None, meter: Meter) -> None:
        self._runner = runner
        self._request = request
        self._meter = meter
        self._inbox: SimpleQueue[tuple[Sequence, Token | Exception]] = SimpleQueue()
        self._running: dict[Sequence, tuple[GeneratedChoice, Callable[[], None]]] = {}
        self._started = 0

    def start(self, job: GenerationJob, on_answer: Callable[[Any], None]) -> None:
        """Submit a job's sequences. `read` calls `on_answer` once they have all ended."""
        choices: list[GeneratedChoice] = []

        def on_end() -> None:
            if all(choice.finish_reason for choice in choices):
                on_answer(job.answer(choices))

        sequences = []
        for index in range(job.plan.sequences):
            sampler = Sampler(job.plan, job.seed + index, job.make_constraints())
            sequence = Sequence(job.plan, sampler, job.top_logprobs, self._request, self._deliver)
            choices.append(GeneratedChoice(self._started, job.make_detokenizer(), job.stops))
            self._running[sequence] = choices[-1], on_end
            self._started += 1
            sequences.append(sequence)
        self._runner.submit(sequences)

    def read(self, leaving: int = 0) -> Iterator[Delta]:
        """Yield what each token adds, until no more than so many sequences are running."""
        while len(self._running) > leaving:
            sequence, token = self._inbox.get()
            # A sequence may make another token after its stop string has ended it.
            if sequence not in self._running:
                continue
            if isinstance(token, Exception):
                raise token
            choice, on_end = self._running[sequence]
            delta = choice.add(token)
            self._meter.count_token(sequence, token.made_at)
            if delta.finish_reason:
                self._end(sequence)
                on_end()
            yield delta

    def close(self) -> None:
        """Cancel whatever is still running."""
        for sequence in list(self._running):
            self._end(sequence)

    def _deliver(self, sequence: Sequence, token: Token | Exception) -> None:
        self._inbox.put((sequence, token))

    def _end(self, sequence: Sequence) -> None:
        sequence.cancel()
        choice, _ = self._running.pop(sequence)
        self._meter.end(sequence)
        if self._request:
            self._request.add_usage(Usage(generated_tokens=len(choice.tokens)))
