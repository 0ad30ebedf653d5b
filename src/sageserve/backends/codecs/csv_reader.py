"""A CSV body as a table of numbers. Rows in messages count from the top of the body."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sageserve.backends.codecs import columns
from sageserve.backends.codecs.csv_cells import CellError, is_missing, parse_cell, parse_cells
from sageserve.backends.codecs.parsing import not_a_record, to_lines
from sageserve.backends.codecs.values import Array
from sageserve.config.settings import Settings
from sageserve.config.validators import column_key
from sageserve.errors import BadRequest

Rows = Iterator[tuple[int, list[str]]]

_SPACE_AFTER_QUOTE = re.compile(r'" +(?=[,;\t]|$)')
_QUOTE_WITHIN_CELL = re.compile(r'"(?<=[^,\r\n]")[^,\r\n]')
_COMMENT_LINE = re.compile(r"\s*#( |$)")


@dataclass
class _Table:
    cells: list[str]  # Row after row.
    row_numbers: list[int]
    column_numbers: list[int]

    def keep(self, indexes: list[int]) -> None:
        starts = range(0, len(self.cells), len(self.column_numbers))
        self.cells = [self.cells[start + index] for start in starts for index in indexes]
        self.column_numbers = [index + 1 for index in indexes]

    def drop_padding(self, header: list[str]) -> None:
        """Drop the columns that a header leaves unnamed, if they are just the empty ones."""
        width = len(self.column_numbers)
        headed = [index for index, name in enumerate(header) if name.strip('" ')]
        if len(header) == width > len(headed):
            filled = [i for i in range(width) if any(map(str.strip, self.cells[i::width]))]
            if headed and headed == filled:
                self.keep(headed)

    def error(self, cell: str, problem: str) -> BadRequest:
        row, column = divmod(self.cells.index(cell), len(self.column_numbers))
        where = f"CSV row {self.row_numbers[row]}, column {self.column_numbers[column]}"
        shown = repr(cell.strip()[:40]) if cell.strip() else "the empty cell"
        return BadRequest(f"{where}: {shown} {problem}.")


def read_csv(text: str, options: Settings, *, allow_missing: bool) -> Array:
    """Two dimensions of float64, or of int64 where floats would round whole numbers."""
    lines, wanted = to_lines(text), tuple(options.csv_columns)
    if (array := _read_plain(text, lines)) is not None:
        columns.check_width(array.shape[1], wanted)
        return array
    header = _find_header(lines, wanted) if wanted else None
    if header:
        start, delimiter, names = header
        picked = columns.positions(tuple(names), wanted, f"The CSV header in row {start}")
    else:
        original = lines
        lines, start, delimiter = find_table(lines, allow_missing=allow_missing)
        names = lines[start - 1].split(delimiter) if start else []
    if options.batch_transform:
        _require_only_records(lines, start)
    elif not allow_missing:  # Spreadsheets pad a sheet with rows of bare delimiters.
        while len(lines) > start + 1 and not lines[-1].strip(",; \t"):
            lines.pop()
    width = len(names) if header else 0
    text_width = width if header and 0 not in picked and delimiter != " " else 0
    table = _split(_rows(lines, start, delimiter, text_width), start, width)
    if header:
        table.keep(picked)
    else:
        if wanted:
            _refuse_other_headers(original[: table.row_numbers[0] - 1], delimiter, wanted)
        table.drop_padding(names)
        columns.check_width(len(table.column_numbers), wanted)
    distinct = dict.fromkeys(table.cells)
    try:
        values = parse_cells(distinct, delimiter)
    except CellError as error:
        raise table.error(error.cell, str(error)) from None
    if not allow_missing and (cell := next(filter(is_missing, distinct), None)) is not None:
        raise table.error(cell, columns.MISSING_VALUE)
    return _to_array(table, values)


def _read_plain(text: str, lines: list[str]) -> Array | None:
    """The fast path, for nothing but numbers and commas. The numbers may be quoted."""
    if (quotes := text.count('"')) % 2 or (quotes and _QUOTE_WITHIN_CELL.search(text)):
        return None  # NumPy would forgive these.
    try:
        array = np.loadtxt(lines, delimiter=",", comments=None, quotechar='"', ndmin=2)
    except ValueError:
        return None
    may_be_rounded = (np.abs(array) >= 2**53).any()
    return None if may_be_rounded or len(array) != len(lines) else array


def _find_header(lines: list[str], wanted: Sequence[str]) -> tuple[int, str, list[str]] | None:
    """The number of the line above the records with most wanted names, its delimiter and cells."""
    keys = {column_key(name) for name in wanted}
    best, most = None, 0
    for number, line in enumerate(lines[:MAX_HEADING_ROWS], 1):
        is_comment = _COMMENT_LINE.match(line)  # np.savetxt writes its header as one.
        for delimiter in ",;\t ":
            try:
                ((_, names),) = _rows([_COMMENT_LINE.sub("", line, 1)], 0, delimiter)
            except (BadRequest, ValueError):
                continue
            found = keys.intersection(map(column_key, names))
            # A comment, or a title split at its spaces, may mention a name by chance.
            is_whole = found == keys or not (is_comment or delimiter == " ")
            rank = len(found) + (0 if is_comment or delimiter == " " else 0.5)
            if is_whole and not all(map(is_value, found)) and rank > most:
                best, most = (number, delimiter, names), rank  # type: ignore[assignment]
        if most > len(keys) or (not is_comment and holds_value(line)):
            break
    return best


def _refuse_other_headers(above: list[str], delimiter: str, wanted: tuple[str, ...]) -> None:
    """Columns must not go by position below a line that may name them otherwise."""
    for number, line in enumerate(above, 1):
        text, is_comment = _COMMENT_LINE.subn("", line, 1)
        names = tuple(name for name in re.split(f"[,;\t{delimiter}]", text) if name.strip('" '))
        is_about_them = any(column_key(name) in column_key(line) for name in wanted)
        if len(names) >= min(len(wanted), 2) and (is_about_them or not is_comment):
            columns.positions(names, wanted, f"The CSV header in row {number}")
            raise BadRequest(f"CSV row {number} has the names, but not as a header. Mend it.")


def _require_only_records(lines: list[str], start: int) -> None:
    if start:
        raise not_a_record(f"CSV row {start} is a header or a title")
    for number, line in enumerate(lines, 1):
        if not line.strip():
            raise not_a_record(f"CSV row {number} is blank or a comment")


def _split(rows: Rows, start: int, width: int) -> _Table:
    """`width` is the header's, if columns go by name."""
    cells: list[str] = []
    row_numbers: list[int] = []
    first = start
    for number, row in rows:
        if not width:
            width, first = len(row), number
        if len(row) != width:
            raise BadRequest(
                f"CSV row {number} is {len(row)} wide, but row {first} is {width} wide. "
                "Give every row the same number of cells."
            )
        cells += row
        row_numbers.append(number)
    if not cells:
        raise BadRequest("The CSV body holds only comments or names. Send a row of numbers.")
    return _Table(cells, row_numbers, list(range(1, width + 1)))


