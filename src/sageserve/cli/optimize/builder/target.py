"""The function that becomes an artifact, with the calls that the samples have made of it."""

import functools
import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from sageserve.backends.runtimes.calls import ForwardCall, Tensors
from sageserve.backends.runtimes.optimized import tensors_in
from sageserve.backends.runtimes.probe import largest_in


class DynamicAxis(NamedTuple):
    """An axis that may have any size, in all the tensors whose sizes there were always equal."""

    name: str
    dim: int
    tensors: tuple[int, ...]

    def size_in(self, tensors: Tensors) -> int:
        return tensors[self.tensors[0]].shape[self.dim]


class FlatForward(torch.nn.Module):
    """Calls a module's `forward` with one structure of arguments. It takes and gives tensors."""

    def __init__(self, module: torch.nn.Module, structure: Any) -> None:
        super().__init__()
        self.module = module
        self.training = False
        self._structure = structure

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = ForwardCall(self._structure, list(tensors)).arguments()
        return tuple(tensors_in(self.module.forward(*args, **kwargs)))


class ExportTarget:
    """A module with the commonest kind of call that it has had. The smallest call is first."""

    def __init__(self, module: torch.nn.Module, calls: list[ForwardCall]) -> None:
        ((commonest, _),) = Counter(map(_kind_of, calls)).most_common(1)
        alike = [call for call in calls if _kind_of(call) == commonest]
        self.module = module
        self.structure = alike[0].structure
        self.flat = FlatForward(module, self.structure)
        self.calls: list[Tensors] = sorted((call.tensors for call in alike), key=_size_of)
        self.device = self.calls[0][0].device

    @functools.cached_property
    def axes(self) -> list[DynamicAxis]:
        """The first axes, those of ids and masks, and any whose size varies in the samples."""
        groups = defaultdict(list)
        for number, tensor in enumerate(self.calls[0]):
            for index in range(tensor.ndim):
                sizes = tuple(call[number].shape[index] for call in self.calls)
                is_ids = tensor.dtype in (torch.int64, torch.int32, torch.bool)
                if index == 0 or is_ids or len(set(sizes)) > 1:
                    groups[index, sizes].append(number)
        return [
            DynamicAxis(f"n{count}", index, tuple(numbers))
            for count, ((index, _), numbers) in enumerate(groups.items())
        ]

    @functools.cached_property
    def ranges(self) -> list[list[float]]:
        """The lowest and the highest finite value that each tensor has had."""
        ranges = []
        for tensors in zip(*self.calls, strict=True):
            finite = [each.double().nan_to_num(0, 0, 0) for each in tensors]
            ranges.append(
                [min(t.min().item() for t in finite), max(t.max().item() for t in finite)]
            )
        return ranges

    @functools.cached_property
    def scales(self) -> list[float]:
        """The largest size that each output has in a few of the calls."""
        outputs = [self.flat(*call) for call in self.some_calls]
        return [max(map(largest_in, each)) for each in zip(*outputs, strict=True)]

    @property
    def some_calls(self) -> list[Tensors]:
        """A few calls of all sizes, the largest first."""
        step = max(len(self.calls) // 4, 1)
        return self.calls[::-step]

    def trial_sizes(self, axis: DynamicAxis) -> list[int]:
        """List the sizes above 1 at which an artifact is checked, the largest last."""
        largest = max(map(axis.size_in, self.calls))
        return sorted({2, 3, 7, largest + 1, 2 * largest + 1})

    def answer(self, tensors: Tensors) -> Tensors | None:
        """Return the original's outputs, or None if it refuses the call."""
        try:
            outputs: Tensors = self.flat(*tensors)
        except Exception:
            return None
        return outputs


def resized(tensors: Tensors, sizes: Mapping[DynamicAxis, int]) -> Tensors:
    """Cut or repeat tensors along some axes. Repeated floats are varied, so that rows differ."""
    result = list(tensors)
    for axis, size in sizes.items():
        for number in axis.tensors:
            tensor, old = result[number], result[number].shape[axis.dim]
            picks = torch.arange(size, device=tensor.device) % old
            result[number] = tensor = tensor.index_select(axis.dim, picks)
            if size > old and tensor.is_floating_point():
                repeats = tensor.narrow(axis.dim, old, size - old)
                repeats *= 0.5 + torch.rand_like(repeats) / 2
    return result


def _size_of(tensors: Tensors) -> int:
    return sum(each.numel() for each in tensors)


def _kind_of(call: ForwardCall) -> str:
    return json.dumps([call.structure, [each.ndim for each in call.tensors]])
