"""The media type under which a file is sent as a request."""

import mimetypes
from pathlib import PurePath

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
