"""A model's own `model-config.yaml`."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from sageserve.config import warmup
from sageserve.config.columns import csv_columns
from sageserve.errors import SettingError


def read(file: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(file.read_bytes())
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise SettingError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if content is None:
        return {}
    if not isinstance(content, dict):
        raise SettingError(f"{file} must hold lines such as `batchSize: 8`, with the space.")
    csv_columns(content)  # So that a bad list fails here, before any worker starts.
    cards = content.get("deviceIds") or []
    if not isinstance(cards, list) or not all(isinstance(card, int) for card in cards):
        raise SettingError(f"deviceIds in {file.name} is {cards!r}, but it must be like [0, 1].")
    return content


def near_misses(own: Mapping[str, Any], file: str, keys: Iterable[str]) -> Iterator[str]:
    ours = [*keys, "csvColumns", "hfTask", warmup.KEY]
    known = {name.lower(): name for name in ours}
    for name in own.keys() - known.values():
        for near in difflib.get_close_matches(str(name).lower(), known, n=1, cutoff=0.9):
            yield f"{name} in {file} is not one of our keys. Did you mean {known[near]}?"


def asks_for_cpu(own: Mapping[str, Any]) -> bool:
    return str(own.get("deviceType")).lower() == "cpu"


def gpu_ids(own: Mapping[str, Any], gpus: int) -> tuple[int, ...]:
    """As in TorchServe, a list that names a missing card counts for nothing."""
    if asks_for_cpu(own):
        return ()
    named = own.get("deviceIds")
    return tuple(named if named and set(named) <= set(range(gpus)) else range(gpus))
