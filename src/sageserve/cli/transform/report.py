"""What became of each of `transform`'s files, in words or as JSON."""

from collections.abc import Callable, Iterator
from typing import Any

from sageserve.cli import terminal
from sageserve.cli.terminal import counted, printable
from sageserve.cli.transform.records import RecordError
from sageserve.cli.transform.scoring import FileOutcome

_LISTED = 20


def warnings_about(written: list[FileOutcome]) -> Iterator[str]:
    findings: dict[str, Callable[[FileOutcome], object]] = {
        "no records, so the output is empty.": lambda file: not file.records,
        "rows with a line break in a cell were kept whole. A real job cuts them at the break.":
            lambda file: file.has_broken_rows,
        "the model did not answer one line for each record, so the output's lines do not pair "
        "with the input's.": lambda file: file.is_unpaired,
        "the output is several replies with nothing between them, and a reader may see only the "
        "first. Accept CSV or JSON Lines.": lambda file: file.is_glued and file.requests > 1,
    }  # fmt: skip
    for finding, applies in findings.items():
        if names := [printable(str(file.plan.source)) for file in written if applies(file)]:
            others = f" and {counted(len(names) - 1, 'other file')}" if names[1:] else ""
            yield f"{names[0]}{others}: {finding}"


def as_json(file: FileOutcome) -> dict[str, Any]:
    plan, error = file.plan, file.error
    placed = error if isinstance(error, RecordError) and plan.split != "None" else None
    return {
        "input": plan.source,
        "output": None if error else plan.target,
        "content_type": plan.content_type,
        "accept": plan.accept,
        "split_type": plan.split,
        "records": None if error else file.records,
        "requests": None if error else file.requests,
        "error": error and {
            "message": str(error),
            "first": placed and placed.first,
            "last": placed and placed.last,
            "details": error.details,
            "previous_output": file.previous,
        },
    }  # fmt: skip


def show(files: list[FileOutcome], seconds: float, warnings: list[str]) -> None:
    out = terminal.out
    written = [file for file in files if not file.error]
    failed = [file for file in files if file.error]
    for file in written[:_LISTED]:
        counts = f"{counted(file.records, 'record')} in {counted(file.requests, 'request')}"
        out.print(f"  {printable(str(file.plan.target))}: {counts}")
    if written[_LISTED:]:
        out.print(f"  and {len(written) - _LISTED:,} more", style="dim")
    for warning in warnings:
        terminal.show_warning(warning)
    for file in failed[:_LISTED]:
        assert file.error
        kept = f" An earlier run's output is now {printable(str(file.previous))}."
        details = "\n".join(map(printable, file.error.details.split("\n")))
        terminal.show_error(f"{file.error}{kept if file.previous else ''}", details)
    records = counted(sum(file.records for file in written), "record")
    summary = f"Wrote {counted(len(written), 'file')}: {records} in {terminal.duration(seconds)}."
    if failed:
        summary += f" {counted(len(failed), 'file')} failed, with no output."
        summary += " --json lists them all." if failed[_LISTED:] else ""
    out.print(summary, style="bold red" if failed else "bold")
