"""The `config.properties` that TorchServe is started with."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from sageserve.config import properties
from sageserve.config.model import MODEL_NAME, ModelConfig
from sageserve.config.settings import Settings
from sageserve.config.user import UserConfig

MODEL_VERSION = "1.0"
MODEL_ARCHIVE = f"{MODEL_NAME}.mar"

# By default the API keys expire after an hour, and the JVM would then refuse us too.
_KEY_LIFETIME_MINUTES = 100 * 365 * 24 * 60
_MODEL_KEYS = (
    "batchSize", "maxBatchDelay", "minWorkers", "maxWorkers", "responseTimeout", "startupTimeout",
)  # fmt: skip
# Our own worker follows these settings itself. TorchServe's gets them from the JVM.
_FOR_STOCK_WORKER = (
    "max_request_size", "max_response_size", "decode_input_request", "limit_max_image_pixels",
    "service_envelope", "default_service_handler", "metrics_config",
)  # fmt: skip
# Properties that would bypass our workers or our model, or that concern only a public listener.
_DROPPED = re.compile(
    r"debug|python|load_models|model_server_home|workflow_store|plugins_path"
    r"|metrics_address|cpu_launcher_\w+|cors_allowed_\w+|keystore\w*|certificate_file"
    r"|private_key_file|enable_grpc_ssl"
)


class Paths:
    """The paths of TorchServe's files and sockets inside a private folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.config = root / "config.properties"
        self.keys = root / "key_file.json"
        self.store = root / "store"
        self.inference = root / "inference.sock"
        self.management = root / "management.sock"
        self.worker = root / "ts/model_service_worker.py"
        self.shims = root / "shims.sock"


def model_keys(model: ModelConfig) -> dict[str, int]:
    """Return the settings of a model that the JVM acts on, under TorchServe's names."""
    keys = {name: value for name, value in model.yaml_keys().items() if name in _MODEL_KEYS}
    # TorchServe reads 0 as unset. One millisecond comes closest to taking what is waiting.
    return keys | {"maxBatchDelay": max(keys["maxBatchDelay"], 1)}


@dataclass(frozen=True)
class EngineConfig:
    """All that goes into `config.properties`."""

    paths: Paths
    user: UserConfig
    model: ModelConfig | None  # The single model's settings; None on a multi-model endpoint.
    gpus: int = 0
    grpc_ports: tuple[int, int] = (0, 0)
    settings: Settings = field(default_factory=Settings)

    def render(self) -> str:
        """Write the file's text. The user's keys beat our tuning, and our own keys beat both."""
        tuning = {"number_of_netty_threads": 1, "netty_client_threads": 1}
        passed_on = {
            key: value
            for key, value in self.user.for_jvm.items()
            if key != "vmargs" and not _DROPPED.fullmatch(key)
        }
        return properties.dumps(tuning | passed_on | self._owned())

    def warnings(self) -> Iterator[str]:
        """Warn of the keys in the user's configuration that have no effect."""
        # A user who sets this property wants callers to need no key, and that is so already.
        owned = self._owned() | {"disable_token_authorization": "true"}
        keys = [
            key
            for key, value in self.user.for_jvm.items()
            if (key in owned and str(owned[key]) != value.lower()) or _DROPPED.fullmatch(key)
        ]
        if keys:
            yield f"TorchServe is kept private, so these settings are overruled: {', '.join(keys)}."

    def _owned(self) -> dict[str, object]:
        """Return the keys that keep TorchServe private and in step with us."""
        owned: dict[str, object] = {
            "inference_address": f"unix:{self.paths.inference}",
            "management_address": f"unix:{self.paths.management}",
            "use_native_io": "true",
            # gRPC cannot be turned off, so it stays on loopback and asks for a key.
            "grpc_inference_address": "127.0.0.1",
            "grpc_management_address": "127.0.0.1",
            "grpc_inference_port": self.grpc_ports[0],
            "grpc_management_port": self.grpc_ports[1],
            "disable_token_authorization": "false",
            "token_expiration_min": _KEY_LIFETIME_MINUTES,
            "enable_model_api": "true" if self.model is None else "false",
            "allowed_urls": "(?!)",  # Matches nothing, so nothing is ever fetched.
            "install_py_dep_per_model": "false",
            "enable_metrics_api": "false",
            "disable_system_metrics": "true",
            "metrics_mode": "prometheus",
            "metrics_config": self.paths.root / "metrics.yaml",
            "model_store": self.paths.store,
            "number_of_gpu": self.gpus,
            # The user's limits are for requests, and TorchServe sees only tokens.
            "job_queue_size": 10_000_000,
            "max_request_size": 2**20,
            "max_response_size": 2**20,
        }
        if self.settings.stock_worker:
            for key in _FOR_STOCK_WORKER:
                if (value := getattr(self.settings, key)) is not None:
                    owned[key] = str(value).lower() if isinstance(value, bool) else value
        if self.model is not None:
            entry = {"defaultVersion": True, "marName": MODEL_ARCHIVE, **model_keys(self.model)}
            owned["load_models"] = f"{MODEL_NAME}={MODEL_ARCHIVE}"
            owned["models"] = json.dumps({MODEL_NAME: {MODEL_VERSION: entry}})
        return owned
