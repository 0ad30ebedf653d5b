"""Calls an encoder on rows of tokens, singly or padded to a common length."""

import contextlib
import enum
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from sageserve.backends.huggingface.grouping import by_length, call_budget

Row = dict[str, list[Any]]  # The tokenizer's columns for one text or pair, such as `input_ids`.


class OutputKind(enum.Enum):
    """What a task reads of the model's output for a row."""

    EVERY_TOKEN = enum.auto()
    FIRST_TOKEN = enum.auto()
    LOGITS = enum.auto()  # The model's head gives one vector for the whole row.


class Encoder:
    """Runs each row in a call of its own, which is right for any model."""

    grouping: str | None = None  # How rows share a call, in the log's words. None means never.

    def __init__(self, pipeline: Any, output: OutputKind) -> None:
        self._pipeline = pipeline
        self.output = output
        self._budget = call_budget(pipeline.device)
        takes_cache = "use_cache" in inspect.signature(pipeline.model.forward).parameters
        self._options = {"use_cache": False} if takes_cache else {}
        self._columns = {*pipeline.tokenizer.model_input_names, "attention_mask"}

    def run(self, rows: Sequence[Row]) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield each row's index with its output, on the CPU in float32, as soon as it is made."""
        plain = []
        for index, row in enumerate(rows):
            if self._is_plain(row):
                plain.append(index)
            else:
                yield index, self._call_alone(row)
        for group in self._divide([len(rows[index]["input_ids"]) for index in plain]):
            indexes = [plain[member] for member in group]
            outputs = self.run_together([rows[index] for index in indexes])
            yield from zip(indexes, outputs, strict=True)

    def _is_plain(self, row: Row) -> bool:
        """Whether a row can share a call. A caller's options may pad it, or change its columns."""
        fits = len(row["input_ids"]) <= self._budget.tokens
        return fits and row.keys() == self._columns and all(row["attention_mask"])

    def _divide(self, lengths: list[int]) -> Iterator[list[int]]:
        """Yield the indexes of the rows for each call."""
        return ([index] for index in range(len(lengths)))

    def run_together(self, rows: list[Row]) -> Sequence[torch.Tensor]:
        """Return the outputs for rows that `_divide` has put together."""
        return [self._call_alone(row) for row in rows]

    def poisoning_skipped_work(self) -> contextlib.AbstractContextManager[Any]:
        """Make a plain call give NaN if it depends on anything that this encoder leaves out."""
        return contextlib.nullcontext()

    def _call_alone(self, row: Row) -> torch.Tensor:
        output = self._forward({name: [column] for name, column in row.items()})
        return self._part_to_read(output[0], row)

    def _forward(self, batch: dict[str, list[list[int]]]) -> torch.Tensor:
        with self._pipeline.device_placement():
            result = self._pipeline.model(**self._as_tensors(batch), **self._options)
        # A head of the user's own may put other fields before its logits, or return a dict.
        has_logits = isinstance(result, Mapping) and "logits" in result
        output: torch.Tensor = result["logits" if has_logits else 0]
        return output.to("cpu", torch.float32)

    def _as_tensors(self, batch: dict[str, list[list[int]]]) -> dict[str, torch.Tensor]:
        device = self._pipeline.device
        return {name: torch.tensor(rows, device=device) for name, rows in batch.items()}

    def _part_to_read(self, output: torch.Tensor, row: Row) -> torch.Tensor:
        if self.output is OutputKind.LOGITS:
            return output
        return output[: 1 if self.output is OutputKind.FIRST_TOKEN else len(row["input_ids"])]


class PaddedEncoder(Encoder):
    """Runs rows of like length in one call, with padding after the shorter ones."""

    grouping = "inputs grouped by length"

    def _divide(self, lengths: list[int]) -> Iterator[list[int]]:
        return by_length(lengths, self._budget.call_cost, self._budget.tokens)

    def run_together(self, rows: list[Row]) -> Sequence[torch.Tensor]:
        if len(rows) == 1:
            return super().run_together(rows)
        tokenizer = self._pipeline.tokenizer
        pads = {"input_ids": tokenizer.pad_token_id, "token_type_ids": tokenizer.pad_token_type_id}
        longest = max(len(row["input_ids"]) for row in rows)
        batch = {
            name: [row[name] + [pads.get(name, 0)] * (longest - len(row[name])) for row in rows]
            for name in rows[0]
        }
        outputs = self._forward(batch)
        return [self._part_to_read(each, row) for each, row in zip(outputs, rows, strict=True)]
