"""The subset of JSONPath that a job's InputFilter and OutputFilter take."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import jsonpath
from jsonpath.segments import JSONPathChildSegment
from jsonpath.selectors import IndexSelector, NameSelector, SliceSelector, WildcardSelector

from sageserve.cli.terminal import counted, printable

_MAX_LENGTH = 63  # What the service's API takes.
# The service lists these operators when it refuses a path. An underscore is not among them.
_REFUSED_CHARACTER = re.compile(r"[^A-Za-z0-9$\[\]*. ,:'-]")
# SageMaker's guide writes $.a.['b','c'], with a dot that the standard does not have.
_DOT_BEFORE_BRACKET = re.compile(r"""('(?:\\.|[^'])*'|"(?:\\.|[^"])*")|(?<!\.)\.(?=\[)""")
_SUBSET = "Use only $, .name, ['a','b'], [0,-1], [1:] and *, as SageMaker does"


class RecordFilter:
    """Raises ValueError with a message for the user, for a wrong path or a record that lacks it."""

    def __init__(self, text: str, flag: str) -> None:
        self.name = f"{flag} {printable(text)}"
        self._steps = self._parse(text)
        self.warnings = [
            f"{self.name} works here, but a real job may refuse it, because {reason}."
            for reason in _reasons_to_refuse(text, self._steps)
        ]
        # A table's rows are alike, so the path is followed once for each width.
        self._columns = functools.lru_cache(maxsize=16)(lambda n: self.select(list(range(n))))

    @property
    def fits_rows(self) -> bool:
        first, *deeper = self._steps
        return not deeper and not any(isinstance(selector, NameSelector) for selector in first)

    def cells(self, row: list[str]) -> list[str]:
        columns = self._columns(len(row))
        return [row[at] for at in columns] if isinstance(columns, list) else [row[columns]]

    def select(self, value: Any) -> Any:
        """One name or index gives its value, several names an object, and all else an array."""
        root = jsonpath.JSONPathMatch(
            filter_context={}, obj=value, parent=None, path="$", parts=(), root=value
        )
        return self._follow(root, 0)

    def _follow(self, node: jsonpath.JSONPathMatch, depth: int) -> Any:
        if depth == len(self._steps):
            return node.obj
        step = self._steps[depth]
        found = [child for selector in step for child in self._resolve(selector, node)]
        node.children.clear()  # They point back at it, and would wait for the cycle collector.
        values = [self._follow(child, depth + 1) for child in found]
        if len(step) == 1 and isinstance(step[0], NameSelector | IndexSelector):
            return values[0]
        if all(isinstance(selector, NameSelector) for selector in step):
            return {selector.name: value for selector, value in zip(step, values, strict=True)}
        return values

    def _resolve(self, selector: Any, node: jsonpath.JSONPathMatch) -> list[Any]:
        """JSONPath passes over what is not there. The service fails, and no column shifts."""
        found = list(selector.resolve(node))
        value = node.obj
        if isinstance(selector, SliceSelector) and isinstance(value, list):
            start, stop = selector.slice.start or 0, selector.slice.stop or 0
            found = found if start >= -len(value) and stop <= len(value) else []
        if found or (isinstance(selector, WildcardSelector) and value in ([], {})):
            return found
        if isinstance(value, dict):
            has = f"the keys {printable(', '.join(value), 200)}" if value else "no keys"
        else:
            has = counted(len(value), "item") if isinstance(value, list) else "a single value"
        where = "the record" if node.parent is None else printable(node.path)
        raise ValueError(
            f"{self.name} asks for more than is there: {where} has {has}. Mend the filter or the "
            "record"
        )

    def _parse(self, text: str) -> list[tuple[Any, ...]]:
        if not text.startswith("$"):
            raise ValueError(f"{self.name} must start with $. Put it in single quotes for a shell")
        try:
            path = jsonpath.compile(_DOT_BEFORE_BRACKET.sub(lambda found: found[1] or "", text))
        except jsonpath.JSONPathError as error:
            reason = printable(str(error.message))
            raise ValueError(f"{self.name} is not JSONPath ({reason}). {_SUBSET}") from None
        if not (isinstance(path, jsonpath.JSONPath) and all(map(_is_supported, path.segments))):
            raise ValueError(f"{self.name} is more than a job can take. {_SUBSET}")
        steps = [segment.selectors for segment in path.segments]
        if any(_is_empty_range(selector) for step in steps for selector in step):
            raise ValueError(
                f"{self.name} has a range that selects nothing. A range leaves out its end, so "
                "[0:2] is the first two items"
            )
        return steps


def _reasons_to_refuse(text: str, steps: list[tuple[Any, ...]]) -> Iterator[str]:
    """What SageMaker is known to have refused in a path whose meaning is clear."""
    if len(text) > _MAX_LENGTH:
        yield f"it is longer than {_MAX_LENGTH} characters"
    if found := _REFUSED_CHARACTER.search(text):
        yield (
            f"it holds {found[0]!r}. Use names of only letters and digits, and put them in "
            "single quotes"
        )
    if any(len(step) > 1 and isinstance(each, SliceSelector) for step in steps for each in step):
        yield "it has a range inside a list. Use a single range, or list every index"


def _is_empty_range(selector: Any) -> bool:
    """Whether it selects nothing from an array of any length."""
    if not isinstance(selector, SliceSelector) or selector.slice.stop is None:
        return False
    start, stop = selector.slice.start or 0, selector.slice.stop
    return bool(stop == 0 or (start >= stop and (start < 0) == (stop < 0)))


def _is_supported(segment: Any) -> bool:
    return isinstance(segment, JSONPathChildSegment) and all(
        isinstance(selector, NameSelector | IndexSelector | WildcardSelector)
        or (isinstance(selector, SliceSelector) and selector.slice.step is None)
        for selector in segment.selectors
    )
