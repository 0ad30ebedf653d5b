"""`sageserve transform`: run a batch transform job on this machine, and report on each file."""

import functools
import json
import math
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from sageserve.cli import options, terminal
from sageserve.cli.child import Echo
from sageserve.cli.data_files import InputError
from sageserve.cli.feeder import Feeder, start_feeder
from sageserve.cli.hub_model import HubId, resolve_model
from sageserve.cli.limits import JOB_PAYLOAD_MB
from sageserve.cli.options import option
from sageserve.cli.terminal import counted, printable
from sageserve.cli.transform import job_files
from sageserve.cli.transform.data_processing import DataProcessing, RecordFilter
from sageserve.cli.transform.job_files import FilePlan, plan_files
from sageserve.cli.transform.records import RecordError
from sageserve.cli.transform.scoring import Batching, FileOutcome, Flaw, Scorer
from sageserve.config.settings import MIB
from sageserve.config.validators import MAX_INT

_MAX_LISTED = 20
_SLOW_RUN_SECONDS = 5  # A shorter run is not worth advice on its speed.
_STRATEGIES = {"MultiRecord": "MULTI_RECORD", "SingleRecord": "SINGLE_RECORD"}


class _TransformJob:
    """The progress of a run, which is reported however the run ends."""

    def __init__(self, plans: list[FilePlan], warnings: list[str]) -> None:
        self.files = [FileOutcome(plan) for plan in plans]
        self.seconds: float = 0
        self._warnings = list(warnings)

    @property
    def ok(self) -> bool:
        return all(file.status == "written" for file in self.files)

    def run(self, scorer: Scorer, workers: int) -> None:
        sources = [file.plan.source for file in self.files]
        total = sum(source.stat().st_size for source in sources if os.path.isfile(source))
        with terminal.byte_bar(f"Scoring {counted(len(sources), 'file')}", total or None) as update:
            began = time.monotonic()
            try:
                scorer.run(self.files, lambda done: update(completed=done))
            finally:
                self.seconds = time.monotonic() - began
        requests = sum(file.requests for file in self.files)
        records = sum(file.records for file in self.files)
        if requests < min(workers, records) and self.seconds > _SLOW_RUN_SECONDS:
            self._warnings.append(
                f"The input made {counted(requests, 'request')} for {workers} workers. "
                "A lower --max-payload-mb, such as 0.1, shares it among them."
            )

    def with_status(self, status: str) -> list[FileOutcome]:
        return [file for file in self.files if file.status == status]

    def warnings(self) -> Iterator[str]:
        """Yield the run's warnings, and then those about the outputs that were written."""
        yield from self._warnings
        written = self.with_status("written")
        if empty := [file.plan.source for file in written if not file.records]:
            yield f"{_name_files(empty)}: no records, so the output is empty."
        for flaw in Flaw:
            if sources := [file.plan.source for file in written if file.has(flaw)]:
                yield f"{_name_files(sources)}: {flaw.value}"


