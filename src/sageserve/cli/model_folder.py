"""Turn a MODEL argument into the folder that SageMaker would give the container."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sageserve.cli import terminal
from sageserve.models.archive import UnpackProgress, unpack
from sageserve.models.files import file_error, walk

FileStates = dict[Path, tuple[int, int]]


@dataclass(frozen=True)
class ModelFolder:
    """The folder that the server loads a model from."""

    folder: Path
    origin: Path  # The path that the user knows, which differs if `folder` is a temp folder.

    def with_user_paths(self, text: str) -> str:
        """Replace the temp folder's path in a message with the path that the user gave."""
        return text.replace(str(self.folder), str(self.origin))


@contextlib.contextmanager
def open_model(model: Path) -> Iterator[ModelFolder]:
    """Yield a model's folder. An archive is put in a temp folder for the length of the block."""
    if model.is_dir():
        yield ModelFolder(model.resolve(), model.resolve())
        return
    with temp_folder() as temp:
        with terminal.byte_bar(f"Unpacking {model.name}") as update:
            place_archive(model, temp / "model", lambda count: update(advance=count))
        yield ModelFolder(temp / "model", model.parent if _is_mar(model) else model)


@contextlib.contextmanager
def temp_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="sageserve-cli-", ignore_cleanup_errors=True) as temp:
        yield Path(temp).resolve()


def place_archive(archive: Path, folder: Path, on_bytes: UnpackProgress | None = None) -> None:
    """Unpack a tarball into a folder, as SageMaker does, or link a .mar for the server to open."""
    if _is_mar(archive):
        folder.mkdir()
        (folder / archive.name).symlink_to(archive.resolve())
    else:
        unpack(archive, folder, on_bytes)


def file_states(model: Path) -> FileStates:
    """Return each file's size and modification time, to tell later what has changed."""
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
    return path.suffix.lower() in (".mar", ".war")  # The server explains why it refuses a .war.
