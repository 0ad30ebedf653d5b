"""Picks the columns that `csvColumns` names from a CSV header, or from JSON records."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from sageserve.backends.codecs.json_text import parse_json, parse_json_lines
from sageserve.backends.codecs.values import Array, as_numbers
from sageserve.config.media_types import Format
from sageserve.config.settings import Settings
from sageserve.config.validators import column_key
from sageserve.errors import BadRequest

MISSING_VALUE = "is a missing value. Fill it in, or define predict_fn, which gets it as NaN"


def positions(names: tuple[str, ...], wanted: tuple[str, ...], where: str) -> list[int]:
    """Return the index of each wanted name among `names`, which messages call `where`."""
    try:
        return _positions(names, wanted)
    except LookupError as problem:
        listed = ", ".join(wanted)
        raise BadRequest(f"{where} {problem}. Name each of these once: {listed:.1000}.") from None


@lru_cache(maxsize=1)  # Records nearly always repeat their keys.
def _positions(names: tuple[str, ...], wanted: tuple[str, ...]) -> list[int]:
    indexes = defaultdict(list)
    for index, name in enumerate(names):
        indexes[column_key(name)].append(index)
    for name in wanted:
        if (count := len(indexes[column_key(name)])) != 1:
            raise LookupError(f"has {name!r} {count} times" if count else f"lacks {name!r}")
    return [indexes[column_key(name)][0] for name in wanted]


def check_width(width: int, wanted: Sequence[str]) -> None:
    """Refuse a table without names, unless it has just as many columns as are wanted."""
    if wanted and width != len(wanted):
        raise BadRequest(
            f"The body has {width} columns and no names, but the model takes {len(wanted)}. "
            f"Send these in this order, or name them: {', '.join(wanted)}."
        )


def read_json_records(text: str, kind: Format, settings: Settings, allow_missing: bool) -> Array:
    """Read JSON or JSON Lines as a table of the wanted columns, with a row for each object."""
    wanted = settings.csv_columns
    # Each object is parsed as a tuple of its pairs, since a dict would hide a doubled key.
    if kind is Format.JSON:
        value = parse_json(text, pairs_hook=tuple)
    else:
        value = parse_json_lines(text, settings.batch_transform, pairs_hook=tuple)
    if (array := as_numbers(value)) is not None:
        check_width(array.shape[-1] if array.ndim else 1, wanted)
        return array
    rows = []
    for number, record in enumerate(value if isinstance(value, list) else [value], 1):
        where = f"JSON record {number}"
        if not isinstance(record, tuple):
            raise BadRequest(f"{where} must be an object with the keys {', '.join(wanted)}.")
        keys = tuple(key for key, _ in record)
        pairs = [record[at] for at in positions(keys, tuple(wanted), where)]
        for key, cell in pairs:
            if cell is None and not allow_missing:
                raise BadRequest(f"{where}: {key!r} {MISSING_VALUE}.")
            if not isinstance(cell, int | float | None):
                raise BadRequest(f"{where}: {key!r} is not a number. Send one, or define input_fn.")
        rows.append([math.nan if cell is None else cell for _, cell in pairs])
    if (array := as_numbers(rows)) is None:
        raise BadRequest("A number in the JSON records is too large. Send numbers up to 1e308.")
    return array