class _ApiChoice(click.Choice[str]):
    """A choice that is accepted in any letter case, and shown as SageMaker's API spells it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        by_lower = {word.lower(): word for word in self.choices}
        plain = value.lower().replace("-", "").replace("_", "")
        return super().convert(by_lower.get(plain, value), param, ctx)


def _parse_filter(_: click.Context, param: click.Parameter, text: str) -> RecordFilter | None:
    try:
        return None if text.strip() in ("", "$") else RecordFilter(text.strip(), param.opts[0])
    except ValueError as error:
        raise click.UsageError(f"{error}.") from None


def _check_payload(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 0 <= value <= JOB_PAYLOAD_MB:
        raise click.BadParameter(f"SageMaker takes up to {JOB_PAYLOAD_MB}, or 0 for no limit.")
    return value


_FOLDER = click.Path(file_okay=False, path_type=Path)
_filter = functools.partial(option, default="$", callback=_parse_filter)


@click.command(short_help="Score a file or a folder as a batch transform job would.")
@options.model
@click.argument("data", metavar="INPUT", type=options.EXISTING)
@option(
    "-o --output DIR",
    "The folder that gets NAME.out for each input NAME.",
    required=True,
    type=_FOLDER,
)
@options.content_type
@options.accept(
    "the input's own for CSV and JSON Lines, and CSV for TSV; otherwise JSON with a join or an "
    "output filter, or the model's choice"
)
@option(
    "--split-type",
    "What one record is. With None, it is the whole file.",
    unset="Line for CSV, TSV and JSON Lines; otherwise None",
    type=_ApiChoice(["None", "Line", "RecordIO", "TFRecord"]),
)
@option(
    "--strategy",
    "MultiRecord fills each request with records, and SingleRecord sends one in each.",
    unset="MultiRecord",
    type=_ApiChoice(_STRATEGIES),
)
@option(
    "--max-payload-mb N",
    f"The most MiB of records in a request, up to {JOB_PAYLOAD_MB}. A fraction such as 0.1 shares "
    "a small input among the workers, and 0 means no limit.",
    unset="6",
    type=float,
    callback=_check_payload,
)
@option(
    "--assemble-with",
    "Line ends each reply with a line break, and None adds nothing.",
    unset="Line for text from a split file; otherwise None",
    type=_ApiChoice(["None", "Line"]),
)
@_filter(
    "--input-filter JSONPATH",
    "The part of each record that the model gets, such as '$[1:]' or '$.features'. A range leaves "
    "out its end.",
)
@option(
    "--join-source",
    "Input puts each whole record beside its result.",
    unset="None",
    type=_ApiChoice(["None", "Input"]),
)
@_filter("--output-filter JSONPATH", "The part of each result to write, chosen after the join.")
@options.settings()
@options.verbose()
@options.as_json
def transform(
    model: Path | HubId,
    data: Path,
    output: Path,
    content_type: str | None,
    accept: str | None,
    split_type: str | None,
    strategy: str | None,
    max_payload_mb: float | None,
    assemble_with: str | None,
    input_filter: RecordFilter | None,
    join_source: str | None,
    output_filter: RecordFilter | None,
    given: dict[str, str],
    echo: Echo,
    as_json: bool,
) -> None:
    """Score INPUT, a file or a folder, with MODEL, and write NAME.out for each file.

    The options mean what they do in a batch transform job, and gzip is unpacked. A file with a
    failed record gets no output. An earlier run's NAME.out is hidden until it is replaced.

    \b
      sageserve transform my-model rows.csv --output scored
      sageserve transform my-model rows.csv --output scored \\
        --input-filter '$[1:]' --join-source Input --output-filter '$[0,-1]'
    """
    model, given = resolve_model(model, given)
    processing = DataProcessing(input_filter, join_source == "Input", output_filter)
    plans = plan_files(data, output, content_type, accept, split_type, processing)
    with job_files.explaining_write_errors(output):
        output.mkdir(parents=True, exist_ok=True)
    # As on SageMaker, the container is told the job's settings, and asked for any that are not set.
    environ = options.single_model_environment(given) | {"SAGEMAKER_BATCH": "true"}
    if max_payload_mb is not None:
        environ["SAGEMAKER_MAX_PAYLOAD_IN_MB"] = str(math.ceil(max_payload_mb))
    if strategy:
        environ["SAGEMAKER_BATCH_STRATEGY"] = _STRATEGIES[strategy]

    warnings = [text for path in (input_filter, output_filter) if path for text in path.warnings]
    targets = [plan.target for plan in plans]
    if data.is_dir() and (others := job_files.other_outputs(output, targets)):
        warnings.append(
            f"{_name_files(others)}: not written by this run, since {printable(str(data))} "
            "has no such input."
        )
    job = _TransformJob(plans, warnings)
    job_files.hide_previous(targets)
    try:
        with start_feeder(model, environ, echo) as feeder:
            batching = _batching(feeder, max_payload_mb, assemble_with)
            job.run(Scorer(feeder, batching, processing), feeder.workers)
    finally:  # Even after Ctrl-C or a crash, the user must learn which outputs exist.
        if as_json:
            terminal.show_json(_as_json(job))
        else:
            _show(job)
    sys.exit(0 if job.ok else InputError.exit_code)


def _batching(feeder: Feeder, payload_mb: float | None, assemble_with: str | None) -> Batching:
    """Ask the container how to batch, as SageMaker does. The job's own settings come first."""
    offered = json.loads(feeder.child.request("GET", "/execution-parameters").body)
    payload_mb = offered["MaxPayloadInMB"] if payload_mb is None else payload_mb
    single = offered.get("BatchStrategy") in ("SINGLE_RECORD", "SingleRecord")
    return Batching(math.ceil(payload_mb * MIB) or MAX_INT, single, assemble_with)


