"""The one table of media types, and the parsing of Content-Type and Accept headers.

The server and the command line import this module, so it must import neither torch nor NumPy.
"""

import enum
import mimetypes
import re
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

from sageserve.errors import NotAcceptable, UnsupportedMediaType

_TSV = "text/tab-separated-values"
_QUOTED = re.compile(r'"[^"]*"')
_QUALITY = re.compile(r"[01]|[01]?\.[0-9]+|[01]\.")


@dataclass(frozen=True)
class _Row:
    """The media types of one format."""

    label: str  # What messages call the format.
    names: tuple[str, ...] = ()  # The default hooks read and write these.
    suffixes: dict[str, str] = field(default_factory=dict)  # The type that a file is sent as.
    read_only: tuple[str, ...] = ()
    huggingface_replies: tuple[str, ...] = ()  # Only the Hugging Face backend writes these.
    is_text: bool = False  # Text has no dtype of its own.


class Format(enum.Enum):
    """The formats of bodies. `backends/codecs/bodies.py` connects each to its reader and writer.

    The order matters: an Accept wildcard that the default accept does not match gets the first
    type here that it does match.
    """

    JSON = _Row("JSON", ("application/json",), {".json": "application/json"}, is_text=True)
    CSV = _Row(
        "CSV", ("text/csv",), {".csv": "text/csv", ".tsv": _TSV}, read_only=(_TSV,), is_text=True
    )
    NPY = _Row("NPY", ("application/x-npy", "tensor/pt"), {".npy": "application/x-npy"})
    NPZ = _Row("NPZ", ("application/x-npz",), {".npz": "application/x-npz"})
    JSON_LINES = _Row(
        "JSON Lines",
        tuple(f"application/{name}" for name in ("jsonlines", "jsonl", "x-jsonlines", "x-ndjson")),
        {".jsonl": "application/jsonlines", ".ndjson": "application/jsonlines"},
        is_text=True,
    )
    IMAGE = _Row(
        "image",
        read_only=("image/png", "image/jpeg", "image/jpg", "application/x-image"),
        huggingface_replies=tuple(
            f"image/{name}" for name in ("png", "jpeg", "tiff", "bmp", "gif", "webp", "x-image")
        ),
    )
    EVENT_STREAM = _Row("event stream", huggingface_replies=("text/event-stream",))
    PLAIN_TEXT = _Row("plain text", huggingface_replies=("text/plain",))


WRITABLE = {name: kind for kind in Format for name in kind.value.names}
READABLE = WRITABLE | {name: kind for kind in Format for name in kind.value.read_only}
HUGGINGFACE_WRITABLE = WRITABLE | {
    name: kind for kind in Format for name in kind.value.huggingface_replies
}
_BY_SUFFIX = {suffix: name for kind in Format for suffix, name in kind.value.suffixes.items()}


class MediaType(NamedTuple):
    """A supported Content-Type, parsed."""

    name: str
    format: Format
    charset: str | None = None


def content_type_of(file: PurePath) -> str | None:
    """Return the media type under which a file is sent as a request."""
    suffix = file.suffix.lower()
    # The system's table comes second, since it lacks some types and differs between machines.
    return _BY_SUFFIX.get(suffix) or mimetypes.guess_type(f"a{suffix}")[0]


def bare_type(media_type: str) -> str:
    """Return a media type in lower case, without parameters such as the charset."""
    return media_type.partition(";")[0].strip().lower()


def format_of(media_type: str) -> Format | None:
    """Return the format of a readable media type, or None for any other type."""
    name = bare_type(media_type)
    return Format.JSON if name.endswith("+json") else READABLE.get(name)


def structure_of(media_type: str) -> Format | None:
    """Return the format of a media type whose bodies the command line can take apart."""
    kind = format_of(media_type)
    return kind if kind in (Format.JSON, Format.JSON_LINES, Format.CSV, Format.NPY) else None


def delimiter_of(media_type: str) -> str | None:
    """Return the delimiter that a CSV or TSV media type declares, or None for any other type."""
    if format_of(media_type) is not Format.CSV:
        return None
    return "\t" if bare_type(media_type) == _TSV else ","


@lru_cache(maxsize=128)
def parse_content_type(header: str | None) -> MediaType:
    """Parse a request's Content-Type, and refuse one that the default input_fn cannot read."""
    name, parameters = split_media_type(header or "")
    if name.startswith("application/") and name.endswith("+json"):
        name = "application/json"
    if name not in READABLE:
        raise unsupported(header, f"one of {', '.join(READABLE)}")
    return MediaType(name, READABLE[name], parameters.get("charset"))


def unsupported(header: str | None, alternatives: str) -> UnsupportedMediaType:
    """Build the error for a Content-Type that is missing or has no reader."""
    problem = "No Content-Type"
    if bare_type(header or ""):
        problem = f"Content-Type {header!r:.100} is not supported"
    return UnsupportedMediaType(
        f"{problem}. Send {alternatives}, or define input_fn in the inference script."
    )


@lru_cache(maxsize=128)
def negotiate(accept: str, default: str) -> MediaType:
    """Choose the reply's type among those that the default output_fn writes."""
    name = best_offer(accept, default, tuple(WRITABLE))
    return MediaType(name, WRITABLE[name])


@lru_cache(maxsize=128)
def best_offer(accept: str, default: str, supported: tuple[str, ...]) -> str:
    """Choose the supported type that Accept rates highest.

    Ties go to the type that is matched most exactly, and then to the one named earliest.
    """
    ranges = _ranges(accept if accept.strip() else default)
    offers = [name for name in (*_ranges(default), *supported) if name in supported]

    def rank(name: str) -> tuple[float, int, int]:
        for vagueness, pattern in enumerate((name, name.split("/")[0] + "/*", "*/*", "*")):
            if pattern in ranges:
                return ranges[pattern], -vagueness, -list(ranges).index(pattern)
        return 0, 0, 0

    best = max(offers, key=rank)
    if rank(best)[0] == 0:
        raise NotAcceptable(
            f"Accept {accept!r:.100} allows no supported type. Accept one of "
            f"{', '.join(supported)}, or define output_fn in the inference script."
        )
    return best


def _ranges(accept: str) -> dict[str, float]:
    """Map each media range in Accept to its quality, which is 1 if missing or unreadable."""
    ranges: dict[str, float] = {}
    # A comma in a quoted parameter does not start a new range.
    for item in _QUOTED.sub(lambda quoted: quoted[0].replace(",", " "), accept).split(","):
        name, parameters = split_media_type(item)
        quality = parameters.get("q", "1")
        ranges.setdefault(name, min(float(quality), 1) if _QUALITY.fullmatch(quality) else 1)
    return ranges


def split_media_type(media_type: str) -> tuple[str, dict[str, str]]:
    """Split a media type into its name and its parameters, all in lower case."""
    name, *parameters = media_type.lower().split(";")
    pairs = (parameter.partition("=") for parameter in parameters)
    return name.strip(), {key.strip(): value.strip(' \t"') for key, _, value in pairs}
