"""The names in `csvColumns`, which the server checks and the default `input_fn` follows."""

from collections.abc import Mapping
from typing import Any

from sageserve.errors import SettingError


def column_key(name: str) -> str:
    """Names that differ only in letter case and spacing are the same."""
    return "".join(name.casefold().split())


def csv_columns(model_yaml: Mapping[str, Any]) -> tuple[str, ...]:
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
