"""Checks the inputs of requests, runs them through their task, and tells who is at fault."""

import contextlib
import dataclasses
import functools
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from sageserve.backends import cuda
from sageserve.backends.failures import describe, is_from_libraries
from sageserve.backends.huggingface.generation.choice import Delta
from sageserve.backends.huggingface.lock import PipelineLock, Turn
from sageserve.backends.huggingface.tasks.interface import (
    Answer,
    CheckedInput,
    Parameters,
    Task,
    prefixing_refusals,
)
from sageserve.backends.huggingface.tasks.limits import Budget
from sageserve.backends.huggingface.tasks.tokens import VocabularyMismatch
from sageserve.backends.huggingface.text_streamer import stream_text
from sageserve.backends.request import Request
from sageserve.backends.snapshot import Snapshot
from sageserve.errors import BadRequest, SageserveError
from sageserve.protocol.messages import Usage

SMALL_WORK = 32  # Work of up to so many short texts never waits for larger work.
TOO_DEEP = "The request is nested too deeply. Flatten it."


class RawInput(NamedTuple):
    """One input of a request, not yet checked."""

    value: Any
    parameters: Parameters
    place: str = ""  # A refusal of the input begins with this, such as "Input 3: ".


class Work:
    """The inputs of one request, and in the end their answers or the request's error."""

    def __init__(self, entries: list[RawInput], request: Request | None = None) -> None:
        self.entries = entries
        self.request = request
        self.answers: list[Any] = [None] * len(entries)
        self.tokens = [0] * len(entries)  # The tokens that the model has read for each input.
        self.error: Exception | None = None

    def record(self, index: int, answer: Answer) -> None:
        self.answers[index], self.tokens[index] = answer.value, answer.usage.input_tokens
        if self.request and answer.usage != Usage():
            self.request.add_usage(answer.usage)

    def fill_in(self, index: int, value: Any) -> None:
        """Give an input whose usage is recorded its answer."""
        self.answers[index] = value

    def fail(self, error: Exception) -> None:
        self.error, self.answers = error, []


class Pending(NamedTuple):
    """A checked input, and where its answer belongs."""

    item: CheckedInput
    work: Work
    number: int


class Runner:
    """Runs requests on one pipeline. A request's failure is its own, also in a shared call."""

    def __init__(self, task: Task) -> None:
        self._task = task
        model = getattr(task.pipeline, "model", None) if task.name else None
        self._lock = PipelineLock(model, task.can_pause)

    def size(self, entries: list[RawInput]) -> float:
        """Estimate the work for some inputs, in short texts."""
        return sum(self._task.estimate(value, parameters) for value, parameters, _ in entries)

    def run(self, works: Sequence[Work]) -> None:
        """Give each piece of work its answers or its error. All of it is checked before it runs."""
        is_large = any(self.size(work.entries) > SMALL_WORK for work in works)
        with self._turn(works, is_large or self._task.is_slow) as turn:
            waiting: list[Pending] = []
            pixels = 0
            for work in works:
                budget = Budget(self._task.settings)
                try:
                    items = self._check(work.entries, budget, turn)
                except Exception as error:
                    work.fail(error)
                    continue
                waiting += (Pending(item, work, number) for number, item in enumerate(items))
                pixels += budget.pixels
                if pixels > self._task.settings.max_image_pixels:  # Images must not pile up.
                    self._run_all(waiting, turn)
                    waiting, pixels = [], 0
            self._run_all(waiting, turn)

    def stream(self, work: Work) -> Generator[Delta, None, None]:
        """Yield the text for one input as it is made, and then give the work its answer."""
        with self._turn([work], is_long=False) as turn:
            (item,) = self._check(work.entries, Budget(self._task.settings), turn)

        def call(extra: Parameters) -> None:
            streamed = dataclasses.replace(item, parameters=item.parameters | extra)
            with self._turn([work], is_long=False) as turn:
                self._call([Pending(streamed, work, 0)], 1, turn)

        yield from stream_text(self._task.pipeline.tokenizer, (), call)

    @contextlib.contextmanager
    def _turn(self, works: Sequence[Work], is_long: bool) -> Iterator[Turn]:
        requests = [work.request for work in works if work.request]
        with self._lock.take(requests, is_long) as turn, torch.no_grad():
            yield turn

    def _check(self, entries: list[RawInput], budget: Budget, turn: Turn) -> list[CheckedInput]:
        task, items = self._task, []
        budget.add_inputs(sum(task.count_rows(value, given) for value, given, _ in entries))
        for value, parameters, place in entries:
            turn.yield_lock()
            with prefixing_refusals(place), self._blaming_caller():
                items.append(task.check(value, parameters, budget))
        return items

    def _run_all(self, waiting: list[Pending], turn: Turn) -> None:
        shared = []
        for each in waiting:
            if each.item.runs_alone or self._task.ungroupable_reason:
                self._run_group([each], 1, turn)
            else:
                shared.append(each)
        if shared:
            for indexes, batch_size in self._task.divide([each.item for each in shared]):
                self._run_group([shared[index] for index in indexes], batch_size, turn)

    def _run_group(self, group: list[Pending], batch_size: int, turn: Turn) -> None:
        """Run inputs in a shared call. If that fails, run them singly to find those at fault."""
        group = [each for each in group if not each.work.error]
        if not group:
            return
        turn.yield_lock()
        try:
            self._call(group, batch_size, turn)
            return
        except Exception as error:
            turn.stop_if_abandoned()
            if cuda.find_sticky_error(error):
                raise
            if len(group) == batch_size == 1:
                group[0].work.fail(error)
                return
        # This is outside of the `except`, whose traceback keeps the failed call's memory alive.
        for each in group:
            self._run_group([each], 1, turn)

    def _call(self, group: list[Pending], batch_size: int, turn: Turn) -> None:
        task, (item, work, number) = self._task, group[0]
        turn.begin_run(functools.partial(task.check_length, item.parameters))
        with prefixing_refusals(work.entries[number].place), self._blaming_caller(turn):
            answers = task.run([each.item for each in group], batch_size)
        for each, answer in zip(group, answers, strict=True):
            if task.is_custom and len(each.work.answers) > 1:
                # A script's model may reuse its output.
                answer = answer._replace(value=Snapshot(answer.value).value)
            each.work.record(each.number, answer)

    @contextlib.contextmanager
    def _blaming_caller(self, turn: Turn | None = None) -> Iterator[None]:
        """Make a 400 of what transformers raises before the model begins.

        A pipeline does checks of its own, but has no type of exception for a bad input. So the
        lock's hook on the model decides: from its first call on, a failure is ours.
        """
        try:
            yield
        except (SageserveError, ImportError, VocabularyMismatch):
            raise
        except Exception as error:
            status, complaint = describe(error)
            has_begun = turn and (turn.has_called_model or not self._lock.sees_model_calls)
            if has_begun or status != 500 or not is_from_libraries(error):
                raise
            if isinstance(error, RecursionError):
                raise BadRequest(TOO_DEEP) from error
            raise BadRequest(
                f"The {self._task.name} pipeline refused the request: "
                f"{' '.join(complaint.split()).rstrip('.'):.500}. Check its inputs and parameters."
            ) from error
