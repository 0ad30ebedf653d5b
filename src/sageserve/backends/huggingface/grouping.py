"""Runs inputs of similar length in shared model calls, where that leaves each answer as it is."""

from collections.abc import Iterator
from typing import Any

import torch

from sageserve.backends.huggingface.tasks.catalog import LIBRARY_MODULES, is_pipeline, task_name
from sageserve.backends.huggingface.tasks.interface import CheckedInput

# The tasks that can be grouped. Feature extraction would return the padding, and detection and
# speech would see it. In generation, padding counts towards limits, and rounding can change a word.
_TASKS = (
    "text-classification",
    "token-classification",
    "zero-shot-classification",
    "fill-mask",
    "question-answering",
    "sentence-embeddings",
    "image-classification",
)
_BIG_BIRDS = ("big_bird", "bigbird_pegasus")
_MAX_SORTED = 1024  # A longer list is sorted in parts of this many inputs.
# Each budget is how many tokens cost as much as one more call, and the most tokens in one call.
_CPU_BUDGET, _GPU_BUDGET = (24, 1024), (1024, 8192)


def ungroupable_reason(pipeline: Any) -> str | None:
    """Say why different inputs cannot share a call of this pipeline, or return None if they can."""
    module = type(pipeline).__module__
    if not (is_pipeline(pipeline) and module.startswith(LIBRARY_MODULES)):
        return "model_fn does not return one of transformers' own pipelines"
    if (task := task_name(pipeline)) not in _TASKS:
        return f"padding would change the answers of {task}"
    if task != "image-classification" and not _ignores_padding(pipeline):
        return "padding would change this model's answers"
    return None


def _ignores_padding(pipeline: Any) -> bool:
    """Test whether padding leaves a model's output as it is.

    Some networks have no mask, or convolve across it. BigBird picks its attention by length.
    """
    tokenizer, model = pipeline.tokenizer, pipeline.model
    if model.config.model_type in _BIG_BIRDS or tokenizer.padding_side != "right":
        return False
    texts = ["A short one.", "This second text is a good deal longer than the first one is. " * 2]
    try:
        with torch.no_grad():
            alone, padded = (
                model(**tokenizer(batch, padding=True, return_tensors="pt").to(model.device))[0][0]
                for batch in (texts[:1], texts)
            )
    except Exception:  # The pad token may be missing, or the model may insist on a pair of texts.
        return False
    rounding = 3e-5 if alone.dtype is torch.float32 else 4 * torch.finfo(alone.dtype).eps
    return bool((alone - padded[: len(alone)]).abs().max() <= rounding * alone.abs().max())


class Grouper:
    """Divides inputs into groups of similar length, each of which is one call of the pipeline."""

    def __init__(self, device: torch.device) -> None:
        self._call_cost, self._max_tokens = _CPU_BUDGET if device.type == "cpu" else _GPU_BUDGET

    def divide(self, items: list[CheckedInput]) -> Iterator[tuple[list[int], int]]:
        """Yield each group's indexes, and how many of its rows may share a call of the model."""
        for start in range(0, len(items), _MAX_SORTED):
            some = items[start : start + _MAX_SORTED]
            costs = [item.tokens * item.rows for item in some]
            for group in by_length(costs, self._call_cost, self._max_tokens):
                longest = max(some[index].tokens for index in group)
                size = min(sum(some[index].rows for index in group), self._max_tokens // 16)
                size = min(size, self._max_tokens // max(longest, 1))
                yield [start + index for index in group], max(size, 1)


def by_length(lengths: list[int], call_cost: int, limit: int) -> Iterator[list[int]]:
    """Yield the cheapest groups of indexes, each of at most `limit` tokens with its padding.

    A group costs its tokens plus `call_cost`.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    best = [(0, 0)]  # For the n shortest inputs: their cost, and where their last group starts.
    for end, index in enumerate(order, 1):
        tokens = max(lengths[index], 1)
        starts = range(max(end - max(limit // tokens, 1), 0), end)
        best.append(min((best[at][0] + call_cost + tokens * (end - at), at) for at in starts))
    end = len(order)
    while end:
        yield order[best[end][1] : end]
        end = best[end][1]