def _as_json(job: _TransformJob) -> dict[str, Any]:
    files = [_file_as_json(file) for file in job.files]
    return {"ok": job.ok, "seconds": job.seconds, "files": files, "warnings": list(job.warnings())}


def _file_as_json(file: FileOutcome) -> dict[str, Any]:
    plan, is_written = file.plan, file.status == "written"
    error: dict[str, Any] | None = None
    if cause := file.error:
        error = {"message": str(cause), "first": None, "last": None, "details": cause.details}
        if isinstance(cause, RecordError) and plan.split != "None":
            error |= {"first": cause.first, "last": cause.last}
    return {
        "input": plan.source,
        "status": file.status,
        "output": plan.target if is_written else None,
        "previous_output": job_files.previous_of(plan.target),
        "content_type": plan.content_type,
        "accept": plan.accept,
        "split_type": plan.split,
        "records": file.records if is_written else None,
        "requests": file.requests if is_written else None,
        "dropped_rows": file.dropped_rows if is_written else None,
        "error": error,
    }


def _show(job: _TransformJob) -> None:
    written, failed, unfinished = map(job.with_status, ("written", "failed", "unfinished"))
    for file in written[:_MAX_LISTED]:
        counts = f"{counted(file.records, 'record')} in {counted(file.requests, 'request')}"
        if file.dropped_rows:
            counts += f", without {counted(file.dropped_rows, 'row')} of empty cells at the end"
        terminal.out.print(f"  {printable(str(file.plan.target))}: {counts}")
    _show_remainder(written)
    for file in unfinished[:_MAX_LISTED]:
        note = _previous_output_note(file)
        terminal.out.print(f"  {printable(str(file.plan.source))}: not finished.{note}")
    _show_remainder(unfinished)
    for warning in job.warnings():
        terminal.show_warning(warning)
    for file in failed[:_MAX_LISTED]:
        assert file.error
        cause, newline, advice = str(file.error).partition("\n")
        details = "\n".join(map(printable, file.error.details.split("\n")))
        terminal.show_error(f"{cause}{_previous_output_note(file)}{newline}{advice}", details)

    records = counted(sum(file.records for file in written), "record")
    took = terminal.duration(job.seconds)
    summary = f"Wrote {counted(len(written), 'file')}: {records} in {took}."
    if failed:
        summary += f" {counted(len(failed), 'file')} failed, with no output."
    if unfinished:
        summary += f" The run ended early, and left {counted(len(unfinished), 'file')} unscored."
    if max(len(failed), len(unfinished)) > _MAX_LISTED:
        summary += " --json lists them all."
    terminal.out.print(summary, style="bold red" if failed or unfinished else "bold")


def _name_files(files: list[Path]) -> str:
    """Name the first file, and count the others."""
    others = f" and {counted(len(files) - 1, 'other file')}" if len(files) > 1 else ""
    return f"{printable(str(files[0]))}{others}"


def _previous_output_note(file: FileOutcome) -> str:
    """Say where an earlier run's output is kept, if there is one."""
    previous = job_files.previous_of(file.plan.target)
    return f" An earlier run's output is now {printable(str(previous))}." if previous else ""


def _show_remainder(files: list[FileOutcome]) -> None:
    if len(files) > _MAX_LISTED:
        terminal.out.print(f"  and {len(files) - _MAX_LISTED:,} more", style="dim")
