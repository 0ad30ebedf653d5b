"""Runs inputs of similar length in shared model calls, where that leaves each answer as it is."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from sageserve.backends.huggingface.calls import Call, PipelineCaller, is_pipeline, task_of
from sageserve.errors import BadRequest

# The tasks that can be grouped. Feature extraction would return the padding, and detection and
# speech would see it. In generation, padding counts towards limits, and rounding can change a word.
_TASKS = (
    "text-classification", "token-classification", "zero-shot-classification", "fill-mask",
    "question-answering", "sentence-embeddings", "image-classification",
)  # fmt: skip
# A request with one of these parameters always runs by itself.
_SOLO = {"batch_size", "offset_mapping", "is_split_into_words", "images", "return_attention_mask"}
_TEXT_KEYS = ({"text"}, {"text", "text_pair"}, {"question", "context"})
_BIG_BIRDS = ("big_bird", "bigbird_pegasus")
_IMAGE_TOKENS = 128
# Each budget is how many tokens cost as much as one more call, and the most tokens in one call.
_CPU_BUDGET, _GPU_BUDGET = (24, 1024), (1024, 8192)


def ungroupable_reason(pipeline: Any) -> str | None:
    """Say why different inputs cannot share a call of this pipeline, or return None if they can."""
    module = type(pipeline).__module__
    if not (is_pipeline(pipeline) and module.startswith(("transformers.", "sageserve."))):
        return "model_fn does not return one of transformers' own pipelines"
    if (task := task_of(pipeline)) not in _TASKS:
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
    except (ValueError, RuntimeError, IndexError, TypeError):  # The pad token may be missing.
        return False
    rounding = 3e-5 if alone.dtype is torch.float32 else 4 * torch.finfo(alone.dtype).eps
    return bool((alone - padded[: len(alone)]).abs().max() <= rounding * alone.abs().max())


class Grouper:
    """Runs the calls of several requests, with their inputs regrouped by length."""

    def __init__(self, pipeline: Any, caller: PipelineCaller) -> None:
        from transformers import Pipeline

        self._pipeline = pipeline
        self._caller = caller
        self._call_on_list = Pipeline.__call__  # Subclasses reshape what this returns.
        self._task = caller.task
        is_on_cpu = pipeline.device.type == "cpu"
        self._call_cost, self._max_tokens = _CPU_BUDGET if is_on_cpu else _GPU_BUDGET

    def run(self, calls: list[Call]) -> list[Any]:
        """Return what `PipelineCaller.run` would give for each call."""
        results: dict[int, Any] = {}
        alike: dict[str, list[int]] = defaultdict(list)
        for index, call in enumerate(calls):
            if self._can_join(call):
                alike[repr(sorted(call.parameters.items()))].append(index)
            else:
                results[index] = self._caller.run(call)
        for indexes in alike.values():
            first = calls[indexes[0]]
            items = [item for index in indexes for item in _items(calls[index])]
            if len(items) == 1:
                results[indexes[0]] = self._caller.run(first)
                continue
            try:
                with self._caller.blaming_request(first):
                    answers = iter(self._run_items(items, first.parameters))
            except BadRequest:
                if len(indexes) > 1:
                    raise
                # The request may be valid, with inputs that cannot be joined, like unequal images.
                results[indexes[0]] = self._caller.run(first)
                continue
            for index in indexes:
                own = [next(answers) for _ in _items(calls[index])]
                results[index] = self._as_alone(calls[index], own)
        return [results[index] for index in range(len(calls))]

    def _can_join(self, call: Call) -> bool:
        is_usual = not call.stream and _SOLO.isdisjoint(call.parameters)
        return is_usual and all(map(self._is_item, _items(call)))

    def _is_item(self, item: Any) -> bool:
        """Whether this is one input of the plain kind that the task takes."""
        if self._task == "image-classification":
            return type(item).__module__.startswith("PIL.")
        if isinstance(item, dict) and self._task in ("text-classification", "question-answering"):
            is_text = all(isinstance(text, str) and text for text in item.values())
            return is_text and item.keys() in _TEXT_KEYS
        return isinstance(item, str) and self._task != "question-answering"

    def _run_items(self, items: list[Any], parameters: dict[str, Any]) -> list[Any]:
        labels = parameters.get("candidate_labels") or [None]  # Each label makes a row of its own.
        rows = len(labels.split(",") if isinstance(labels, str) else labels)
        answers: dict[int, Any] = {}
        for group in by_length(self._lengths(items), rows, self._call_cost, self._max_tokens):
            chosen = [items[index] for index in group]
            size = min(len(group) * rows, self._max_tokens // 16)
            results = self._call_on_list(self._pipeline, chosen, batch_size=size, **parameters)
            answers.update(zip(group, results, strict=True))
        return [answers[index] for index in range(len(items))]

    def _lengths(self, items: list[Any]) -> list[int]:
        if self._task == "image-classification":
            return [_IMAGE_TOKENS] * len(items)
        texts = [item if isinstance(item, str) else " ".join(item.values()) for item in items]
        return list(map(len, self._pipeline.tokenizer(texts, verbose=False)["input_ids"]))

    def _as_alone(self, call: Call, answers: list[Any]) -> Any:
        """Shape a call's answers as its pipeline would. Each wraps a single answer differently."""
        if isinstance(call.inputs, list):
            unwraps = self._task in ("fill-mask", "question-answering") and len(answers) == 1
        else:
            is_label = self._task == "text-classification" and isinstance(call.inputs, str)
            unwraps = not is_label or "top_k" in call.parameters
        return answers[0] if unwraps else answers


def by_length(lengths: list[int], rows: int, call_cost: int, limit: int) -> Iterator[list[int]]:
    """Yield the cheapest groups of indexes, each of at most `limit` tokens with its padding.

    A group costs its tokens plus `call_cost`. Each input makes `rows` rows.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    best = [(0, 0)]  # For the n shortest inputs: their cost, and where their last group starts.
    for end, index in enumerate(order, 1):
        tokens = max(lengths[index], 1) * rows
        starts = range(max(end - max(limit // tokens, 1), 0), end)
        best.append(min((best[at][0] + call_cost + tokens * (end - at), at) for at in starts))
    end = len(order)
    while end:
        yield order[best[end][1] : end]
        end = best[end][1]


def _items(call: Call) -> list[Any]:
    return call.inputs if isinstance(call.inputs, list) else [call.inputs]
