"""An output file has its name only when it is whole, and comes from this run."""

import contextlib
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from sageserve.cli.terminal import printable
from sageserve.errors import SageserveError


@contextlib.contextmanager
def writing(target: Path) -> Iterator[Callable[[bytes], None]]:
    """Yields a function that adds to the file. If the block raises, nothing is left."""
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
    finally:
        with contextlib.suppress(OSError):  # A full disk fails the last flush too.
            file.close()
        partial.unlink(missing_ok=True)


def set_aside(target: Path) -> Path | None:
    """Keep an earlier run's result from passing for that of a run that failed."""
    if not os.path.isfile(target):
        return None
    with explained(target):
        return target.replace(target.with_name(f"{target.name}.previous"))


@contextlib.contextmanager
def explained(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SageserveError(
            f"Cannot write {printable(str(target))}: {error.strerror}. Choose another --output, "
            "or make room there."
        ) from None