def _rows(lines: list[str], start: int, delimiter: str, text_width: int = 0) -> Rows:
    """Each record's cells, after the number of its first line. Quoted text may hold line ends.

    `text_width` is the table's width, if its first column may hold any text.
    """
    number = 0

    def source() -> Iterator[str]:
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
        for row in csv.reader(source(), delimiter=delimiter, skipinitialspace=True, strict=True):
            yield number, row
            number = 0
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


MAX_HEADING_ROWS = 100

# A spreadsheet's errors, such as #N/A or #NV, are cells.
_COMMENT = re.compile(r"(?<![^\s\d])#(?: .*)?$|(?<=\d) *#[^\W\d][\w ]*$")
_ANY_CELL = re.compile(r'"[^"]*"|[^,;\t"]+')
_TAB_BETWEEN_CELLS = re.compile(r"[^,\s] *\t[\t ]*[^,\s]")
_PRINTED_NUMBER = re.compile(r"(tensor|array|np\.\w+)\(")
_STARTS_LIKE_A_NUMBER = re.compile(r"[-+.]*\d")


def find_table(lines: list[str], *, allow_missing: bool) -> tuple[list[str], int, str]:
    """The lines with comments blanked, the index where the records start, and their delimiter."""
    lines = [_without_comment(line) if "#" in line else line for line in lines]
    filled = (index for index, line in enumerate(lines) if line.strip(',; \t"'))
    candidates = zip(filled, range(MAX_HEADING_ROWS + 1), strict=False)
    top = next((index for index, _ in candidates if holds_value(lines[index])), None)
    if top is None:  # Then these lines are the records, and are refused as such.
        return lines, 0, _delimiter(lines)
    records = [line for line in lines[top:] if not line.lstrip().startswith("#")]
    delimiter = _delimiter(records or lines)
    width = len(_cells(lines[top], delimiter))

    def has_gaps(line: str) -> bool:
        """Whether it could be one mistyped cell among missing values."""
        cells = [cell.strip() for cell in line.split(delimiter)] if delimiter != " " else []
        is_wider = len(cells) > lines[top].count(delimiter) + 1
        return "" in cells and (is_wider or len(cells) - cells.count("") <= 1)

    def could_be_record(line: str) -> bool:
        cells = _cells(line, delimiter)
        if holds_value(line) or (delimiter == " " and any(map(is_value, cells))):
            return True
        is_alone = len(cells) == 1 and (width == 1 or has_gaps(line))
        if is_alone and _STARTS_LIKE_A_NUMBER.match(cells[0]):
            return True  # No other cell can show that it is mistyped.
        return (is_alone or len(cells) == width) and all(map(_is_error, cells))

    start, below_title, gaps_count = 0, False, allow_missing
    for index, line in enumerate(lines[:top]):
        if not _cells(line, delimiter):
            start = index + 1 if below_title else start
        elif could_be_record(line):
            break
        elif not (gaps_count and has_gaps(line)):  # That stays, unless a header follows.
            _refuse_doubtful_header(line, index + 1, delimiter, width)
            start, below_title = index + 1, has_gaps(line)
            gaps_count = gaps_count or len(_cells(line, delimiter)) > 1
    for index, line in enumerate(lines[start:], start):
        if line.lstrip().startswith("#") and not (has_gaps(line) or could_be_record(line)):
            lines[index] = ""
    return lines, start, delimiter


