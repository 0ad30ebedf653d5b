"""A classifier with one label, which can also score how well passages answer a query."""

from typing import Any, NamedTuple

import torch

from sageserve.backends.huggingface.encoding.encoder import Row
from sageserve.backends.huggingface.tasks.classification import TextClassification
from sageserve.backends.huggingface.tasks.interface import CheckedInput, Parameters, text_of
from sageserve.backends.huggingface.tasks.limits import TokenLimit, own_token_limit
from sageserve.backends.huggingface.tasks.tokens import ASK_FOR_TRUNCATE_KEY, Tokenized
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest


class Pair(NamedTuple):
    """An input whose answer is its logit. Its parameters are `truncate` and the direction."""

    query: str
    passage: str


class Ranking(TextClassification):
    """Scores a `Pair` as sentence-transformers' CrossEncoder does, and labels any other input."""

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        from sageserve.backends.huggingface.pipelines.cross_encoder import settings_of

        super().__init__(name, pipeline, settings)
        self.cross_encoding = settings_of(pipeline)
        # The library also cuts at a config's positions where those are relative, as DeBERTa's are.
        model, usual = pipeline.model, pipeline.tokenizer.model_max_length
        if (positions := getattr(model.config, "max_position_embeddings", -1)) > 0:
            usual = min(usual, positions)
        wanted = self.cross_encoding.max_length or usual
        own = min(wanted, own_token_limit(model) or wanted)
        limit = self.counter.limit
        self._limit = TokenLimit(own, is_models_own=True) if own <= limit.tokens else limit

    def characters_in(self, value: Any) -> int:
        return sum(map(len, value)) if isinstance(value, Pair) else super().characters_in(value)

    def tokenize(self, value: Any, parameters: Parameters) -> Tokenized:
        if isinstance(value, list) and len(value) == 2:
            raise BadRequest(
                'Send pairs under "text_pairs", or as {"text": ..., "text_pair": ...}.'
            )
        if not isinstance(value, Pair):
            return super().tokenize(value, parameters)
        query, passage = text_of(value.query, "The query"), text_of(value.passage, "The passage")
        texts, limit = [self.cross_encoding.prompt + query, passage], self._limit
        with self.counter.cutting_from(parameters.get("truncation_direction")):
            tokenized = self.counter.count(texts, {"truncation": True, "max_length": limit.tokens})
        # A cut at the model's own length is part of its definition. One at a setting's is not.
        if tokenized.is_cut and not parameters.get("truncate", limit.is_models_own):
            raise limit.refusal(self.counter.whole_count(texts), ASK_FOR_TRUNCATE_KEY)
        return tokenized

    def finish(self, item: CheckedInput, row: Row, output: torch.Tensor) -> Any:
        return output.item() if isinstance(item.value, Pair) else super().finish(item, row, output)
