"""What became of each of `transform`'s files, in words or as JSON."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sageserve.cli import terminal
from sageserve.cli.terminal import counted, printable
from sageserve.cli.transform.records import RecordError
from sageserve.cli.transform.results import previous_of
from sageserve.cli.transform.scoring import FileOutcome

_LISTED = 20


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


def as_json(run: Run) -> dict[str, Any]:
    files = [_file_as_json(file) for file in run.files]
    return {"ok": run.ok, "seconds": run.seconds, "files": files, "warnings": _warnings(run)}


def show(run: Run) -> None:
    written, failed, unfinished = (
        [file for file in run.files if _status(file) == status]
        for status in ("written", "failed", "unfinished")
    )
    for file in written[:_LISTED]:
        counts = f"{counted(file.records, 'record')} in {counted(file.requests, 'request')}"
        terminal.out.print(f"  {printable(str(file.plan.target))}: {counts}")
    _show_remainder(written)
    for file in unfinished[:_LISTED]:
        terminal.out.print(f"  {printable(str(file.plan.source))}: not finished.{_kept(file)}")
    _show_remainder(unfinished)
    for warning in _warnings(run):
        terminal.show_warning(warning)
    for file in failed[:_LISTED]:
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
    if failed[_LISTED:] or unfinished[_LISTED:]:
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
    if files[_LISTED:]:
        terminal.out.print(f"  and {len(files) - _LISTED:,} more", style="dim")
