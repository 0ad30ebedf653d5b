"""The interface of a task.

A request meets a task in four steps: `read` its parameters, `check` each input, `run` the inputs,
and `join` their answers. What is refused before the model begins is the caller's fault. Any later
failure is ours.
"""

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from sageserve.backends.huggingface.encoding.encoder import Row
from sageserve.backends.huggingface.grouping import by_length, by_parameters, call_budget
from sageserve.backends.huggingface.tasks.limits import Budget, token_limit
from sageserve.backends.huggingface.tasks.parameters import (
    ParameterType,
    integer,
    read_parameters,
    unused,
)
from sageserve.backends.huggingface.tasks.tokens import TokenCounter
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest
from sageserve.protocol.messages import Usage

Parameters = dict[str, Any]

_SHORT_TEXT = 100  # The unit of work is a text of this many characters.
CHARACTERS_PER_TOKEN = 4  # This is for estimates of work.
_SURROGATE = re.compile("[\ud800-\udfff]")
_MAX_SORTED = 1024  # A longer list is sorted in parts of this many inputs.
EXAMPLE_TEXT = "Anna liked the new bridge in Cologne."


@dataclass(slots=True)
class CheckedInput:
    """One input that has passed its checks, with what it uses."""

    value: Any
    parameters: Parameters
    tokens: int = 0  # The length of its longest row.
    rows: int = 1  # How many sequences the model reads for it: one for each label or window.
    is_cut: bool = False
    runs_alone: bool = False  # It cannot share a model call with other inputs.
    original: Any = None  # The text as it was sent, if `value` is only a part of that.
    row: Row | None = None  # Its tokens, unless the request has too many to keep.


class Group(NamedTuple):
    """Some inputs for one call of `Task.run`."""

    indexes: list[int]
    batch_size: int  # How many of their rows a pipeline may put into one call of its model.


class SpeedupLimits(NamedTuple):
    """What a task may do to its model for the sake of speed."""

    may_change_calls: bool = False  # No script can reach the model, or watch its calls.
    room: float = 0  # The bytes that its weights and any copy of them may take.
    memory: int | None = None  # The bytes for one copy of the model, if the server has said so.
    workers: int = 1  # So many workers share that copy.


class Answer(NamedTuple):
    """What the pipeline has given for one input, and what that has used."""

    value: Any
    usage: Usage