def _refuse_doubtful_header(line: str, number: int, delimiter: str, width: int) -> None:
    """Refuse a line of text that looks more like a damaged record than like a header."""
    try:
        (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    except csv.Error:  # A cell is longer than the csv module allows.
        cells = line.split(delimiter)
    names = [name for cell in cells if (name := cell.strip())]
    if len(names) < 2 or (delimiter == " " and len(names) != width):
        return  # It is a title, whose words may repeat.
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
    rest = _COMMENT.sub("", line)
    return rest if not rest.strip() or holds_value(rest) else line


def is_value(cell: str) -> bool:
    return any(parse_cell(cell, mark) is not None for mark in ".,")


def holds_value(line: str) -> bool:
    """Splits at every delimiter, so that a row unlike the others is never taken for a title."""
    if not any(map(str.isalpha, line)) and any(map(str.isdigit, line)):
        return True
    words = line.split()
    return any(map(is_value, _cells(line, ","))) or (bool(words) and all(map(is_value, words)))


def _is_error(cell: str) -> bool:
    """Spreadsheets write theirs in capitals, in every language."""
    return cell.startswith("#") and (cell.isupper() or any(map(str.isdigit, cell)))


def _cells(line: str, delimiter: str) -> list[str]:
    """Those that are not empty."""
    parts = line.split() if delimiter == " " else _ANY_CELL.findall(line)
    return [cell for part in parts if (cell := part.strip('" '))]


def _delimiter(lines: list[str]) -> str:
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
        if re.search(r" 0\d\d\b", data):  # No cell is written so.
            return ","
        raise BadRequest(
            f"The CSV line {rows[0][:40]!r} could be one number or {widths.pop()}. Separate cells "
            "with commas, and write no thousands separator."
        )
    return " "
