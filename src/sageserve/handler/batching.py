"""The three ways to run a batch. In each, a caller gets what it would have got alone.

A runner yields each reply as soon as it is made, and goes on only when the next one is asked for.
So a stream is read to its end while the context still points at its request.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from sageserve.handler import concat, cuda
from sageserve.handler.context import Reply, Request, focus
from sageserve.handler.failures import failure, is_out_of_memory
from sageserve.handler.log import log
from sageserve.handler.pipeline import Pipeline

_MOST_EXPLANATIONS = 20

Answers = Iterator[tuple[Request, Reply]]
Runner = Callable[[Iterable[Request]], Answers]


def choose(pipeline: Pipeline, mode: str, batch_size: int) -> tuple[str, Runner, list[str]]:
    """The mode in force, its runner, and what the user should know about that choice."""

    def loop(requests: Iterable[Request]) -> Answers:
        for request in requests:
            yield request, pipeline.run_alone(request)

    hooks = pipeline.hooks
    if "batch_predict_fn" in hooks:
        return "list", _ListRunner(pipeline), []
    if batch_size == 1:
        return "loop", loop, []
    if (defaults := pipeline.huggingface) and hooks.keys().isdisjoint(
        ("predict_fn", "transform_fn")
    ):
        if not defaults.obstacle:
            return "list", _ListRunner(pipeline), []
        return "loop", loop, [f"A batch's requests run one by one, because {defaults.obstacle}."]
    if "transform_fn" in hooks:
        obstacle = "the script defines transform_fn"
    elif "predict_fn" in hooks and hooks["predict_fn"].takes_context:
        obstacle = "predict_fn takes the context"
    elif mode == "concat":
        return "concat", _ConcatRunner(pipeline), []
    else:
        return "loop", loop, [
            "A batch's requests run one by one. For one model call a batch, set "
            "SAGESERVE_BATCH_MODE=concat if rows are independent, or define batch_predict_fn."
        ]  # fmt: skip
    return "loop", loop, [
        f"A batch's requests run one by one and are never joined, because {obstacle}. "
        "For one model call a batch, use batch_predict_fn in its place."
    ]  # fmt: skip


class _ListRunner:
    """Hands the decoded inputs to `batch_predict_fn`, or to the Hugging Face defaults."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def __call__(self, requests: Iterable[Request]) -> Answers:
        inputs: dict[Request, Any] = {}
        for request in requests:
            try:
                inputs[request] = self._pipeline.decode(request)
            except Exception as error:
                yield request, failure(request, error)
        if inputs:
            yield from self._run(inputs)

    def _run(self, inputs: dict[Request, Any]) -> Answers:
        requests = list(inputs)
        focus(self._pipeline.context, requests)
        try:
            predictions = self._pipeline.predict_each(list(inputs.values()))
        except Exception as error:
            answers = recover(requests, error, self)
        else:
            answers = _encode_all(self._pipeline, requests, predictions)
        inputs.clear()
        yield from answers


class _ConcatRunner:
    """Joins inputs that agree in dtype and trailing shape, for one call of predict."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._explained: set[str] = set()
        self._gives_rows = True

    def __call__(self, requests: Iterable[Request]) -> Answers:
        groups: dict[Hashable, list[tuple[Request, Any, int]]] = defaultdict(list)
        for request in requests:
            try:
                data = self._pipeline.decode(request)
            except Exception as error:
                yield request, failure(request, error)
                continue
            try:
                shape, rows = concat.shape_of(data)
                groups[shape].append((request, data, rows))
            except Exception as reason:
                self._explain(reason)
                yield request, self._finish_alone(request, data)
        while groups:
            yield from self._run(groups.pop(next(iter(groups))))

    def _run(self, group: list[tuple[Request, Any, int]]) -> Answers:
        requests, inputs, rows = zip(*group, strict=True)
        if len(group) == 1 or not self._gives_rows:
            for request, data, count in zip(requests, inputs, rows, strict=True):
                yield request, self._finish_alone(request, data, count)
            return
        focus(self._pipeline.context, requests)
        try:
            predictions = concat.split(self._pipeline.predict(concat.join(inputs)), rows)
        except Exception as error:
            if isinstance(error, concat.NotJoinable):
                self._stop_joining(error)
            answers = recover(requests, error, self)
        else:
            answers = _encode_all(self._pipeline, requests, predictions)
        del inputs, group[:]
        yield from answers

    def _finish_alone(self, request: Request, data: Any, rows: int | None = None) -> Reply:
        focus(self._pipeline.context, [request])
        try:
            prediction = self._pipeline.predict(data)
            if rows and self._gives_rows:
                try:  # A `squeeze()` shows only here, and would make replies differ with the load.
                    concat.split(prediction, [rows])
                except Exception as reason:
                    self._stop_joining(reason)
            return self._pipeline.encode(request, prediction)
        except Exception as error:
            return failure(request, error)

    def _stop_joining(self, reason: Exception) -> None:
        """For good: one day the output's size would match the rows by chance, and be split."""
        self._gives_rows = False
        self._explain(reason)

    def _explain(self, reason: Exception) -> None:
        if str(reason) not in self._explained and len(self._explained) < _MOST_EXPLANATIONS:
            self._explained.add(str(reason))
            log.warning("Some requests run one by one instead of joined, because %s.", reason)


def recover(requests: Sequence[Request], error: Exception, run: Runner) -> Answers:
    """Fail a lone request. Run others again: in halves if they were too big, and else singly.

    Read the result outside the `except`, whose traceback keeps the failed call's memory alive.
    Hooks may edit their input in place, so the parts start again from the original bytes.
    """
    if len(requests) == 1:
        return iter([(requests[0], failure(requests[0], error))])
    if damage := cuda.damage_from(error):
        raise cuda.CudaUnusable(damage) from error
    for request in requests:
        request.reset_reply()
    if is_out_of_memory(error):
        log.warning("A batch of %d ran out of memory, and is run in halves.", len(requests))
        parts = [requests[: len(requests) // 2], requests[len(requests) // 2 :]]
    else:
        log.debug("A batch of %d failed, and is run singly: %r", len(requests), error)
        parts = [[request] for request in requests]
    return chain.from_iterable(map(run, parts))


def _encode_all(pipeline: Pipeline, requests: Sequence[Request], predictions: Any) -> Answers:
    custom = "output_fn" in pipeline.hooks
    for request, prediction in zip(requests, predictions, strict=True):
        focus(pipeline.context, [request])
        try:
            if isinstance(prediction, Exception):
                raise prediction
            reply = pipeline.encode(request, concat.unshare(prediction) if custom else prediction)
        except Exception as error:
            reply = failure(request, error)
        yield request, reply
