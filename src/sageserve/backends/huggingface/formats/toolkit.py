"""The format of AWS's Hugging Face toolkit, with `inputs` and `parameters`."""

import difflib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from sageserve.backends.huggingface.formats.interface import LITELLM_ADDRESS, BodyFormat, Record
from sageserve.backends.huggingface.generation.choice import Delta
from sageserve.backends.huggingface.runner import RawInput
from sageserve.backends.huggingface.tasks.interface import Parameters, Task, prefixing_refusals
from sageserve.errors import BadRequest


class ToolkitFormat(BodyFormat):
    """Takes any body, and answers in the shape of the task's pipeline."""

    def __init__(self, task: Task) -> None:
        self._task = task

    def recognizes(self, data: Any) -> bool:
        return True

    def read(self, data: Any, place: str) -> Record:
        task = self._task
        body = dict(data) if isinstance(data, dict) else {"inputs": data}
        outer_stream = body.pop("stream", None)
        inputs, values, given = self._read_keys(body)
        if not isinstance(stream := given.pop("stream", outer_stream), bool | None):
            raise BadRequest('"stream" must be true or false.')
        if values is None or (isinstance(values, list | dict) and not values):
            raise BadRequest('The request has no inputs. Send such as {"inputs": "Some text"}.')
        if stream and not task.can_stream:
            raise BadRequest('Only generated text can be streamed. Leave out "stream".')
        # A stream overrules the model's default of a beam search, whose text is known only at last.
        common = task.read({"num_beams": 1} | given if stream else given)
        parameters = task.resolve(dict(common))

        is_list = task.is_list(values, parameters)
        if stream and (is_list or parameters.get("num_return_sequences", 1) != 1):
            raise BadRequest("A stream is one text for one prompt or chat. Send each by itself.")
        if stream and parameters.get("num_beams", 1) != 1:
            raise BadRequest('A beam search cannot be streamed. Leave out num_beams or "stream".')

        def reply(answers: list[Any], tokens: int) -> Any:
            return task.join(answers, inputs, parameters, is_list)

        if not is_list:
            return Record([RawInput(values, parameters, place)], reply, _events if stream else None)
        entries = []
        for number, value in enumerate(values, 1):
            where, own_parameters = f"{place}Input {number}: ", parameters
            if isinstance(value, dict):  # Such an object, like a row of CSV, is read as a body is.
                with prefixing_refusals(where):
                    _, value, own = self._read_keys(value)
                    own_parameters = task.resolve(common | task.read(own)) if own else parameters
            entries.append(RawInput(value, own_parameters, where))
        return Record(entries, reply)

    def _read_keys(self, body: Mapping[Any, Any]) -> tuple[Any, Any, Parameters]:
        """Return a body's `inputs` as sent, the same with their parts joined, and its parameters.

        A parameter or a part counts under `parameters`, beside `inputs`, or inside `inputs`.
        """
        task, rest = self._task, dict(body)
        if not isinstance(given := rest.pop("parameters", None), dict | None):
            raise BadRequest('"parameters" must be an object, such as {"top_k": 2}.')
        given = {name: value for name, value in (given or {}).items() if name != LITELLM_ADDRESS}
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


def _events(deltas: Iterator[Delta], whole: Callable[[], Any]) -> Iterator[Any]:
    """Yield an event for each piece of text, and then the whole result."""
    yield from ({"token": {"text": delta.text}} for delta in deltas if delta.text)
    yield whole()[0]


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
