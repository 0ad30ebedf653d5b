"""Runs the requests of a task that generates, in shared steps or through `generate`."""

import contextlib
import functools
from collections.abc import Generator, Sequence

from sageserve.backends.huggingface.generation.choice import Delta
from sageserve.backends.huggingface.generation.jobs import GenerationJob, RunningJobs
from sageserve.backends.huggingface.generation.meter import Meter
from sageserve.backends.huggingface.generation.one_by_one import OneByOne
from sageserve.backends.huggingface.runner import Pending, Runner, Work
from sageserve.backends.huggingface.tasks.generation import Generation
from sageserve.backends.huggingface.tasks.interface import Answer, Parameters, prefixing_refusals
from sageserve.backends.huggingface.tasks.limits import Budget
from sageserve.backends.huggingface.text_streamer import stream_text

_MAX_RUNNING = 32  # A request's next input begins when fewer of its sequences are running.


class GenerationRunner(Runner):
    """Makes a job of each input where its task can, and else calls the pipeline."""

    _task: Generation

    def run(self, works: Sequence[Work]) -> None:
        for work in works:
            try:
                for _ in self._generate(work, is_streamed=False):
                    pass
            except Exception as error:
                work.fail(error)

    def stream(self, work: Work) -> Generator[Delta, None, None]:
        return self._generate(work, is_streamed=True)

    def _generate(self, work: Work, is_streamed: bool) -> Generator[Delta, None, None]:
        """Yield the text as it is made, and give the work its answers. Closing this stops it."""
        task, meter = self._task, Meter(work.request)
        with self._turn([work], is_long=False) as turn:
            items = self._check(work.entries, Budget(task.settings), turn)
        # Calls of `generate` run one after another, except that streams take turns with each token.
        # Beside shared steps even those wait, since their memory is outside of the budget.
        is_long = not is_streamed or task.steps is not None
        one_by_one = OneByOne(task.pipeline, functools.partial(self._turn, [work], is_long))
        jobs = RunningJobs(task.steps or one_by_one, work.request, meter)
        with contextlib.closing(one_by_one), contextlib.closing(jobs):
            for number, item in enumerate(items):
                pending = Pending(item, work, number)
                if job := self._job_for(pending):
                    # The prompt counts as read even if its caller leaves before the answer.
                    work.record(number, Answer(None, task.usage(item)))
                    jobs.start(job, functools.partial(work.fill_in, number))
                    yield from jobs.read(leaving=_MAX_RUNNING - 1 if task.steps else 0)
                    continue
                yield from jobs.read()
                call = functools.partial(self._call_pipeline, pending, meter, is_long)
                if is_streamed:
                    stops = item.parameters.get("stop", ())
                    yield from stream_text(task.pipeline.tokenizer, stops, call)
                else:
                    call({})
            yield from jobs.read()

    def _job_for(self, pending: Pending) -> GenerationJob | None:
        item, work, number = pending
        place = work.entries[number].place
        with self._turn([work], is_long=False), prefixing_refusals(place), self._blaming_caller():
            return self._task.job_for(item, is_served=work.request is not None)

    def _call_pipeline(
        self, pending: Pending, meter: Meter, is_long: bool, extra: Parameters
    ) -> None:
        item, work, number = pending
        place = work.entries[number].place
        with (
            self._turn([work], is_long) as turn,
            prefixing_refusals(place),
            self._blaming_caller(turn),
        ):
            work.record(number, self._task.generate(item, meter, extra))
