"""Split a file into records, as a job's SplitType does, and gather them into requests."""

import csv
import functools
import io
import itertools
import re
import struct
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from sageserve.cli.inputs import InputError, encode_text, split_rows

Record = tuple[int, bytes]  # Its line or its position, from 1, and its bytes as they are sent.

BLANK = b"\n"

_RECORDIO_MAGIC = struct.pack("<I", 0xCED7230A)
_RECORDIO_LENGTH_BITS = 29
_RECORDIO_LAST_PARTS = (0, 3)  # A record is one whole part (0), or parts marked 1, 2, ... and 3.


class RecordError(InputError):
    """The message says what is wrong with the records from `first` to `last`."""

    def __init__(self, message: str, first: int, last: int | None = None) -> None:
        super().__init__(message)
        self.first, self.last = first, last or first


@dataclass
class MiniBatch:
    numbers: "array[int]" = field(default_factory=lambda: array("Q"))
    records: list[bytes] = field(default_factory=list)
    size: int = 0

    def halves(self) -> Iterator["MiniBatch"]:
        middle = len(self.records) // 2
        for part in (slice(middle), slice(middle, None)):
            yield MiniBatch(
                self.numbers[part], self.records[part], sum(map(len, self.records[part]))
            )

    def error(self, message: str) -> RecordError:
        return RecordError(message, self.numbers[0], self.numbers[-1])


def batches(records: Iterable[Record], limit: int, single: bool) -> Iterator[MiniBatch]:
    """As many records as fit in `limit` bytes, or one at a time."""
    batch = MiniBatch()
    for number, record in records:
        if batch.records and (single or batch.size + len(record) > limit):
            yield batch
            batch = MiniBatch()
        batch.numbers.append(number)
        batch.records.append(record)
        batch.size += len(record)
    if batch.records:
        yield batch


def whole_file(stream: io.BufferedReader, limit: int) -> Iterator[Record]:
    body = stream.read(limit + 1)
    if len(body) > limit:
        raise RecordError(
            f"It is over the payload limit of {limit:,} bytes. Split it with --split-type, or "
            "raise --max-payload-mb.", 1,
        )  # fmt: skip
    if body:
        yield 1, body


def text_lines(text: io.TextIOWrapper, delimiter: str | None, limit: int) -> Iterator[Record]:
    """Lines that end in LF, less the blank ones at the end. With a delimiter, a table's rows."""
    lines = iter(functools.partial(text.readline, limit + 1), "")
    number = blanks = 0
    for line in lines:
        number += 1
        if len(line) > limit:
            raise _too_large(number, limit)
        line = line.removeprefix("\ufeff")  # Joining files leaves one at the start of each.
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


def without_padding(rows: Iterable[Record], delimiter: str) -> Iterator[Record]:
    """Drop the rows of empty cells with which a spreadsheet ends a table. Earlier ones stay."""
    # In many languages, a spreadsheet's CSV is separated by semicolons.
    cell, separator = rb' *(?:"" *)?', rb"\t" if delimiter == "\t" else rb"[,;\t]"
    is_empty = re.compile(rb"\n|(?:%s%s)+%s\n" % (cell, separator, cell)).fullmatch
    # A sheet may end in a million such rows, so each run of equal ones is held as a count.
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


def refusing_blanks(lines: Iterable[Record]) -> Iterator[Record]:
    """A parser would pass over a blank line, and every result below it would move up."""
    for number, line in lines:
        if line == BLANK:
            raise RecordError(
                "It is blank, so the results would not pair with the lines. Remove it.", number
            )
        yield number, line


def _row_from(line: str, rest: Iterator[str], delimiter: str, number: int, limit: int) -> list[str]:
    """The lines of the row that starts with this one: several, if a quoted cell has a break."""
    parts: list[str] = []

    def taken() -> Iterator[str]:
        size = 0
        for part in itertools.chain([line], rest):
            parts.append(part)
            if (size := size + len(part)) > limit:
                raise csv.Error(f"a quote is not closed within the limit of {limit:,} bytes")
            yield part
        raise csv.Error("a quote is not closed")

    try:
        next(split_rows(taken(), delimiter))
        if len(parts) > 1:  # A stray quote would swallow the rows up to the next one.
            next(split_rows(parts, delimiter, strict=True))
    except csv.Error as error:
        raise RecordError(
            f"The row cannot be split into cells ({error}). Close its quotes, and double those "
            "inside a quoted cell.", number,
        ) from None  # fmt: skip
    return parts


def tfrecords(stream: io.BufferedReader, limit: int, bare: bool) -> Iterator[Record]:
    """Each is a length and its checksum, and then the data and theirs. `bare` keeps the data."""
    for number in itertools.count(1):
        if not stream.peek(1):
            return
        head = _exactly(stream, 12, number, "TFRecord")
        (length,) = struct.unpack_from("<Q", head)
        if length + 16 > limit:
            raise _too_large(number, limit)
        rest = _exactly(stream, length + 4, number, "TFRecord")
        yield number, rest[:length] if bare else head + rest


def recordio(stream: io.BufferedReader, limit: int, bare: bool) -> Iterator[Record]:
    """Each part is a magic number, a flag and a length, and data padded to four bytes."""
    for number in itertools.count(1):
        if not stream.peek(1):
            return
        framed, data, flag = bytearray(), [], None
        while flag not in _RECORDIO_LAST_PARTS:
            magic, word = struct.unpack("<4sI", head := _exactly(stream, 8, number, "RecordIO"))
            if magic != _RECORDIO_MAGIC:
                raise RecordError("It does not start as RecordIO does. Check --split-type.", number)
            flag, length = divmod(word, 1 << _RECORDIO_LENGTH_BITS)
            if len(framed) + len(head) + (padded := length + -length % 4) > limit:
                raise _too_large(number, limit)
            rest = _exactly(stream, padded, number, "RecordIO")
            framed += head + rest
            data.append(rest[:length])
        # A writer cuts a record where it holds the magic number, and leaves that out.
        yield number, _RECORDIO_MAGIC.join(data) if bare else bytes(framed)


def _exactly(stream: io.BufferedReader, count: int, number: int, kind: str) -> bytes:
    if len(data := stream.read(count)) < count:
        raise RecordError(f"The file ends inside it. Check that it is whole, and {kind}.", number)
    return data


def _too_large(number: int, limit: int) -> RecordError:
    return RecordError(
        f"The record is over the payload limit of {limit:,} bytes. Raise --max-payload-mb, or "
        "check --split-type.", number,
    )  # fmt: skip
