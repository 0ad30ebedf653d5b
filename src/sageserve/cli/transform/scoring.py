"""Score the files: read ahead across them, keep the workers fed, and write each in order."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from sageserve.cli.feeder import Feeder, in_order
from sageserve.cli.inputs import CORRUPTION_ERRORS, InputError, open_lines, unpacked, unreadable
from sageserve.cli.sample import Response, Sample
from sageserve.cli.terminal import printable
from sageserve.cli.transform import job_files, records
from sageserve.cli.transform.data_processing import DataProcessing, answers_in
from sageserve.cli.transform.job_files import BY_LINE, FilePlan
from sageserve.cli.transform.records import MiniBatch, Record, RecordError
from sageserve.config.media_types import Format, delimiter_of, structure_of

_PAYLOADS_AHEAD = 3  # For each worker: one that runs, one that waits, and one that is written.
_SMALLER = "Lower --max-payload-mb, or use --strategy SingleRecord."
_ADVICE = {
    406: "Choose another type with --accept.",
    415: "Choose another type with --content-type.",
}
_NOT_THE_RECORD = (*_ADVICE, 503, 504)  # A search would find nothing, or take a timeout each step.


@dataclass(frozen=True)
class Batching:
    limit: int  # The most bytes of records in a request.
    single: bool
    assemble: str | None


@dataclass
class FileOutcome:
    plan: FilePlan
    records: int = 0
    requests: int = 0
    has_broken_rows: bool = False  # Some CSV cell holds a line break.
    is_unpaired: bool = False  # Some reply had another number of lines than its request.
    is_glued: bool = False  # Nothing marks where one reply ends and the next begins.
    error: InputError | None = None

    @property
    def is_written(self) -> bool:
        """Whether its output is whole. A flag could miss a file that Ctrl-C follows at once."""
        return os.path.isfile(self.plan.target)


class _WorkItem(NamedTuple):
    file: FileOutcome
    content: MiniBatch | InputError | None  # None ends a file that was read in full.
    position: int  # Bytes read so far, of all files.


class _Refused(InputError):
    def __init__(self, batch: MiniBatch, reply: Response) -> None:
        self.batch, self.reply = batch, reply


class Scorer:
    def __init__(self, feeder: Feeder, batching: Batching, processing: DataProcessing) -> None:
        self._feeder = feeder
        self._batching = batching
        self._processing = processing

    def run(self, files: list[FileOutcome], progress: Callable[[int], None]) -> None:
        """Fill in each outcome. As in a real job, a file that fails does not stop the others."""
        scored = in_order(
            self._score,
            self._work_items(files),
            self._feeder.threads,
            lambda piece: piece.content.size if isinstance(piece.content, MiniBatch) else 0,
            _PAYLOADS_AHEAD * self._feeder.workers * self._batching.limit,
        )
        for file in files:
            try:
                with job_files.writing(file.plan.target) as write:
                    for piece, result in scored:
                        progress(piece.position)
                        if piece.file is not file:  # It was read before its file failed.
                            continue
                        if isinstance(result, InputError):
                            raise result
                        if not isinstance(piece.content, MiniBatch):
                            break
                        write(result)
                        file.records += len(piece.content.records)
                        file.requests += 1
            except InputError as error:
                # Nothing more of the file is sent while the search for the record goes on.
                file.error = InputError(f"{printable(str(file.plan.source))}: A record failed.")
                file.error = self._explain(file.plan, error)

    def _work_items(self, files: list[FileOutcome]) -> Iterator[_WorkItem]:
        before, limit, single = 0, self._batching.limit, self._batching.single
        for file in files:
            read, end = 0, None
            try:
                with file.plan.source.open("rb") as raw, self._records(file.plan, raw) as split:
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
    def _records(self, plan: FilePlan, raw: io.BufferedReader) -> Iterator[Iterator[Record]]:
        limit, stream = self._batching.limit, unpacked(raw, plan.content_type)
        if plan.split == "None":
            yield records.whole_file(stream, limit)
        elif plan.split == "Line":
            with open_lines(stream) as text:
                delimiter = delimiter_of(plan.content_type)
                lines = records.text_lines(text, delimiter, limit)
                if delimiter:
                    lines = records.without_padding(lines, delimiter)
                yield records.refusing_blanks(lines) if structure_of(plan.content_type) else lines
        else:
            framed = records.tfrecords if plan.split == "TFRecord" else records.recordio
            yield framed(stream, limit, bare=self._batching.single)

    def _score(self, piece: _WorkItem) -> bytes | InputError:
        """Runs on a thread."""
        file, batch, plan = piece.file, piece.content, piece.file.plan
        if file.error or not isinstance(batch, MiniBatch):
            return batch if isinstance(batch, InputError) else b""
        try:
            if not (reply := self._send(plan, batch)).ok:
                return _Refused(batch, reply)
            result = self._processing.result(batch, plan.content_type, reply, plan.accept or "")
        except RecordError as error:
            return error
        if plan.split == "Line" and any(row.count(b"\n") > 1 for row in batch.records):
            file.has_broken_rows = True
        structure = structure_of(reply.content_type)
        may_differ = plan.split == "Line" and structure in BY_LINE and not self._processing.joins
        if may_differ and not _is_paired(reply, batch):
            file.is_unpaired = True
        is_text = structure not in (None, Format.NPY) or reply.content_type.startswith("text/")
        usual = "Line" if is_text and plan.split != "None" else "None"
        if (self._batching.assemble or usual) == "Line" and not result.endswith(b"\n"):
            result += b"\n"
        if not (is_text and result.endswith(b"\n")):
            file.is_glued = True
        return result

    def _send(self, plan: FilePlan, batch: MiniBatch) -> Response:
        body = self._processing.request(batch, plan.content_type)
        return self._feeder.send(Sample(body, plan.headers))

    def _explain(self, plan: FilePlan, error: InputError) -> InputError:
        """A new error, since the old one's traceback holds on to the batch."""
        if isinstance(error, _Refused):
            error = self._blame(plan, error.batch, error.reply)
        explained = InputError(str(error))
        if isinstance(error, RecordError):
            explained = RecordError(
                f"{plan.place(error.first, error.last)}: {error}", error.first, error.last
            )
        explained.details = error.details
        return explained

    def _blame(self, plan: FilePlan, batch: MiniBatch, reply: Response) -> RecordError:
        """Halve a failed request until one record is left, or only the whole fails."""
        sent = batch
        while len(batch.records) > 1 and reply.status not in _NOT_THE_RECORD:
            tried = ((half, self._send(plan, half)) for half in batch.halves())
            if not (failed := next((pair for pair in tried if not pair[1].ok), None)):
                break
            batch, reply = failed
        got = f"status {reply.status}" if reply.status else "no answer"
        cause = f"{got}: {printable(reply.message).rstrip('.')}."
        if reply.status in _ADVICE:
            message = f"The request got {cause} {_ADVICE[reply.status]}"
        elif len(batch.records) == 1:
            message = f"{'It' if batch is sent else 'Sent alone, it'} got {cause}"
            if plan.split == "Line" and delimiter_of(plan.content_type) and batch.numbers[0] == 1:
                message += " If it is a header, remove it: a job takes every line for a record."
        elif reply.status in _NOT_THE_RECORD:
            message = f"They got {cause} {_SMALLER}"
        else:
            message = f"Each half of them passes, but together they got {cause} {_SMALLER}"
        error = batch.error(message)
        error.details = self._feeder.child.traceback(reply)
        self._feeder.child.add_path_advice(error)
        return error


def _is_paired(reply: Response, batch: MiniBatch) -> bool:
    try:
        return len(answers_in(reply, batch)) == len(batch.records)
    except RecordError:
        return False
