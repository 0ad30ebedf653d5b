"""A reply's body as plain values, less the fields that are to be ignored."""

import cmath
import csv
import io
import json
import math
import numbers
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import click
import jsonpath

from sageserve.cli.inputs import open_body, split_rows
from sageserve.cli.sample import Response
from sageserve.cli.terminal import counted, printable
from sageserve.config.media_types import Format, bare_type, delimiter_of, structure_of

IGNORED = object()  # Takes the place of an item, so that those after it keep their indexes.

_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]*)")
_REAL = re.compile(
    r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|[0-9]+e[-+]?[0-9]+|nan|inf(inity)?)", re.I
)


@dataclass
class Parsed:
    structure: Format
    value: Any  # For CSV and JSON Lines, a list of the records.
    dtype: str | None = None
    shape: tuple[int, ...] | None = None

    @property
    def has_records(self) -> bool:
        return self.structure in (Format.CSV, Format.JSON_LINES)


def parse(body: bytes, media_type: str) -> Parsed:
    """Raises ValueError if the body is not what its type says, or the type has no structure."""
    structure = structure_of(media_type)
    if structure is None:
        raise ValueError("its type has no known structure")
    if structure is Format.NPY:
        return _array(body)
    try:
        if structure is Format.JSON:
            return Parsed(structure, json.loads(body))
        if delimiter := delimiter_of(media_type):
            rows = split_rows(open_body(body), delimiter)
            return Parsed(structure, [list(map(_cell, row)) for row in rows if row])
        return Parsed(structure, [json.loads(line) for line in open_body(body) if line.strip()])
    except (csv.Error, RecursionError) as error:
        raise ValueError(error) from None


def _cell(text: str) -> Any:
    """A code such as 007 stays text."""
    number = text.strip()
    if _WHOLE.fullmatch(number):
        return int(number)
    return float(number) if _REAL.fullmatch(number) else text


def _array(body: bytes) -> Parsed:
    import numpy as np

    file = io.BytesIO(body)
    try:
        array = np.lib.format.read_array(file, allow_pickle=False)
    except Exception as error:  # The header is Python source, so nearly any error is possible.
        raise ValueError(error) from None
    if file.read(1):
        raise ValueError("more follows the array")
    # Neither the byte order nor the room for the longest string changes a value.
    is_text = array.dtype.kind in "SU"
    dtype = array.dtype.type.__name__ if is_text else str(array.dtype.newbyteorder("="))
    return Parsed(Format.NPY, _plain(array) if array.nbytes else [], dtype, array.shape)


def _plain(array: Any) -> Any:
    if names := array.dtype.names:
        return {name: _plain(array[name]) for name in names}
    # As numbers, times would get the tolerance, or lose their unit.
    return (array.astype(str) if array.dtype.kind in "mM" else array).tolist()


class IgnoredFields:
    """Each is a JSONPath, or the name of a key at any depth or of a column in a CSV header."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._paths = {text: _compile(text) for text in texts}
        self.unused = dict.fromkeys(texts)

    def __bool__(self) -> bool:
        return bool(self._paths)

    def remove_from(self, parsed: Parsed) -> None:
        """A path starts at each record, as a batch transform's filters do."""
        records = parsed.value if parsed.has_records else [parsed.value]
        places: list[tuple[str, Any, Any]] = []
        for text, path in self._paths.items():
            if parsed.structure is Format.CSV and records and text in records[0]:
                column = records[0].index(text)
                places += [(text, row, column) for row in records if column < len(row)]
            for record in records:
                if isinstance(record, dict | list):  # The library would parse a string again.
                    found = path.finditer(record)
                    places += [(text, m.parent.obj, m.parts[-1]) for m in found if m.parent]
        for text, holder, key in places:
            self.unused.pop(text, None)
            if isinstance(holder, dict):
                holder.pop(str(key), None)
            elif isinstance(key, int):
                holder[key] = IGNORED


def _compile(text: str) -> Any:
    if text.strip() in ("", "$"):
        raise click.UsageError("--ignore needs a field's name, or a path such as '$.meta.time'.")
    try:
        return jsonpath.compile(text if text.startswith("$") else f"$..[{json.dumps(text)}]")
    except jsonpath.JSONPathError as error:
        raise click.UsageError(
            f"--ignore {printable(text)} is not JSONPath ({printable(str(error.message))}). Give a "
            "field's name, or a path such as '$.meta.time'."
        ) from None


