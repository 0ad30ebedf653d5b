"""The default model_fn: loads a pipeline, and refuses one that could only answer nonsense."""

import contextlib
import importlib.util
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sageserve.backends.failures import is_out_of_memory
from sageserve.config.settings import Settings
from sageserve.errors import NEEDS_TRANSFORMERS, ModelError, SageserveError

_YES, _NO = ("y", "yes", "t", "true", "on", "1"), ("n", "no", "f", "false", "off", "0")
_TRAINING_WEIGHTS = ("masked_spec_embed", "num_batches_tracked")  # Only training reads these.
_TASKS_WITHOUT_POOLER = ("feature-extraction", "sentence-embeddings")


def load_pipeline(folder: Path, settings: Settings, device: torch.device) -> Any:
    """Load the pipeline of a `save_pretrained` folder, or raise a `ModelError` with advice."""
    if not (folder / "config.json").is_file():
        raise ModelError(
            f"{folder} has no config.json, so it is not a Hugging Face model. Save one there with "
            "save_pretrained, set HF_MODEL_ID, or set SAGESERVE_TOOLKIT=pytorch."
        )
    if importlib.util.find_spec("transformers") is None:
        raise ModelError(f"{folder} holds a Hugging Face model. {NEEDS_TRANSFORMERS}")
    trust = (settings.hf_trust_remote_code or "no").lower()
    if trust not in _YES + _NO:
        raise ModelError(f"HF_TRUST_REMOTE_CODE is {trust!r}, but it must be true or false.")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # The workers already use all cores.
    try:
        return _load(folder, settings.hf_task, trust in _YES, device)
    except Exception as error:
        if isinstance(error, SageserveError) or is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())
        advice = "Check that it holds all that save_pretrained wrote, for the tokenizer too"
        if "trust_remote_code" in cause:
            advice = "It brings its own code: if you trust that, set HF_TRUST_REMOTE_CODE=true"
        elif isinstance(error, ImportError):
            advice = "Add the missing package to code/requirements.txt or to the image"
        raise ModelError(
            f"transformers cannot load {folder}. {advice}. "
            f"The cause: {type(error).__name__}: {cause:.500}"
        ) from error


def _load(folder: Path, task: str | None, trust: bool, device: torch.device) -> Any:
    import transformers

    from sageserve.backends.huggingface import registry

    transformers.logging.disable_progress_bar()  # Progress bars would clutter the log.
    config = transformers.AutoConfig.from_pretrained(str(folder), trust_remote_code=trust)
    task = task or registry.infer_task(folder, config.architectures)
    name = registry.pipeline_name(task, config)
    with _missing_weights() as missing:
        pipeline = transformers.pipeline(name, str(folder), device=device, trust_remote_code=trust)
    unused = list(_TRAINING_WEIGHTS)
    if task in _TASKS_WITHOUT_POOLER:
        unused.append("pooler.")
    if needed := sorted(key for key in missing if not any(part in key for part in unused)):
        raise ModelError(
            f"The model's files lack weights that {task} needs, such as {needed[0]}, so its "
            f"answers would be random. {registry.SET_TASK}, to the task that it was trained for."
        )
    # Without its files, transformers 5 makes a tokenizer to which every word is unknown.
    files = list(getattr(pipeline.tokenizer, "vocab_files_names", {}).values())
    if files and not any((folder / file).is_file() for file in (*files, "tokenizer.json")):
        raise ModelError(
            f"{folder} has no tokenizer. Save it there with tokenizer.save_pretrained."
        )
    return pipeline


@contextlib.contextmanager
def _missing_weights() -> Iterator[list[str]]:
    """Collect the names of the weights that `pipeline` does not find, and fills in at random.

    Only `from_pretrained` reports them, so it is wrapped for this one call. Loading the model first
    would not do: given a model in place of a path, `pipeline` finds no custom pipeline, adapter or
    processors, and silently drops a speech model's language model.
    """
    from transformers import PreTrainedModel

    original = vars(PreTrainedModel)["from_pretrained"]
    missing: list[str] = []

    def load(cls: type, /, *args: Any, output_loading_info: bool = False, **options: Any) -> Any:
        model, facts = original.__func__(cls, *args, **options, output_loading_info=True)
        missing[:] = facts["missing_keys"]
        return (model, facts) if output_loading_info else model

    PreTrainedModel.from_pretrained = classmethod(load)
    try:
        yield missing
    finally:
        PreTrainedModel.from_pretrained = original
