"""The kinds of value that a task declares for its parameters, each with its bounds."""

import contextlib
import difflib
import string
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from sageserve.errors import BadRequest

_MAX_TEXT = 10_000  # A parameter's text may be repeated for every input of a request.


class Kind(NamedTuple):
    """The values of a parameter. `convert` raises ValueError for others, and gives None to omit."""

    allowed: str
    convert: Callable[[Any], Any]
    takes_null: bool = False  # Otherwise null means that the parameter is not given.


def read_parameters(given: Mapping[str, Any], kinds: Mapping[str, Kind], owner: str) -> Any:
    """Return the parameters to pass on, or raise a `BadRequest` that names the one at fault."""
    parameters: dict[str, Any] = {}
    for name, value in given.items():
        if (kind := kinds.get(name)) is None:
            near = difflib.get_close_matches(str(name)[:100], kinds, n=1)
            advice = f"Did you mean {near[0]}?" if near else "Leave it out."
            raise BadRequest(f"{owner} has no parameter {name!r:.100}. {advice}")
        if value is None:
            if kind.takes_null:
                parameters[name] = None
            continue
        try:
            converted = kind.convert(value)
        except ValueError:
            raise BadRequest(f"{name} is {value!r:.100}, but it must be {kind.allowed}.") from None
        if converted is not None:
            parameters[name] = converted
    return parameters


def where(
    allowed: str, accepts: Callable[[Any], bool], convert: Callable[[Any], Any] | None = None
) -> Kind:
    """Allow the values that pass a test."""

    def checked(value: Any) -> Any:
        if not accepts(value):
            raise ValueError
        return convert(value) if convert else value

    return Kind(allowed, checked)


def whole(low: int, high: int = 2**31 - 1) -> Kind:
    allowed = f"a whole number from {low} to {high}"
    return where(allowed, lambda value: type(value) is int and low <= value <= high)


def number(low: float, high: float) -> Kind:
    allowed = f"a number from {low:g} to {high:g}"
    return where(allowed, lambda value: type(value) in (int, float) and low <= value <= high, float)


def text(length: int = _MAX_TEXT, shortest: int = 0) -> Kind:
    allowed = f"a text of {shortest} to {length} characters"
    return where(allowed, lambda value: isinstance(value, str) and shortest <= len(value) <= length)


def word(*words: str) -> Kind:
    """Allow these words, in any letter case."""
    allowed = "one of " + ", ".join(words)
    return where(
        allowed, lambda value: isinstance(value, str) and value.lower() in words, str.lower
    )


def list_of(kind: Kind, length: int, shortest: int = 0) -> Kind:
    return where(
        f"a list of {shortest} to {length}, each {kind.allowed}",
        lambda value: isinstance(value, list | tuple) and shortest <= len(value) <= length,
        lambda value: [kind.convert(each) for each in value],
    )


def pair(first: Kind, second: Kind) -> Kind:
    return where(
        f"a pair of {first.allowed}, and {second.allowed}",
        lambda value: isinstance(value, list) and len(value) == 2,
        lambda value: [first.convert(value[0]), second.convert(value[1])],
    )


def either(*kinds: Kind) -> Kind:
    def convert(value: Any) -> Any:
        for kind in kinds:
            with contextlib.suppress(ValueError):
                return kind.convert(value)
        raise ValueError

    return Kind(", or ".join(kind.allowed for kind in kinds), convert)


def nested(name: str, kinds: Mapping[str, Kind]) -> Kind:
    """Allow an object that holds further parameters."""
    return where(
        "an object",
        lambda value: isinstance(value, dict),
        lambda value: read_parameters(value, kinds, name),
    )


def unused(kind: Kind) -> Kind:
    """Allow a parameter that changes no answer, and do not pass it on."""

    def convert(value: Any) -> None:
        kind.convert(value)

    return Kind(kind.allowed, convert)


def refused(reason: str, neutral: object = None) -> Kind:
    """Refuse a parameter of transformers, unless its value asks for nothing."""
    return unused(where(f"left out, since {reason}", lambda value: not value or value == neutral))


def _is_template(value: Any) -> bool:
    """Whether `str.format` only inserts a label. A width would let it make gigabytes of text."""
    parts = string.Formatter().parse(TEXT.convert(value))
    fields = [part[1:] for part in parts if part[1] is not None]
    return fields in ([("", "", None)], [("0", "", None)])


def labels(count: int) -> Kind:
    """Allow up to so many labels, as a list or between commas."""
    several = list_of(either(TEXT, where("a number", lambda v: type(v) in (int, float))), count, 1)

    def convert(value: Any) -> Any:
        if isinstance(value, str):
            value = [label.strip() for label in value.split(",") if label.strip()]
        return several.convert(value)

    return Kind(f"a list of 1 to {count} labels, each {TEXT.allowed}", convert)


ANYTHING = Kind("anything", lambda value: value, takes_null=True)
FLAG = where("true or false", lambda value: value in (True, False), bool)
TEXT = text()
PROBABILITY = number(0, 1)
TEMPLATE = where('a text with one {} for the label, such as "This is {}."', _is_template)
ACTIVATION = word("softmax", "sigmoid", "none")
TRUNCATION = either(FLAG, word("longest_first", "only_first", "only_second", "do_not_truncate"))
PADDING = either(FLAG, word("longest", "max_length", "do_not_pad"))
# These are the tokenizer's. The length that results from them is held to the limit on tokens.
TOKENIZING = {
    "truncation": TRUNCATION,
    "max_length": whole(1),
    "padding": PADDING,
    "pad_to_multiple_of": whole(1, 1024),
    "padding_side": word("left", "right"),
    "add_special_tokens": FLAG,
    "split_special_tokens": FLAG,
    "return_attention_mask": FLAG,
    "return_token_type_ids": FLAG,
    "verbose": unused(FLAG),
}
