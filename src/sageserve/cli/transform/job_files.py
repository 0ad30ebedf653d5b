"""What to do with each input file, settled before the model is loaded."""

import contextlib
import os
import signal
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from sageserve.cli.inputs import files_in, is_data, unpacked_name
from sageserve.cli.sample import headers_for, media_headers
from sageserve.cli.terminal import printable
from sageserve.cli.transform.data_processing import DataProcessing
from sageserve.config.media_types import Format, bare_type, structure_of
from sageserve.errors import SageserveError

BY_LINE = (Format.CSV, Format.JSON_LINES)


@dataclass(frozen=True)
class FilePlan:
    source: Path
    target: Path
    content_type: str
    accept: str | None
    split: str

    @property
    def headers(self) -> dict[str, str]:
        return media_headers(self.content_type, self.accept)

    def place(self, first: int, last: int) -> str:
        """The file, and the records in it from `first` to `last`."""
        name = printable(str(self.source))
        unit = "line" if self.split == "Line" else "record"
        if self.split == "None":
            return name
        return f"{name}, {unit} {first}" if first == last else f"{name}, {unit}s {first} to {last}"


def plan_files(
    given: Path, output: Path, content_type: str | None, accept: str | None, split: str | None,
    processing: DataProcessing,
) -> list[FilePlan]:  # fmt: skip
    plans = []
    for file in _sources(given, output):
        sent = headers_for(unpacked_name(file), content_type, accept)["Content-Type"]
        name = file.relative_to(given) if given.is_dir() else file.name
        plan = FilePlan(
            file,
            output / f"{name}.out",
            sent,
            accept or _usual_accept(sent, processing),
            split or ("Line" if structure_of(sent) in BY_LINE else "None"),
        )
        try:
            processing.check(sent, plan.accept, plan.split)
        except ValueError as error:
            raise click.UsageError(f"{printable(str(file))}: {error}.") from None
        plans.append(plan)
    return plans


def _sources(given: Path, output: Path) -> list[Path]:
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


def _usual_accept(content_type: str, processing: DataProcessing) -> str | None:
    """The same type back, where a reply can be paired with the records."""
    structure = structure_of(content_type)
    if structure is Format.CSV:
        return "text/csv"  # The default output_fn writes no tabs.
    if structure is Format.JSON_LINES:
        return bare_type(content_type)
    return "application/json" if processing.joins or processing.output_filter else None


@contextlib.contextmanager
def writing(target: Path) -> Iterator[Callable[[bytes], None]]:
    """Yields a function that adds to the file. If the block raises, nothing of it is left."""
    partial = target.with_name(f".sageserve-{uuid.uuid4().hex}.partial")

    def write(data: bytes) -> None:
        with explained(target):
            file.write(data)

    with explained(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("xb")
    try:
        yield write
        with explained(target):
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

    Doing this first is what makes a run safe to end in any way, SIGKILL included.
    """
    # A signal must wait, or the outputs that are not yet hidden would pass for this run's.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        for target in filter(os.path.isfile, targets):
            with explained(target):
                target.replace(_hidden(target))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def previous_of(target: Path) -> Path | None:
    """Where an earlier run's output has been set aside, if it has."""
    return _hidden(target) if os.path.isfile(_hidden(target)) else None


def other_outputs(folder: Path, targets: Collection[Path]) -> list[Path]:
    """The files that look like outputs, but belong to none of this run's inputs."""
    found = set(folder.rglob("*.out")).difference(targets)
    return sorted(file for file in found if is_data(file.relative_to(folder).parts))


def _hidden(target: Path) -> Path:
    """Neither `*` in a shell nor a reader of whole folders, such as Spark, takes this name."""
    return target.with_name(f".{target.name}.previous")


@contextlib.contextmanager
def explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SageserveError(
            f"Cannot write {printable(str(target))}: {error.strerror}. Choose another --output, "
            "or make room there."
        ) from None
