"""The default model_fn's parts, for a script to call."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from sageserve.backends.huggingface.loading.loader import load_pipeline
from sageserve.config.settings import Settings
from sageserve.models.huggingface.download import trusts_remote_code

HF_API_TOKEN = os.environ.get("HF_API_TOKEN")
HF_MODEL_REVISION = os.environ.get("HF_MODEL_REVISION")
TRUST_REMOTE_CODE = trusts_remote_code(Settings.read(os.environ))


def get_pipeline(task: str | None, device: Any, model_dir: str | Path, **kwargs: Any) -> Any:
    """Load a pipeline as the default model_fn does. The keywords go to `transformers.pipeline`.

    The device is a GPU's number, -1 for the CPU, or anything that `torch.device` takes.
    """
    settings = Settings.read(os.environ).for_model({})
    settings = replace(settings, hf_task=task or settings.hf_task)
    if device is None or isinstance(device, int):
        device = "cpu" if device is None or device < 0 else f"cuda:{device}"
    kwargs.pop("framework", None)  # It can only be PyTorch, and transformers 5 does not take it.
    return load_pipeline(Path(model_dir), settings, torch.device(device), **kwargs)


def infer_task_from_model_architecture(
    model_config_path: str | Path, architecture_index: int = 0
) -> str:
    """Tell the task from a config.json. As in AWS's toolkit, this also sets HF_TASK."""
    from sageserve.backends.huggingface.loading.task_names import infer_task

    file = Path(model_config_path)
    architectures = json.loads(file.read_bytes()).get("architectures") or []
    task = os.environ["HF_TASK"] = infer_task(file.parent, architectures[architecture_index:])
    return task


def infer_task_from_hub(
    model_id: str, revision: str | None = None, use_auth_token: str | None = None
) -> str:
    """Ask the Hub for a model's task. As in AWS's toolkit, this also sets HF_TASK."""
    from huggingface_hub import model_info

    task = model_info(model_id, revision=revision, token=use_auth_token).pipeline_tag
    if not task:
        raise ValueError(f"The Hub names no task for {model_id}. Set HF_TASK.")
    os.environ["HF_TASK"] = task
    return str(task)


def is_aws_neuron_available() -> bool:
    """Say no, since `get_pipeline` never runs a model on Neuron."""
    return False


def _is_gpu_available() -> bool:
    return torch.cuda.is_available()


def _get_framework() -> str:
    return "pytorch"
