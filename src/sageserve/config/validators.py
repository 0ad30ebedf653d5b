"""Validators for the values of settings, in the environment and in model-config.yaml."""

import logging
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sageserve.errors import SettingError

MAX_INT = 2**31 - 1  # TorchServe keeps every number in 32 bits.
MAX_CONCURRENCY = 1024  # Each concurrent request takes a thread.


@dataclass(frozen=True)
class Validator:
    """The values that a setting allows. `convert` raises ValueError or KeyError for others."""

    allowed: str
    convert: Callable[[str], Any]

    def parse(self, value: object, source: str) -> Any:
        """Convert a value, or raise an error that names its source and what is allowed."""
        try:
            return self.convert(str(value).strip())
        except (ValueError, KeyError):
            raise SettingError(f"{source} is {value!r}, but it must be {self.allowed}.") from None


def whole(low: int, high: int = MAX_INT) -> Validator:
    """Allow the whole numbers from `low` to `high`."""

    def convert(text: str) -> int:
        number = int(text.removesuffix(".0"))
        if not low <= number <= high:
            raise ValueError
        return number

    return Validator(f"a whole number from {low} to {high}", convert)


def one_of(*words: str) -> Validator:
    """Allow these words, in any letter case."""
    table = {word.lower(): word for word in words}
    return Validator("one of " + ", ".join(words), lambda text: table[text.lower()])


def _flag(text: str) -> bool:
    return {"true": True, "1": True, "false": False, "0": False}[text.lower()]


def _log_level(text: str) -> int:
    return int(text if text.isdigit() else logging.getLevelName(text.upper()))


def _port_range(text: str) -> range:
    low, high = (PORT.convert(part.strip()) for part in text.split("-"))
    if low > high:
        raise ValueError
    return range(low, high + 1)


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.replace(",", " ").split())


def _media_type(text: str) -> str:
    if not re.fullmatch(r"[!-~]+/[ -~]+", text):
        raise ValueError
    return text


TEXT = Validator("text", str)
SECRET = Validator("text, which is never shown", str)
FLAG = Validator("true or false", _flag)
PATH = Validator("a path", lambda text: Path(text).absolute())
PORT = whole(1, 65535)
COUNT = whole(1, 100_000)
CONCURRENCY = whole(1, MAX_CONCURRENCY)
SECONDS = whole(1, 2_000_000)
MILLISECONDS = whole(0)
BYTES = whole(1)
LOG_FORMAT = one_of("text", "json")
BATCH_MODE = one_of("loop", "concat")
WEIGHT_DTYPE = one_of("float32", "bfloat16", "float16")
MEDIA_TYPE = Validator("a media type", _media_type)
ARGUMENTS = Validator("words quoted as in a shell", lambda text: tuple(shlex.split(text)))
MODULES = Validator("module names between commas", _names)
LOG_LEVEL = Validator("a level such as 20 or INFO", _log_level)
PORT_RANGE = Validator("two ports, such as 9000-9100", _port_range)


def column_key(name: str) -> str:
    """Return the form in which CSV column names are compared: without letter case or spacing."""
    return "".join(name.casefold().split())


def csv_columns(model_yaml: Mapping[str, Any]) -> tuple[str, ...]:
    """Validate and return the `csvColumns` of a model-config.yaml."""
    names = model_yaml.get("csvColumns")
    if names is None:
        return ()
    is_list = isinstance(names, list) and all(type(name) in (str, int) for name in names)
    keys = {column_key(str(name)) for name in names} - {""} if is_list else set()
    if not keys or len(keys) != len(names):
        raise SettingError(
            f"csvColumns is {names!r:.200}, but it must be a list of different names, such as "
            "[age, income]. Quote a name that YAML reads as something else, such as 'no' or '1.5'."
        )
    return tuple(map(str, names))
