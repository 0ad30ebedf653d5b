"""Reads a CSV body as a table of numbers. Rows in messages count from the top of the body.

A line is skipped only if it cannot be a record: it is blank, it is a `# ` comment, or it holds no
value and either stands above the table or starts with `#`. A doubtful line stays, and is refused,
since a lost row would shift every later answer onto the wrong record.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from sageserve.backends.codecs import columns
from sageserve.backends.codecs.csv_cells import CellError, is_missing, is_value, parse_cells
from sageserve.backends.codecs.csv_dialect import csv_rows
from sageserve.backends.codecs.parsing import not_a_record, to_lines
from sageserve.backends.codecs.values import Array
from sageserve.config.settings import Settings
from sageserve.config.validators import column_key
from sageserve.errors import BadRequest

Rows = Iterator[tuple[int, list[str]]]  # The number of each record's first line, and its cells.

MAX_HEADING_ROWS = 100

_SPACE_AFTER_QUOTE = re.compile(r'" +(?=[,;\t]|$)')
_QUOTE_WITHIN_CELL = re.compile(r'"(?<=[^,\r\n]")[^,\r\n]')
_COMMENT_LINE = re.compile(r"\s*#( |$)")
# A spreadsheet's errors, such as #N/A or #NV, are cells and not comments.
_COMMENT = re.compile(r"(?<![^\s\d])#(?: .*)?$|(?<=\d) *#[^\W\d][\w ]*$")
_ANY_CELL = re.compile(r'"[^"]*"|[^,;\t"]+')
_TAB_BETWEEN_CELLS = re.compile(r"[^,\s] *\t[\t ]*[^,\s]")
_PRINTED_NUMBER = re.compile(r"(tensor|array|np\.\w+)\(")
_STARTS_LIKE_A_NUMBER = re.compile(r"[-+.]*\d")


def read_csv(text: str, settings: Settings, allow_missing: bool) -> Array:
    """Read a 2-D array of float64, or of int64 where floats would round whole numbers."""
    lines, wanted = to_lines(text), tuple(settings.csv_columns)
    if (array := _read_plain(text, lines)) is not None:
        columns.check_width(array.shape[1], wanted)
        return array
    if wanted and (header := _find_header(lines, wanted)):
        start, delimiter, names = header
        picked = columns.positions(tuple(names), wanted, f"The CSV header in row {start}")
        _check_lines(lines, start, settings.batch_transform, allow_missing)
        starts_with_text = 0 not in picked and delimiter != " "
        rows = _rows(lines, start, delimiter, len(names) if starts_with_text else 0)
        table = _Table(rows, start, len(names))
        table.keep(picked)
    else:
        bare = [_without_comment(line) if "#" in line else line for line in lines]
        start, delimiter = _find_records(bare, allow_missing)
        _check_lines(bare, start, settings.batch_transform, allow_missing)
        table = _Table(_rows(bare, start, delimiter), start)
        if wanted:
            _refuse_other_headers(lines[: table.row_numbers[0] - 1], delimiter, wanted)
        table.drop_padding(bare[start - 1].split(delimiter) if start else [])
        columns.check_width(len(table.column_numbers), wanted)
    return table.to_array(delimiter, allow_missing)


def _read_plain(text: str, lines: list[str]) -> Array | None:
    """Read a body of nothing but numbers and commas quickly. The numbers may be quoted."""
    quotes = text.count('"')
    if quotes % 2 or (quotes and _QUOTE_WITHIN_CELL.search(text)):
        return None  # NumPy would forgive such misplaced quotes.
    try:
        array = np.loadtxt(lines, delimiter=",", comments=None, quotechar='"', ndmin=2)
    except ValueError:
        return None
    may_be_rounded = (np.abs(array) >= 2**53).any()
    return None if may_be_rounded or len(array) != len(lines) else array


class _Table:
    """The cells of a body's records, with the positions that messages give for them."""

    def __init__(self, rows: Rows, start: int, width: int = 0) -> None:
        """Collect rows that are all `width` wide, or by default as wide as the first."""
        self._cells: list[str] = []  # Row after row.
        self.row_numbers: list[int] = []
        first = start
        for number, row in rows:
            if not width:
                width, first = len(row), number
            if len(row) != width:
                raise BadRequest(
                    f"CSV row {number} is {len(row)} wide, but row {first} is {width} wide. "
                    "Give every row the same number of cells."
                )
            self._cells += row
            self.row_numbers.append(number)
        if not self._cells:
            raise BadRequest("The CSV body holds only comments or names. Send a row of numbers.")
        self.column_numbers = list(range(1, width + 1))

    def keep(self, indexes: list[int]) -> None:
        """Keep only these columns, in this order."""
        starts = range(0, len(self._cells), len(self.column_numbers))
        self._cells = [self._cells[start + index] for start in starts for index in indexes]
        self.column_numbers = [index + 1 for index in indexes]

    def drop_padding(self, header: list[str]) -> None:
        """Drop the columns that a header leaves unnamed, if they are just the empty ones."""
        width = len(self.column_numbers)
        headed = [index for index, name in enumerate(header) if name.strip('" ')]
        if len(header) == width > len(headed):
            filled = [i for i in range(width) if any(map(str.strip, self._cells[i::width]))]
            if headed and headed == filled:
                self.keep(headed)

    def to_array(self, delimiter: str, allow_missing: bool) -> Array:
        distinct = dict.fromkeys(self._cells)
        try:
            values = parse_cells(distinct, delimiter)
        except CellError as error:
            raise self._error(error.cell, str(error)) from None
        if not allow_missing and (cell := next(filter(is_missing, distinct), None)) is not None:
            raise self._error(cell, columns.MISSING_VALUE)
        numbers = values.values()
        has_long_ids = any(isinstance(number, int) for number in numbers)
        are_whole = (n is not None and abs(n) < 2**63 and n % 1 == 0 for n in numbers)
        dtype = np.int64 if has_long_ids and all(are_whole) else np.float64
        array = np.array([values[cell] for cell in self._cells], dtype)
        return array.reshape(len(self.row_numbers), -1)

    def _error(self, cell: str, problem: str) -> BadRequest:
        row, column = divmod(self._cells.index(cell), len(self.column_numbers))
        where = f"CSV row {self.row_numbers[row]}, column {self.column_numbers[column]}"
        shown = repr(cell.strip()[:40]) if cell.strip() else "the empty cell"
        return BadRequest(f"{where}: {shown} {problem}.")


