"""The user's own TorchServe configuration: `TS_CONFIG_FILE` and `TS_*` variables.

Both engines follow them. The JVM never sees either: the file would replace our whole
configuration, and a variable could move the private listeners.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from sageserve.config import properties
from sageserve.config.settings import variables
from sageserve.errors import SettingError
from sageserve.text import to_text

# The keys that TorchServe 0.12.0 takes from a `TS_` variable, apart from those in `Settings`.
# Other software uses that prefix too, and its secrets do not belong in our file.
_VARIABLE = re.compile(
    r"TS_(DEBUG|(INFERENCE|MANAGEMENT|METRICS)_ADDRESS|LOAD_MODELS|UNREGISTER_MODEL_TIMEOUT"
    r"|NUMBER_OF_NETTY_THREADS|NETTY_CLIENT_THREADS|METRICS_MODE|ENABLE_METRICS_API"
    r"|MODEL_METRICS_AUTO_DETECT|DISABLE_SYSTEM_METRICS|IPEX_(GPU_)?ENABLE|CPU_LAUNCHER_\w+"
    r"|ASYNC_LOGGING|CORS_ALLOWED_\w+|KEYSTORE\w*|CERTIFICATE_FILE|PRIVATE_KEY_FILE"
    r"|MODEL_SERVER_HOME|(MODEL|WORKFLOW)_STORE|PREFER_DIRECT_BUFFER"
    r"|ALLOWED_URLS|INSTALL_PY_DEP_PER_MODEL|GRPC_\w+|ENABLE_GRPC_SSL|INITIAL_\w+_PORT"
    r"|DISABLE_TOKEN_AUTHORIZATION|ENABLE_MODEL_API)"
    r"|TS_HEADER_KEY_SEQUENCE_\w+"  # These keys keep the prefix.
)
# The properties that TorchServe passes on to handlers, as variables.
FOR_WORKERS = ("ipex_enable", "ipex_gpu_enable")
_PLACEHOLDER = re.compile(r"\$\$([^$]+)\$\$")

_Models = dict[str, dict[str, dict[str, Any]]]  # Each model's settings, by name and version.


@dataclass(frozen=True)
class UserConfig:
    """The user's TorchServe properties, with the per-model blocks parsed apart."""

    properties: dict[str, str] = field(default_factory=dict)
    models: _Models = field(default_factory=dict)

    @classmethod
    def read(cls, environ: Mapping[str, str]) -> "UserConfig":
        """Read the file, and let the variables override it."""
        path = environ.get("TS_CONFIG_FILE", "").strip()
        merged = _read_file(Path(path)) if path else {}
        for name, value in environ.items():
            if (match := _VARIABLE.fullmatch(name)) and value.strip():
                merged[(match[1] or name).lower()] = value
        merged = {key: _expand(key, value, environ).strip() for key, value in merged.items()}
        models = _parse_models("models", merged.pop("models", ""))
        models |= _parse_models("model_snapshot", merged.pop("model_snapshot", ""))
        return cls({key: value for key, value in merged.items() if value}, models)

    @property
    def for_jvm(self) -> dict[str, str]:
        """The properties that are not settings of ours."""
        ours = {variable.name for variable in variables().values()} | {"TS_ENABLE_ENVVARS_CONFIG"}
        return {k: v for k, v in self.properties.items() if f"TS_{k.upper()}" not in ours}

    @property
    def for_workers(self) -> dict[str, str]:
        """The variables in which TorchServe passes properties on to handlers."""
        return {f"TS_{key.upper()}": self.properties.get(key, "false") for key in FOR_WORKERS}

    def model_block(self, name: str, *, is_only_model: bool = False) -> dict[str, Any]:
        """Return a model's entry, in its default version or else its first."""
        if is_only_model and len(self.models) == 1:  # The entry applies, whatever its name.
            (name,) = self.models
        versions = self.models.get(name, {})
        entries = sorted(versions.values(), key=lambda entry: not entry.get("defaultVersion"))
        return entries[0] if entries else {}


def _read_file(path: Path) -> dict[str, str]:
    try:
        # Java reads Latin-1, so that is assumed unless the first bytes show another encoding.
        return properties.loads(to_text(path.read_bytes(), default="latin-1"))
    except (OSError, ValueError) as error:
        raise SettingError(
            f"TS_CONFIG_FILE is {str(path)!r}, but it must be a readable properties file: {error}."
        ) from None


def _expand(key: str, value: str, environ: Mapping[str, str]) -> str:
    """Replace each `$$NAME$$` in a value with that variable."""
    expanded = _PLACEHOLDER.sub(lambda match: environ.get(match[1], match[0]), value)
    if left := _PLACEHOLDER.search(expanded):
        raise SettingError(
            f"TorchServe's setting {key} uses {left[0]}, but {left[1]} is not set. Set it."
        )
    return expanded


def _parse_models(key: str, text: str) -> _Models:
    """Parse `models=`, or `model_snapshot=`, which holds the same block one level down."""
    example = '{"model": {"1.0": {"batchSize": 8}}}'
    source = {} if key == "models" else {"source": key}  # Messages name the key of each entry.

    def entries(value: object) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise ValueError(f"{value!r} is not an object")
        return {str(name): item for name, item in value.items()}

    try:
        try:
            block = json.loads(text or "{}")
        except ValueError:
            # TorchServe's parser also takes single quotes and bare words, as YAML does.
            block = yaml.safe_load(text.replace("\t", " "))
        if key == "model_snapshot":
            block = entries(block).get("models") or {}
        return {
            name: {n: entries(entry) | source for n, entry in entries(versions).items()}
            for name, versions in entries(block).items()
        }
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        shape = example if key == "models" else f'{{"models": {example}}}'
        raise SettingError(
            f"{key}= in TS_CONFIG_FILE must look like {shape}, with a backslash at the end of "
            f"each line but the last: {' '.join(str(error).split())}"
        ) from None
