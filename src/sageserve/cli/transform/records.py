"""Split a file into records, as a job's SplitType does, and gather them into requests."""

import csv
import functools
import io
import itertools
import re
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from sageserve.cli.data_files import InputError, encode_text, split_rows

Record = tuple[int, bytes]  # A record's line or position, counted from 1, and the bytes to send.

BLANK = b"\n"

_RECORDIO_MAGIC = struct.pack("<I", 0xCED7230A)
_RECORDIO_LENGTH_BITS = 29
_RECORDIO_LAST_PARTS = (0, 3)  # A record is one whole part (0), or parts marked 1, 2, ... and 3.


class RecordError(InputError):
    """A fault in the records from `first` to `last`. The caller adds the file's name."""

    def __init__(self, message: str, first: int, last: int | None = None, details: str = ""):
        super().__init__(message, details)
        self.first, self.last = first, last or first


@dataclass
class MiniBatch:
    """The records of one request, their numbers in the file, and their size in bytes."""

    numbers: "array[int]" = field(default_factory=lambda: array("Q"))
    records: list[bytes] = field(default_factory=list)
    size: int = 0

    def add(self, number: int, record: bytes) -> None:
        self.numbers.append(number)
        self.records.append(record)
        self.size += len(record)

    def halves(self) -> Iterator["MiniBatch"]:
        middle = len(self.records) // 2
        for part in (slice(middle), slice(middle, None)):
            records = self.records[part]
            yield MiniBatch(self.numbers[part], records, sum(map(len, records)))

    def error(self, message: str, details: str = "") -> RecordError:
        return RecordError(message, self.numbers[0], self.numbers[-1], details)


def batches(records: Iterable[Record], limit: int, single: bool) -> Iterator[MiniBatch]:
    """Gather as many records as fit in `limit` bytes, or with `single`, one at a time."""
    batch = MiniBatch()
    for number, record in records:
        if batch.records and (single or batch.size + len(record) > limit):
            yield batch
            batch = MiniBatch()
        batch.add(number, record)
    if batch.records:
        yield batch


def whole_file(stream: io.BufferedReader, limit: int) -> Iterator[Record]:
    """Yield the whole file as one record, or nothing if it is empty."""
    body = stream.read(limit + 1)
    if len(body) > limit:
        advice = "Split it with --split-type, or raise --max-payload-mb."
        raise RecordError(f"It is over the payload limit of {limit:,} bytes. {advice}", 1)
    if body:
        yield 1, body


def text_lines(text: io.TextIOWrapper, delimiter: str | None, limit: int) -> Iterator[Record]:
    """Split text into records that end in LF, and drop the blank lines at its end.

    With a delimiter, a record is a table's row, which may span lines.
    """
    lines = iter(functools.partial(text.readline, limit + 1), "")
    number = blanks = 0
    for line in lines:
        number += 1
        if len(line) > limit:
            raise _too_large(number, limit)
        line = line.removeprefix("\ufeff")  # Joining files leaves a BOM at the start of each.
        if not line.strip() and not (delimiter and delimiter in line):
            blanks += 1
            continue
        if blanks:
            yield from ((blank, BLANK) for blank in range(number - blanks, number))
        first, blanks = number, 0
        if delimiter and '"' in line:
            parts = _row_from(line, lines, delimiter, number, limit)
            line, number = "".join(parts), number + len(parts) - 1
        record = encode_text(line if line.endswith("\n") else line + "\n")
        if len(record) > limit:
            raise _too_large(first, limit)
        yield first, record


def without_padding(
    rows: Iterable[Record], delimiter: str, on_dropped: Callable[[int], None]
) -> Iterator[Record]:
    """Drop the rows of empty cells with which a spreadsheet ends a table. Earlier ones stay.

    `on_dropped` gets their number, since they could also be records with every value missing.
    """
    # In many languages, a spreadsheet's CSV is separated by semicolons.
    cell, separator = rb' *(?:"" *)?', rb"\t" if delimiter == "\t" else rb"[,;\t]"
    is_empty = re.compile(rb"\n|(?:%s%s)+%s\n" % (cell, separator, cell)).fullmatch
    # A sheet may end in a million such rows, so a run of equal ones is (first, row, count).
    held: list[tuple[int, bytes, int]] = []
    for number, row in rows:
        if not is_empty(row):
            for first, empty, count in held:
                yield from zip(range(first, first + count), itertools.repeat(empty))
            held.clear()
            yield number, row
        elif held and held[-1][1] == row:
            first, _, count = held[-1]
            held[-1] = first, row, count + 1
        else:
            held.append((number, row, 1))
    on_dropped(sum(count for _, row, count in held if row != BLANK))


