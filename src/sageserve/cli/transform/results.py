"""An output file has its name only when it is whole, and comes from this run."""

import contextlib
import os
import signal
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from sageserve.cli.inputs import is_data
from sageserve.cli.terminal import printable
from sageserve.errors import SageserveError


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


def set_aside(targets: Collection[Path]) -> None:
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
