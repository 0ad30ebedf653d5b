"""The base of the tasks that tokenise an input once, and hand its row to an encoder.

They use a pipeline's tokenizer, its model and its last step, but skip its costly plumbing.
"""

from collections.abc import Iterator
from typing import Any

import torch

from sageserve.backends.huggingface.encoding.encoder import Encoder, OutputKind, PaddedEncoder, Row
from sageserve.backends.huggingface.encoding.fused import FusedEncoder, can_fuse
from sageserve.backends.huggingface.encoding.packed import PackedEncoder
from sageserve.backends.huggingface.encoding.proof import PADDING_MATTERS, proven_encoder
from sageserve.backends.huggingface.grouping import call_budget
from sageserve.backends.huggingface.tasks.interface import (
    Answer,
    CheckedInput,
    Group,
    Parameters,
    SpeedupLimits,
    Task,
)
from sageserve.backends.huggingface.tasks.limits import Budget, is_library_class
from sageserve.backends.huggingface.tasks.tokens import Tokenized
from sageserve.config.settings import Settings

CHUNK_TOKENS = 2**15  # The encoder gets so many tokens at a time, to sort and divide them.


class EncoderTask(Task):
    """A task whose inputs share calls of the model, also if their parameters differ."""

    def __init__(
        self, name: str, pipeline: Any, settings: Settings, output: OutputKind = OutputKind.LOGITS
    ) -> None:
        super().__init__(name, pipeline, settings)
        self.encoder = Encoder(pipeline, output)

    @property
    def grouping(self) -> str | None:
        return self.encoder.grouping

    @property
    def batch_tokens(self) -> int:
        """A call's tokens, for the only models known to keep inputs apart: transformers' own."""
        model = self.pipeline.model
        is_safe = is_library_class(model) and not getattr(model, "is_quantized", False)
        if not is_safe or self.ungroupable_reason:
            return 0
        return call_budget(self.pipeline.device).tokens

    def prove_grouping(self, limits: SpeedupLimits) -> None:
        kinds: list[type[Encoder]] = [PaddedEncoder]
        if limits.may_change_calls and is_library_class(model := self.pipeline.model):
            kinds.insert(0, PackedEncoder)
            if can_fuse(model, limits.room):
                kinds.insert(0, FusedEncoder)
        self.encoder = proven_encoder(self.pipeline, self.encoder.output, kinds)
        self.ungroupable_reason = None if self.encoder.grouping else PADDING_MATTERS

    def tokenize(self, value: Any, parameters: Parameters) -> Tokenized:
        """Make an input's row, or raise `BadRequest` if the model cannot take it."""
        raise NotImplementedError

    def finish(self, item: CheckedInput, row: Row, output: torch.Tensor) -> Any:
        """Turn the model's output for an input into its answer."""
        raise NotImplementedError

    def check(self, value: Any, parameters: Parameters, budget: Budget) -> CheckedInput:
        return self.item_for(value, parameters, self.tokenize(value, parameters), budget)

    def item_for(
        self, value: Any, parameters: Parameters, tokenized: Tokenized, budget: Budget
    ) -> CheckedInput:
        """Make the item of a tokenised input. A large request's later rows are made anew to run."""
        budget.add_blank_characters(tokenized.blank_characters)
        row = tokenized.row if budget.may_keep(tokenized.tokens) else None
        return CheckedInput(value, parameters, tokenized.tokens, is_cut=tokenized.is_cut, row=row)

    def divide(self, items: list[CheckedInput]) -> Iterator[Group]:
        start = tokens = 0
        for end, item in enumerate(items, 1):
            tokens += item.tokens * item.rows
            if tokens >= CHUNK_TOKENS or end == len(items):
                yield Group(list(range(start, end)), batch_size=1)
                start, tokens = end, 0

    def run(self, items: list[CheckedInput], batch_size: int) -> list[Answer]:
        rows = [item.row or self.tokenize(item.value, item.parameters).row for item in items]
        values = {
            index: self.finish(items[index], rows[index], output)
            for index, output in self.encoder.run(list(map(self.model_inputs, rows)))
        }
        return [Answer(values[index], self.usage(item)) for index, item in enumerate(items)]

    def model_inputs(self, row: Row) -> Row:
        """Leave out the columns that only `finish` reads."""
        return row

    def last_step_options(self, parameters: Parameters) -> Parameters:
        """Return what the pipeline would pass to its `postprocess` for these parameters."""
        own = self.pipeline._sanitize_parameters(**parameters)[2]
        return dict(self.pipeline._postprocess_params | own)
