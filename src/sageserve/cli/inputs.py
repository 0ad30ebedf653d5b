"""Users' data files: finding them, unpacking them, and reading them as text."""

import csv
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from sageserve.cli.terminal import printable
from sageserve.config.media_types import bare_type
from sageserve.config.validators import MAX_INT
from sageserve.errors import SageserveError
from sageserve.models.files import is_litter, walk
from sageserve.text import csv_rows, open_text

CORRUPTION_ERRORS = (
    gzip.BadGzipFile,
    zlib.error,
    EOFError,
    UnicodeError,
)  # What a file's content can raise.


class InputError(SageserveError):
    exit_code = 4


def unreadable(name: object, error: Exception) -> InputError:
    if isinstance(error, CORRUPTION_ERRORS):
        cause = f"it is cut short or damaged ({error}). Copy it again"
    else:
        cause = f"{getattr(error, 'strerror', None) or error}. Check the path and its permissions"
    return InputError(f"Cannot read {printable(str(name))}: {cause}.")


def files_in(path: Path) -> list[Path]:
    """The file itself, or the data files below a folder, in order."""
    if not path.is_dir():
        return [path]
    try:
        found = [file for file in walk(path) if not file.is_dir()]
    except OSError as error:
        raise unreadable(error.filename, error) from None
    return [file for file in found if is_data(file.relative_to(path).parts)]


def is_data(parts: Iterable[str]) -> bool:
    """Not hidden, and not the marker that Spark leaves beside its files."""
    return not any(is_litter(part) or part.startswith(".") or part == "_SUCCESS" for part in parts)


def unpacked_name(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() == ".gz" else file


def unpacked(stream: io.BufferedReader, content_type: str = "") -> io.BufferedReader:
    """A body that is sent as gzip is for the script to unpack."""
    if not bare_type(content_type).endswith("gzip") and stream.peek(3).startswith(b"\x1f\x8b\x08"):
        return cast(io.BufferedReader, gzip.GzipFile(fileobj=stream))
    return stream


def open_lines(stream: io.BufferedReader) -> io.TextIOWrapper:
    """Every line end becomes LF. Bytes of a legacy charset survive a round trip by `as_bytes`."""
    return open_text(stream, errors="surrogateescape")


def open_body(body: bytes) -> io.TextIOWrapper:
    return open_lines(io.BufferedReader(io.BytesIO(body)))


def encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def split_rows(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    """Cells as the default `input_fn` splits them."""
    csv.field_size_limit(MAX_INT)  # The callers have limits of their own.
    return csv_rows(lines, delimiter, strict=strict)