def _rows(lines: list[str], start: int, delimiter: str, text_width: int = 0) -> Rows:
    """Split the lines from `start` on into records. A quoted cell may span lines.

    `text_width` is the table's width, if its first column may hold any text. A comment that is so
    wide could be a record, and is refused.
    """
    number = 0  # The line on which the current record starts, or 0 between records.

    def record_lines() -> Iterator[str]:
        nonlocal number
        for at, line in enumerate(lines[start:], start + 1):
            is_blank = not line.strip() and (delimiter != "\t" or "\t" not in line)
            is_comment = not number and _COMMENT_LINE.match(line)
            if is_comment and 0 < text_width <= line.count(delimiter) + 1:
                raise BadRequest(
                    f"CSV row {at} could be a comment or a record. "
                    "Remove it, or quote its first cell."
                )
            if number or not (is_blank or is_comment):
                number = number or at
                line = line.strip() if delimiter == " " else line
                yield (_SPACE_AFTER_QUOTE.sub('"', line) if '" ' in line else line) + "\n"

    try:
        for row in csv_rows(record_lines(), delimiter):
            yield number, row
            number = 0
    except csv.Error as error:
        raise BadRequest(
            f"CSV row {number} cannot be split into cells ({error}). Check its quotes."
        ) from None


def _check_lines(lines: list[str], start: int, batch_transform: bool, allow_missing: bool) -> None:
    """Refuse any line but a record in batch transform, and otherwise remove padding rows."""
    if batch_transform:
        if start:
            raise not_a_record(f"CSV row {start} is a header or a title")
        for number, line in enumerate(lines, 1):
            if not line.strip():
                raise not_a_record(f"CSV row {number} is blank or a comment")
    elif not allow_missing:  # Spreadsheets pad a sheet with rows of bare delimiters.
        while len(lines) > start + 1 and not lines[-1].strip(",; \t"):
            lines.pop()


