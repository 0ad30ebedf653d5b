"""Reads the number in a CSV cell, as spreadsheets in any locale write it."""

import math
import re
from collections.abc import Collection

MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "null", "none", "?", "-", "\\n"})
_TRUTH = {"true": 1.0, "false": 0.0}
_GROUPED = {  # A number with thousands separators, for each decimal mark.
    ".": re.compile(r"[-+]?[1-9]\d{0,2}([,' \xa0\u202f])\d{3}(?:\1\d{3})*(?:\.\d*)?"),
    ",": re.compile(r"[-+]?[1-9]\d{0,2}([.' \xa0\u202f])\d{3}(?:\1\d{3})*(?:,\d*)?"),
}
_EXACT_IN_FLOAT = 2**53


class CellError(Exception):
    """A cell cannot be read. The table that holds it adds the row and the column."""

    def __init__(self, cell: str, problem: str) -> None:
        super().__init__(problem)
        self.cell = cell


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in MISSING


def is_value(cell: str) -> bool:
    """Whether a cell is a number under either decimal mark, or a missing value."""
    return any(parse_cell(cell, mark) is not None for mark in ".,")


def parse_cell(cell: str, decimal_mark: str) -> float | None:
    """Return the cell's value, NaN for a missing one, or None if it is not a number."""
    cell = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if cell in MISSING:
        return math.nan
    if cell in _TRUTH:
        return _TRUTH[cell]
    if grouped := _GROUPED[decimal_mark].fullmatch(cell):
        cell = cell.replace(grouped[1], "")
    if "_" in cell or (decimal_mark == "," and "." in cell):
        return None
    try:
        value = float(cell.replace(decimal_mark, "."))
    except ValueError:
        return None
    if _EXACT_IN_FLOAT <= abs(value) < 2**64 and len(cell) <= 20 and cell.lstrip("+-").isdigit():
        return int(cell)  # A float would round this long id.
    return value


def parse_cells(cells: Collection[str], delimiter: str) -> dict[str, float | None]:
    """Map each cell to its value, under the one decimal mark that fits them all."""
    usual, other = (",", ".") if delimiter == ";" else (".", ",")
    values = {cell: parse_cell(cell, usual) for cell in cells}
    if not any(other in cell for cell in cells) and None not in values.values():
        return values
    alternatives = {cell: parse_cell(cell, other) for cell in cells}
    fitting = [reading for reading in (values, alternatives) if None not in reading.values()]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        cell = next(cell for cell in cells if other in cell)
        raise CellError(
            cell,
            f"could mean {values[cell]:.15g} or {alternatives[cell]:.15g}. Send comma-separated "
            "numbers with a decimal point and no thousands separator",
        )
    for cell in cells:
        if values[cell] is None and alternatives[cell] is None:
            raise CellError(cell, "is not a number. Send numbers only, or define input_fn")
    cell = next(cell for cell in cells if values[cell] is None)
    raise CellError(cell, "has another decimal mark than other cells. Use the same one in all")
