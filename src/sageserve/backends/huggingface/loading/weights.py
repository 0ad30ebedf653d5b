"""Checking that a load has used a model's weights: all that it needs, and all that there are."""

import contextlib
import re
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from sageserve.errors import ModelError
from sageserve.logs.loggers import log

_FLOAT_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
}
_TRAINING_WEIGHTS = ("masked_spec_embed", "num_batches_tracked")  # Only training reads these.
_FEATURE_TASKS = ("feature-extraction", "image-feature-extraction", "sentence-embeddings")
_WRAPPER_PREFIX = re.compile(r"(_orig_mod\.|module\.)+")
_ADAPTER_KEY = re.compile(r"(^|\.)(lora_\w+|ia3_l|base_layer|modules_to_save|prompt_encoder)(\.|$)")
# Ordinary checkpoints hold the heads of their pre-training, the class weights of their loss, and
# constants that older versions of transformers saved.
_LEFTOVER_KEY = re.compile(
    r"(^|\.)(pooler|cls|lm_head|lm_predictions|mask_predictions|predictions|sop_classifier"
    r"|vocab_\w+|discriminator_predictions|generator_\w+|position_ids|token_type_ids|inv_freq"
    r"|masked_bias|attn\.bias|attention\.bias|masked_spec_embed|num_batches_tracked"
    r"|loss|loss_fn|loss_fct|criterion|class_weights?|pos_weight)(\.|$)"
)


@dataclass
class LoadReport:
    """What `from_pretrained` says about the names of a model's weights."""

    missing: list[str] = field(default_factory=list)  # It has filled these in at random.
    unexpected: list[str] = field(default_factory=list)  # It has dropped these.


@contextlib.contextmanager
def recording_load(has_adapter: bool) -> Iterator[LoadReport]:
    """Collect the report on the model that `pipeline` loads.

    Only `from_pretrained` gives one, so it is wrapped for this one call. Loading the model first
    would not do: given a model in place of a path, `pipeline` finds no custom pipeline or
    processors, and silently drops a speech model's language model.

    An adapter may replace the base's head. So another shape is then no error, and transformers'
    warning that the head is random would mislead.
    """
    original = vars(transformers.PreTrainedModel)["from_pretrained"]
    report = LoadReport()
    failures: list[Exception] = []

    def load(cls: type, /, *args: Any, output_loading_info: bool = False, **options: Any) -> Any:
        if has_adapter:
            options["ignore_mismatched_sizes"] = True
        try:
            model, facts = original.__func__(cls, *args, **options, output_loading_info=True)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They hold the half-loaded model.
            failures.append(error)
            raise
        # By the version, an entry is a name, or a name with two shapes.
        mismatched = [key if isinstance(key, str) else key[0] for key in facts["mismatched_keys"]]
        report.missing = sorted([*facts["missing_keys"], *mismatched])
        report.unexpected = sorted(facts["unexpected_keys"])
        return (model, facts) if output_loading_info else model

    verbosity = transformers.logging.get_verbosity()
    if has_adapter:
        transformers.logging.set_verbosity_error()
    transformers.PreTrainedModel.from_pretrained = classmethod(load)
    try:
        yield report
    except ValueError as error:
        # `pipeline` tries several classes, and buries the cause in the text of their tracebacks.
        if failures and str(error).startswith("Could not load model"):
            raise failures[0] from None
        raise
    finally:
        transformers.PreTrainedModel.from_pretrained = original
        transformers.logging.set_verbosity(verbosity)


def needed_for(task: str, keys: Iterable[str]) -> list[str]:
    """Return those of these weights that a task reads."""
    unused = list(_TRAINING_WEIGHTS)
    if task in (*_FEATURE_TASKS, "image-to-text"):
        unused.append("pooler.")
    return [key for key in keys if not any(part in key for part in unused)]