class Task:
    """What one kind of pipeline takes, and how to call it."""

    # The names of an input's parts, if it has several. A bare value stands for the first.
    parts: tuple[str, ...] = ()
    # The names of the parts of an input that the pipeline also takes as parameters.
    keyword_parts: tuple[str, ...] = ()
    is_custom = False  # The user's own code decides what an input is.
    can_stream = False
    is_slow = False  # Even one input takes many calls of the model.
    can_pause = True  # Another request may use the pipeline between two calls of the model.

    def __init__(self, name: str | None, pipeline: Any, settings: Settings) -> None:
        self.name = name
        self.pipeline = pipeline
        self.settings = settings
        # Why different inputs cannot share a call of the model, or None if they can. Feature
        # extraction would return the padding, and detection and speech would see it. In generation,
        # padding counts towards limits, and rounding can change a word.
        self.ungroupable_reason: str | None = f"padding would change the answers of {name}"

    @functools.cached_property
    def parameter_types(self) -> Mapping[str, ParameterType]:
        """Every parameter that a request may give. The size of model calls is ours to choose."""
        return {"batch_size": unused(integer(1)), **self.declare_parameters()}

    @functools.cached_property
    def defaults(self) -> Parameters:
        """The parameters with which a script has made the pipeline."""
        steps = ("_preprocess_params", "_forward_params", "_postprocess_params")
        return {k: v for step in steps for k, v in getattr(self.pipeline, step, {}).items()}

    @functools.cached_property
    def counter(self) -> TokenCounter:
        model = self.pipeline.model
        return TokenCounter(self.pipeline.tokenizer, model, token_limit(model, self.settings))

    @property
    def grouping(self) -> str | None:
        """How inputs share a call of the model, for the log."""
        return None if self.ungroupable_reason else "inputs grouped by length"

    @property
    def batch_tokens(self) -> int:
        """The tokens in a batch that no setting has asked for, or 0 if there is to be none."""
        return 0

    def prove_grouping(self, limits: SpeedupLimits) -> None:
        """Find out at the load how inputs can share calls of the model. Until then they do not."""

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return {}

    def example(self) -> dict[str, Any] | None:
        """Return a request that any sound model of this task can answer, if one is known."""
        return {"inputs": EXAMPLE_TEXT}

    def check_model(self) -> None:
        """Raise a `ModelError` if the model would fail on inputs that a trial does not show."""
        self.counter.check_vocabulary()

    def check_length(self, parameters: Parameters, tokens: int) -> None:
        """Refuse the first tokens that reach the model, if `check` could not count them."""

    def read(self, given: Mapping[str, Any]) -> Parameters:
        """Check the type and the bounds of each parameter."""
        parameters: Parameters = read_parameters(given, self.parameter_types, str(self.name))
        return parameters

    def resolve(self, parameters: Parameters) -> Parameters:
        """Check what `read` has given as a whole, and turn it into the pipeline's parameters.

        It may change the dict. It runs for each input that has parameters of its own, so is quick.
        """
        return parameters

    def is_list(self, inputs: Any, parameters: Parameters) -> bool:
        """Whether a request's `inputs` is a list of inputs."""
        return isinstance(inputs, list)

    def count_rows(self, value: Any, parameters: Parameters) -> int:
        """Tell how often an input counts towards the limit on inputs, without tokenising it."""
        return 1

    def estimate(self, value: Any, parameters: Parameters) -> float:
        """Estimate the work for an input, in short texts, without tokenising it."""
        read = self.characters_read(self.characters_in(value), parameters)
        return self.count_rows(value, parameters) * max(read / _SHORT_TEXT, 1)

    def characters_in(self, value: Any) -> int:
        texts = value.values() if isinstance(value, dict) else [value]
        return sum(len(text) for text in texts if isinstance(text, str))

    def characters_read(self, characters: int, parameters: Parameters) -> float:
        """Estimate how many characters the model reads for an input that has so many."""
        return min(characters, self.counter.limit.tokens * CHARACTERS_PER_TOKEN)

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        """Count an input's tokens, and raise `BadRequest` if the model cannot take it."""
        raise NotImplementedError

    def divide(self, items: list[CheckedInput]) -> Iterator[Group]:
        """Group inputs that have equal parameters and a similar length."""
        budget = call_budget(self.pipeline.device)
        for alike in by_parameters(item.parameters for item in items):
            for start in range(0, len(alike), _MAX_SORTED):
                some = alike[start : start + _MAX_SORTED]
                costs = [items[index].tokens * items[index].rows for index in some]
                for group in by_length(costs, budget.call_cost, budget.tokens):
                    members = [items[some[each]] for each in group]
                    longest = max(16, *(item.tokens for item in members))
                    size = min(sum(item.rows for item in members), budget.tokens // longest)
                    yield Group([some[each] for each in group], max(size, 1))

    def run(self, items: list[CheckedInput], batch_size: int) -> list[Answer]:
        """Answer these inputs. Several are a group that `divide` has made."""
        values = self.call([item.value for item in items], items[0].parameters, batch_size)
        return [Answer(value, self.usage(item)) for item, value in zip(items, values, strict=True)]

    def call(self, values: list[Any], parameters: Parameters, batch_size: int) -> list[Any]:
        """Call the pipeline, and return its result for each value."""
        from transformers import Pipeline

        # A subclass's `__call__` would reshape the results, each in its own way.
        call = functools.partial(Pipeline.__call__, self.pipeline, **parameters)
        if len(values) == 1 and batch_size == 1:
            return [call(values[0])]
        return list(call(values, batch_size=batch_size))

    def usage(self, item: CheckedInput) -> Usage:
        return Usage(input_tokens=item.tokens * item.rows, cut_inputs=int(item.is_cut))

    def join(self, answers: list[Any], inputs: Any, parameters: Parameters, is_list: bool) -> Any:
        """Give a request's answers the shape that its pipeline would."""
        return answers if is_list else answers[0]


def text_of(value: Any, name: str = "An input") -> str:
    """Return a value that must be a text."""
    if not isinstance(value, str):
        advice = 'Send such as {"inputs": "Some text"}.'
        raise BadRequest(f"{name} is {value!r:.100}, which is not a text. {advice}")
    refuse_half_character(value, name)
    return value


def refuse_half_character(text: str, name: str, param: str | None = None) -> None:
    """Refuse a lone surrogate, which JSON can spell and no tokenizer can read."""
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise BadRequest(
            f"{name} has half of a character, {half[0]!a}, at position {half.start()}. Do not cut "
            "a text between the two halves of a surrogate pair.",
            param=param,
        )


@contextlib.contextmanager
def prefixing_refusals(prefix: str) -> Iterator[None]:
    """Begin the message of any refusal with its cause's place in the request, or other words."""
    try:
        yield
    except BadRequest as error:
        error.reword(f"{prefix}{error}")
        raise
