"""`sageserve transform`: a batch transform job on this machine."""

import contextlib
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click

from sageserve.cli import limits, options, terminal
from sageserve.cli.feeder import Feeder, start_feeder
from sageserve.cli.inputs import InputError
from sageserve.cli.terminal import counted, printable
from sageserve.cli.transform import job_files
from sageserve.cli.transform.data_processing import DataProcessing, RecordFilter
from sageserve.cli.transform.job_files import FilePlan, plan_files, previous_of
from sageserve.cli.transform.records import RecordError
from sageserve.cli.transform.scoring import Batching, FileOutcome, Scorer
from sageserve.config.settings import MIB
from sageserve.config.validators import MAX_INT

_WORTH_SHARING_SECONDS = 5
_STRATEGIES = {"MultiRecord": "MULTI_RECORD", "SingleRecord": "SINGLE_RECORD"}


@dataclass
class Run:
    """How far a run has come, which can be reported whenever it ends."""

    files: list[FileOutcome]
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0

    @property
    def ok(self) -> bool:
        return all(file.is_written for file in self.files)

    @contextlib.contextmanager
    def timed(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self.seconds = time.monotonic() - began


class _ApiChoice(click.Choice[str]):
    """One of the API's words, in any letter case, and shown as the API spells it."""

    def __init__(self, *words: str) -> None:
        super().__init__(words)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        spelt = {word.lower(): word for word in self.choices}
        plain = value.lower().replace("-", "").replace("_", "")
        return super().convert(spelt.get(plain, value), param, ctx)


def _filter(_: click.Context, option: click.Parameter, text: str) -> RecordFilter | None:
    try:
        return None if text.strip() in ("", "$") else RecordFilter(text.strip(), option.opts[0])
    except ValueError as error:
        raise click.UsageError(f"{error}.") from None


def _payload(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 <= value <= limits.JOB_PAYLOAD_MB:
        raise click.BadParameter(
            f"SageMaker takes up to {limits.JOB_PAYLOAD_MB}, or 0 for no limit."
        )
    return value


@click.command(short_help="Score a file or a folder as a batch transform job would.")
@options.model
@click.argument("data", metavar="INPUT", type=options.EXISTING)
@click.option(
    "-o", "--output", required=True, metavar="DIR", help="The folder that gets each NAME.out.",
    type=click.Path(file_okay=False, path_type=Path),
)  # fmt: skip
@click.option("--content-type", metavar="TYPE", help="[default: by each file's extension]")
@click.option("--accept", metavar="TYPE", help="[default: the same, for CSV and JSON Lines]")
@click.option(
    "--split-type", type=_ApiChoice("None", "Line", "RecordIO", "TFRecord"),
    help="What a record is. [default: Line for CSV and JSON Lines, else the whole file]",
)  # fmt: skip
@click.option(
    "--strategy", type=_ApiChoice(*_STRATEGIES),
    help="As many records in a request as fit, or one. [default: MultiRecord]",
)  # fmt: skip
@click.option(
    "--max-payload-mb", "payload_mb", type=float, metavar="N", callback=_payload,
    help="The most MiB of records in a request. 0 means no limit. [default: 6]",
)  # fmt: skip
@click.option(
    "--assemble-with", type=_ApiChoice("None", "Line"),
    help="Line ends each reply with a line break. [default: Line for text from a split file]",
)  # fmt: skip
@click.option(
    "--input-filter", default="$", metavar="JSONPATH", callback=_filter,
    help="The part of each record that the model gets.",
)  # fmt: skip
@click.option(
    "--join-source", type=_ApiChoice("None", "Input"), default="None",
    help="Input puts each whole record beside its result.",
)  # fmt: skip
@click.option(
    "--output-filter", default="$", metavar="JSONPATH", callback=_filter,
    help="The part of each result, after the join, that is written.",
)  # fmt: skip
@options.settings()
@options.verbose
@options.as_json
def transform(
    model: Path, data: Path, output: Path, content_type: str | None, accept: str | None,
    split_type: str | None, strategy: str | None, payload_mb: float | None,
    assemble_with: str | None, input_filter: RecordFilter | None, join_source: str,
    output_filter: RecordFilter | None, given: dict[str, str], verbose: bool, as_json: bool,
) -> None:  # fmt: skip
    """Score INPUT, a file or a folder, with MODEL, and write NAME.out for each file.

    The options mean what they do in a batch transform job, and gzip is unpacked. A file with a
    failed record gets no output. An earlier run's NAME.out is hidden until it is replaced.

    \b
      sageserve transform my-model rows.csv --output scored
      sageserve transform my-model rows.csv --output scored \\
        --input-filter '$[1:]' --join-source Input --output-filter '$[0,-1]'
    """
    processing = DataProcessing(input_filter, join_source == "Input", output_filter)
    plans = plan_files(data, output, content_type, accept, split_type, processing)
    with job_files.explained(output):
        output.mkdir(parents=True, exist_ok=True)
    # As on SageMaker, the container learns the job's values, and is asked for the others.
    environ = options.environment(given) | {"SAGEMAKER_BATCH": "true"}
    if payload_mb is not None:
        environ["SAGEMAKER_MAX_PAYLOAD_IN_MB"] = str(math.ceil(payload_mb))
    if strategy:
        environ["SAGEMAKER_BATCH_STRATEGY"] = _STRATEGIES[strategy]

    run = Run([FileOutcome(plan) for plan in plans])
    run.warnings += [
        text for path in (input_filter, output_filter) if path for text in path.warnings
    ]
    targets = [plan.target for plan in plans]
    if data.is_dir() and (others := job_files.other_outputs(output, targets)):
        run.warnings.append(
            f"{name_files(others)}: not written by this run, since {printable(str(data))} "
            "has no such input."
        )
    job_files.hide_previous(targets)
    try:
        with start_feeder(model, environ, verbose) as feeder, _progress(plans) as progress:
            scorer = Scorer(feeder, _batching(feeder, payload_mb, assemble_with), processing)
            with run.timed():
                scorer.run(run.files, progress)
        run.warnings += _advice_on_sharing(run, feeder.workers)
    finally:  # After Ctrl-C or a crash, too, the user must learn which outputs exist.
        if as_json:
            terminal.show_json(_as_json(run))
        else:
            show(run)
    sys.exit(0 if run.ok else InputError.exit_code)


def _batching(feeder: Feeder, payload_mb: float | None, assemble_with: str | None) -> Batching:
    offered = json.loads(feeder.child.request("GET", "/execution-parameters").body)
    payload_mb = offered["MaxPayloadInMB"] if payload_mb is None else payload_mb
    single = offered.get("BatchStrategy") in ("SINGLE_RECORD", "SingleRecord")
    return Batching(math.ceil(payload_mb * MIB) or MAX_INT, single, assemble_with)


def _advice_on_sharing(run: Run, workers: int) -> Iterator[str]:
    requests = sum(file.requests for file in run.files)
    records = sum(file.records for file in run.files)
    if requests < min(workers, records) and run.seconds > _WORTH_SHARING_SECONDS:
        yield (
            f"The input made {counted(requests, 'request')} for {workers} workers. "
            "A lower --max-payload-mb, such as 0.1, shares it among them."
        )


@contextlib.contextmanager
def _progress(plans: list[FilePlan]) -> Iterator[Callable[[int], None]]:
    total = sum(plan.source.stat().st_size for plan in plans if os.path.isfile(plan.source))
    with terminal.byte_bar(f"Scoring {counted(len(plans), 'file')}") as show:
        yield lambda done: show(done, total or None)


_MAX_LISTED = 20


def _as_json(run: Run) -> dict[str, Any]:
    files = [_file_as_json(file) for file in run.files]
    return {"ok": run.ok, "seconds": run.seconds, "files": files, "warnings": _warnings(run)}


def show(run: Run) -> None:
    written, failed, unfinished = (
        [file for file in run.files if _status(file) == status]
        for status in ("written", "failed", "unfinished")
    )
    for file in written[:_MAX_LISTED]:
        counts = f"{counted(file.records, 'record')} in {counted(file.requests, 'request')}"
        terminal.out.print(f"  {printable(str(file.plan.target))}: {counts}")
    _show_remainder(written)
    for file in unfinished[:_MAX_LISTED]:
        terminal.out.print(f"  {printable(str(file.plan.source))}: not finished.{_kept(file)}")
    _show_remainder(unfinished)
    for warning in _warnings(run):
        terminal.show_warning(warning)
    for file in failed[:_MAX_LISTED]:
        assert file.error
        cause, newline, advice = str(file.error).partition("\n")
        details = "\n".join(map(printable, file.error.details.split("\n")))
        terminal.show_error(f"{cause}{_kept(file)}{newline}{advice}", details)

    records = counted(sum(file.records for file in written), "record")
    summary = [
        f"Wrote {counted(len(written), 'file')}: {records} in {terminal.duration(run.seconds)}."
    ]
    if failed:
        summary.append(f"{counted(len(failed), 'file')} failed, with no output.")
    if unfinished:
        summary.append(
            f"The run ended early, and left {counted(len(unfinished), 'file')} unscored."
        )
    if failed[_MAX_LISTED:] or unfinished[_MAX_LISTED:]:
        summary.append("--json lists them all.")
    terminal.out.print(" ".join(summary), style="bold red" if failed or unfinished else "bold")


def name_files(files: list[Path]) -> str:
    """The first file's name, and the number of the others."""
    others = f" and {counted(len(files) - 1, 'other file')}" if files[1:] else ""
    return f"{printable(str(files[0]))}{others}"


def _status(file: FileOutcome) -> str:
    if file.is_written:
        return "written"
    return "failed" if file.error else "unfinished"


def _warnings(run: Run) -> list[str]:
    findings: dict[str, Callable[[FileOutcome], object]] = {
        "no records, so the output is empty.": lambda file: not file.records,
        "rows with a line break in a cell were kept whole. A real job cuts them at the break.":
            lambda file: file.has_broken_rows,
        "the model did not answer one line for each record, so the output's lines do not pair "
        "with the input's.": lambda file: file.is_unpaired,
        "the output is several replies with nothing between them, and a reader may see only the "
        "first. Accept CSV or JSON Lines.": lambda file: file.is_glued and file.requests > 1,
    }  # fmt: skip
    warnings = list(run.warnings)
    for finding, applies in findings.items():
        if sources := [file.plan.source for file in run.files if applies(file) and file.is_written]:
            warnings.append(f"{name_files(sources)}: {finding}")
    return warnings


def _file_as_json(file: FileOutcome) -> dict[str, Any]:
    plan, error, is_written = file.plan, file.error, file.is_written
    placed = error if isinstance(error, RecordError) and plan.split != "None" else None
    return {
        "input": plan.source,
        "status": _status(file),
        "output": plan.target if is_written else None,
        "previous_output": previous_of(plan.target),
        "content_type": plan.content_type,
        "accept": plan.accept,
        "split_type": plan.split,
        "records": file.records if is_written else None,
        "requests": file.requests if is_written else None,
        "error": error and {
            "message": str(error),
            "first": placed and placed.first,
            "last": placed and placed.last,
            "details": error.details,
        },
    }  # fmt: skip


def _kept(file: FileOutcome) -> str:
    previous = previous_of(file.plan.target)
    return f" An earlier run's output is now {printable(str(previous))}." if previous else ""


def _show_remainder(files: list[FileOutcome]) -> None:
    if files[_MAX_LISTED:]:
        terminal.out.print(f"  and {len(files) - _MAX_LISTED:,} more", style="dim")