def refusing_blanks(lines: Iterable[Record]) -> Iterator[Record]:
    """Raise at a blank line. A parser would skip it, and every later result would move up."""
    for number, line in lines:
        if line == BLANK:
            problem = "It is blank, so the results would not pair with the lines."
            raise RecordError(f"{problem} Remove it.", number)
        yield number, line


def _row_from(line: str, rest: Iterator[str], delimiter: str, number: int, limit: int) -> list[str]:
    """Return the lines of the row that starts at `line`: several, if a quoted cell has a break."""
    parts: list[str] = []

    def taken() -> Iterator[str]:
        size = 0
        for part in itertools.chain([line], rest):
            parts.append(part)
            size += len(part)
            if size > limit:
                raise csv.Error(f"a quote is not closed within the limit of {limit:,} bytes")
            yield part
        raise csv.Error("a quote is not closed")

    try:
        next(split_rows(taken(), delimiter))
        if len(parts) > 1:  # A stray quote would swallow the rows up to the next one.
            next(split_rows(parts, delimiter, strict=True))
    except csv.Error as error:
        advice = "Close its quotes, and double those inside a quoted cell."
        problem = f"The row cannot be split into cells ({error})."
        raise RecordError(f"{problem} {advice}", number) from None
    return parts


def tfrecords(stream: io.BufferedReader, limit: int, bare: bool) -> Iterator[Record]:
    """Split a TFRecord file. With `bare`, each record's framing is removed.

    A record is a length, the length's checksum, the data, and the data's checksum.
    """
    for number in itertools.count(1):
        if not stream.peek(1):
            return
        head = _read_exactly(stream, 12, number, "TFRecord")
        (length,) = struct.unpack_from("<Q", head)
        if length + 16 > limit:
            raise _too_large(number, limit)
        rest = _read_exactly(stream, length + 4, number, "TFRecord")
        yield number, rest[:length] if bare else head + rest


def recordio(stream: io.BufferedReader, limit: int, bare: bool) -> Iterator[Record]:
    """Split a RecordIO file. With `bare`, each record's framing is removed.

    Each part of a record is a magic number, a flag and a length, and data padded to four bytes.
    """
    for number in itertools.count(1):
        if not stream.peek(1):
            return
        framed, data, flag = bytearray(), [], None
        while flag not in _RECORDIO_LAST_PARTS:
            head = _read_exactly(stream, 8, number, "RecordIO")
            magic, word = struct.unpack("<4sI", head)
            if magic != _RECORDIO_MAGIC:
                raise RecordError("It does not start as RecordIO does. Check --split-type.", number)
            flag, length = divmod(word, 1 << _RECORDIO_LENGTH_BITS)
            padded = length + -length % 4
            if len(framed) + len(head) + padded > limit:
                raise _too_large(number, limit)
            rest = _read_exactly(stream, padded, number, "RecordIO")
            framed += head + rest
            data.append(rest[:length])
        # A writer splits a record wherever it contains the magic number, and drops that number.
        yield number, _RECORDIO_MAGIC.join(data) if bare else bytes(framed)


def _read_exactly(stream: io.BufferedReader, count: int, number: int, kind: str) -> bytes:
    if len(data := stream.read(count)) < count:
        raise RecordError(f"The file ends inside it. Check that it is whole, and {kind}.", number)
    return data


def _too_large(number: int, limit: int) -> RecordError:
    advice = "Raise --max-payload-mb, or check --split-type."
    return RecordError(f"The record is over the payload limit of {limit:,} bytes. {advice}", number)
