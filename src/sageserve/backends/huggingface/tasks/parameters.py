"""The types of value that a task declares for its parameters, each with its bounds."""

import contextlib
import difflib
import math
import string
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sageserve.errors import BadRequest

_MAX_TEXT = 10_000  # A parameter's text may be repeated for every input of a request.


class ParameterType(NamedTuple):
    """The values of a parameter. `convert` raises ValueError for others, and gives None to omit."""

    allowed: str
    convert: Callable[[Any], Any]
    takes_null: bool = False  # Otherwise null means that the parameter is not given.


def read_parameters(
    given: Mapping[str, Any], declared: Mapping[str, ParameterType], owner: str
) -> Any:
    """Return the parameters to pass on, or raise a `BadRequest` that names the one at fault."""
    parameters: dict[str, Any] = {}
    for name, value in given.items():
        if (option := declared.get(name)) is None:
            near = difflib.get_close_matches(str(name)[:100], declared, n=1)
            near = [known for known in declared if known.startswith(f"{name}_")][:1] or near
            advice = f"Did you mean {near[0]}?" if near else "Leave it out."
            raise BadRequest(
                f"{owner} has no parameter {name!r:.100}. {advice}", param=f"{name!s:.100}"
            )
        if value is None:
            if option.takes_null:
                parameters[name] = None
            continue
        try:
            converted = option.convert(value)
        except ValueError:
            raise BadRequest(
                f"{name} is {value!r:.100}, but it must be {option.allowed}.", param=name
            ) from None
        if converted is not None:
            parameters[name] = converted
    return parameters


def where(
    allowed: str, accepts: Callable[[Any], bool], convert: Callable[[Any], Any] | None = None
) -> ParameterType:
    """Allow the values that pass a test."""

    def checked(value: Any) -> Any:
        if not accepts(value):
            raise ValueError
        return convert(value) if convert else value

    return ParameterType(allowed, checked)


def integer(low: int, high: float = 2**31 - 1) -> ParameterType:
    """Allow whole numbers. An endless `high` is for a number that a setting limits."""
    allowed = f"a whole number from {low} " + ("up" if high == math.inf else f"to {high}")
    return where(allowed, lambda value: type(value) is int and low <= value <= high)


def number(low: float, high: float) -> ParameterType:
    allowed = f"a number from {low:g} to {high:g}"
    return where(allowed, lambda value: type(value) in (int, float) and low <= value <= high, float)


def text(length: int = _MAX_TEXT, shortest: int = 0) -> ParameterType:
    allowed = f"a text of {shortest} to {length} characters"
    return where(
        allowed,
        lambda value: isinstance(value, str) and shortest <= len(value) <= length,
        lambda value: value.encode().decode(),  # This refuses half of a surrogate pair.
    )


def word(*words: str) -> ParameterType:
    """Allow these words, in any letter case."""
    allowed = "one of " + ", ".join(words)
    return where(
        allowed, lambda value: isinstance(value, str) and value.lower() in words, str.lower
    )


def list_of(option: ParameterType, length: int, shortest: int = 0) -> ParameterType:
    return where(
        f"a list of {shortest} to {length}, each {option.allowed}",
        lambda value: isinstance(value, list | tuple) and shortest <= len(value) <= length,
        lambda value: [option.convert(each) for each in value],
    )


def pair(first: ParameterType, second: ParameterType) -> ParameterType:
    return where(
        f"a pair of {first.allowed}, and {second.allowed}",
        lambda value: isinstance(value, list) and len(value) == 2,
        lambda value: [first.convert(value[0]), second.convert(value[1])],
    )


def either(*choices: ParameterType) -> ParameterType:
    def convert(value: Any) -> Any:
        for option in choices:
            with contextlib.suppress(ValueError):
                return option.convert(value)
        raise ValueError

    return ParameterType(", or ".join(option.allowed for option in choices), convert)


def nested(name: str, declared: Mapping[str, ParameterType]) -> ParameterType:
    """Allow an object that holds further parameters."""
    return where(
        "an object",
        lambda value: isinstance(value, dict),
        lambda value: read_parameters(value, declared, name),
    )


def unused(option: ParameterType) -> ParameterType:
    """Allow a parameter that changes no answer, and do not pass it on."""

    def convert(value: Any) -> None:
        option.convert(value)

    return ParameterType(option.allowed, convert)


def refused(reason: str, neutral: object = None) -> ParameterType:
    """Refuse a parameter of transformers, unless its value asks for nothing."""
    return unused(where(f"left out, since {reason}", lambda value: not value or value == neutral))


def _is_template(value: Any) -> bool:
    """Whether `str.format` only inserts a label. A width would let it make gigabytes of text."""
    parts = string.Formatter().parse(TEXT.convert(value))
    fields = [part[1:] for part in parts if part[1] is not None]
    return fields == [("", "", None)] or (set(fields) == {("0", "", None)} and len(fields) < 10)


def labels(count: int) -> ParameterType:
    """Allow up to so many labels, as a list or between commas."""
    finite = where("a number", lambda value: type(value) in (int, float) and abs(value) < math.inf)
    several = list_of(either(TEXT, finite), count, 1)

    def convert(value: Any) -> Any:
        if isinstance(value, str):
            value = [label.strip() for label in value.split(",") if label.strip()]
        return several.convert(value)

    return ParameterType(f"a list of 1 to {count} labels, each {TEXT.allowed}", convert)


ANYTHING = ParameterType("anything", lambda value: value, takes_null=True)
FLAG = where("true or false", lambda value: value in (True, False), bool)
TEXT = text()
PROBABILITY = number(0, 1)
TEMPLATE = where('a text with one {} for the label, such as "This is {}."', _is_template)
ACTIVATION = word("softmax", "sigmoid", "none")
TRUNCATION = either(FLAG, word("longest_first", "only_first", "only_second", "do_not_truncate"))
DIRECTION = word("left", "right")
PADDING = either(FLAG, word("longest", "max_length", "do_not_pad"))
# These are the tokenizer's. The length that results from them is held to the limit on tokens.
TOKENIZING = {
    "truncation": TRUNCATION,
    "max_length": integer(1),
    "padding": PADDING,
    "pad_to_multiple_of": integer(1, 1024),
    "padding_side": DIRECTION,
    "add_special_tokens": FLAG,
    "split_special_tokens": FLAG,
    "return_attention_mask": FLAG,
    "return_token_type_ids": FLAG,
    "verbose": unused(FLAG),
}
