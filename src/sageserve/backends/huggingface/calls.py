"""The format of AWS's Hugging Face toolkit: turns a body into a task's inputs, and back."""

import contextlib
import dataclasses
import difflib
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sageserve.backends.failures import describe, is_out_of_memory
from sageserve.backends.huggingface.grouping import Grouper, ungroupable_reason
from sageserve.backends.huggingface.runner import RawInput, Runner, Work
from sageserve.backends.huggingface.tasks.catalog import task_for
from sageserve.backends.huggingface.tasks.interface import Parameters, naming
from sageserve.backends.huggingface.tasks.limits import OverLimit
from sageserve.backends.interface import Failure, Lines
from sageserve.backends.request import Request, current_requests
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest, ModelError


class Record(NamedTuple):
    """A body, or one record of JSON Lines, divided into inputs."""

    entries: list[RawInput]
    inputs: Any  # These are as they were sent, since the reply's shape depends on theirs.
    parameters: Parameters
    is_list: bool
    stream: bool


class PipelineCaller:
    """Answers bodies with a pipeline, or with whatever a script's model_fn has returned."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self.task = task_for(model, settings)
        self.ungroupable_reason = ungroupable_reason(model)
        grouper = None if self.ungroupable_reason else Grouper(model.device)
        self._runner = Runner(self.task, grouper)

    def example(self) -> str | None:
        """Return the JSON of a request that the model can answer, unless that would need media."""
        with contextlib.suppress(TypeError):
            return json.dumps(body) if (body := self.task.example()) else None
        return None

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

    def size(self, data: Any) -> float:
        """Estimate the work for a body, in short texts. A bad one is refused quickly."""
        try:
            return sum(self._runner.size(record.entries) for record in self._read_records(data))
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
                records = self._read_records(data)
                entries = [entry for record in records for entry in record.entries]
            except BadRequest as error:
                results[index] = Failure(error)
                continue
            if records and records[0].stream:
                results[index] = self._runner.stream(entries[0], request)
            else:
                pending[index] = records, Work(entries, request)
        if pending:
            self._runner.run([work for _, work in pending.values()])
        for index, (records, work) in pending.items():
            if work.error:
                results[index] = Failure(work.error)
            else:
                replies = Lines(self._join(records, iter(work.answers)))
                results[index] = replies if type(bodies[index]) is Lines else replies[0]
        return [results[index] for index in range(len(bodies))]

    def _join(self, records: list[Record], answers: Iterator[Any]) -> Iterator[Any]:
        for record in records:
            own = [next(answers) for _ in record.entries]
            yield self.task.join(own, record.inputs, record.parameters, record.is_list)

    def _read_records(self, data: Any) -> list[Record]:
        if type(data) is not Lines:
            return [self._read(data, "")]
        records = []
        for number, line in enumerate(data, 1):
            with naming(place := f"Record {number}: "):
                records.append(self._read(line, place))
                if records[-1].stream:
                    raise BadRequest("JSON Lines cannot be streamed. Send one record as JSON.")
        return records

    def _read(self, data: Any, place: str) -> Record:
        """Divide a body into its inputs, each with its checked parameters."""
        task = self.task
        body = dict(data) if isinstance(data, dict) else {"inputs": data}
        outer_stream = body.pop("stream", None)
        inputs, values, given = self._read_keys(body)
        if not isinstance(stream := given.pop("stream", outer_stream), bool | None):
            raise BadRequest('"stream" must be true or false.')
        if values is None or (isinstance(values, list | dict) and not values):
            raise BadRequest('The request has no inputs. Send such as {"inputs": "Some text"}.')
        if stream and not task.can_stream:
            raise BadRequest('Only generated text can be streamed. Leave out "stream".')
        # A beam search would know its text only at its end.
        common = task.read({"num_beams": 1} | given if stream else given)
        parameters = task.resolve(dict(common))

        is_list = task.is_list(values, parameters)
        if stream and (is_list or parameters.get("num_return_sequences", 1) != 1):
            raise BadRequest("A stream is one text for one prompt or chat. Send each by itself.")
        if stream and parameters.get("num_beams", 1) != 1:
            raise BadRequest('A beam search cannot be streamed. Leave out num_beams or "stream".')
        if not is_list:
            return Record(
                [RawInput(values, parameters, place)], inputs, parameters, False, bool(stream)
            )
        entries = []
        for number, value in enumerate(values, 1):
            where, own_parameters = f"{place}Input {number}: ", parameters
            if isinstance(value, dict):  # Such an object, like a row of CSV, is read as a body is.
                with naming(where):
                    _, value, own = self._read_keys(value)
                    own_parameters = task.resolve(common | task.read(own)) if own else parameters
            entries.append(RawInput(value, own_parameters, where))
        return Record(entries, inputs, parameters, True, False)

    def _read_keys(self, body: Mapping[Any, Any]) -> tuple[Any, Any, Parameters]:
        """Return a body's `inputs`, those joined with their other parts, and its parameters."""
        task, rest = self.task, dict(body)
        if not isinstance(given := rest.pop("parameters", None), dict | None):
            raise BadRequest('"parameters" must be an object, such as {"top_k": 2}.')
        given = dict(given or {})
        for key in rest.keys() - task.parameter_types.keys():
            if _is_misspelt(str(key)[:20].lower()):
                raise BadRequest(f'The request has "{key}". Did you mean "parameters"?')
        inputs = rest  # Without `inputs`, all but the parameters is the input.
        if "inputs" in rest:
            inputs = rest.pop("inputs")
            names = [name for name in rest if name in task.parameter_types or name in task.parts]
            given = _merged(given, {name: rest[name] for name in names})
        if isinstance(inputs, dict) and not task.is_custom:
            names = [name for name in inputs if name in task.parameter_types]
            names = [name for name in names if name not in task.keyword_parts]
            given = _merged(given, {name: inputs[name] for name in names})
            inputs = {name: value for name, value in inputs.items() if name not in names}
        parts = {name: given.pop(name) for name in task.parts if name in given}
        return inputs, _with_parts(inputs, parts, task.parts), given


def _is_misspelt(key: str) -> bool:
    """Whether a key was meant to be `parameters`."""
    is_near = (
        key.startswith("p") and difflib.SequenceMatcher(None, key, "parameters").ratio() >= 0.8
    )
    return is_near or key == "params"


def _merged(first: Parameters, second: Parameters) -> Parameters:
    for name in first.keys() & second.keys():
        if first[name] != second[name]:
            raise BadRequest(f"The request gives {name} two values. Give it once.")
    return first | second


def _with_parts(inputs: Any, parts: Parameters, names: tuple[str, ...]) -> Any:
    """Join the parts of an input. If any part is a list, return a list with an input for each."""
    if not (parts or isinstance(inputs, dict)):
        return inputs
    columns = _merged(inputs if isinstance(inputs, dict) else {names[0]: inputs}, parts)
    lists = {name: columns[name] for name in names if isinstance(columns.get(name), list)}
    if not lists:
        return columns
    if len(lengths := set(map(len, lists.values()))) > 1 or 0 in lengths:
        raise BadRequest(f"The lists {' and '.join(lists)} must be equally long, and not empty.")
    rows = zip(*lists.values(), strict=True)
    return [columns | dict(zip(lists, row, strict=True)) for row in rows]


def without_reply_limit(settings: Settings) -> Settings:
    """Return the settings for a pipeline whose predictions a script may shrink before the reply."""
    return dataclasses.replace(settings, max_response_size=sys.maxsize)
