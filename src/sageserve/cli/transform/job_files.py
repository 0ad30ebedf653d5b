"""A transform job's files: which are read and how, and how their outputs are written.

An output has its name only when it is whole and comes from this run.
"""

import contextlib
import os
import signal
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from sageserve.cli.data_files import files_in, is_data, unpacked_name
from sageserve.cli.sample import headers_for, media_headers
from sageserve.cli.terminal import printable
from sageserve.cli.transform.data_processing import DataProcessing
from sageserve.config.media_types import Format, bare_type, structure_of
from sageserve.errors import SageserveError

BY_LINE = (Format.CSV, Format.JSON_LINES)


@dataclass(frozen=True)
class FilePlan:
    """How one input file is split and sent, and where its output goes."""

    source: Path
    target: Path
    content_type: str
    accept: str | None
    split: str

    @property
    def headers(self) -> dict[str, str]:
        return media_headers(self.content_type, self.accept)

    def describe(self, first: int, last: int) -> str:
        """Name the file and a range of its records, for a message."""
        name = printable(str(self.source))
        unit = "line" if self.split == "Line" else "record"
        if self.split == "None":
            return name
        return f"{name}, {unit} {first}" if first == last else f"{name}, {unit}s {first} to {last}"


def plan_files(
    given: Path,
    output: Path,
    content_type: str | None,
    accept: str | None,
    split: str | None,
    processing: DataProcessing,
) -> list[FilePlan]:
    """Plan every input file, so that a wrong option fails before the model is loaded."""
    plans = []
    for file in _input_files(given, output):
        sent = headers_for(unpacked_name(file), content_type, accept)["Content-Type"]
        name = file.relative_to(given) if given.is_dir() else file.name
        wanted = accept or _default_accept(sent, processing)
        default_split = "Line" if structure_of(sent) in BY_LINE else "None"
        plan = FilePlan(file, output / f"{name}.out", sent, wanted, split or default_split)
        try:
            processing.check(sent, plan.accept, plan.split)
        except ValueError as error:
            raise click.UsageError(f"{printable(str(file))}: {error}.") from None
        plans.append(plan)
    return plans


def _input_files(given: Path, output: Path) -> list[Path]:
    """List the files to score, leaving out an output folder that lies among them."""
    files, folder, results = files_in(given), given.resolve(), output.resolve()
    if folder == results:
        raise click.UsageError(
            "--output is the input folder, so the next run would score the results. Choose another."
        )
    if folder in results.parents:
        files = [file for file in files if not file.parent.resolve().is_relative_to(results)]
    if not files:
        raise click.UsageError(f"{printable(str(given))} holds no files to score.")
    return files


def _default_accept(content_type: str, processing: DataProcessing) -> str | None:
    """Choose a reply type that can be paired with the records: their own, where possible."""
    structure = structure_of(content_type)
    if structure is Format.CSV:
        return "text/csv"  # The default output_fn writes no tabs.
    if structure is Format.JSON_LINES:
        return bare_type(content_type)
    return "application/json" if processing.joins or processing.output_filter else None


@contextlib.contextmanager
def writing(target: Path) -> Iterator[Callable[[bytes], None]]:
    """Yield a function that appends to an output. If the block raises, no file is left."""
    partial = target.with_name(f".sageserve-{uuid.uuid4().hex}.partial")

    def write(data: bytes) -> None:
        with explaining_write_errors(target):
            file.write(data)

    with explaining_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("xb")
    try:
        yield write
        with explaining_write_errors(target):
            file.close()
            partial.replace(target)
            if previous := previous_of(target):
                previous.unlink()
    finally:
        with contextlib.suppress(OSError):  # A full disk fails the last flush too.
            file.close()
        partial.unlink(missing_ok=True)


def hide_previous(targets: Collection[Path]) -> None:
    """Hide an earlier run's outputs, each of which is kept until its replacement is whole.

    This comes before the model's load, so that however the run ends, even by SIGKILL or a failed
    load, no earlier output can pass for this run's.
    """
    # Signals are held back, so that all of the outputs are hidden or none.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        for target in filter(os.path.isfile, targets):
            with explaining_write_errors(target):
                target.replace(_hidden(target))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def previous_of(target: Path) -> Path | None:
    """Return the hidden file that holds an earlier run's output, if there is one."""
    return _hidden(target) if os.path.isfile(_hidden(target)) else None


def other_outputs(folder: Path, targets: Collection[Path]) -> list[Path]:
    """List the files that look like outputs, but belong to none of this run's inputs."""
    found = set(folder.rglob("*.out")).difference(targets)
    return sorted(file for file in found if is_data(file.relative_to(folder).parts))


def _hidden(target: Path) -> Path:
    """Name an earlier output so that neither a shell's `*` nor Spark picks it up."""
    return target.with_name(f".{target.name}.previous")


@contextlib.contextmanager
def explaining_write_errors(target: Path) -> Iterator[None]:
    """Turn an OSError into a message that names the output and the way out."""
    try:
        yield
    except OSError as error:
        raise SageserveError(
            f"Cannot write {printable(str(target))}: {error.strerror}. Choose another --output, "
            "or make room there."
        ) from None
