"""Works out which inputs a model takes, as far as that can be told without running it."""

import inspect
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any

import torch
from torch.utils import _pytree as pytree

from sageserve.backends.pytorch.compiled import call_spec, is_compiled
from sageserve.backends.pytorch.placement import is_frozen, weights_of
from sageserve.backends.runtimes.onnx_model import OnnxModel

_EMBEDDINGS = ("embedding", "embeddingbag", "embedding_bag")
_IGNORED_WORDS = {"class", "none", "nonetype", "optional", "torch", "typing", "union"}
_PLAIN_TYPES = {"bool", "float", "int", "list", "sequence", "str"}


@dataclass(frozen=True)
class Input:
    """One parameter of a model."""

    name: str = "input"
    is_tensor: bool | None = None  # None if it may be anything, or a container of tensors.
    dtype: torch.dtype | None = None  # Set only if the model takes no other dtype.
    required: bool = True
    by_position: bool = False  # Exported programs must be called the way they were exported.
    by_name: bool = False


@dataclass(frozen=True)
class Signature:
    """A model's parameters, and what its weights suggest about their dtypes."""

    inputs: dict[str, Input] = field(default_factory=dict)
    takes_any_name: bool = True  # The model has **kwargs, or its parameters are unknown.
    float_dtype: torch.dtype | None = None
    starts_with_embedding: bool = False

    @property
    def first(self) -> Input:
        return next(iter(self.inputs.values()), Input())

    def positional(self, values: Sequence[Any]) -> Iterator[tuple[Any, Input]]:
        """Pair each value with the parameter at its position, or with one that takes anything."""
        return zip(values, chain(self.inputs.values(), repeat(Input())), strict=False)

    def accepts(self, names: Collection[Any]) -> bool:
        """Whether a call with just these keywords fits."""
        if any(item.required and name not in names for name, item in self.inputs.items()):
            return False
        return all(n in self.inputs or (self.takes_any_name and isinstance(n, str)) for n in names)


def read_signature(model: Any) -> Signature:
    """Describe the inputs of a model in any of the forms that the default predict can call."""
    takes_any_name = False
    if isinstance(model, OnnxModel):
        inputs = [Input(name, bool(each.dtype), each.dtype) for name, each in model.inputs.items()]
    elif is_compiled(model):
        inputs = _fixed_inputs(call_spec(model), getattr(model, "input_dtypes", []), [])
    elif isinstance(model, torch.fx.GraphModule) and hasattr(model, "_in_spec"):
        inputs = _exported_inputs(model)
    elif isinstance(model, torch.jit.ScriptModule):
        inputs = _script_inputs(model)
    else:
        inputs, takes_any_name = _python_inputs(model)
    by_name = {item.name: item for item in inputs}
    return Signature(by_name, takes_any_name, _float_dtype(model), _starts_with_embedding(model))


def _python_inputs(model: Any) -> tuple[list[Input], bool]:
    """Return the parameters of a module or a function, and whether it takes other keywords too."""
    model = getattr(model, "_orig_mod", model)  # torch.compile keeps the real module there.
    is_module = isinstance(model, torch.nn.Module)
    try:
        parameters = inspect.signature(model.forward if is_module else model).parameters.values()
    except (TypeError, ValueError):
        return [], True
    inputs: list[Input] = []
    for parameter in parameters:
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        required = parameter.default is parameter.empty
        if parameter.annotation is not parameter.empty:
            is_tensor = _names_tensor(str(parameter.annotation))
        else:
            is_tensor = True if is_module and not inputs else None
        inputs.append(Input(parameter.name, is_tensor, required=required))
    return inputs, any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _script_inputs(model: Any) -> list[Input]:
    schema = getattr(getattr(model, "forward", None), "schema", None)
    return [
        Input(item.name, _names_tensor(str(item.type)), required=not item.has_default_value())
        for item in (schema.arguments[1:] if schema else [])
    ]


def _names_tensor(annotation: str) -> bool | None:
    """Read a type as True for a tensor, False for numbers, strings and their lists, else None."""
    words = set(re.findall(r"\w+", annotation.lower())) - _IGNORED_WORDS
    if words and all(word.endswith("tensor") for word in words):
        return True
    return False if words and words <= _PLAIN_TYPES else None


def _exported_inputs(model: Any) -> list[Input]:
    examples = [node.meta.get("val") for node in model.graph.nodes if node.op == "placeholder"]
    names = list(inspect.signature(model.forward).parameters)
    return _fixed_inputs(model._in_spec, [getattr(x, "dtype", False) for x in examples], names)


def _fixed_inputs(spec: Any, dtypes: list[Any], names: list[str]) -> list[Input]:
    """Describe an exported call by its structure and each leaf's dtype (False if not a tensor)."""
    if len(dtypes) != spec.num_leaves:
        dtypes = [None] * spec.num_leaves
    args, kwargs = pytree.tree_unflatten(dtypes, spec)

    def describe(name: str, leaf: Any) -> Input:
        if isinstance(leaf, torch.dtype):
            return Input(name, True, leaf)
        return Input(name, False if leaf is False else None)

    names = names or [f"arg{index}" for index in range(len(args))]
    return [
        *(replace(describe(*pair), by_position=True) for pair in zip(names, args, strict=False)),
        *(replace(describe(*pair), by_name=True) for pair in kwargs.items()),
    ]


def _float_dtype(model: Any) -> torch.dtype | None:
    """Return the floating-point dtype in which a model computes, if that can be told."""
    if is_compiled(model):
        return torch.float32
    for weight in weights_of(model):
        if weight.is_floating_point() and weight.element_size() > 1:  # float8 is only storage.
            return weight.dtype
    if isinstance(model, torch.nn.Module):
        quantized = any(name.endswith("_packed_params") for name, _ in model.named_modules())
        return torch.float32 if quantized else None
    return None


def _starts_with_embedding(model: Any) -> bool:
    """Whether the first layer with weights is an embedding, which hints at ids as input."""
    if is_frozen(model):
        kinds = (node.kind().removeprefix("aten::") for node in model.graph.nodes())
        layers = (k for k in kinds if k in _EMBEDDINGS or "linear" in k or "conv" in k)
        return next(layers, "") in _EMBEDDINGS
    if not isinstance(model, torch.nn.Module):
        return False
    for module in model.modules():
        if next(module.parameters(recurse=False), None) is not None:
            is_embedding = isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag)
            return is_embedding or getattr(module, "original_name", "").lower() in _EMBEDDINGS
    return False
