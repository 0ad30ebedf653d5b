"""The one dialect of CSV that sageserve reads, in request bodies and users' files alike."""

import csv
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _csv import Reader


def csv_rows(lines: Iterable[str], delimiter: str, *, strict: bool = True) -> "Reader":
    """Split CSV lines into rows of cells.

    Spaces after a delimiter are skipped, and a quoted cell may span lines. With `strict`, a
    misplaced quote raises `csv.Error`. A cell longer than `csv.field_size_limit()` always does.
    Headers, comments and blank lines are left to the caller's own rules.
    """
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
