"""A reply's body as plain values, less the fields that are to be ignored."""

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import click
import jsonpath

from sageserve.cli.inputs import csv_rows, text_of
from sageserve.cli.media import Structure, delimiter_of, structure_of
from sageserve.cli.terminal import printable

IGNORED = object()  # Takes the place of an item, so that those after it keep their indexes.

_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]*)")
_REAL = re.compile(
    r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?|[0-9]+e[-+]?[0-9]+|nan|inf(inity)?)", re.I
)


@dataclass
class Parsed:
    structure: Structure
    value: Any  # For CSV and JSON Lines, a list of the records.
    dtype: str | None = None
    shape: tuple[int, ...] | None = None

    @property
    def has_records(self) -> bool:
        return self.structure in (Structure.CSV, Structure.JSON_LINES)


def parse(body: bytes, media_type: str) -> Parsed:
    """Raises ValueError if the body is not what its type says, or the type has no structure."""
    structure = structure_of(media_type)
    if structure is None:
        raise ValueError("its type has no known structure")
    if structure is Structure.NPY:
        return _array(body)
    try:
        if structure is Structure.JSON:
            return Parsed(structure, json.loads(body))
        if delimiter := delimiter_of(media_type):
            rows = csv_rows(text_of(body), delimiter)
            return Parsed(structure, [list(map(_cell, row)) for row in rows if row])
        return Parsed(structure, [json.loads(line) for line in text_of(body) if line.strip()])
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
    return Parsed(Structure.NPY, _plain(array) if array.nbytes else [], dtype, array.shape)


def _plain(array: Any) -> Any:
    if names := array.dtype.names:
        return {name: _plain(array[name]) for name in names}
    # As numbers, times would get the tolerance, or lose their unit.
    return (array.astype(str) if array.dtype.kind in "mM" else array).tolist()


class Ignored:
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
            if parsed.structure is Structure.CSV and records and text in records[0]:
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
