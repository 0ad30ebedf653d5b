"""A job's DataProcessing: filter the input, join it with the reply, and filter the result."""

import csv
import functools
import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jsonpath
import orjson
from jsonpath.segments import JSONPathChildSegment
from jsonpath.selectors import IndexSelector, NameSelector, SliceSelector, WildcardSelector

from sageserve.cli.data_files import encode_text, open_body, split_rows
from sageserve.cli.sample import Response
from sageserve.cli.terminal import counted, printable
from sageserve.cli.transform.records import BLANK, MiniBatch, RecordError, text_lines
from sageserve.config.media_types import Format, delimiter_of, structure_of
from sageserve.config.validators import MAX_INT
from sageserve.text import to_text

_MAX_LENGTH = 63  # The longest filter that the service's API takes.
# The service lists these operators when it refuses a path. An underscore is not among them.
_REFUSED_CHARACTER = re.compile(r"[^A-Za-z0-9$\[\]*. ,:'-]")
# SageMaker's guide writes $.a.['b','c'], with a dot that the standard does not have.
_DOT_BEFORE_BRACKET = re.compile(r"""('(?:\\.|[^'])*'|"(?:\\.|[^"])*")|(?<!\.)\.(?=\[)""")
_SUBSET = "Use only $, .name, ['a','b'], [0,-1], [1:] and *, as SageMaker does"
_INPUT, _OUTPUT = "SageMakerInput", "SageMakerOutput"
_OTHER_DELIMITERS = {
    ";": "semicolons. Save the file with commas between cells and points in numbers",
    "\t": "tabs. Give --content-type text/tab-separated-values",
}
_LOCAL_NUMBER = re.compile(r"\s*[-+]?\d[\d.\s]*(,\d+)?(e[-+]?\d+)?\s*", re.I)  # Such as 1.200,5.


class RecordFilter:
    """An InputFilter or OutputFilter, in the subset of JSONPath that SageMaker takes.

    A wrong path, or a record that lacks what it names, raises ValueError with a user's message.

    A range leaves out its end. SageMaker's guide says that the end is included, but AWS's own
    examples rely on its being left out.
    """

    def __init__(self, text: str, flag: str) -> None:
        self.name = f"{flag} {printable(text)}"
        self._steps = self._parse(text)
        self.warnings = [
            f"{self.name} works here, but a real job may refuse it, because {reason}."
            for reason in _reasons_to_refuse(text, self._steps)
        ]
        # A table's rows are alike, so the path is followed once for each width.
        self._columns = functools.lru_cache(maxsize=16)(lambda n: self.select(list(range(n))))

    @property
    def fits_rows(self) -> bool:
        """Whether the path can apply to CSV rows: it has one level, and no names."""
        first, *deeper = self._steps
        return not deeper and not any(isinstance(selector, NameSelector) for selector in first)

    def cells(self, row: list[str]) -> list[str]:
        columns = self._columns(len(row))
        return [row[at] for at in columns] if isinstance(columns, list) else [row[columns]]

    def select(self, value: Any) -> Any:
        """Apply the path. One name or index gives a value, names an object, the rest an array."""
        root = jsonpath.JSONPathMatch(
            filter_context={}, obj=value, parent=None, path="$", parts=(), root=value
        )
        return self._follow(root, 0)

    def _follow(self, node: jsonpath.JSONPathMatch, depth: int) -> Any:
        if depth == len(self._steps):
            return node.obj
        step = self._steps[depth]
        found = [child for selector in step for child in self._resolve(selector, node)]
        node.children.clear()  # Break the reference cycle, so that memory is freed at once.
        values = [self._follow(child, depth + 1) for child in found]
        if len(step) == 1 and isinstance(step[0], NameSelector | IndexSelector):
            return values[0]
        if all(isinstance(selector, NameSelector) for selector in step):
            return {selector.name: value for selector, value in zip(step, values, strict=True)}
        return values

    def _resolve(self, selector: Any, node: jsonpath.JSONPathMatch) -> list[Any]:
        """Return what a selector matches. Unlike JSONPath, the service fails if that is missing."""
        found = list(selector.resolve(node))
        value = node.obj
        if isinstance(selector, SliceSelector) and isinstance(value, list):
            start, stop = selector.slice.start or 0, selector.slice.stop or 0
            if start < -len(value) or stop > len(value):
                found = []
        if found or (isinstance(selector, WildcardSelector) and value in ([], {})):
            return found
        if isinstance(value, dict):
            has = f"the keys {printable(', '.join(value), 200)}" if value else "no keys"
        else:
            has = counted(len(value), "item") if isinstance(value, list) else "a single value"
        where = "the record" if node.parent is None else printable(node.path)
        raise ValueError(
            f"{self.name} asks for more than is there: {where} has {has}. Mend the filter or the "
            "record"
        )

    def _parse(self, text: str) -> list[tuple[Any, ...]]:
        """Compile a path into its steps, each a tuple of selectors."""
        if not text.startswith("$"):
            raise ValueError(f"{self.name} must start with $. Put it in single quotes for a shell")
        try:
            path = jsonpath.compile(_DOT_BEFORE_BRACKET.sub(lambda found: found[1] or "", text))
        except jsonpath.JSONPathError as error:
            reason = printable(str(error.message))
            raise ValueError(f"{self.name} is not JSONPath ({reason}). {_SUBSET}") from None
        if not (isinstance(path, jsonpath.JSONPath) and all(map(_is_supported, path.segments))):
            raise ValueError(f"{self.name} is more than a job can take. {_SUBSET}")
        steps = [segment.selectors for segment in path.segments]
        if any(_is_empty_range(selector) for step in steps for selector in step):
            raise ValueError(
                f"{self.name} has a range that selects nothing. A range leaves out its end, so "
                "[0:2] is the first two items"
            )
        return steps


