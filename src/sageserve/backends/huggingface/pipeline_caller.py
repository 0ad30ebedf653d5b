"""Answers bodies with a pipeline: finds each one's format, runs its inputs, and joins its reply."""

import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from sageserve.backends.failures import describe, is_out_of_memory
from sageserve.backends.huggingface.formats.chat import ChatFormat
from sageserve.backends.huggingface.formats.completions import CompletionsFormat
from sageserve.backends.huggingface.formats.embeddings import EmbeddingsFormat
from sageserve.backends.huggingface.formats.interface import BodyFormat, Record
from sageserve.backends.huggingface.formats.rerank import RerankFormat
from sageserve.backends.huggingface.formats.toolkit import ToolkitFormat
from sageserve.backends.huggingface.generation_runner import GenerationRunner
from sageserve.backends.huggingface.runner import TOO_DEEP, Runner, Work
from sageserve.backends.huggingface.tasks.catalog import task_for
from sageserve.backends.huggingface.tasks.encoder_task import EncoderTask
from sageserve.backends.huggingface.tasks.generation import Generation
from sageserve.backends.huggingface.tasks.interface import Task, prefixing_refusals
from sageserve.backends.huggingface.tasks.limits import OverLimit
from sageserve.backends.huggingface.tasks.single_text import FeatureExtraction
from sageserve.backends.interface import Failure, Lines
from sageserve.backends.request import Request, current_requests
from sageserve.config.model import MODEL_NAME
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest, ModelError
from sageserve.protocol.frames import INVOCATIONS


class PipelineCaller:
    """Answers bodies with a pipeline, or with whatever a script's model_fn has returned."""

    def __init__(self, model: Any, settings: Settings, name: str = MODEL_NAME) -> None:
        """`name` is what a reply calls the model, if its request does not."""
        self.task = task = task_for(model, settings)
        self._runner = GenerationRunner(task) if isinstance(task, Generation) else Runner(task)
        self._formats = _formats_for(task, name)

    @property
    def routes(self) -> tuple[str, ...]:
        """The routes of the formats that this model can answer, beginning with /invocations."""
        served = [each for each in self._formats if each.has_route or not each.unsupported_reason]
        return tuple(each.route for each in reversed(served))

    def example(self) -> str | None:
        """Return the JSON of a request that the model can answer, unless that would need media."""
        with contextlib.suppress(TypeError):
            return json.dumps(body) if (body := self._example()) else None
        return None

    def _example(self) -> dict[str, Any] | None:
        examples = (each.example() for each in self._formats if not each.unsupported_reason)
        return next(filter(None, examples), None) or self.task.example()

    def try_model(self) -> None:
        """Run the task's example, and raise a `ModelError` if the model cannot answer it."""
        self.task.check_model()
        if (body := self.task.example()) is None:
            return
        (result,) = self.predict([body])
        if not isinstance(result, Failure):
            return
        if isinstance(error := result.error, OverLimit):
            return  # A limit that the user has set is too low for the example.
        if isinstance(error, BadRequest) and isinstance(error.__cause__, Exception):
            error = error.__cause__
        if is_out_of_memory(error):
            raise error
        raise ModelError(
            f"The model fails on a trial input for {self.task.name}, so it is of no use. "
            f"Check its files and its task. The cause: {describe(error)[1]:.500}"
        ) from error

    def size(self, data: Any, request: Request) -> float:
        """Estimate the work for a body, in short texts. A bad body is no work, as it is refused."""
        try:
            records = self._read_records(data, request)
            return sum(self._runner.size(record.entries) for record in records)
        except BadRequest:
            return 0

    def predict(self, bodies: list[Any]) -> list[Any]:
        """Return a prediction or a `Failure` for each body. They belong to the current requests."""
        requests: Sequence[Request | None] = current_requests.get()
        if len(requests) != len(bodies):  # This is a trial, or a script's own call.
            requests = [None] * len(bodies)
        results: dict[int, Any] = {}
        pending: dict[int, tuple[list[Record], Work]] = {}
        for index, (data, request) in enumerate(zip(bodies, requests, strict=True)):
            try:
                records = self._read_records(data, request)
                entries = [entry for record in records for entry in record.entries]
            except BadRequest as error:
                results[index] = Failure(error)
                continue
            if records and records[0].stream:
                results[index] = records[0].framing(self._stream(records[0], request))
            else:
                pending[index] = records, Work(entries, request)
        if pending:
            self._runner.run([work for _, work in pending.values()])
        for index, (records, work) in pending.items():
            if work.error:
                results[index] = Failure(work.error)
            else:
                replies = Lines(_replies(records, work))
                results[index] = replies if type(bodies[index]) is Lines else replies[0]
        return [results[index] for index in range(len(bodies))]

    def _stream(self, record: Record, request: Request | None) -> Iterator[Any]:
        assert record.stream
        work = Work(record.entries, request)
        with contextlib.closing(self._runner.stream(work)) as deltas:
            yield from record.stream(deltas, lambda: next(_replies([record], work)))

    def _read_records(self, data: Any, request: Request | None) -> list[Record]:
        if request and request.route != INVOCATIONS:
            body_format = next(each for each in self._formats if each.route == request.route)
            return [_read_as(body_format, data, "")]
        if type(data) is not Lines:
            return [self._read(data, "")]
        records = []
        for number, line in enumerate(data, 1):
            with prefixing_refusals(place := f"Record {number}: "):
                records.append(self._read(line, place))
                if records[-1].stream:
                    raise BadRequest("JSON Lines cannot be streamed. Send one record as JSON.")
        return records

    def _read(self, data: Any, place: str) -> Record:
        return _read_as(next(each for each in self._formats if each.recognizes(data)), data, place)


def _formats_for(task: Task, model_name: str) -> list[BodyFormat]:
    """List the formats in the order in which they are tried. The last one takes any body.

    A task that is not named here may give keys such as `input` or `query` a meaning of its own.
    """
    toolkit = ToolkitFormat(task)
    if isinstance(task, EncoderTask | FeatureExtraction):
        return [EmbeddingsFormat(task, model_name), RerankFormat(task, model_name), toolkit]
    if isinstance(task, Generation):
        return [ChatFormat(task, model_name), CompletionsFormat(task, model_name), toolkit]
    return [toolkit]


def _read_as(body_format: BodyFormat, data: Any, place: str) -> Record:
    if body_format.unsupported_reason:
        raise BadRequest(body_format.unsupported_reason)
    try:
        return body_format.read(data, place)
    except RecursionError:  # JSON that could just be parsed may be too deep to quote or compare.
        raise BadRequest(TOO_DEEP) from None


def _replies(records: list[Record], work: Work) -> Iterator[Any]:
    """Yield each record's reply, from its share of the work's answers."""
    end = 0
    for record in records:
        start, end = end, end + len(record.entries)
        yield record.reply(work.answers[start:end], sum(work.tokens[start:end]))


def without_reply_limit(settings: Settings) -> Settings:
    """Return the settings for a pipeline whose predictions a script may shrink before the reply."""
    return dataclasses.replace(settings, max_response_size=sys.maxsize)
