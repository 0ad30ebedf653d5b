"""Listing a model's files, and explaining why they cannot be reached."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

from sageserve.errors import ModelError, OutOfResources, shortage

_LITTER = frozenset(
    {".DS_Store", "__MACOSX", ".ipynb_checkpoints", "__pycache__", ".git", "Thumbs.db"}
)
_WEIGHT_SUFFIXES = frozenset(
    {".pt", ".pth", ".pt2", ".bin", ".safetensors", ".ckpt", ".onnx", ".gguf", ".pkl", ".joblib"}
)


def is_litter(name: str) -> bool:
    """Return whether this is a name that editors, git or operating systems leave in a folder."""
    return name in _LITTER or name.startswith("._") or name.endswith(".sagemaker-uploaded")


def is_weights(path: Path) -> bool:
    return path.suffix.lower() in _WEIGHT_SUFFIXES


def entries(folder: Path) -> list[Path]:
    """List a folder in order, without litter. A missing folder counts as empty."""
    if not folder.is_dir():
        return []
    return [folder / name for name in sorted(os.listdir(folder)) if not is_litter(name)]


def present(folder: Path | None, *names: str) -> list[Path]:
    """List those of these files that a folder has. A broken link counts, so that it is reported."""
    return [folder / name for name in names if os.path.lexists(folder / name)] if folder else []


def final_component(path: object) -> str:
    """Return the last part of a Hub id, or of a path on any machine, even one that runs Windows."""
    return PureWindowsPath(str(path or "")).name


def walk(folder: Path, _above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield every file and folder below this one, in order, following links except in circles."""
    above = _above | {folder.resolve()}
    for path in entries(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in above:
            yield path
            yield from walk(path, above)


def mirror(
    files: Mapping[str, Path], folder: Path, copies: Callable[[Path], bool] = lambda _: False
) -> None:
    """Make a tree of real folders, with a link for each file or, where `copies` says so, a copy."""
    folder.mkdir(parents=True)
    for name, path in sorted(files.items()):
        if path.is_dir():
            (folder / name).mkdir()
        elif path.is_file() and copies(path):
            shutil.copyfile(path, folder / name)
            (folder / name).chmod(path.stat().st_mode & 0o777 | 0o200)
        else:
            (folder / name).symlink_to(path)


def by_name(folder: Path) -> dict[str, Path]:
    """Return everything below a folder, by its relative path."""
    return {path.relative_to(folder).as_posix(): path for path in walk(folder)}


def read_json(path: Path, kind: type = dict) -> Any:
    """Read a JSON file that holds a `kind`. One that is missing or damaged counts as empty."""
    try:
        content = json.loads(path.read_bytes()) if path.is_file() else None
    except (OSError, ValueError, RecursionError):
        return kind()
    return content if isinstance(content, kind) else kind()


def digest_of(path: Path) -> str:
    """Return a file's SHA-256, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def name_some(paths: Sequence[Path], root: Path, limit: int = 12) -> str:
    """List the first few paths for a message, relative to `root`."""
    names = ", ".join(os.path.relpath(path, root) for path in paths[:limit])
    return names if len(paths) <= limit else f"{names} and {len(paths) - limit} more"


def file_error(doing: str, error: OSError) -> ModelError:
    """Explain a failure of the file system. `doing` completes the words "Could not"."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return OutOfResources(
            f"Could not {doing}: the disk is full. Free some space or use a larger volume."
        )
    if lack := shortage(error):
        return OutOfResources(f"Could not {doing}. {lack}")
    if isinstance(error, PermissionError):
        return ModelError(
            f"Could not {doing}: user {os.getuid()} has no access to {error.filename}. "
            "Change its permissions (chmod -R a+rX makes a model readable by everyone)."
        )
    return ModelError(f"Could not {doing}: {error}.")