# Each way to measure a gap, with the option that allows it.
MEASURES = {"absolute": "--atol", "relative": "--rtol"}

Keys = tuple[str | int, ...]


@dataclass(frozen=True)
class Gap:
    size: float
    place: str
    old: str
    new: str


class LargestGaps:
    """Collects the largest gap of each measure within one reply."""

    def __init__(self) -> None:
        self.found: dict[str, tuple[float, Keys, Any, Any]] = {}

    def observe(self, keys: Keys, old: Any, new: Any) -> None:
        for measure, size in _sizes(old, new):
            if 0 < size < math.inf and size > self.found.get(measure, (0,))[0]:
                self.found[measure] = size, keys, old, new


def _sizes(old: Any, new: Any) -> Iterator[tuple[str, float]]:
    """The gap by each measure whose tolerance applies to these two numbers."""
    try:
        absolute = float(abs(new - old))
        yield "absolute", absolute
        if old and not (isinstance(old, int) and isinstance(new, int)):
            yield "relative", float(absolute / abs(old))
    except OverflowError:  # No tolerance covers a whole number that is too large for a float.
        return


KINDS = ("status", "type", "shape", "value")  # The gravest first.

_MAX_SHOWN = 80
_MAX_SHOWN_MESSAGE = 400
_ABSENT = object()


class AllIgnored(Exception):
    """Nothing is left of either reply, so that they agree proves nothing."""


@dataclass(frozen=True)
class Difference:
    kind: str
    place: str
    old: str
    new: str
    places: int = 1  # How many differ in all. This is the gravest of them, and the widest.
    gap: float | None = None  # The widest between two numbers, as a share of the larger.


@dataclass(frozen=True)
class Comparison:
    difference: Difference | None  # None if the replies match.
    gaps: dict[str, Gap] = field(default_factory=dict)  # By measure, within the tolerance or not.


@dataclass(frozen=True)
class Comparer:
    rtol: float
    atol: float
    ignored: IgnoredFields

    def compare(self, old: Response, new: Response) -> Comparison:
        # A capture records no status, and any success is the same to SageMaker's callers.
        if not (old.ok and new.ok):
            return Comparison(Difference("status", "status", status_of(old), status_of(new)))
        media_type = old.content_type or new.content_type
        if bare_type(media_type) != bare_type(new.content_type):
            types = old.content_type, new.content_type or "none"
            return Comparison(Difference("type", "Content-Type", *types))
        if old.body == new.body and not self.ignored:
            return Comparison(None)
        try:
            before = parse(old.body, media_type)
        except ValueError:
            return Comparison(_by_bytes(old.body, new.body))
        try:
            after = parse(new.body, media_type)
        except ValueError as error:
            name = before.structure.value.label
            problem = f"not readable as {name}: {error!s:.{_MAX_SHOWN}}"
            return Comparison(Difference("type", "body", name, problem))
        largest = LargestGaps()
        try:
            difference = self._by_value(before, after, largest)
        except (RecursionError, jsonpath.JSONPathError):  # Both mean that it is nested too deeply.
            return Comparison(_by_bytes(old.body, new.body))
        gaps = {
            measure: Gap(size, _place(keys, before.structure), _shown(was), _shown(now))
            for measure, (size, keys, was, now) in largest.found.items()
        }
        return Comparison(difference, gaps)

    def _by_value(self, old: Parsed, new: Parsed, largest: LargestGaps) -> Difference | None:
        if old.dtype != new.dtype:
            return Difference("type", "dtype", str(old.dtype), str(new.dtype))
        if old.shape != new.shape:
            return Difference("shape", "shape", str(old.shape), str(new.shape))
        if self.ignored:
            had_values = _has_values(old.value)
            self.ignored.remove_from(old)
            self.ignored.remove_from(new)
            if had_values and not _has_values([old.value, new.value]):
                raise AllIgnored
        worst, rank, count = None, (0, 0.0), 0
        for found in self._walk(old.value, new.value, (), largest):
            count += 1
            kind, _, before, after = found
            if (mine := (len(KINDS) - KINDS.index(kind), _gap(before, after))) > rank:
                worst, rank = found, mine
        if worst is None:
            return None
        kind, keys, before, after = worst
        place, shown = _place(keys, old.structure), _both_shown(before, after)
        if old.has_records and not keys:
            place, shown = "body", [counted(len(side), "line") for side in (before, after)]
        return Difference(kind, place, shown[0], shown[1], count, gap=rank[1])

    def _walk(
        self, old: Any, new: Any, keys: Keys, largest: LargestGaps
    ) -> Iterator[tuple[str, Keys, Any, Any]]:
        if old is IGNORED and new is IGNORED:
            return
        if isinstance(old, dict) and isinstance(new, dict):
            for key in old | new:
                before, after = old.get(key, _ABSENT), new.get(key, _ABSENT)
                yield from self._walk(before, after, (*keys, key), largest)
        elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            for index, (before, after) in enumerate(zip(old, new, strict=True)):
                yield from self._walk(before, after, (*keys, index), largest)
        elif _is_number(old) and _is_number(new):
            if old != new:
                largest.observe(keys, old, new)
            if not self._are_close(old, new):
                yield "value", keys, old, new
        elif any(side is _ABSENT or isinstance(side, dict | list) for side in (old, new)):
            yield "shape", keys, old, new
        elif type(old) is not type(new):
            yield "type", keys, old, new
        elif old != new:
            yield "value", keys, old, new

    def _are_close(self, old: Any, new: Any) -> bool:
        if old == new or (old != old and new != new):
            return True
        if isinstance(old, int) and isinstance(new, int):  # A large id is no less exact.
            return abs(new - old) <= self.atol
        try:
            return cmath.isfinite(old) and abs(new - old) <= self.atol + self.rtol * abs(old)
        except OverflowError:
            return False