def remove_random_pooler(report: LoadReport, pipeline: Any) -> None:
    """Make the parameter `pool` of image features fail, if it would read a random pooler."""
    is_random = any(key.startswith("pooler.") for key in report.missing)
    if is_random and pipeline.task == "image-feature-extraction":
        pipeline.model.pooler = None


def refuse_wrapped_model(report: LoadReport, folder: Path) -> None:
    """Refuse weights that were saved from a wrapper around the model, which has renamed them."""
    wrapped = next(filter(None, map(_WRAPPER_PREFIX.match, report.unexpected)), None)
    if wrapped and report.missing:
        raise ModelError(
            f"The names of the weights in {folder} start with {wrapped[0]!r}, as torch.compile or "
            "DistributedDataParallel leaves them, so transformers does not find them. Take that "
            f"prefix off, or save the inner model: model.{wrapped[0]}save_pretrained(folder)."
        )
    if keys := [key for key in report.unexpected if _ADAPTER_KEY.search(key)]:
        raise ModelError(
            f"The weights in {folder} include an adapter's, such as {keys[0]}, which transformers "
            "would drop. Save the adapter with the save_pretrained of its PeftModel, or save the "
            "model that merge_and_unload() returns."
        )


def check_dropped(keys: list[str], model: Any, folder: Path, task: str) -> None:
    """Refuse a model whose own class has layers that the task would drop, and warn of any others.

    Whoever asks for features, or for another of transformers' heads, means to drop the head.
    """
    dropped = [key for key in keys if not _LEFTOVER_KEY.search(key)]
    if not dropped:
        return
    names = ", ".join(dropped[:3]) + (f" and {len(dropped) - 3} more" if len(dropped) > 3 else "")
    saved_as = (model.config.architectures or [type(model).__name__])[0]
    is_foreign = saved_as != type(model).__name__ and not hasattr(transformers, saved_as)
    if is_foreign and task not in _FEATURE_TASKS:
        raise ModelError(
            f"The model in {folder} was saved from the class {saved_as}. transformers' own class "
            f"for {task} has no place for its weights {names}, so the answers may differ. Load "
            "your class with a model_fn in code/inference.py. Or, if those weights serve only the "
            f"training, name {type(model).__name__} under architectures in config.json."
        )
    log.warning("The model for %s does not use these weights in %s: %s.", task, folder, names)


def release_files(model: Any) -> None:
    """Copy the few tensors that are still mapped from a model's files, if most have been converted.

    A conversion to another type reads all of a file, and one tensor that keeps its type, such as a
    counter, would then hold the whole file in memory.
    """
    if getattr(model, "is_quantized", False):  # Its tensors may be of classes without a storage.
        return
    tensors = [*model.parameters(), *model.buffers()]
    mapped_size = sum(each.numel() for each in tensors if is_mapped(each))
    if 2 * mapped_size >= sum(each.numel() for each in tensors):
        return
    for parameter in filter(is_mapped, model.parameters()):
        parameter.data = parameter.data.clone()
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if is_mapped(buffer):  # A buffer is a view of the file, so it must be replaced whole.
                setattr(module, name, buffer.clone())


def is_mapped(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's values lie in a mapped file."""
    return tensor.is_cpu and not tensor.is_sparse and not tensor.untyped_storage().resizable()


def read_meta_tensors(file: Path) -> dict[str, torch.Tensor]:
    """Return a file's tensors with their shapes and floating-point types, but without values."""
    if file.suffix != ".safetensors":
        content = torch.load(file, "meta", weights_only=True)
        return {name: value for name, value in content.items() if torch.is_tensor(value)}
    tensors = {}
    with safe_open(file, "pt") as opened:
        names = opened.keys()
        for name in names:
            header = opened.get_slice(name)
            dtype = _FLOAT_TYPES.get(header.get_dtype(), torch.uint8)
            tensors[name] = torch.empty(header.get_shape(), dtype=dtype, device="meta")
    return tensors
