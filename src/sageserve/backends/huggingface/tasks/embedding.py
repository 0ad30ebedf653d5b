"""Sentence embeddings, with the parameters of sentence-transformers and those of TEI."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from sageserve.backends.huggingface.encoding.encoder import OutputKind, Row
from sageserve.backends.huggingface.tasks import parameters as types
from sageserve.backends.huggingface.tasks.encoder_task import EncoderTask
from sageserve.backends.huggingface.tasks.interface import (
    CHARACTERS_PER_TOKEN,
    CheckedInput,
    Parameters,
    text_of,
)
from sageserve.backends.huggingface.tasks.limits import BYTES_PER_NUMBER, Budget, TokenLimit
from sageserve.backends.huggingface.tasks.parameters import FLAG, TEXT, ParameterType, integer
from sageserve.backends.huggingface.tasks.tokens import (
    ASK_FOR_TRUNCATE_KEY,
    TokenCounter,
    Tokenized,
    truncates,
)
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest

# TEI's names, each with the name that sentence-transformers has for it.
_SYNONYMS = {
    "truncate": "truncation",
    "dimensions": "truncate_dim",
    "normalize": "normalize_embeddings",
}


class TokenIds(list[int]):
    """An input that its caller has tokenised."""


class SentenceEmbedding(EncoderTask):
    """Gives one vector for a text. A long text is cut, as such a model is defined to do."""

    def __init__(self, name: str, pipeline: Any, settings: Settings) -> None:
        output = OutputKind.EVERY_TOKEN if pipeline.needs_all_tokens else OutputKind.FIRST_TOKEN
        super().__init__(name, pipeline, settings, output)
        own = pipeline.max_length
        pipeline.shorten_to(settings.max_input_tokens or own)
        limit = TokenLimit(pipeline.max_length, is_models_own=pipeline.max_length == own)
        self.counter = TokenCounter(pipeline.tokenizer, pipeline.model, limit)
        self._width: int | None = None  # The length of a whole vector, once one has been made.

    def declare_parameters(self) -> Mapping[str, ParameterType]:
        return {
            "prompt": TEXT,
            "prompt_name": TEXT,
            "normalize_embeddings": FLAG,
            "truncate_dim": integer(1),
            "truncation": types.TRUNCATION,
            "normalize": FLAG,
            "dimensions": integer(1),
            "truncate": FLAG,
            "truncation_direction": types.DIRECTION,
        }

    def resolve(self, parameters: Parameters) -> Parameters:
        for name, synonym in _SYNONYMS.items():
            if name not in parameters:
                continue
            if parameters.setdefault(synonym, parameters[name]) != parameters[name]:
                raise BadRequest(f"{name} and {synonym} contradict each other. Give only one.")
        if "dimensions" in parameters:  # OpenAI and TEI give a shortened vector unit length again.
            parameters.setdefault("normalize_embeddings", True)
            self._check_dimensions(parameters)
        return parameters

    def characters_in(self, value: Any) -> int:
        if isinstance(value, TokenIds):
            return len(value) * CHARACTERS_PER_TOKEN
        return super().characters_in(value)

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        width = min(self._width or 1, parameters.get("truncate_dim", math.inf))
        budget.add_reply(width * BYTES_PER_NUMBER)
        return super().check(value, parameters, budget)

    def tokenize(self, value: Any, parameters: Parameters) -> Tokenized:
        if isinstance(value, TokenIds):
            return Tokenized([], self._row_of(value, parameters), len(value))
        counter, prompt = self.counter, self._prompt(value, parameters)
        with counter.cutting_from(parameters.get("truncation_direction")):
            short = counter.shorten(text_of(value))
            row = self.pipeline.tokenize(short, prompt)
            if (count := len(row["input_ids"])) > counter.limit.tokens:
                if not truncates(parameters, default=counter.limit.is_models_own):
                    raise counter.refusal([prompt + value], count, ASK_FOR_TRUNCATE_KEY)
                row = self.pipeline.tokenize_and_cut(short, prompt)
        counter.check_row(row)
        return Tokenized([short], row, count)

    def finish(self, item: CheckedInput, row: Row, output: torch.Tensor) -> Any:
        parameters = item.parameters
        prompt = self._prompt(item.value, parameters)
        vector = self.pipeline.pool(output, prompt, parameters.get("normalize", True))
        self._width = len(vector)
        self._check_dimensions(parameters)  # A script's model has had no trial to tell its width.
        options = self.defaults | parameters
        return self.pipeline.resize(
            vector, options.get("truncate_dim"), options.get("normalize_embeddings", False)
        )

    def join(self, answers: list[Any], inputs: Any, parameters: Parameters, is_list: bool) -> Any:
        return answers if is_list or self.settings.nest_embeddings else answers[0]

    def _prompt(self, value: Any, parameters: Parameters) -> str:
        if isinstance(value, TokenIds):
            return ""
        return str(
            self.pipeline.prompt_for(parameters.get("prompt"), parameters.get("prompt_name"))
        )

    def _check_dimensions(self, parameters: Parameters) -> None:
        if self._width and (wanted := parameters.get("dimensions", 0)) > self._width:
            raise BadRequest(
                f"dimensions is {wanted}, but the model's vectors have only {self._width}."
            )

    def _row_of(self, ids: TokenIds, parameters: Parameters) -> Row:
        """Make the row for token ids, if they are plainly from this model's tokenizer.

        Some clients send the ids of OpenAI's tokenizer, which would mean other words here. Only the
        special tokens around a text tell the two apart.
        """
        sample = self.pipeline.tokenize("a", "")
        special, known = self.pipeline.tokenizer.all_special_ids, sample["input_ids"]
        ends = [end for end in (0, -1) if known[end] in special]
        is_framed = bool(ends) and all(ids[end] == known[end] for end in ends)
        if not (is_framed and min(ids) >= 0 and max(ids) < self.counter.vocabulary_size):
            raise BadRequest(
                "These token ids do not come from this model's tokenizer with its special tokens. "
                "Send texts. Give LangChain's OpenAIEmbeddings check_embedding_ctx_length=False."
            )
        if parameters.keys() & {"prompt", "prompt_name"}:
            raise BadRequest("Token ids are read as they are, with no prompt. Send texts.")
        if len(ids) > self.counter.limit.tokens:
            raise self.counter.limit.refusal(len(ids), "Send fewer, or send the text")
        row = {name: [column[0]] * len(ids) for name, column in sample.items()}
        return row | {"input_ids": ids}
