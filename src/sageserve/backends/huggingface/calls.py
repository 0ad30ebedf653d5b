"""The format of AWS's Hugging Face toolkit: turns a body into a task's inputs, and back."""

import contextlib
import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sageserve.backends.failures import describe, is_out_of_memory
from sageserve.backends.huggingface.grouping import Grouper, ungroupable_reason
from sageserve.backends.huggingface.runner import Entry, Runner, Work
from sageserve.backends.huggingface.tasks.catalog import task_for
from sageserve.backends.huggingface.tasks.interface import Parameters, naming
from sageserve.backends.interface import Failure, Lines
from sageserve.backends.request import Request, current_requests
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest, ModelError


class Call(NamedTuple):
    """A body, or one record of JSON Lines, divided into inputs."""

    entries: list[Entry]
    inputs: Any  # These are as they were sent, since the reply's shape depends on theirs.
    parameters: Parameters
    is_list: bool
    stream: bool


class PipelineCaller:
    """Answers bodies with a pipeline, or with whatever a script's model_fn has returned."""

    def __init__(self, model: Any, settings: Settings, writes_reply: bool) -> None:
        """With `writes_reply`, no script changes a prediction before it becomes the reply."""
        self.task = task_for(model, settings)
        self.ungroupable_reason = ungroupable_reason(model)
        grouper = None if self.ungroupable_reason else Grouper(model.device)
        self._runner = Runner(self.task, grouper, writes_reply)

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
        if isinstance(error := result.error, BadRequest):
            if not isinstance(error.__cause__, Exception):
                return  # A limit that the user has set is too low for the example.
            error = error.__cause__
        if is_out_of_memory(error):
            raise error
        raise ModelError(
            f"The model fails on a trial input for {self.task.name}, so it is of no use. "
            f"Check its files and its task. The cause: {describe(error)[1]:.500}"
        ) from error

    def size(self, data: Any) -> int:
        """Estimate the work for a body, in short texts. A bad one is refused quickly."""
        try:
            return sum(self._runner.size(call.entries) for call in self._read_records(data))
        except BadRequest:
            return 0

    def predict(self, bodies: list[Any]) -> list[Any]:
        """Return a prediction or a `Failure` for each body. They belong to the current requests."""
        requests: Sequence[Request | None] = current_requests.get()
        if len(requests) != len(bodies):  # This is a trial, or a script's own call.
            requests = [None] * len(bodies)
        results: dict[int, Any] = {}
        pending: dict[int, tuple[list[Call], Work]] = {}
        for index, (data, request) in enumerate(zip(bodies, requests, strict=True)):
            try:
                calls = self._read_records(data)
                entries = [entry for call in calls for entry in call.entries]
            except BadRequest as error:
                results[index] = Failure(error)
                continue
            if calls and calls[0].stream:
                results[index] = self._runner.stream(entries[0], request)
            else:
                pending[index] = calls, Work(entries, request)
        if pending:
            self._runner.run([work for _, work in pending.values()])
        for index, (calls, work) in pending.items():
            if work.error:
                results[index] = Failure(work.error)
            else:
                replies = Lines(self._join(calls, iter(work.answers)))
                results[index] = replies if type(bodies[index]) is Lines else replies[0]
        return [results[index] for index in range(len(bodies))]

    def _join(self, calls: list[Call], answers: Iterator[Any]) -> Iterator[Any]:
        for call in calls:
            own = [next(answers) for _ in call.entries]
            yield self.task.join(own, call.inputs, call.parameters, call.is_list)

    def _read_records(self, data: Any) -> list[Call]:
        if type(data) is not Lines:
            return [self._read(data, "")]
        calls = []
        for number, record in enumerate(data, 1):
            with naming(place := f"Record {number}: "):
                calls.append(self._read(record, place))
                if calls[-1].stream:
                    raise BadRequest("JSON Lines cannot be streamed. Send one record as JSON.")
        return calls

    def _read(self, data: Any, place: str) -> Call:
        """Divide a body into its inputs, each with its checked parameters."""
        task = self.task
        body = data if isinstance(data, dict) else {"inputs": data}
        inputs, given, stream = self._read_keys(body)
        if not isinstance(stream, bool | None):
            raise BadRequest('"stream" must be true or false.')
        parts = {name: given.pop(name) for name in task.fields if name in given}
        if not parts and (inputs is None or (isinstance(inputs, list | dict) and not inputs)):
            raise BadRequest('The request has no inputs. Send such as {"inputs": "Some text"}.')
        if isinstance(inputs, dict) and task.fields:
            inputs, own = self._without_parameters(inputs)
            given = _merged(given, own)
        if stream and not task.can_stream:
            raise BadRequest('Only generated text can be streamed. Leave out "stream".')
        if stream:  # A beam search would know its text only at its end.
            given = {"num_beams": 1} | given
        parameters = task.read(given)

        values = _with_parts(inputs, parts, task.fields)
        is_list = task.is_list(values, given)
        if stream and (is_list or parameters.get("num_return_sequences", 1) != 1):
            raise BadRequest("A stream is one text for one prompt or chat. Send each by itself.")
        if stream and parameters.get("num_beams", 1) != 1:
            raise BadRequest('A beam search cannot be streamed. Leave out num_beams or "stream".')
        if not is_list:
            return Call([Entry(values, parameters, place)], inputs, parameters, False, bool(stream))
        entries = []
        for number, value in enumerate(values, 1):
            where, own_parameters = f"{place}Input {number}: ", parameters
            if isinstance(value, dict):
                with naming(where):
                    value, own = self._read_item(value)
                    own_parameters = task.read(given | own) if own else parameters
            entries.append(Entry(value, own_parameters, where))
        return Call(entries, inputs, parameters, True, False)

    def _read_keys(self, body: Mapping[Any, Any]) -> tuple[Any, Parameters, Any]:
        """Return a body's inputs, its parameters from wherever they stand, and its `stream`."""
        rest = dict(body)
        given = rest.pop("parameters", None)
        if not isinstance(given, dict | None):
            raise BadRequest('"parameters" must be an object, such as {"top_k": 2}.')
        given = dict(given or {})
        stream = given.pop("stream", rest.pop("stream", None))
        if "inputs" not in rest:
            # All but the parameters is then the input.
            rest, beside = (rest, {}) if self.task.is_custom else self._without_parameters(rest)
            return rest, _merged(given, beside), stream
        inputs = rest.pop("inputs")
        for key in rest.keys() - self.task.kinds.keys():
            name = str(key)[:100].lower()
            if name == "params" or difflib.get_close_matches(name, ["parameters"], 1, 0.8):
                raise BadRequest(f'The request has "{key}". Did you mean "parameters"?')
        names = {*self.task.kinds, *self.task.fields}
        return inputs, _merged(given, {key: rest[key] for key in rest if key in names}), stream

    def _read_item(self, item: dict[Any, Any]) -> tuple[Any, Parameters]:
        """Read an object in a list of inputs, such as a row of CSV, with its own parameters."""
        if "inputs" not in item:
            return self._without_parameters(item)
        value, own, _ = self._read_keys(item)
        parts = {name: own.pop(name) for name in self.task.fields if name in own}
        return _with_parts(value, parts, self.task.fields), own

    def _without_parameters(self, values: Mapping[Any, Any]) -> tuple[dict[Any, Any], Parameters]:
        """Separate the keys that name parameters from the parts of an input."""
        task = self.task
        names = [name for name in values if name in task.kinds and name not in task.whole_fields]
        rest = {name: value for name, value in values.items() if name not in names}
        return rest, {name: values[name] for name in names}


def _merged(first: Parameters, second: Parameters) -> Parameters:
    for name in first.keys() & second.keys():
        if first[name] != second[name]:
            raise BadRequest(f"The request gives {name} two values. Give it once.")
    return first | second


def _with_parts(inputs: Any, parts: Parameters, fields: tuple[str, ...]) -> Any:
    """Join the parts of an input. If any part is a list, return a list with an input for each."""
    if isinstance(inputs, dict):
        columns = _merged(inputs, parts)
    elif parts.keys() - fields[:1]:
        columns = parts | {fields[0]: inputs}
    else:
        return inputs
    lists = {name: columns[name] for name in fields if isinstance(columns.get(name), list)}
    if not lists:
        return columns
    if len(lengths := set(map(len, lists.values()))) > 1 or 0 in lengths:
        raise BadRequest(f"The lists {' and '.join(lists)} must be equally long, and not empty.")
    rows = zip(*lists.values(), strict=True)
    return [columns | dict(zip(lists, row, strict=True)) for row in rows]