def _reasons_to_refuse(text: str, steps: list[tuple[Any, ...]]) -> Iterator[str]:
    """Yield why SageMaker is known to refuse a path like this, though its meaning is clear."""
    if len(text) > _MAX_LENGTH:
        yield f"it is longer than {_MAX_LENGTH} characters"
    if found := _REFUSED_CHARACTER.search(text):
        yield (
            f"it holds {found[0]!r}. Use names of only letters and digits, and put them in "
            "single quotes"
        )
    if any(len(step) > 1 and isinstance(each, SliceSelector) for step in steps for each in step):
        yield "it has a range inside a list. Use a single range, or list every index"


def _is_empty_range(selector: Any) -> bool:
    """Whether a selector is a slice that selects nothing from an array of any length."""
    if not isinstance(selector, SliceSelector) or selector.slice.stop is None:
        return False
    start, stop = selector.slice.start or 0, selector.slice.stop
    return bool(stop == 0 or (start >= stop and (start < 0) == (stop < 0)))


def _is_supported(segment: Any) -> bool:
    return isinstance(segment, JSONPathChildSegment) and all(
        isinstance(selector, NameSelector | IndexSelector | WildcardSelector)
        or (isinstance(selector, SliceSelector) and selector.slice.step is None)
        for selector in segment.selectors
    )


class _CsvRecords:
    """Reads, filters, joins and writes records that are CSV rows."""

    def __init__(self, delimiter: str) -> None:
        self._delimiter = delimiter

    def read(self, record: bytes, what: str) -> list[str]:
        text = record.decode(errors="surrogateescape")
        try:
            return next(split_rows([text], self._delimiter))
        except csv.Error as error:
            raise ValueError(f"{what} cannot be split into cells ({error})") from None

    def write(self, row: list[str]) -> bytes:
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter, lineterminator="\n").writerow(row)
        return encode_text(text.getvalue())

    def select(self, path: RecordFilter, row: list[str]) -> list[str]:
        return path.cells(row)

    def join(self, given: list[str], answer: list[str]) -> list[str]:
        return given + answer


class _JsonRecords:
    """Reads, filters, joins and writes records that are JSON values."""

    # Numbers stay as they were written, so that a long id or a decimal is not rounded.
    _decoder = json.JSONDecoder(
        parse_float=orjson.Fragment, parse_int=orjson.Fragment, parse_constant=orjson.Fragment
    )

    def read(self, record: bytes, what: str) -> Any:
        try:
            return self._decoder.decode(to_text(record))
        except json.JSONDecodeError as error:  # The library's message would always say "line 1".
            cause = f"{error.msg}: character {error.pos + 1}"
            raise ValueError(f"{what} is not JSON ({cause})") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{what} is not JSON in UTF-8 ({error})") from None

    def write(self, value: Any) -> bytes:
        try:
            return orjson.dumps(value) + b"\n"
        except TypeError as error:
            raise ValueError(f"It cannot be written as JSON again ({error})") from None

    def select(self, path: RecordFilter, value: Any) -> Any:
        return path.select(value)

    def join(self, given: Any, answer: Any) -> Any:
        if not isinstance(given, dict):
            return {_INPUT: given, _OUTPUT: answer}
        if _OUTPUT in given:
            raise ValueError(f"It has a key {_OUTPUT}, which the join would overwrite. Rename it")
        return {**given, _OUTPUT: answer}


def _record_codec(media_type: str) -> Any:
    """Return the codec for a media type's records, or None if they cannot be processed."""
    if delimiter := delimiter_of(media_type):
        return _CsvRecords(delimiter)
    is_json = structure_of(media_type) in (Format.JSON, Format.JSON_LINES)
    return _JsonRecords() if is_json else None


