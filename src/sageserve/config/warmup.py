"""`warmupRequests`: the files that every worker answers before it counts as loaded."""

import difflib
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from sageserve.config.media_types import content_type_of
from sageserve.config.validators import MEDIA_TYPE
from sageserve.errors import SettingError

KEY = "warmupRequests"
_FIELDS = ("file", "contentType", "accept")


class WarmupRequest(NamedTuple):
    file: str  # In the model's folder.
    content_type: str
    accept: str | None


def read_requests(model_yaml: Mapping[str, Any], yaml_name: str) -> tuple[WarmupRequest, ...]:
    """The files are read by the worker, which fails the load if one is missing."""
    if (entries := model_yaml.get(KEY)) is None:
        return ()
    source = f"{KEY} in {yaml_name}"
    return tuple(_read(e, source) for e in (entries if isinstance(entries, list) else [entries]))


def _read(entry: object, source: str) -> WarmupRequest:
    fields = entry if isinstance(entry, dict) else {"file": entry}
    for name in fields:
        if name not in _FIELDS:
            near = difflib.get_close_matches(str(name), _FIELDS, n=1)
            raise SettingError(
                f"{source} has the key {name!r:.200}, but an entry's keys are file, contentType "
                "and accept." + (f" Did you mean {near[0]}?" if near else "")
            )
    file = fields.get("file")
    if not isinstance(file, str) or not file.strip() or "\0" in file:
        raise SettingError(
            f"{source} has the entry {entry!r:.200}, which names no file. Write it like "
            "[sample.json, {file: photo.bin, contentType: image/png}]."
        )
    path = PurePosixPath(file)
    if path.is_absolute() or ".." in path.parts:
        raise SettingError(
            f"{source} names {file!r:.200}, but it must be a path inside the model's folder, "
            "such as sample.json or code/sample.json."
        )
    content_type, accept = (
        None if fields.get(name) is None else MEDIA_TYPE.parse(fields[name], f"{name} of {source}")
        for name in _FIELDS[1:]
    )
    if not (content_type := content_type or content_type_of(path)):
        raise SettingError(
            f"{source} names {file!r:.200}, whose extension does not tell its media type. "
            f"Give that too: {{file: {file:.200}, contentType: application/json}}."
        )
    return WarmupRequest(file, content_type, accept)
