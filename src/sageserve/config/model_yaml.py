"""A model's own `model-config.yaml`: reading it, and the keys that no other source can set."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import yaml

from sageserve.config.media_types import content_type_of
from sageserve.config.validators import MEDIA_TYPE, csv_columns
from sageserve.errors import SettingError

BASE_KEY, BASE_REVISION_KEY = "baseModel", "baseModelRevision"
WARMUP_KEY = "warmupRequests"
_WARMUP_FIELDS = ("file", "contentType", "accept")


class WarmupRequest(NamedTuple):
    """A request that each worker runs before it takes any from callers."""

    file: str  # The body, relative to the model's folder.
    content_type: str
    accept: str | None


def read(file: Path) -> dict[str, Any]:
    """Return the file's keys and values, or raise if they are malformed."""
    try:
        content = yaml.safe_load(file.read_bytes())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise SettingError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise SettingError(f"{file} must hold lines such as `batchSize: 8`, with the space.")
    csv_columns(content)  # A bad list must fail here, before any worker starts.
    ids = content.get("deviceIds") or []
    if not isinstance(ids, list) or not all(isinstance(gpu, int) for gpu in ids):
        raise SettingError(f"deviceIds in {file.name} is {ids!r}, but it must be like [0, 1].")
    return content


def near_misses(own: Mapping[str, Any], file: str, keys: Iterable[str]) -> Iterator[str]:
    """Yield a warning for each key that looks like a misspelling of `keys` or of those here."""
    ours = [*keys, "csvColumns", "hfTask", "weightDtype", BASE_KEY, BASE_REVISION_KEY, WARMUP_KEY]
    known = {name.lower(): name for name in ours}
    for name in own.keys() - known.values():
        for near in difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.88):
            yield f"{name} in {file} is not one of our keys. Did you mean {known[near]}?"


def asks_for_cpu(own: Mapping[str, Any]) -> bool:
    return str(own.get("deviceType")).lower() == "cpu"


def gpu_ids(own: Mapping[str, Any], gpus: int, warnings: list[str]) -> tuple[int, ...]:
    """Return the GPUs that a model may use. As in TorchServe, a list with a bad id is ignored."""
    if asks_for_cpu(own):
        return ()
    named, available = own.get("deviceIds"), tuple(range(gpus))
    if named and set(named) <= set(available):
        return tuple(named)
    if named and available:
        warnings.append(
            f"deviceIds ({named}) has no effect, because the ids here are {list(available)}. "
            "The model may use all of those."
        )
    return available


def warmup_requests(own: Mapping[str, Any], file: str) -> tuple[WarmupRequest, ...]:
    """Parse `warmupRequests`. The worker reads the bodies, and fails the load if one is missing."""
    if (entries := own.get(WARMUP_KEY)) is None:
        return ()
    if not isinstance(entries, list):
        entries = [entries]
    return tuple(_warmup_request(entry, f"{WARMUP_KEY} in {file}") for entry in entries)


def _warmup_request(entry: object, source: str) -> WarmupRequest:
    fields = entry if isinstance(entry, dict) else {"file": entry}
    for name in fields:
        if name not in _WARMUP_FIELDS:
            near = difflib.get_close_matches(str(name), _WARMUP_FIELDS, n=1)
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
        for name in ("contentType", "accept")
    )
    if not (content_type := content_type or content_type_of(path)):
        raise SettingError(
            f"{source} names {file!r:.200}, whose extension does not tell its media type. "
            f"Give that too: {{file: {file:.200}, contentType: application/json}}."
        )
    return WarmupRequest(file, content_type, accept)