def status_of(reply: Response) -> str:
    if reply.ok:
        return str(reply.status)
    message = reply.message.partition("\nTraceback")[0].strip()  # The old toolkit sends one.
    return f"{reply.status or 'none'}: {_cut(message, _MAX_SHOWN_MESSAGE)}"


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    elif value is not IGNORED:
        yield value


def _has_values(value: Any) -> bool:
    return any(True for _ in leaves(value))


def _is_number(value: Any) -> bool:
    return type(value) in (float, int) or (
        isinstance(value, numbers.Number) and not isinstance(value, bool)
    )


def _gap(old: Any, new: Any) -> float:
    """Infinite for what rounding cannot explain, such as two labels or two ids."""
    if isinstance(old, int) and isinstance(new, int):
        return math.inf
    try:
        gap = float(abs(new - old) / max(abs(old), abs(new)))
    except (TypeError, ArithmeticError):
        return math.inf
    return math.inf if math.isnan(gap) else gap


def _by_bytes(old: bytes, new: bytes) -> Difference | None:
    if old == new:
        return None
    at = _first_unequal(old, new)
    start = max(at - _MAX_SHOWN // 4, 0)
    sides = (
        f"{body[start : start + _MAX_SHOWN // 2]!r} of {len(body):,} bytes" for body in (old, new)
    )
    return Difference("value", f"byte {at}", next(sides), next(sides))


def _first_unequal(old: Sequence[object], new: Sequence[object]) -> int:
    unequal = (at for at, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(unequal, min(len(old), len(new)))


def _place(keys: Keys, structure: Format) -> str:
    if structure is Format.CSV:
        units = zip(("row", "column"), keys, strict=False)
        return ", ".join(f"{unit} {int(index) + 1}" for unit, index in units)
    if structure is Format.JSON_LINES and keys:
        return f"line {int(keys[0]) + 1}, {_place(keys[1:], Format.JSON)}"
    return "$" + "".join(f".{key}" if str(key).isidentifier() else f"[{key!r}]" for key in keys)


def _both_shown(old: Any, new: Any) -> list[str]:
    """Two long values may agree for longer than is shown, so this adds what tells them apart."""
    if isinstance(old, list) and isinstance(new, list):
        return [f"{counted(len(side), 'item')}, {_shown(side)}" for side in (old, new)]
    are_texts = isinstance(old, str) and isinstance(new, str)
    if are_texts and (at := _first_unequal(old, new)) > _MAX_SHOWN // 2:
        return [f"...{_shown(side[at - _MAX_SHOWN // 4 :])[1:]}" for side in (old, new)]
    return [_shown(old), _shown(new)]


def _shown(value: Any) -> str:
    if value is _ABSENT:
        return "absent"
    text = json.dumps(
        value, ensure_ascii=False, default=lambda odd: "ignored" if odd is IGNORED else str(odd)
    )
    return _cut(text, _MAX_SHOWN)


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}..."
