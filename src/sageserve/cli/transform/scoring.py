"""Score a job's files, reading ahead across them so that the workers never wait."""

import contextlib
import enum
import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from sageserve.cli.data_files import CORRUPTION_ERRORS, InputError, open_lines, unpacked, unreadable
from sageserve.cli.feeder import Feeder, in_order
from sageserve.cli.sample import MEDIA_TYPE_ADVICE, Response, Sample
from sageserve.cli.terminal import printable
from sageserve.cli.transform import job_files, records
from sageserve.cli.transform.data_processing import DataProcessing, answers_in
from sageserve.cli.transform.job_files import BY_LINE, FilePlan
from sageserve.cli.transform.records import MiniBatch, Record, RecordError
from sageserve.config.media_types import Format, delimiter_of, structure_of

_PAYLOADS_AHEAD = 3  # Each worker has one running, one waiting and one being written.
_SIZE_ADVICE = "Lower --max-payload-mb, or use --strategy SingleRecord."
# After these statuses, a search for the bad record would find none, or time out at each step.
_REQUEST_FAULTS = (*MEDIA_TYPE_ADVICE, 503, 504)
_NUMBER = re.compile(rb"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Batching:
    """A job's MaxPayloadInMB, BatchStrategy and AssembleWith."""

    limit: int  # The most bytes of records in a request.
    single: bool
    assemble: str | None


class Flaw(enum.Enum):
    """What may make an output differ from what the user expects, with the warning for it."""

    BROKEN_ROWS = (
        "rows with a line break in a cell were kept whole. A real job cuts them at the break."
    )
    UNPAIRED = (
        "the model did not answer one line for each record, so the output's lines do not pair "
        "with the input's."
    )
    UNSEPARATED = (
        "the output is several replies with nothing between them, and a reader may see only the "
        "first. Accept CSV or JSON Lines."
    )


@dataclass
class FileOutcome:
    """What has become of one input file so far."""

    plan: FilePlan
    records: int = 0
    requests: int = 0
    dropped_rows: int = 0  # The rows of empty cells at the file's end, which are not sent.
    flaws: set[Flaw] = field(default_factory=set)
    error: InputError | None = None

    @property
    def status(self) -> str:
        # The output itself is checked, since Ctrl-C could come between its rename and any flag.
        if os.path.isfile(self.plan.target):
            return "written"
        return "failed" if self.error else "unfinished"

    def add_request(self, records: int, flaws: set[Flaw]) -> None:
        self.records += records
        self.requests += 1
        self.flaws |= flaws

    def count_dropped(self, rows: int) -> None:
        self.dropped_rows += rows

    def has(self, flaw: Flaw) -> bool:
        return flaw in self.flaws and (flaw is not Flaw.UNSEPARATED or self.requests > 1)

    def fail(self, error: InputError) -> None:
        self.error = error


class _WorkItem(NamedTuple):
    """One request's records, or the end of a file: the error that stopped it, or None."""

    file: FileOutcome
    content: MiniBatch | InputError | None
    position: int  # Bytes read so far, of all files.

    def size(self) -> int:
        return self.content.size if isinstance(self.content, MiniBatch) else 0


class _Scored(NamedTuple):
    """One request's part of the output."""

    data: bytes
    records: int
    flaws: set[Flaw]


class _Refused(InputError):
    """The server has answered a request with an error."""

    def __init__(self, batch: MiniBatch, reply: Response) -> None:
        super().__init__(f"A request got status {reply.status}.")
        self.batch, self.reply = batch, reply


class Scorer:
    """Sends the files' records to the server, and writes the replies in the records' order."""

    def __init__(self, feeder: Feeder, batching: Batching, processing: DataProcessing) -> None:
        self._feeder = feeder
        self._batching = batching
        self._processing = processing

    def run(self, files: list[FileOutcome], progress: Callable[[int], None]) -> None:
        """Score every file. As in a real job, a file that fails does not stop the others."""
        feeder, items = self._feeder, self._work_items(files)
        budget = _PAYLOADS_AHEAD * feeder.workers * self._batching.limit
        scored = in_order(self._score, items, feeder.threads, _WorkItem.size, budget)
        for file in files:
            try:
                with job_files.writing(file.plan.target) as write:
                    for item, result in scored:
                        progress(item.position)
                        if item.file is not file:  # It was read ahead from a file that then failed.
                            continue
                        if isinstance(result, InputError):
                            raise result
                        if result is None:
                            break
                        write(result.data)
                        file.add_request(result.records, result.flaws)
            except InputError as error:
                # Fail the file first, so that no more of it is sent during the slow explanation.
                file.fail(InputError(f"{printable(str(file.plan.source))}: A record failed."))
                file.fail(self._explain(file.plan, error))

    def _work_items(self, files: list[FileOutcome]) -> Iterator[_WorkItem]:
        """Read the files in turn. Yields each one's mini-batches, and then its end."""
        before, limit, single = 0, self._batching.limit, self._batching.single
        for file in files:
            read, end = 0, None
            try:
                with file.plan.source.open("rb") as raw, self._records(file, raw) as split:
                    for batch in records.batches(split, limit, single):
                        if file.error:
                            break
                        read = raw.tell() if raw.seekable() else read + batch.size
                        yield _WorkItem(file, batch, before + read)
            except InputError as error:
                end = error
            except (OSError, *CORRUPTION_ERRORS) as error:
                end = unreadable(file.plan.source, error)
            before += read
            yield _WorkItem(file, end, before)

    @contextlib.contextmanager
    def _records(self, file: FileOutcome, raw: io.BufferedReader) -> Iterator[Iterator[Record]]:
        """Yield an iterator over a file's records, split as its plan says."""
        plan = file.plan
        limit, stream = self._batching.limit, unpacked(raw, plan.content_type)
        if plan.split == "None":
            yield records.whole_file(stream, limit)
        elif plan.split == "Line":
            with open_lines(stream) as text:
                delimiter = delimiter_of(plan.content_type)
                lines = records.text_lines(text, delimiter, limit)
                if delimiter:
                    lines = records.without_padding(lines, delimiter, file.count_dropped)
                yield records.refusing_blanks(lines) if structure_of(plan.content_type) else lines
        else:
            framed = records.tfrecords if plan.split == "TFRecord" else records.recordio
            yield framed(stream, limit, bare=self._batching.single)

    def _score(self, item: _WorkItem) -> _Scored | InputError | None:
        """Send one item's request, on one of the feeder's threads. None marks a file's end."""
        batch, plan = item.content, item.file.plan
        if not isinstance(batch, MiniBatch):
            return batch
        if item.file.error:
            return None
        try:
            reply = self._send(plan, batch)
            if not reply.ok:
                return _Refused(batch, reply)
            data = self._processing.result(batch, plan.content_type, reply, plan.accept or "")
        except RecordError as error:
            return error
        flaws, structure = set(), structure_of(reply.content_type)
        if plan.split == "Line":
            if any(row.count(b"\n") > 1 for row in batch.records):
                flaws.add(Flaw.BROKEN_ROWS)
            # A join has already failed if the lines do not pair.
            if structure in BY_LINE and not self._processing.joins and not _is_paired(reply, batch):
                flaws.add(Flaw.UNPAIRED)
        is_text = structure not in (None, Format.NPY) or reply.content_type.startswith("text/")
        default = "Line" if is_text and plan.split != "None" else "None"
        if (self._batching.assemble or default) == "Line" and not data.endswith(b"\n"):
            data += b"\n"
        if not (is_text and data.endswith(b"\n")):
            flaws.add(Flaw.UNSEPARATED)
        return _Scored(data, len(batch.records), flaws)

    def _send(self, plan: FilePlan, batch: MiniBatch) -> Response:
        body = self._processing.request(batch, plan.content_type)
        return self._feeder.send(Sample(body, plan.headers))

    def _explain(self, plan: FilePlan, error: InputError) -> InputError:
        """Add the file and the records to an error.

        The result is a new error, because the old one's traceback keeps the batch in memory.
        """
        if isinstance(error, _Refused):
            error = self._find_bad_record(plan, error.batch, error.reply)
        if not isinstance(error, RecordError):
            return InputError(str(error))
        message = f"{plan.describe(error.first, error.last)}: {error}"
        return RecordError(message, error.first, error.last, error.details)

    def _find_bad_record(self, plan: FilePlan, batch: MiniBatch, reply: Response) -> RecordError:
        """Halve a failed request until one record is left, or until both halves pass."""
        sent = batch
        while len(batch.records) > 1 and reply.status not in _REQUEST_FAULTS:
            for half in batch.halves():
                if not (answer := self._send(plan, half)).ok:
                    batch, reply = half, answer
                    break
            else:
                break
        got = f"status {reply.status}" if reply.status else "no answer"
        cause = f"{got}: {printable(reply.message).rstrip('.')}."
        if reply.status in MEDIA_TYPE_ADVICE:
            message = f"The request got {cause} {MEDIA_TYPE_ADVICE[reply.status]}"
        elif len(batch.records) == 1:
            message = f"{'It' if batch is sent else 'Sent alone, it'} got {cause}"
            if batch.numbers[0] == 1 and _may_be_header(batch.records[0], plan):
                message += " If it is a header, remove it: a job takes every line for a record."
        elif reply.status in _REQUEST_FAULTS:
            message = f"They got {cause} {_SIZE_ADVICE}"
        else:
            message = f"Each half of them passes, but together they got {cause} {_SIZE_ADVICE}"
        details = self._feeder.child.traceback(reply)
        return batch.error(self._feeder.child.with_path_advice(message, details), details)


def _may_be_header(record: bytes, plan: FilePlan) -> bool:
    """Whether a record is a table's row with no number in it."""
    delimiter = delimiter_of(plan.content_type)
    if plan.split != "Line" or not delimiter:
        return False
    cells = record.split(delimiter.encode())
    return not any(_NUMBER.fullmatch(cell.strip()) for cell in cells)


def _is_paired(reply: Response, batch: MiniBatch) -> bool:
    try:
        return len(answers_in(reply, batch)) == len(batch.records)
    except RecordError:
        return False
