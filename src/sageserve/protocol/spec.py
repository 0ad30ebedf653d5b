"""What a worker is told about its model before it starts."""

from dataclasses import dataclass
from typing import Any

from sageserve.config.model_yaml import WarmupRequest
from sageserve.config.settings import Settings


@dataclass
class WorkerSpec:
    """All that a worker needs to know of its model. The server pickles it into its private folder."""

    name: str
    root: str
    model_dir: str  # For hooks. It is the root, unless the model was downloaded.
    import_paths: list[str]
    module: str | None
    script_file: str | None
    handler: str | None  # One written for TorchServe, which takes the place of the hooks.
    is_service: bool  # That handler is SAGEMAKER_HANDLER, not an archive's own.
    python: str | None  # An environment of the model's own, which needs a cold worker.
    config_file: str | None
    config_keys: dict[str, Any]  # The values in force, under that file's keys.
    settings: Settings  # As `Settings.for_model` gives them.
    decode_input: bool
    envelope: str | None
    threads: int | None  # None when the user has set thread variables.
    gpus: list[str]  # Each GPU's name in CUDA_VISIBLE_DEVICES, by its id.
    # Whether a worker sees only its own GPU. With None, it does if its script has no model_fn.
    gpu_per_worker: bool | None
    hides_gpus: bool  # The user has asked for the CPU.
    batch_size: int
    batch_delay: int | None
    slots: int  # Above 1, so many threads run requests.
    warmup: list[WarmupRequest]
    keeps_freed_memory: bool  # Not where other models could use it, or it could pass for a leak.
    reports_size: bool  # Under a memory budget, a worker's growth counts from its load.
