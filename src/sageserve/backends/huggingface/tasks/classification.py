"""The tasks that label a whole text, with the model's own labels or with the caller's."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from sageserve.backends.huggingface.encoding.encoder import Row
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.encoder_task import CHUNK_TOKENS, EncoderTask
from sageserve.backends.huggingface.tasks.interface import (
    EXAMPLE_TEXT,
    Answer,
    CheckedInput,
    Parameters,
    text_of,
)
from sageserve.backends.huggingface.tasks.limits import Budget, TokenLimit, token_limit
from sageserve.backends.huggingface.tasks.parameters import FLAG, TOKENIZING, ParameterType, integer
from sageserve.backends.huggingface.tasks.tokens import TokenCounter, Tokenized, truncates
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest
from sageserve.protocol.messages import Usage

_MAX_LABELS = 1_000_000  # SAGESERVE_MAX_INPUTS is usually lower.


class TextClassification(EncoderTask):
    """Labels a text, or a pair of texts."""

    parts = ("text", "text_pair")

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        # transformers 5 has dropped `return_all_scores`, and would hand it to the tokenizer.
        named = inspect.signature(pipeline._sanitize_parameters).parameters
        self._bridges_all_scores = "return_all_scores" not in named
        self._all_scores = self.defaults.get(
            "return_all_scores", getattr(pipeline.model.config, "return_all_scores", False)
        )

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return {
            "top_k": integer(0)._replace(takes_null=True),
            "function_to_apply": types.ACTIVATION,
            "return_all_scores": FLAG,
            **TOKENIZING,
        }

    def tokenize(self, value: Any, parameters: Parameters) -> Tokenized:
        if isinstance(value, list) and len(value) == 1 and isinstance(value[0], list):
            value = dict(zip(self.parts, value[0], strict=True))  # Old callers send [[a, b]].
        if isinstance(value, dict) and "text" in value:
            given = self.parts if value.get("text_pair") is not None else self.parts[:1]
            texts = [text_of(value[name], name) for name in given]
        else:
            texts = [text_of(value)]
        own = {name: parameters[name] for name in parameters.keys() & TOKENIZING}
        options = self.pipeline._preprocess_params | own
        options.pop("return_all_scores", None)
        # A pipeline takes an empty second text for none.
        return self.counter.count(texts if texts[-1] else texts[:1], options)

    def finish(self, item: CheckedInput, row: Row, output: torch.Tensor) -> Any:
        parameters = item.parameters
        options = self.last_step_options(parameters)
        wants_all = parameters.get("return_all_scores", self._all_scores)
        if self._bridges_all_scores and wants_all and "top_k" not in parameters:
            options |= {"top_k": None, "_legacy": True}  # The scores keep the labels' order.
        return self.pipeline.postprocess({"logits": output[None]}, **options)

    def join(self, answers: list[Any], inputs: Any, parameters: Parameters, is_list: bool) -> Any:
        is_wrapped = isinstance(inputs, str) and "top_k" not in parameters
        return answers if is_list or is_wrapped else answers[0]


class ZeroShotClassification(EncoderTask):
    """Scores a text against each of the caller's labels, as a premise against a hypothesis."""

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings)
        limit = token_limit(pipeline.model, settings)
        if (length := pipeline.tokenizer.model_max_length) < limit.tokens:
            limit = TokenLimit(length, True)  # The pipeline always cuts a text to this length.
        self.counter = TokenCounter(pipeline.tokenizer, pipeline.model, limit)
        self._longest: tuple[Parameters | None, str] = None, ""

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return {
            "candidate_labels": types.labels(_MAX_LABELS),
            "hypothesis_template": types.TEMPLATE,
            "multi_label": FLAG,
            "multi_class": FLAG,
            "truncation": types.TRUNCATION,
            "padding": types.unused(types.PADDING),
        }

    def example(self) -> dict[str, Any]:
        return {"inputs": EXAMPLE_TEXT, "parameters": {"candidate_labels": ["travel", "cooking"]}}

    def resolve(self, parameters: Parameters) -> Parameters:
        if "multi_class" in parameters:  # This is the old name.
            parameters["multi_label"] = parameters.pop("multi_class")
        return parameters

    def count_rows(self, value: Any, parameters: Parameters) -> int:
        return len(self._labels(parameters)) or 1

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        if not self._labels(parameters):
            raise BadRequest('Name the labels: "parameters": {"candidate_labels": ["a", "b"]}.')
        if not text_of(value):
            raise BadRequest("The text is empty.")
        texts = [value, self._longest_hypothesis(parameters)]
        options = {"truncation": "only_first"} if truncates(parameters) else {}
        tokenized = self.counter.count(texts, options)
        rows, text = self.count_rows(value, parameters), tokenized.texts[0]
        budget.add_blank_characters(tokenized.blank_characters * rows)
        tokens, is_cut = tokenized.tokens, tokenized.is_cut
        return CheckedInput(text, parameters, tokens, rows, is_cut, original=value)

    def run(self, items: list[CheckedInput], batch_size: int) -> list[Answer]:
        logits: list[list[torch.Tensor]] = [[] for _ in items]
        tokens = [0] * len(items)
        for chunk in self._chunks(items):
            outputs = dict(self.encoder.run([row for _, row in chunk]))
            for index, (owner, row) in enumerate(chunk):
                logits[owner].append(outputs[index])
                tokens[owner] += len(row["input_ids"])
        return [
            Answer(self._scores(item, own), Usage(count, cut_inputs=int(item.is_cut)))
            for item, own, count in zip(items, logits, tokens, strict=True)
        ]

    def _chunks(self, items: list[CheckedInput]) -> Iterator[list[tuple[int, Row]]]:
        """Yield the row for each label of each input, with the input's index, a few at a time."""
        chunk, tokens = [], 0
        for index, item in enumerate(items):
            options = {"truncation": "only_first"} if item.is_cut else {}
            for hypothesis in self._hypotheses(item.parameters):
                row = self.counter.row([item.value, hypothesis], **options)
                self.counter.check_ids(row["input_ids"])
                chunk.append((index, row))
                if (tokens := tokens + item.tokens) >= CHUNK_TOKENS:
                    yield chunk
                    chunk, tokens = [], 0
        yield chunk

    def _scores(self, item: CheckedInput, logits: list[torch.Tensor]) -> Any:
        outputs = [
            {"candidate_label": label, "sequence": item.original, "logits": each[None]}
            for label, each in zip(self._labels(item.parameters), logits, strict=True)
        ]
        options = self.defaults | item.parameters
        return self.pipeline.postprocess(outputs, options.get("multi_label", False))

    def _labels(self, parameters: Parameters) -> Any:
        return parameters.get("candidate_labels") or self.defaults.get("candidate_labels") or []

    def _hypotheses(self, parameters: Parameters) -> Iterator[str]:
        template = (self.defaults | parameters).get("hypothesis_template", "This example is {}.")
        return map(template.format, self._labels(parameters))

    def _longest_hypothesis(self, parameters: Parameters) -> str:
        """Find the hypothesis with the most tokens, once for all the texts of a request."""
        if self._longest[0] is not parameters:
            longest = max(self._hypotheses(parameters), key=lambda x: len(self.counter.ids(x)))
            self.counter.count(["-", longest], {}, "Shorten the labels")
            self._longest = parameters, longest
        return self._longest[1]
