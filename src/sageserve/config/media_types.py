"""The media type under which a file is sent as a request."""

import enum
import mimetypes
import re
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

from sageserve.errors import NotAcceptable, UnsupportedMediaType

# These come before the system's table, which lacks some and differs between machines.
_TYPES = {
    ".json": "application/json",
    ".jsonl": "application/jsonlines",
    ".ndjson": "application/jsonlines",
    ".csv": "text/csv",
    ".tsv": "text/tab-separated-values",
    ".npy": "application/x-npy",
    ".npz": "application/x-npz",
}


def content_type_of(file: PurePath) -> str | None:
    suffix = file.suffix.lower()
    return _TYPES.get(suffix) or mimetypes.guess_type(f"a{suffix}")[0]


class Format(enum.Enum):
    JSON = enum.auto()
    JSON_LINES = enum.auto()
    CSV = enum.auto()
    NPY = enum.auto()
    NPZ = enum.auto()
    IMAGE = enum.auto()


class MediaType(NamedTuple):
    name: str
    format: Format
    charset: str | None = None


# A wildcard that the default accept does not match takes the first of these that it does.
WRITABLE = {
    "application/json": Format.JSON,
    "text/csv": Format.CSV,
    "application/x-npy": Format.NPY,
    "tensor/pt": Format.NPY,
    "application/x-npz": Format.NPZ,
    "application/jsonlines": Format.JSON_LINES,
    "application/jsonl": Format.JSON_LINES,
    "application/x-jsonlines": Format.JSON_LINES,
    "application/x-ndjson": Format.JSON_LINES,
}
READABLE = {
    **WRITABLE,
    "text/tab-separated-values": Format.CSV,
    "image/png": Format.IMAGE,
    "image/jpeg": Format.IMAGE,
    "image/jpg": Format.IMAGE,
    "application/x-image": Format.IMAGE,
}

_QUOTED = re.compile(r'"[^"]*"')
_QUALITY = re.compile(r"[01]|[01]?\.[0-9]+|[01]\.")


@lru_cache(maxsize=128)
def parse_content_type(header: str | None) -> MediaType:
    name, parameters = split_media_type(header or "")
    if name.startswith("application/") and name.endswith("+json"):
        name = "application/json"
    if name not in READABLE:
        problem = f"Content-Type {header!r:.100} is not supported" if name else "No Content-Type"
        raise UnsupportedMediaType(
            f"{problem}. Send one of {', '.join(READABLE)}, "
            "or define input_fn in the inference script."
        )
    return MediaType(name, READABLE[name], parameters.get("charset"))


@lru_cache(maxsize=128)
def negotiate(accept: str, default: str) -> MediaType:
    name = best_offer(accept, default, tuple(WRITABLE))
    return MediaType(name, WRITABLE[name])


@lru_cache(maxsize=128)
def best_offer(accept: str, default: str, supported: tuple[str, ...]) -> str:
    """The reply type with the highest quality. Ties go to the most exact, then the earliest."""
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
    """Each media range with its quality. One that cannot be read counts as not given."""
    ranges: dict[str, float] = {}
    # A comma in a quoted parameter does not start a new range.
    for item in _QUOTED.sub(lambda quoted: quoted[0].replace(",", " "), accept).split(","):
        name, parameters = split_media_type(item)
        quality = parameters.get("q", "1")
        ranges.setdefault(name, min(float(quality), 1) if _QUALITY.fullmatch(quality) else 1)
    return ranges


def split_media_type(media_type: str) -> tuple[str, dict[str, str]]:
    name, *parameters = media_type.lower().split(";")
    pairs = (parameter.partition("=") for parameter in parameters)
    return name.strip(), {key.strip(): value.strip(' \t"') for key, _, value in pairs}
