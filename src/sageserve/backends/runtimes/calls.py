"""Describes the calls of a `forward` that an artifact was made for, and recognizes them."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

import torch

Tensors = Sequence[torch.Tensor]
Shapes = tuple[tuple[int, ...], ...]

_CONSTANTS = (type(None), bool, int, float)  # A text could be a caller's, and would be stored.
_MAX_KNOWN_SHAPES = 4096


class Unsupported(Exception):
    """An artifact cannot be made, or cannot take a call. The message completes "because"."""


class ForwardCall(NamedTuple):
    """The arguments of a call, taken apart."""

    # The containers, constants and dtypes, in a form that JSON keeps. Each node is a list of a
    # type's name and its content, such as ["int", 3] or ["tuple", [["tensor", "torch.int64"]]].
    structure: Any
    tensors: list[torch.Tensor]

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "ForwardCall":
        tensors: list[torch.Tensor] = []
        keywords = {name: kwargs[name] for name in sorted(kwargs)}
        return cls(_describe((args, keywords), tensors), tensors)

    def arguments(self) -> Any:
        """Put the call together again, as a tuple of arguments and a dict of keywords."""
        return _rebuild(self.structure, iter(self.tensors))


def _describe(value: Any, tensors: list[torch.Tensor]) -> list[Any]:
    kind = type(value)
    if kind is torch.Tensor:
        if value.layout is not torch.strided or value.is_nested or value.requires_grad:
            raise Unsupported("an argument is a sparse or nested tensor, or requires gradients")
        tensors.append(value)
        return ["tensor", str(value.dtype)]
    if kind in _CONSTANTS:
        return [kind.__name__, value]
    if kind in (tuple, list):
        return [kind.__name__, [_describe(item, tensors) for item in value]]
    if kind is dict and all(type(key) is str for key in value):
        return ["dict", [[key, _describe(item, tensors)] for key, item in value.items()]]
    raise Unsupported(
        f"forward gets an argument of type {kind.__name__}. Pass it tensors and numbers, "
        "which may lie in a plain dict"
    )


def _rebuild(node: list[Any], tensors: Iterator[torch.Tensor]) -> Any:
    kind, content = node
    if kind == "tensor":
        return next(tensors)
    if kind == "dict":
        return {key: _rebuild(item, tensors) for key, item in content}
    if kind in ("tuple", "list"):
        items = [_rebuild(item, tensors) for item in content]
        return tuple(items) if kind == "tuple" else items
    return content


def shapes_of(tensors: Tensors) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


@dataclass(frozen=True)
class CallSignature:
    """The calls that an artifact answers as the original would."""

    structure: Any  # As in `ForwardCall`.
    shapes: list[list[int | str]]  # A name stands for any size, and for the same one throughout.
    conditions: list[str]  # Python expressions over those names, all of which must hold.
    # The lowest and the highest value of each tensor. Runtimes differ in what they make of NaN and
    # of a negative index, and a calibrated artifact would clip what is out of its range.
    bounds: list[list[float]]

    def takes_shapes(self, shapes: Shapes) -> bool:
        """Whether the shapes fit the axes and meet the conditions."""
        return self._cached_check(shapes)

    def takes_values(self, tensors: Tensors) -> bool:
        """Whether each tensor lies within its bounds. NaN never does."""
        for tensor, (low, high) in zip(tensors, self.bounds, strict=True):
            lowest, highest = tensor.aminmax()
            if not (low <= lowest.item() and highest.item() <= high):
                return False
        return True

    @functools.cached_property
    def _cached_check(self) -> "functools._lru_cache_wrapper[bool]":
        return functools.lru_cache(_MAX_KNOWN_SHAPES)(self._check_shapes)

    def _check_shapes(self, shapes: Shapes) -> bool:
        sizes: dict[str, int] = {}
        for shape, axes in zip(shapes, self.shapes, strict=True):
            if len(shape) != len(axes) or 0 in shape:
                return False
            for size, axis in zip(shape, axes, strict=True):
                if size != (sizes.setdefault(axis, size) if isinstance(axis, str) else axis):
                    return False
        return all(holds(condition, sizes) for condition in self.conditions)


def holds(condition: str, sizes: Mapping[str, int]) -> bool:
    """Evaluate a condition. It is trusted as the model's code is, which lies beside it."""
    try:
        return bool(eval(_compiled(condition), {"math": math, "torch": torch, **sizes}))
    except ArithmeticError:
        return False


@functools.cache
def _compiled(condition: str) -> CodeType:
    return compile(condition, "<condition>", "eval")
