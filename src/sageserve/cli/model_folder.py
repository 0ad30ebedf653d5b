"""A MODEL argument as the folder that SageMaker would make of it."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from sageserve.cli import terminal
from sageserve.models.archive import unpack
from sageserve.models.files import file_error, walk


@dataclass(frozen=True)
class ModelFolder:
    folder: Path
    origin: Path  # What the user knows that folder as.

    def with_user_paths(self, text: str) -> str:
        """Put the user's own path in place of a temp folder's."""
        return text.replace(str(self.folder), str(self.origin))


@contextlib.contextmanager
def open_model(model: Path) -> Iterator[ModelFolder]:
    if model.is_dir():
        yield ModelFolder(model.resolve(), model.resolve())
        return
    with temp_folder() as temp:
        with terminal.byte_bar(f"Unpacking {model.name}") as show:
            place_archive(model, temp / "model", lambda done: show(done, None))
        yield ModelFolder(temp / "model", model.parent if _is_mar(model) else model)


@contextlib.contextmanager
def temp_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="sageserve-cli-", ignore_cleanup_errors=True) as temp:
        yield Path(temp).resolve()


def place_archive(
    archive: Path, folder: Path, progress: Callable[[int], None] = lambda _: None
) -> None:
    """SageMaker unpacks a tarball, but a .mar is left for the server to open."""
    done = 0

    def on_piece(size: int) -> None:
        nonlocal done
        done += size
        progress(done)

    if _is_mar(archive):
        folder.mkdir()
        (folder / archive.name).symlink_to(archive.resolve())
    else:
        unpack(archive, folder, on_piece)


def file_states(model: Path) -> dict[Path, tuple[int, int]]:
    """The size and the time of each file, to tell later what has changed."""
    try:
        paths = list(walk(model)) if model.is_dir() else [model]
    except OSError as error:
        raise file_error(f"read {model}", error) from error
    files = {}
    for path in filter(os.path.isfile, paths):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            files[path] = status.st_size, status.st_mtime_ns
    return files


def _is_mar(path: Path) -> bool:
    return path.suffix.lower() in (".mar", ".war")  # The server says why it refuses a workflow.
