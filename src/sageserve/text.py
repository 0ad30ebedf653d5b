"""Turning bytes into text, and CSV text into cells, for request bodies and users' files alike."""

import csv
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _csv import Reader


def encoding_of(start: bytes | bytearray, default: str = "utf-8") -> str:
    """Name the encoding of text that starts with these bytes, of which four are enough.

    UTF-16 and UTF-32 are recognized with or without a BOM, and UTF-8 by its BOM. All other text
    is taken to be in `default`.
    """
    encoding = json.detect_encoding(start)
    return default if encoding == "utf-8" else encoding


def to_text(data: bytes | bytearray, *, default: str = "utf-8", errors: str = "strict") -> str:
    """Decode bytes in the encoding that `encoding_of` names, leaving out a BOM."""
    return data.decode(encoding_of(data, default), errors)


def csv_rows(lines: Iterable[str], delimiter: str, *, strict: bool = True) -> "Reader":
    """Split CSV lines into rows of cells, in the one dialect that sageserve reads.

    Spaces after a delimiter are skipped, and a quoted cell may span lines. With `strict`, a
    misplaced quote raises `csv.Error`. A cell longer than `csv.field_size_limit()` always does.
    Headers, comments and blank lines are left to the caller's own rules.
    """
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
