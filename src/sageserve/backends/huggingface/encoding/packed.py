"""Runs several rows as one with no padding, so that the dense layers see one large matrix."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from sageserve.backends.huggingface import attention
from sageserve.backends.huggingface.attention import CannotPack
from sageserve.backends.huggingface.encoding.encoder import Encoder, OutputKind, Row
from sageserve.backends.huggingface.encoding.pack_layout import PackLayout
from sageserve.backends.huggingface.lock import checkpoint
from sageserve.backends.huggingface.tasks.limits import position_padding_id


class PackedEncoder(Encoder):
    """Joins rows end to end. Each keeps its own positions, and attends only to itself."""

    grouping = "inputs packed with no padding"

    def __init__(self, pipeline: Any, output: OutputKind) -> None:
        super().__init__(pipeline, output)
        attention.register()
        self._model = pipeline.model
        self._padding_id = position_padding_id(self._model)
        self._last_layer = None if output is OutputKind.EVERY_TOKEN else layers_of(self._model)[-1]

    def _divide(self, lengths: list[int]) -> Iterator[list[int]]:
        """Fill calls evenly, since a last one with few tokens would waste most of its time."""
        left, limit = sum(lengths), self._budget.tokens
        group: list[int] = []
        tokens = 0
        for index, length in enumerate(lengths):
            share = left / math.ceil(left / limit)
            if group and (tokens >= share or tokens + length > limit):
                yield group
                group, left, tokens = [], left - tokens, 0
            group.append(index)
            tokens += length
        if group:
            yield group

    def run_together(self, rows: list[Row]) -> Sequence[torch.Tensor]:
        lengths = [len(row["input_ids"]) for row in rows]
        batch = {name: [[each for row in rows for each in row[name]]] for name in rows[0]}
        # No other request may get the model while its attention is ours. So we give way here, and
        # call `forward`, which skips the hook that would give way later.
        checkpoint()
        with self._pipeline.device_placement(), torch.inference_mode():
            pack = PackLayout(lengths, self._budget.span_tokens, self._pipeline.device)
            inputs = self._as_tensors(batch)
            inputs["position_ids"] = self._position_ids(inputs["input_ids"][0], pack)[None]
            with pack.in_use(self._model.config), self._adapting_layers(pack):
                output = self._model.forward(**inputs, **self._options)[0]
            output = output.to("cpu", torch.float32)
        if not pack.has_attended:
            raise CannotPack("it has an attention of its own")
        # A mask does not keep an overflow in one input from its neighbours.
        if len(rows) > 1 and not output.sum().isfinite():
            return super().run_together(rows)
        return list(output[0].split(lengths) if self._last_layer is None else output)

    def poisoning_skipped_work(self) -> contextlib.AbstractContextManager[Any]:
        def after_layer(layer: Any, args: Any, output: Any) -> None:
            (output[0] if isinstance(output, tuple) else output)[:, 1:] = torch.nan

        if self._last_layer is None:
            return contextlib.nullcontext()
        return self._last_layer.register_forward_hook(after_layer)

    def _position_ids(self, ids: torch.Tensor, pack: PackLayout) -> torch.Tensor:
        """Number the tokens as the model would. RoBERTa skips any padding token in a text."""
        if self._padding_id is None:
            return pack.positions
        is_counted = ids != self._padding_id
        totals = is_counted.cumsum(0)
        firsts = torch.arange(len(ids), device=ids.device) - pack.positions
        before = totals[firsts] - is_counted[firsts].long()
        return (totals - before) * is_counted + self._padding_id

    def _adapting_layers(self, pack: PackLayout) -> contextlib.AbstractContextManager[Any]:
        """Have the last layer give a batch of first tokens, if the task reads no others."""
        if self._last_layer is None:
            return contextlib.nullcontext()

        def before_layer(layer: Any, args: Any, keywords: dict[str, Any]) -> Any:
            run_layer = functools.partial(layer.forward, *args, **keywords)
            return (pack.keep_first_tokens(run_layer, args[0]), *args[1:]), keywords

        return self._last_layer.register_forward_pre_hook(before_layer, with_kwargs=True)


def layers_of(model: Any) -> torch.nn.ModuleList:
    """Find the list of a model's transformer layers."""
    count = model.config.num_hidden_layers
    for module in model.modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == count:
            return module
    raise CannotPack("it has no list of layers")