@dataclass(frozen=True)
class DataProcessing:
    """A job's input filter, join and output filter."""

    input_filter: RecordFilter | None = None
    joins: bool = False
    output_filter: RecordFilter | None = None

    def check(self, content_type: str, accept: str | None, split: str) -> None:
        """Raise ValueError if the filters or the join cannot work with these types and split."""
        sent, wanted = _record_codec(content_type), _record_codec(accept or "")
        needs = [
            (self.input_filter, "--input-filter", sent, content_type),
            (self.joins, "--join-source", sent, content_type),
            (self.output_filter, "--output-filter", wanted, accept or ""),
        ]
        for asked, flag, records, media_type in needs:
            if asked and not records:
                raise ValueError(
                    f"{flag} needs CSV, JSON or JSON Lines, not {media_type}. "
                    "Check --content-type and --accept"
                )
            if isinstance(asked, RecordFilter) and delimiter_of(media_type) and not asked.fits_rows:
                raise ValueError(f"{asked.name} does not fit CSV. Use indexes, as in $[0,2]")
        if self.joins and type(sent) is not type(wanted):
            raise ValueError(
                f"--join-source cannot join {content_type} with {accept}. Omit --accept"
            )
        is_whole_json = split == "None" and structure_of(content_type) is Format.JSON
        if (self.input_filter or self.joins) and split != "Line" and not is_whole_json:
            raise ValueError(f"Filtering or joining {content_type} needs --split-type Line")

    def request(self, batch: MiniBatch, content_type: str) -> bytes:
        """Build a request's body from the records, with the input filter applied."""
        splits_cells = (self.input_filter or self.joins) and delimiter_of(content_type) == ","
        if splits_cells and batch.numbers[0] == 1:
            _require_commas(batch.records[0])
        if not (path := self.input_filter):
            return b"".join(batch.records)
        sent = _record_codec(content_type)

        def filtered(record: bytes) -> Any:
            return sent.write(sent.select(path, sent.read(record, "The record")))

        return _map_records(filtered, batch, batch.records)

    def result(self, batch: MiniBatch, content_type: str, reply: Response, accept: str) -> bytes:
        """Build the output for a reply, joined with its records and then filtered."""
        if not (self.joins or self.output_filter):
            return reply.body
        sent, got = _record_codec(content_type), _record_codec(reply.content_type)
        if type(got) is not type(_record_codec(accept)):
            raise batch.error(
                f"The reply is {printable(reply.content_type) or 'of no stated type'}, not "
                f"{accept}, so it cannot be joined or filtered. Make output_fn follow Accept."
            )
        answers = answers_in(reply, batch)
        is_paired = len(answers) == len(batch.records)
        if self.joins and not is_paired:
            raise batch.error(
                f"{counted(len(batch.records), 'record')} got {counted(len(answers), 'line')} "
                "back, so they cannot be joined. Answer one line for each record, or use "
                "--strategy SingleRecord."
            )

        def finished(answer: bytes, record: bytes | None = None) -> Any:
            value = got.read(answer, "Its reply")
            if record is not None:
                value = got.join(sent.read(record, "The record"), value)
            return got.write(got.select(self.output_filter, value) if self.output_filter else value)

        if is_paired:
            columns = [answers, batch.records] if self.joins else [answers]
            return _map_records(finished, batch, *columns)
        try:
            return b"".join(map(finished, answers))
        except ValueError as error:
            raise batch.error(f"{error}.") from None


def _require_commas(first_row: bytes) -> None:
    """Refuse a table whose cells seem to be separated by semicolons or tabs.

    Split at its commas, `id;1,5;2,5` would lose a digit and still be a row that a model takes.
    """
    for delimiter, advice in _OTHER_DELIMITERS.items():
        try:
            cells = _CsvRecords(delimiter).read(first_row, "The record")
        except ValueError:  # The row's quotes rule this delimiter out.
            continue
        texts = [cell for cell in cells if not _LOCAL_NUMBER.fullmatch(cell)]
        if len(cells) > max(len(texts), 1) and not any("," in text for text in texts):
            message = (
                f"A filter or a join needs commas, but its cells seem to be separated by {advice}. "
                "If that character is part of a cell, put the cell in quotes."
            )
            raise RecordError(message, 1)


def answers_in(reply: Response, batch: MiniBatch) -> list[bytes]:
    """Split a reply into records. A JSON reply to a single record may span lines."""
    if len(batch.records) == 1 and structure_of(reply.content_type) is Format.JSON:
        return [reply.body]
    delimiter = delimiter_of(reply.content_type)
    try:
        lines = text_lines(open_body(reply.body), delimiter, MAX_INT)
        return [line for _, line in lines if line != BLANK]
    except (RecordError, UnicodeError) as error:
        raise batch.error(f"The reply cannot be read as {reply.content_type}. {error}") from None


def _map_records(work: Callable[..., bytes], batch: MiniBatch, *columns: list[bytes]) -> bytes:
    """Join the results of `work` on each record. An error gets the number of its record."""
    done = io.BytesIO()
    for number, *arguments in zip(batch.numbers, *columns, strict=True):
        try:
            done.write(work(*arguments))
        except (ValueError, csv.Error) as error:
            raise RecordError(f"{error}.", number) from None
    return done.getvalue()
