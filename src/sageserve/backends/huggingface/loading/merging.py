"""Merging an adapter into its base's weights, which spares each request the adapter's layers.

peft merges some adapters into a model that answers differently, as when a module reads the weight
of a layer without calling it. So the model answers a sample before and after, and a merge that
changes the answer is undone.
"""

import warnings
from collections import Counter
from typing import Any

import torch

from sageserve.backends.huggingface.loading.dtype import room_for_weights
from sageserve.backends.huggingface.loading.weights import release_files

# The merge of these kinds only rewrites the weights of the base's layers, so it can be undone.
_KINDS = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA")
_SAMPLE = "It was a good day, and the 12 kettles that we had ordered came before the night."
_TOLERANCE = 1e-4  # This is a share of an output's largest value.


def merge(pipeline: Any, wrapper: Any, memory: int | None) -> str | None:
    """Merge the adapter of a `PeftModel` into the pipeline's model, or return the reason not to.

    `memory` is the bytes that there are for one copy of the model, if the server has said so.
    """
    from peft.tuners.tuners_utils import BaseTunerLayer

    model = pipeline.model
    if wrapper.active_peft_config.peft_type not in _KINDS:
        return "its kind cannot be merged safely"
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    weights = [each for layer in layers for each in layer.get_base_layer().parameters()]
    if reason := _reason_against(model, weights, memory):
        return reason
    try:
        sample = _sample(pipeline)
        before = _outputs(model, sample)
    except Exception:
        return "the model takes no plain text or image by which to check a merge"

    originals = [weight.data.cpu() for weight in weights]
    try:
        for weight in weights:
            if weight.is_cpu:  # The original may be mapped from its file, and is left unwritten.
                weight.data = weight.data.clone()
        for layer in layers:
            layer.merge(safe_merge=True)
        after = _outputs(model, sample)
        reason = None if before and all(map(_agree, before, after)) else "a merge changes answers"
    except Exception as error:
        reason = f"peft cannot merge it ({' '.join(str(error).split()):.200})"
    if reason:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original.to(weight.device)
        for layer in layers:
            layer.merged_adapters.clear()
        return reason
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # peft warns that the layers are merged already.
        wrapper.merge_and_unload()
    release_files(model)
    return None


def _reason_against(model: Any, weights: list[Any], memory: int | None) -> str | None:
    """Return what speaks against rewriting these of a model's weights, if anything does."""
    if getattr(model.config, "quantization_config", None) or getattr(model, "is_quantized", False):
        return "the base is quantized"
    if any(weight.dtype not in (torch.float32, torch.float64) for weight in weights):
        return "half precision would round a part of its update away"
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(False))
    if any(owners[id(weight)] > 1 for weight in weights):
        return "it changes a layer whose weights are tied to another's"
    # Workers that load for themselves share a base through its file, but not once it is merged.
    needed = sum(
        each.numel() * each.element_size()
        for each in (*model.parameters(), *weights)
        if each.is_cpu
    )
    if needed and needed > room_for_weights(memory):
        return "memory is short for a merged copy of the weights"
    return None


def _sample(pipeline: Any) -> dict[str, torch.Tensor]:
    """Make an input for a model of texts or of images. This may raise anything for another."""
    model = pipeline.model
    if model.main_input_name == "pixel_values":
        from PIL import Image

        image = Image.radial_gradient("L").convert("RGB")
        inputs = dict(pipeline.image_processor(image, return_tensors="pt"))
    else:
        ids = pipeline.tokenizer(_SAMPLE, return_tensors="pt", truncation=True)["input_ids"]
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = ids
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}


def _outputs(model: Any, sample: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    with torch.no_grad():
        values = model(**sample, return_dict=True).values()
    return [each for each in values if torch.is_tensor(each) and each.is_floating_point()]


def _agree(before: torch.Tensor, after: torch.Tensor) -> bool:
    return bool((after - before).abs().max() <= _TOLERANCE * before.abs().max())
