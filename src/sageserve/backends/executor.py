"""The three ways to run a batch. In each, a caller gets what it would have got alone.

A runner yields each reply as soon as it is made, and goes on only when the next one is asked for.
So a stream is read to its end while the context still points at its request.
"""

import contextlib
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice
from operator import itemgetter
from typing import Any

from sageserve.backends import concat, cuda
from sageserve.backends.codecs.json_text import to_json
from sageserve.backends.failures import failure, is_out_of_memory
from sageserve.backends.pipeline import Pipeline
from sageserve.backends.pytorch.backend import PyTorchBackend
from sageserve.backends.request import (
    DECODE,
    ENCODE,
    PREDICT,
    WAIT,
    Reply,
    Request,
    begin_all,
    current_requests,
    focus,
)
from sageserve.backends.snapshot import Snapshot
from sageserve.errors import SageserveError
from sageserve.logs.loggers import log

_MAX_EXPLANATIONS = 20
_MAX_PARSED_TOGETHER = 2**20  # Bytes. Parsed numbers take several times their text.

Answers = Iterator[tuple[Request, Reply]]
Outcomes = Iterator[tuple[Request, Any]]  # For each, a prediction or already the `Reply`.


class Runner(ABC):
    """Calling it runs a batch. A worker that overlaps the three steps calls them itself."""

    def __call__(self, requests: Iterable[Request]) -> Answers:
        for request, outcome in self.decode_and_predict(requests):
            yield request, self.reply(request, outcome)

    def decode_and_predict(self, requests: Iterable[Request]) -> Outcomes:
        inputs: dict[Request, Any] = {}
        for request in requests:
            try:
                inputs[request] = self.decode(request)
            except Exception as error:
                yield request, failure(request, error)
        if inputs:
            yield from self.predict(inputs)

    @abstractmethod
    def decode(self, request: Request) -> Any: ...

    @abstractmethod
    def predict(self, inputs: dict[Request, Any]) -> Outcomes:
        """It may empty `inputs`, to let their memory go."""

    @abstractmethod
    def reply(self, request: Request, outcome: Any) -> Reply: ...

    def snapshot(self, request: Request, prediction: Any) -> Snapshot:
        """A copy of a prediction, for when its reply is made after the next call of the model."""
        return Snapshot(prediction)

    def recover(self, requests: Sequence[Request], error: Exception) -> Outcomes:
        """Fail a lone request. Run others again: in halves if they were too big, and else singly.

        Read the result outside the `except`, whose traceback keeps the failed call's memory alive.
        Hooks may edit their input in place, so the parts start again from the original bytes.
        """
        if len(requests) == 1:
            return iter([(requests[0], failure(requests[0], error))])
        if damage := cuda.damage_from(error):
            raise cuda.CudaUnusable(damage) from error
        given_up = {each: failure(each, error) for each in requests if each.cancellation}
        if not (requests := [request for request in requests if request not in given_up]):
            return iter(given_up.items())
        for request in requests:
            request.reset_reply()
        if is_out_of_memory(error):
            log.warning("A batch of %d ran out of memory, and is run in halves.", len(requests))
            parts = [requests[: len(requests) // 2], requests[len(requests) // 2 :]]
        else:
            log.debug("A batch of %d failed, and is run singly: %r", len(requests), error)
            parts = [[request] for request in requests]
        return chain(given_up.items(), chain.from_iterable(map(self.decode_and_predict, parts)))


def choose(pipeline: Pipeline, mode: str | None, batch_size: int) -> tuple[str, Runner, list[str]]:
    """The mode in force, its runner, and what the user should know about that choice."""
    hooks, codecs = pipeline.hooks, pipeline.plain_codecs
    loop = _LoopRunner(pipeline) if hooks or not codecs else _HooklessRunner(pipeline, codecs)
    if "batch_predict_fn" in hooks:
        return "list", _ListRunner(pipeline), []
    if batch_size == 1:
        return "loop", loop, []
    if (defaults := pipeline.huggingface) and hooks.keys().isdisjoint(
        ("predict_fn", "transform_fn")
    ):
        if not defaults.unsafe_reason:
            return "list", _ListRunner(pipeline), []
        return (
            "loop",
            loop,
            [f"A batch's requests run one by one, because {defaults.unsafe_reason}."],
        )
    if "transform_fn" in hooks:
        unsafe_reason = "the script defines transform_fn"
    elif "predict_fn" in hooks and hooks["predict_fn"].takes_context:
        unsafe_reason = "predict_fn takes the context"
    elif mode == "concat":
        return "concat", _JsonRunner(pipeline, codecs) if codecs else _ConcatRunner(pipeline), []
    else:
        return "loop", loop, [
            "A batch's requests run one by one. For one model call a batch, set "
            "SAGESERVE_BATCH_MODE=concat if rows are independent, or define batch_predict_fn."
        ]  # fmt: skip
    return "loop", loop, [
        f"A batch's requests run one by one and are never joined, because {unsafe_reason}. "
        "For one model call a batch, use batch_predict_fn in its place."
    ]  # fmt: skip


class _HookRunner(Runner):
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def decode(self, request: Request) -> Any:
        data = self._pipeline.decode(request)
        # The script may decode the batch's next request into the same buffer.
        with contextlib.suppress(RecursionError):  # Only parsed text is nested so deeply.
            if "input_fn" in self._pipeline.hooks and concat.holds_arrays(data):
                data = self.snapshot(request, data).value
        request.begin(WAIT)
        return data

    def reply(self, request: Request, outcome: Any) -> Reply:
        if type(outcome) is Reply:
            return outcome
        focus(self._pipeline.context, [request], self._pipeline.encoding)
        try:
            return self._pipeline.encode(request, outcome)
        except Exception as error:
            return failure(request, error)

    def snapshot(self, request: Request, prediction: Any) -> Snapshot:
        return self._pipeline.snapshot(request, prediction)

    def _predict_alone(self, request: Request, data: Any) -> Any:
        focus(self._pipeline.context, [request], PREDICT)
        try:
            return self._pipeline.predict(data)
        except Exception as error:
            return failure(request, error)
        finally:
            request.begin(WAIT)

    def _predict_together(self, requests: Sequence[Request], call: Callable[[], Any]) -> Outcomes:
        """`call` gives a prediction for each request, or an exception in its place."""
        focus(self._pipeline.context, requests, PREDICT)
        try:
            predictions = call()
            # A GPU reports a fault late, where it would be blamed on the first reply to be encoded.
            if len(requests) > 1 and (damage := cuda.damage_from(None)):
                raise RuntimeError(damage)
        except Exception as error:
            return self.recover(requests, error)
        finally:
            begin_all(requests, WAIT)
        # A script's output_fn may call the model while the other predictions wait. It may also
        # `torch.save` its own, which for a view would send the other callers' rows too.
        should_copy = len(requests) > 1 and "output_fn" in self._pipeline.hooks
        shares = zip(requests, predictions, strict=True)
        return iter([self._outcome_for(request, each, should_copy) for request, each in shares])

    def _outcome_for(
        self, request: Request, prediction: Any, should_copy: bool
    ) -> tuple[Request, Any]:
        try:
            if isinstance(prediction, Exception):
                raise prediction
            return request, self.snapshot(request, prediction).value if should_copy else prediction
        except Exception as error:
            return request, failure(request, error)


class _LoopRunner(_HookRunner):
    def __call__(self, requests: Iterable[Request]) -> Answers:
        for request in requests:
            yield request, self._pipeline.run_alone(request)

    def predict(self, inputs: dict[Request, Any]) -> Outcomes:
        for request, data in inputs.items():
            yield request, self._predict_alone(request, data)


class _HooklessRunner(_LoopRunner):
    """A table in JSON skips the steps that only hooks need, such as setting the context."""

    def __init__(self, pipeline: Pipeline, codecs: PyTorchBackend) -> None:
        super().__init__(pipeline)
        self._codecs = codecs

    def __call__(self, requests: Iterable[Request]) -> Answers:
        for request in requests:
            yield request, self._run_table(request) or self._pipeline.run_alone(request)

    def _run_table(self, request: Request) -> Reply | None:
        if len(request.body) > _MAX_PARSED_TOGETHER:  # The usual way lets each form of it go.
            return None
        current_requests.set(alone := (request,))
        begin_all(alone, DECODE)
        try:
            reply_type = self._codecs.json_type(self._pipeline.accept_of(request))
            table = reply_type and self._codecs.decode_tables([request.body], request.content_type)
            if not table:
                return None
            request.begin(PREDICT)
            output = self._pipeline.predict(table[0])
            request.begin(ENCODE)
            return Reply(200, {"content-type": reply_type}, to_json(output))
        except Exception as error:
            return failure(request, error)


class _ListRunner(_HookRunner):
    """Hands the decoded inputs to `batch_predict_fn`, or to the Hugging Face defaults."""

    def predict(self, inputs: dict[Request, Any]) -> Outcomes:
        each = self._pipeline.predict_each
        outcomes = self._predict_together(list(inputs), lambda: each(list(inputs.values())))
        inputs.clear()
        return outcomes


class _ConcatRunner(_HookRunner):
    """Joins inputs that agree in dtype and trailing shape, for one call of predict."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline)
        self._explained: set[str] = set()
        self._row_axis = concat.RowAxisCheck()
        self._gives_rows = True

    def predict(self, inputs: dict[Request, Any]) -> Outcomes:
        groups: dict[Hashable, list[tuple[Request, Any, int]]] = defaultdict(list)
        for request in list(inputs):
            data = inputs.pop(request)
            try:
                shape, rows = concat.shape_of(data)
                groups[shape].append((request, data, rows))
            except Exception as reason:
                self._explain(reason)
                yield request, self._predict_alone(request, data)
        for shape in list(groups):
            yield from self._run(shape, deque(sorted(groups.pop(shape), key=itemgetter(2))))

    def _run(self, shape: Hashable, group: deque[tuple[Request, Any, int]]) -> Outcomes:
        """Run inputs of one shape, which come with the fewest rows first.

        They run alone until a joined call could be checked. For a new shape, that takes one.
        """
        while group and not (len(group) > 1 and self._may_join(shape, group[0][2])):
            yield self._run_alone(shape, *group.popleft())
        if group:
            yield from self._run_joined(shape, group)

    def _may_join(self, shape: Hashable, fewest_rows: int) -> bool:
        return self._gives_rows and self._row_axis.covers(shape, fewest_rows)

    def _run_alone(
        self, shape: Hashable, request: Request, data: Any, rows: int
    ) -> tuple[Request, Any]:
        outcome = self._predict_alone(request, data)
        if self._gives_rows and type(outcome) is not Reply:
            try:
                self._row_axis.record_alone(shape, rows, outcome)
            except Exception as reason:
                self._stop_joining(reason)
        return request, outcome

    def _run_joined(self, shape: Hashable, group: deque[tuple[Request, Any, int]]) -> Outcomes:
        requests, inputs, rows = zip(*group, strict=True)
        group.clear()

        def call() -> list[Any]:
            return concat.split(self._predict_joined(shape, concat.join(inputs), sum(rows)), rows)

        return self._predict_together(requests, call)

    def _predict_joined(self, shape: Hashable, data: Any, rows: int) -> Any:
        """The output for joined inputs. It raises unless that has one row for each of theirs."""
        output = self._pipeline.predict(data)
        try:
            self._row_axis.check_joined(shape, rows, output)
        except concat.NotJoinable as reason:
            self._stop_joining(reason)
            raise
        return output

    def _stop_joining(self, reason: Exception) -> None:
        """For good: one day the output's size would match the rows by chance, and be split."""
        self._gives_rows = False
        self._explain(reason)

    def _explain(self, reason: Exception) -> None:
        if str(reason) not in self._explained and len(self._explained) < _MAX_EXPLANATIONS:
            self._explained.add(str(reason))
            log.warning("Some requests run one by one instead of joined, because %s.", reason)


class _JsonRunner(_ConcatRunner):
    """Where all of a batch is like tables in JSON, it is decoded and encoded in one piece too.

    A small model costs less than making a tensor for each request does.
    """

    def __init__(self, pipeline: Pipeline, codecs: PyTorchBackend) -> None:
        super().__init__(pipeline)
        self._codecs = codecs

    def decode_and_predict(self, requests: Iterable[Request]) -> Outcomes:
        requests = list(requests)
        if len(requests) > 1 and self._gives_rows and (decoded := self._decode_all(requests)):
            return self._predict_together(requests, lambda: self._answer_all(requests, *decoded))
        return super().decode_and_predict(requests)

    def _decode_all(self, requests: list[Request]) -> tuple[Hashable, Any, list[int], str] | None:
        """The input's shape, the input, each request's rows, and the replies' type."""
        first, bodies = requests[0], [request.body for request in requests]
        kinds = {(request.content_type, request.accept) for request in requests}
        if len(kinds) > 1 or sum(map(len, bodies)) > _MAX_PARSED_TOGETHER:
            return None
        begin_all(requests, DECODE)
        with contextlib.suppress(SageserveError):  # Alone, each gets its own refusal.
            reply_type = self._codecs.json_type(self._pipeline.accept_of(first))
            if reply_type and (joined := self._codecs.decode_tables(bodies, first.content_type)):
                data, rows = joined
                if self._may_join(shape := concat.shape_of(data)[0], min(rows)):
                    return shape, data, rows, reply_type
        begin_all(requests, WAIT)
        return None

    def _answer_all(
        self, requests: list[Request], shape: Hashable, data: Any, rows: list[int], reply_type: str
    ) -> list[Any]:
        output = self._predict_joined(shape, data, sum(rows))
        if not concat.is_table(output):
            return concat.split(output, rows)
        begin_all(requests, ENCODE)
        values = iter(output.tolist())
        bodies = [to_json(list(islice(values, count))) for count in rows]
        for request in requests:
            request.get_response_headers()["content-type"] = reply_type
            request.is_followed = request is not requests[-1]
        return list(map(Request.reply, requests, bodies))
