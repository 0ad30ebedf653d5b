"""Which lines of a CSV body are records, and what separates their cells.

A line is skipped only if it cannot be a record: it is blank, it is a `# ` comment, or it holds no
value and either stands above the table or starts with `#`. In doubt it stays, and is refused.
"""

import csv
import re
from collections import Counter

from sageserve.backends.codecs.csv_cells import parse_cell
from sageserve.errors import BadRequest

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
