"""Reads and writes JSON and JSON Lines.

orjson does the usual case. The standard library does what orjson cannot: NaN and Infinity,
a BOM, integers beyond 64 bits and keys that are not strings.
"""

import array
import contextlib
import datetime
import enum
import json
import re
import uuid
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import orjson
import torch

from sageserve.backends.codecs.parsing import Body, body_text, not_a_record, to_lines
from sageserve.backends.codecs.values import Array, as_numbers, fields_of, to_numpy, to_records
from sageserve.backends.failures import is_from_libraries
from sageserve.errors import BadRequest, SageserveError

# A table for `translate`, which makes each digit a 0, and all else but the decimal point a space.
_DIGIT_RUNS = re.sub(rb"\d", b"0", re.sub(rb"[^\d.]", b" ", bytes(range(256))))
_LONG_INTEGER = b" " + b"0" * 19
_TABLE_START = re.compile(rb"\s*\[\s*\[\s*[-\d]")  # Spares most other bodies a second parse.


def read_json(body: Body, charset: str | None) -> Any:
    """Read a body as an array if it is one of numbers, and otherwise return it as parsed."""
    try:
        value = orjson.loads(body)
    except orjson.JSONDecodeError:
        return _array_if_numbers(parse_json(body_text(body, charset)))
    if (numbers := as_numbers(value)) is not None:
        return numbers
    return parse_json(body.decode()) if _has_long_integer(body) else value


def read_tables(bodies: Iterable[Body]) -> tuple[Array, list[int]] | None:
    """Join equally wide tables of numbers as float32, and count each one's rows. Else give None.

    This is the commonest request, and `read_json` and a cast would cost as much as a small model.
    """
    values, counts, width = array.array("f"), [], 0
    try:
        # Each body is parsed alone. In joined text, a caller could end its table and start another.
        for body in bodies:
            if not _TABLE_START.match(body):
                return None
            rows = orjson.loads(body)
            width = width or len(rows[0])
            for row in rows:
                if len(row) != width:
                    return None
                values.fromlist(row)  # Unlike NumPy, `fromlist` takes nothing but numbers.
            counts.append(len(rows))
    except (orjson.JSONDecodeError, TypeError):
        return None
    return np.ndarray((sum(counts), width), np.float32, values), counts


def read_json_lines(text: str, batch_transform: bool) -> Any:
    """Read JSON Lines as `read_json` would read the list of the lines' values."""
    return _array_if_numbers(parse_json_lines(text, batch_transform))


def to_json(value: Any, default: Callable[[Any], Any] | None = None) -> bytes:
    """Serialize a value that may hold tensors, arrays, dataclasses, NaN and Infinity."""
    default = default or simplify
    try:
        # A bare tensor is the commonest value, and a callback from orjson costs more than its JSON.
        plain = default(value) if type(value) is torch.Tensor else value
        body = orjson.dumps(plain, default, orjson.OPT_PASSTHROUGH_DATACLASS)
        if b"null" not in body:  # orjson writes NaN and Infinity as null.
            return body
    except TypeError:
        pass
    try:
        return json.dumps(value, default=default, separators=(",", ":")).encode()
    except (TypeError, ValueError, RecursionError) as error:
        if not is_from_libraries(error):  # A method of the script's own class has raised it.
            raise
        raise SageserveError(
            f"The prediction cannot be written as JSON: {error}. Return tensors, arrays, numbers, "
            "strings, or lists and dicts of them, or serialize it yourself in output_fn."
        ) from None


def to_json_lines(prediction: Any) -> bytes:
    return b"".join(to_json(record) + b"\n" for record in to_records(prediction))


def _has_long_integer(body: Body) -> bool:
    """Whether a body may hold an integer beyond 64 bits, which orjson would round to a float."""
    return _LONG_INTEGER in b" " + body.translate(_DIGIT_RUNS)


def _array_if_numbers(value: Any) -> Any:
    numbers = as_numbers(value)
    return value if numbers is None else numbers


def parse_json_lines(text: str, batch_transform: bool, pairs_hook: Any = None) -> list[Any]:
    """Parse each line as `parse_json` does. Blank lines are skipped, except in batch transform."""
    lines = to_lines(text)
    if not (pairs_hook or _has_long_integer(text.encode(errors="replace"))):
        with contextlib.suppress(orjson.JSONDecodeError):
            return list(map(orjson.loads, lines if batch_transform else filter(None, lines)))
    records = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            # Joining files leaves a BOM at the start of each.
            records.append(parse_json(line.removeprefix("\ufeff"), number, pairs_hook))
        elif batch_transform:
            raise not_a_record(f"Line {number} is blank")
    return records


def parse_json(text: str, line: int | None = None, pairs_hook: Any = None) -> Any:
    """Parse JSON exactly, or refuse it with advice. `line` is its number within JSON Lines."""
    has_several_values = False
    try:
        return json.loads(text, object_pairs_hook=pairs_hook)
    except json.JSONDecodeError as error:
        problem = f"{error.msg}: line {line or error.lineno}, column {error.colno}"
        has_several_values = error.msg == "Extra data" and error.lineno > 1
    except RecursionError:
        problem = "it is nested too deeply"
    except ValueError:
        problem = "a number has too many digits"
    if line:
        way_out = "Put one whole JSON value on each line."
    elif has_several_values:
        way_out = "For one value on each line, use Content-Type application/jsonlines."
    else:
        way_out = "Correct the body, or send the Content-Type of its real format."
    raise BadRequest(f"The body is not valid JSON ({problem}). {way_out}")


def simplify(value: Any) -> Any:
    """Convert a value that JSON lacks by one step, towards lists, dicts, numbers and strings."""
    if isinstance(value, torch.Tensor):
        plain = value.layout is torch.strided and not value.is_quantized
        return (value if plain else to_numpy(value)).tolist()
    if hasattr(value, "tolist"):
        return value.tolist()
    if (fields := fields_of(value)) is not None:
        return fields
    if isinstance(value, tuple | set | frozenset | range):
        return list(value)
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    # orjson writes these types by itself. They must also work when a NaN forces the use of json.
    if isinstance(value, datetime.date | datetime.time | uuid.UUID | enum.Enum):
        return orjson.loads(orjson.dumps(value))
    raise TypeError(f"it holds a value of type {type(value).__name__}")