def _find_header(lines: list[str], wanted: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """Find the line above the records with the most wanted names: its number, delimiter, cells."""
    keys = {column_key(name) for name in wanted}
    best, best_rank = None, 0.0
    for number, line in enumerate(lines[:MAX_HEADING_ROWS], 1):
        is_comment = _COMMENT_LINE.match(line)  # np.savetxt writes its header as a comment.
        for delimiter in ",;\t ":
            try:
                ((_, names),) = _rows([_COMMENT_LINE.sub("", line, 1)], 0, delimiter)
            except (BadRequest, ValueError):
                continue
            found = keys.intersection(map(column_key, names))
            # A comment, or a title split at its spaces, may mention a name by chance. So such a
            # line must have all the names, and it loses a tie.
            is_prose = is_comment or delimiter == " "
            rank = len(found) + (0 if is_prose else 0.5)
            is_candidate = found == keys or not is_prose
            if is_candidate and not all(map(is_value, found)) and rank > best_rank:
                best, best_rank = (number, delimiter, names), rank
        if best_rank > len(keys) or (not is_comment and _holds_value(line)):
            break
    return best


def _refuse_other_headers(above: list[str], delimiter: str, wanted: tuple[str, ...]) -> None:
    """Refuse to take columns by position below a line that may name them in another order."""
    for number, line in enumerate(above, 1):
        text, is_comment = _COMMENT_LINE.subn("", line, 1)
        names = tuple(name for name in re.split(f"[,;\t{delimiter}]", text) if name.strip('" '))
        mentions_a_name = any(column_key(name) in column_key(line) for name in wanted)
        if len(names) >= min(len(wanted), 2) and (mentions_a_name or not is_comment):
            columns.positions(names, wanted, f"The CSV header in row {number}")
            raise BadRequest(f"CSV row {number} has the names, but not as a header. Mend it.")


class _RecordShape(NamedTuple):
    """What a table's first record looks like, against which lines without a value are judged."""

    delimiter: str
    width: int  # The number of its cells that are not empty.
    delimiter_count: int

    def has_gaps(self, line: str) -> bool:
        """Whether a line could be one mistyped cell among missing values."""
        if self.delimiter == " ":
            return False
        cells = [cell.strip() for cell in line.split(self.delimiter)]
        is_wider = len(cells) > self.delimiter_count + 1
        return "" in cells and (is_wider or len(cells) - cells.count("") <= 1)

    def could_be_record(self, line: str) -> bool:
        cells = _filled_cells(line, self.delimiter)
        if _holds_value(line) or (self.delimiter == " " and any(map(is_value, cells))):
            return True
        is_alone = len(cells) == 1 and (self.width == 1 or self.has_gaps(line))
        if is_alone and _STARTS_LIKE_A_NUMBER.match(cells[0]):
            return True  # The line has no other cell to show that this one is a mistyped number.
        return (is_alone or len(cells) == self.width) and all(map(_is_spreadsheet_error, cells))


def _find_records(lines: list[str], allow_missing: bool) -> tuple[int, str]:
    """Return the index where the records start, and their delimiter.

    Lines among the records that start with `#` and cannot be records are blanked in place.
    """
    filled = (index for index, line in enumerate(lines) if line.strip(',; \t"'))
    top = next((i for i in islice(filled, MAX_HEADING_ROWS + 1) if _holds_value(lines[i])), None)
    if top is None:  # With no value in sight, all lines count as records, and are refused as such.
        return 0, _delimiter(lines)
    records = [line for line in lines[top:] if not line.lstrip().startswith("#")]
    delimiter = _delimiter(records or lines)
    width = len(_filled_cells(lines[top], delimiter))
    shape = _RecordShape(delimiter, width, lines[top].count(delimiter))

    start, is_below_title, keeps_gaps = 0, False, allow_missing
    for index, line in enumerate(lines[:top]):
        cells = _filled_cells(line, delimiter)
        if not cells:
            start = index + 1 if is_below_title else start
        elif shape.could_be_record(line):
            break
        # A line with gaps may be a record. Such a line is skipped only if a header follows it.
        elif not (keeps_gaps and shape.has_gaps(line)):
            _refuse_doubtful_header(line, index + 1, shape)
            start, is_below_title = index + 1, shape.has_gaps(line)
            keeps_gaps = keeps_gaps or len(cells) > 1
    for index, line in enumerate(lines[start:], start):
        is_marked = line.lstrip().startswith("#")
        if is_marked and not (shape.has_gaps(line) or shape.could_be_record(line)):
            lines[index] = ""
    return start, delimiter


def _refuse_doubtful_header(line: str, number: int, shape: _RecordShape) -> None:
    """Refuse a line of text that looks more like a damaged record than like a header."""
    try:
        (cells,) = csv_rows([line], shape.delimiter, strict=False)
    except csv.Error:  # A cell is longer than the csv module allows.
        cells = line.split(shape.delimiter)
    names = [cell.strip() for cell in cells if cell.strip()]
    if len(names) < 2 or (shape.delimiter == " " and len(names) != shape.width):
        return  # The line is a title, whose words may repeat.
    ((commonest, count),) = Counter(names).most_common(1)
    if count > 1:
        doubt = f"{commonest[:40]!r} is in it more than once"
    elif all(map(_STARTS_LIKE_A_NUMBER.match, names)):
        doubt = f"all its cells start with a digit, as {names[0][:40]!r} does"
    elif all(map(_PRINTED_NUMBER.match, names)):
        doubt = f"its cells are numbers as Python prints them, such as {names[0][:40]!r}"
    else:
        return
    raise BadRequest(
        f"CSV row {number} could be a header or a damaged record, since {doubt}. If it is a "
        "record, send numbers. If it is a header, remove it, or give each column a name of its own "
        "that starts with a letter."
    )


def _without_comment(line: str) -> str:
    """Remove a comment that fills a line or follows its values."""
    rest = _COMMENT.sub("", line)
    return rest if not rest.strip() or _holds_value(rest) else line


def _holds_value(line: str) -> bool:
    """Whether a line holds a value under any delimiter, so that an odd row is never a title."""
    if not any(map(str.isalpha, line)) and any(map(str.isdigit, line)):
        return True
    if any(map(is_value, _filled_cells(line, ","))):
        return True
    words = line.split()
    return bool(words) and all(map(is_value, words))


def _is_spreadsheet_error(cell: str) -> bool:
    """Whether a cell is like #N/A or #DIV/0!. In every language, these are in capitals."""
    return cell.startswith("#") and (cell.isupper() or any(map(str.isdigit, cell)))


def _filled_cells(line: str, delimiter: str) -> list[str]:
    """Split a line at spaces, or else at all the other delimiters, and drop the empty cells."""
    parts = line.split() if delimiter == " " else _ANY_CELL.findall(line)
    return [cell for part in parts if (cell := part.strip('" '))]


def _delimiter(lines: list[str]) -> str:
    """Tell which delimiter these records use. Spaces count only if all rows have as many cells."""
    data = "\n".join(lines)
    if ";" in data:
        return ";"
    if _TAB_BETWEEN_CELLS.search(data):
        return "\t"
    if "," in data or " " not in data:
        return ","
    rows = [line.strip() for line in lines if line.strip()]
    widths = {len(re.split(" +", row)) for row in rows}
    if len(widths) != 1 or widths == {1}:
        return ","
    if all(map(is_value, rows)):
        if re.search(r" 0\d\d\b", data):  # A cell has no leading zero, so these are thousands.
            return ","
        raise BadRequest(
            f"The CSV line {rows[0][:40]!r} could be one number or {widths.pop()}. Separate cells "
            "with commas, and write no thousands separator."
        )
    return " "
