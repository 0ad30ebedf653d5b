"""Find users' data files, unpack them, and read them as text."""

import csv
import gzip
import io
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import cast

from sageserve.backends.codecs.csv_dialect import csv_rows
from sageserve.cli.terminal import printable
from sageserve.config.media_types import bare_type
from sageserve.config.validators import MAX_INT
from sageserve.errors import SageserveError
from sageserve.models.files import is_litter, walk
from sageserve.text import encoding_of

# What reading a damaged file can raise.
CORRUPTION_ERRORS = (gzip.BadGzipFile, zlib.error, EOFError, UnicodeError)


class InputError(SageserveError):
    """A data file, a capture or another server cannot be read."""

    exit_code = 4


def unreadable(name: object, error: Exception) -> InputError:
    """Build the error for a file that is damaged or cannot be opened."""
    if isinstance(error, CORRUPTION_ERRORS):
        cause = f"it is cut short or damaged ({error}). Copy it again"
    else:
        cause = f"{getattr(error, 'strerror', None) or error}. Check the path and its permissions"
    return InputError(f"Cannot read {printable(str(name))}: {cause}.")


def is_s3(location: str) -> bool:
    return location.lower().startswith("s3://")


def files_in(path: Path) -> list[Path]:
    """List the data files below a folder, in order, or just the file that is given."""
    if not path.is_dir():
        return [path]
    try:
        found = [file for file in walk(path) if not file.is_dir()]
    except OSError as error:
        raise unreadable(error.filename, error) from None
    return [file for file in found if is_data(file.relative_to(path).parts)]


def is_data(parts: Iterable[str]) -> bool:
    """Whether a path, given as its parts, is neither hidden nor Spark's _SUCCESS marker."""
    return not any(is_litter(part) or part.startswith(".") or part == "_SUCCESS" for part in parts)


def unpacked_name(file: Path) -> Path:
    return file.with_suffix("") if file.suffix.lower() == ".gz" else file


def unpacked(stream: io.BufferedReader, content_type: str = "") -> io.BufferedReader:
    """Decompress a gzip stream, unless its content type says to send it as gzip."""
    if not bare_type(content_type).endswith("gzip") and stream.peek(3).startswith(b"\x1f\x8b\x08"):
        return cast(io.BufferedReader, gzip.GzipFile(fileobj=stream))
    return stream


def open_lines(stream: io.BufferedReader) -> io.TextIOWrapper:
    """Open a stream as text. Bytes of a legacy charset are kept, for `encode_text` to restore."""
    return io.TextIOWrapper(stream, encoding_of(stream.peek(4)[:4]), "surrogateescape")


def open_body(body: bytes) -> io.TextIOWrapper:
    return open_lines(io.BufferedReader(io.BytesIO(body)))


def encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def split_rows(lines: Iterable[str], delimiter: str, strict: bool = False) -> Iterator[list[str]]:
    """Split CSV lines into cells as the default `input_fn` does, with no limit on a cell."""
    csv.field_size_limit(MAX_INT)  # The commands limit whole records instead.
    return csv_rows(lines, delimiter, strict=strict)
