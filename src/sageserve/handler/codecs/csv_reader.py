"""A CSV body as a table of numbers. Rows in messages count from the top of the body."""

import csv
import re
from dataclasses import dataclass
from itertools import compress, cycle

import numpy as np

from sageserve.errors import BadRequest
from sageserve.handler.codecs.csv_cells import CellError, is_missing, parse_cell, parse_cells
from sageserve.handler.codecs.text import not_a_record, to_lines
from sageserve.handler.codecs.values import Array

MAX_HEADING_ROWS = 100

# np.savetxt writes its header as a comment. A spreadsheet's #N/A or #DIV/0! is a cell.
_COMMENT = re.compile(r"(?<![^\s\d])#(?!(?i:n/a)|[A-Z/0]{3,6}[!?]).*")
_ANY_CELL = re.compile(r'"[^"]*"|[^,;\t"]+')
_TAB_BETWEEN_CELLS = re.compile(r"[^,\s] *\t[\t ]*[^,\s]")
_SPACE_AFTER_QUOTE = re.compile(r'" +(?=[,;\t]|$)')


@dataclass
class _Table:
    cells: list[str]  # Row after row.
    row_numbers: list[int]
    column_numbers: list[int]

    def drop_padding(self, header: list[str]) -> None:
        """Drop the columns that a header leaves unnamed, if they are just the empty ones."""
        width = len(self.column_numbers)
        named = [bool(name.strip('" ')) for name in header]
        if len(named) != width or all(named):
            return
        if named == [any(map(str.strip, self.cells[index::width])) for index in range(width)]:
            self.cells = list(compress(self.cells, cycle(named)))
            self.column_numbers = list(compress(self.column_numbers, named))

    def error(self, cell: str, problem: str) -> BadRequest:
        row, column = divmod(self.cells.index(cell), len(self.column_numbers))
        where = f"CSV row {self.row_numbers[row]}, column {self.column_numbers[column]}"
        shown = repr(cell.strip()[:40]) if cell.strip() else "the empty cell"
        return BadRequest(f"{where}: {shown} {problem}.")


def read_csv(text: str, *, allow_missing: bool, batch_transform: bool) -> Array:
    """Two dimensions of float64, or of int64 where floats would round whole numbers."""
    lines = to_lines(text)
    if (array := _read_plain(lines)) is not None:
        return array
    if "#" in text:
        lines = [_COMMENT.sub("", line) for line in lines]
    start = _first_data_row(lines)
    if batch_transform:
        _require_only_records(lines, start)
    elif not allow_missing:
        # Spreadsheets pad a sheet with rows of bare delimiters. Above data, or where missing
        # values are allowed, such a row could as well be a record, so it stays.
        while len(lines) > start + 1 and not lines[-1].strip(",; \t"):
            lines.pop()
    delimiter = _delimiter("\n".join(lines[start:]))
    table = _split(lines, start, delimiter)
    if start:
        table.drop_padding(lines[start - 1].split(delimiter))
    distinct = dict.fromkeys(table.cells)
    try:
        values = parse_cells(distinct, delimiter)
    except CellError as error:
        raise table.error(error.cell, str(error)) from None
    if not allow_missing and (cell := next(filter(is_missing, distinct), None)) is not None:
        raise table.error(
            cell, "is a missing value. Fill it in, or define predict_fn, which gets it as NaN"
        )
    return _to_array(table, values)


def _read_plain(lines: list[str]) -> Array | None:
    """The fast path, for nothing but numbers and commas."""
    try:
        array = np.loadtxt(lines, delimiter=",", comments=None, ndmin=2)
    except ValueError:
        return None
    may_be_rounded = (np.abs(array) >= 2**53).any()
    return None if may_be_rounded or len(array) != len(lines) else array


def _first_data_row(lines: list[str]) -> int:
    """The index of the row below the last title or header."""
    start = headings = 0
    below_title = False
    for index, line in enumerate(lines):
        if not line.strip(',; \t"'):
            # A spacer below a title. Below a header, it could be a record of missing values.
            start = index + 1 if below_title else start
            continue
        if _holds_data(line):
            return start
        start = index + 1
        below_title = len(_ANY_CELL.findall(line)) == 1 and line.endswith((",", ";", "\t"))
        headings += 1
        if headings > MAX_HEADING_ROWS:
            break
    return 0  # No data follows, so these rows are the data, and are reported as such.


def _holds_data(line: str) -> bool:
    """Splits at every delimiter, so that a row unlike the others is never taken for a title."""
    if not any(map(str.isalpha, line)) and any(map(str.isdigit, line)):
        return True
    cells = {cell.strip('" ') for cell in _ANY_CELL.findall(line)} - {""}
    return any(parse_cell(cell, mark) is not None for cell in cells for mark in ".,")


def _require_only_records(lines: list[str], start: int) -> None:
    if start:
        raise not_a_record(f"CSV row {start} is a header or a title")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            raise not_a_record(f"CSV row {number} is blank or a comment")


def _delimiter(data: str) -> str:
    if ";" in data:
        return ";"
    return "\t" if _TAB_BETWEEN_CELLS.search(data) else ","


def _split(lines: list[str], start: int, delimiter: str) -> _Table:
    cells: list[str] = []
    row_numbers: list[int] = []
    width = 0
    for number, line in enumerate(lines[start:], start + 1):
        if not line.strip() and delimiter not in line:
            continue
        row = _split_quoted(line, number, delimiter) if '"' in line else line.split(delimiter)
        width = width or len(row)
        if len(row) != width:
            raise BadRequest(
                f"CSV row {number} is {len(row)} wide, but row {row_numbers[0]} is {width} wide. "
                "Give every row the same number of cells."
            )
        cells += row
        row_numbers.append(number)
    if not cells:
        raise BadRequest("The CSV body holds only comments. Send at least one row of numbers.")
    return _Table(cells, row_numbers, list(range(1, width + 1)))


def _split_quoted(line: str, number: int, delimiter: str) -> list[str]:
    line = _SPACE_AFTER_QUOTE.sub('"', line)
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise BadRequest(
            f"CSV row {number} cannot be split into cells ({error}). Check its quotes."
        ) from None


def _to_array(table: _Table, values: dict[str, float | None]) -> Array:
    numbers = list(values.values())
    has_long_ids = any(isinstance(number, int) for number in numbers)
    whole = has_long_ids and all(n is not None and abs(n) < 2**63 and n % 1 == 0 for n in numbers)
    array = np.array([values[cell] for cell in table.cells], np.int64 if whole else np.float64)
    return array.reshape(len(table.row_numbers), -1)
