"""What a worker is told about its model before it starts."""

from dataclasses import dataclass, field
from typing import Any

from sageserve.config.model import MODEL_NAME
from sageserve.config.model_yaml import WarmupRequest
from sageserve.config.settings import Settings

# This variable tells a worker the server's private temp folder, which is removed after any end.
WORKSPACE_VARIABLE = "_SAGESERVE_WORKSPACE"


@dataclass(frozen=True)
class ModelSpec:
    """What the loader of backends needs to know of a model."""

    name: str
    root: str  # The model's folder.
    model_dir: str  # The folder that hooks get: the root, unless the model was downloaded.
    settings: Settings  # As `Settings.for_model` gives them.
    batch_size: int
    may_batch_by_default: bool = False  # No batch size is given, so the backend may ask for one.
    public_name: str = MODEL_NAME  # What replies in OpenAI's format call the model.
    slots: int = 1  # How many threads run requests at once.
    module: str | None = None  # The name under which to import the script.
    script_file: str | None = None
    handler: str | None = None  # A handler for TorchServe, which takes the place of the hooks.
    is_service: bool = False  # Whether the handler is SAGEMAKER_HANDLER, not an archive's own.
    envelope: str | None = None  # The name of TorchServe's envelope around an archive's handler.
    decode_input: bool | None = None  # For TS_DECODE_INPUT_REQUEST. None leaves that as it is.
    config_file: str | None = None  # The model's yaml.
    config_keys: dict[str, Any] = field(default_factory=dict)  # The values in force, by yaml key.
    adapter_base: str | None = None  # The base of an adapter that has come without one.
    memory_per_copy: int | None = None  # The bytes that are available to each copy of the model.
    workers_per_copy: int = 1  # How many workers may share one copy.


@dataclass(frozen=True, kw_only=True)
class WorkerSpec(ModelSpec):
    """All that a worker needs to know. The server pickles it into its private temp folder."""

    import_paths: list[str]
    python: str | None  # The interpreter of the model's own environment, if it has one.
    threads: int | None  # None when the user has set thread variables.
    gpus: list[str]  # Each GPU's name in CUDA_VISIBLE_DEVICES, by its id.
    # Whether a worker sees only its own GPU. With None, it does if its script has no model_fn.
    gpu_per_worker: bool | None
    hides_gpus: bool  # The user has asked for the CPU.
    batch_delay: int | None
    warmup: list[WarmupRequest]
    # Freed memory is not kept where other models could use it, or where it could pass for a leak.
    keeps_freed_memory: bool
    reports_size: bool  # Under a memory budget, a worker's growth counts from its load.
