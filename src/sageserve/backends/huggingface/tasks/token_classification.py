"""Token classification, which labels all of a long text by reading it in windows."""

import functools
import math
import re
from collections.abc import Mapping
from typing import Any

import torch

from sageserve.backends.huggingface.encoding.encoder import OutputKind, Row
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.encoder_task import EncoderTask
from sageserve.backends.huggingface.tasks.interface import (
    Answer,
    CheckedInput,
    Parameters,
    text_of,
)
from sageserve.backends.huggingface.tasks.limits import Budget
from sageserve.backends.huggingface.tasks.parameters import FLAG, TEXT, ParameterType
from sageserve.backends.huggingface.tasks.tokens import Tokenized
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest
from sageserve.protocol.messages import Usage

Entity = dict[str, Any]

_PIECE = 65_536  # A text is tokenised in pieces of this many characters, to bound the memory.
_OVERLAP = 1000  # The end of a piece lacks its context, so the next piece labels it again.
_MIN_WINDOW = 256  # A window has half of the model's tokens, but at least so many.
_FOR_ENTITIES = ("offset_mapping", "special_tokens_mask")  # The model does not take these columns.
_WORD_END = re.compile(r"\S(?=\s)")


class TokenClassification(EncoderTask):
    """Finds entities, or any other label for each token."""

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        super().__init__(name, pipeline, settings, OutputKind.EVERY_TOKEN)

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return {
            "aggregation_strategy": types.word("none", "simple", "first", "average", "max"),
            "grouped_entities": FLAG,
            "ignore_subwords": FLAG,
            "ignore_labels": types.list_of(TEXT, 10_000),
            "stride": types.integer(0),
            "is_split_into_words": FLAG,
            "delimiter": types.text(100),
            "truncation": types.unused(types.TRUNCATION),
        }

    def resolve(self, parameters: Parameters) -> Parameters:
        if parameters.keys() & {"grouped_entities", "ignore_subwords"}:  # These are the old names.
            by_word = parameters.pop("ignore_subwords", False)
            grouping = "first" if by_word else "simple"
            is_grouped = parameters.pop("grouped_entities", False)
            parameters["aggregation_strategy"] = grouping if is_grouped else "none"
        # Windows that overlap by more would read each token many times.
        if parameters.get("stride", 0) > (limit := self._max_length * 3 // 4):
            raise BadRequest(f"stride is {parameters['stride']}, but it must be at most {limit}.")
        return parameters

    def is_list(self, inputs: Any, parameters: Parameters) -> bool:
        if parameters.get("is_split_into_words") and isinstance(inputs, list):
            return isinstance(inputs[0], list)
        return isinstance(inputs, list)

    def characters_read(self, characters: int, parameters: Parameters) -> float:
        overlap: float = parameters.get("stride", self._max_length / 4)
        return characters / (1 - overlap / self._max_length)

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        if parameters.get("is_split_into_words"):
            return self._check_words(value, parameters)
        sample = self.counter.shorten(text_of(value)[:_PIECE], "right")
        tokenized = self.tokenize(sample, parameters)
        ids = tokenized.row["input_ids"]
        if len(ids) <= self._max_length and len(sample) == len(value):
            if self._has_stride(parameters):
                return CheckedInput(value, parameters, len(ids), runs_alone=True)
            self.counter.check_row(tokenized.row)
            return self.item_for(value, parameters, tokenized, budget)
        if not self.pipeline.tokenizer.is_fast:  # Windows need the offsets of tokens.
            raise self.counter.refusal([value], len(ids), "Shorten it")
        tokens = len(ids) * len(value) // len(sample)  # This is an estimate from the beginning.
        windows = max(2, math.ceil(tokens / (self._window * 3 / 4)))
        budget.add_inputs(windows - 1, "inputs, counting each window of a text")
        return CheckedInput(value, parameters, self._window, windows, runs_alone=True)

    def tokenize(self, value: Any, parameters: Parameters) -> Tokenized:
        has_offsets = self.pipeline.tokenizer.is_fast
        row = self.counter.row(
            [value], return_offsets_mapping=has_offsets, return_special_tokens_mask=True
        )
        self.counter.check_ids(row["input_ids"])
        return Tokenized([value], row, len(row["input_ids"]))

    def model_inputs(self, row: Row) -> Row:
        return {name: row[name] for name in row if name not in _FOR_ENTITIES}

    def run(self, items: list[CheckedInput], batch_size: int) -> list[Answer]:
        if not (first := items[0]).runs_alone:
            return super().run(items, batch_size)
        if first.rows > 1:
            return [self._label_in_pieces(first.value, first.parameters)]
        # The pipeline itself joins words, or makes the windows of a stride.
        (entities,) = self.pipeline([first.value], **first.parameters)
        return [Answer(entities, self.usage(first))]

    def finish(self, item: CheckedInput, row: Row, output: torch.Tensor) -> Any:
        return self._aggregate(item.value, row, output, item.parameters)

    def join(self, answers: list[Any], inputs: Any, parameters: Parameters, is_list: bool) -> Any:
        return answers if is_list or parameters.get("is_split_into_words") else answers[0]

    @functools.cached_property
    def _max_length(self) -> int:
        """The pipeline cuts a text to this many tokens."""
        return int(min(self.counter.limit.tokens, self.pipeline.tokenizer.model_max_length))

    @property
    def _window(self) -> int:
        """The length of a window. Training rarely reaches the last positions, which miss names."""
        return min(self._max_length, max(self._max_length // 2, _MIN_WINDOW))

    def _has_stride(self, parameters: Parameters) -> bool:
        """Whether a stride is given, with which the pipeline makes windows by itself."""
        return "stride" in parameters or "tokenizer_params" in self.defaults

    def _check_words(self, words: Any, parameters: Parameters) -> CheckedInput:
        if not (isinstance(words, list) and words and all(isinstance(w, str) for w in words)):
            raise BadRequest("With is_split_into_words, an input must be a list of words.")
        text = text_of(" ".join(words))
        is_whole = len(self.counter.shorten(text)) == len(text)
        ids = self.counter.ids(words, is_split_into_words=True) if is_whole else []  # type: ignore[arg-type]
        if not is_whole or len(ids) > self._max_length:
            limit = self.counter.limit._replace(tokens=self._max_length)
            count = len(ids) if is_whole else f"over {self._max_length}"
            raise limit.refusal(count, "Send it as one text, which may have any length")
        self.counter.check_ids(ids)
        return CheckedInput(words, parameters, len(ids), runs_alone=True)

    def _label_in_pieces(self, text: str, parameters: Parameters) -> Answer:
        """Find a text's entities, with their places counted from the start of the whole text."""
        found = []
        start = tokens_before = 0
        while start < len(text):
            piece = text[start : start + _PIECE]
            encoding = self.tokenize(piece, parameters).row
            if self._has_stride(parameters):
                entities = self.pipeline(piece, **parameters)
            else:
                entities = self._label(piece, encoding, parameters)
            end = _next_start(piece, entities) if start + len(piece) < len(text) else len(piece)
            for entity in entities:
                if entity["start"] < end:
                    entity["start"] += start
                    entity["end"] += start
                    if "index" in entity:
                        entity["index"] += tokens_before
                    found.append(entity)
            tokens = zip(encoding["offset_mapping"], encoding["special_tokens_mask"], strict=True)
            tokens_before += sum(not is_special and at < end for (at, _), is_special in tokens)
            start += end
        return Answer(found, Usage(input_tokens=tokens_before))

    def _label(self, text: str, encoding: Any, parameters: Parameters) -> Any:
        """Score the tokens in windows that overlap, and let the pipeline aggregate them as one.

        Each token's scores come from the window in which it is farthest from an edge.
        """
        pipeline, special = self.pipeline, encoding["special_tokens_mask"]
        if all(special):
            return []
        first, last = special.index(0), len(special) - special[::-1].index(0)
        room = self._window - (len(special) - (last - first))
        margin = room // 8
        columns = {name: torch.tensor([each]) for name, each in self.model_inputs(encoding).items()}
        logits = torch.zeros(len(special), pipeline.model.config.num_labels)
        done = first
        while done < last:
            start = max(first, min(done - margin, last - room))
            end = min(start + room, last)
            places = [*range(first), *range(start, end), *range(last, len(special))]
            window = {name: columns[name][:, places].to(pipeline.device) for name in columns}
            scores = pipeline.model(**window)[0][0]
            keep = last if end == last else end - margin
            logits[done:keep] = scores[first + done - start : first + keep - start]
            done = keep
        return self._aggregate(text, encoding, logits, parameters)

    def _aggregate(self, text: str, row: Row, logits: torch.Tensor, parameters: Parameters) -> Any:
        """Let the pipeline make entities of the tokens' scores."""
        outputs = {
            "sentence": text,
            "logits": logits[None],
            "input_ids": [row["input_ids"]],
            "offset_mapping": [row["offset_mapping"]] if "offset_mapping" in row else None,
            "special_tokens_mask": torch.tensor([row["special_tokens_mask"]]),
        }
        return self.pipeline.postprocess([outputs], **self.last_step_options(parameters))


def _next_start(piece: str, entities: list[Entity]) -> int:
    """Choose where the next piece begins: at the end of a word, and outside of any entity."""
    word_end = _WORD_END.search(piece, len(piece) - _OVERLAP, len(piece) - _OVERLAP // 2)
    end = word_end.end() if word_end else len(piece) - _OVERLAP
    for entity in entities:
        if entity["start"] < end < entity["end"]:
            is_huge = entity["start"] < len(piece) // 2  # Going back so far would make no progress.
            return int(entity["end" if is_huge else "start"])
    return end
