"""Finds the layers of a loaded model that still behave as in training.

Dropout and RReLU then make answers random, and batch norm computes each from the other rows of its
batch. A module has a mode that `eval()` switches. A traced, exported or compiled model has recorded
the mode in its operators' arguments, where `eval()` has no effect. So has a scripted model whose
code leaves the mode out, as `F.dropout(x, 0.5)` does.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from sageserve.backends.object_search import instances_in
from sageserve.errors import ModelError

_Call = tuple[str, dict[str, Any]]  # An operator, and its arguments by name.

_DROPOUT, _BATCH_NORM, _RRELU = "dropout", "batch norm", "RReLU"
_MODE_OPERATORS = re.compile(
    r"aten::\w*(dropout|bernoulli|batch_norm|instance_norm|lstm|gru|rnn_|attention|rrelu)"
)
# AOTInductor names each kernel after its operators, and these two exist only in training mode.
_TRAINING_KERNELS = {_DROPOUT: "native_dropout", _BATCH_NORM: "batch_norm_legit_functional"}
_HOW_TO_SAVE = (
    "eval() before you trace or export it, and give any F.dropout the argument "
    "training=self.training"
)


def refuse_recorded_training(path: Path, model: torch.nn.Module) -> None:
    """Raise if the default loader's model has a training mode that `eval()` cannot undo."""
    _refuse(path, _recorded_layers(model))


def refuse_compiled_training(path: Path, source: str) -> None:
    """Raise if this C++ source of an AOTInductor package was made in training mode."""
    _refuse(path, {layer for layer, name in _TRAINING_KERNELS.items() if name in source})


def training_mode_warnings(model: Any) -> list[str]:
    """Warn about what a script's model_fn has returned, which may hold several modules."""
    modules = list(instances_in(model, torch.nn.Module))
    if recorded := {layer for module in modules for layer in _recorded_layers(module)}:
        return [
            f"The model from model_fn was scripted, traced or exported with {_names(recorded)} in "
            "training mode, which eval() cannot undo, so equal requests can get different answers. "
            f"Unless you intend that, call {_HOW_TO_SAVE}."
        ]
    if live := {layer for module in modules for layer in _live_layers(module)}:
        return [
            f"The model from model_fn has {_names(live)} in training mode, so equal requests can "
            "get different answers. Unless you intend that, call eval() on it in model_fn."
        ]
    return []


def _refuse(path: Path, layers: set[str]) -> None:
    # Switching the recorded arguments off would be a guess: the model's Python code may have taken
    # other branches in training mode too, and some models use dropout to sample.
    if layers:
        raise ModelError(
            f"{path} was scripted, traced or exported with {_names(layers)} in training mode, "
            f"which eval() cannot undo, so its answers would be wrong. Call {_HOW_TO_SAVE}. To "
            "serve it as it is, load it in model_fn(model_dir) in code/inference.py."
        )


def _names(layers: Iterable[str]) -> str:
    return " and ".join(sorted(layers))


def _submodules(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Yield what `model.modules()` would, even if a script's class has reused that name."""
    return (module for _, module in torch.nn.Module.named_modules(model))


def _live_layers(model: torch.nn.Module) -> Iterator[str]:
    """Yield the kinds of layer in training mode that `eval()` would switch."""
    for module in _submodules(model):
        if not getattr(module, "training", False):
            continue
        # A TorchScript module keeps only the name of its class. A traced one keeps no settings.
        name = " ".join(kind.__name__ for kind in type(module).__mro__)
        if isinstance(module, torch.jit.ScriptModule):
            name = getattr(module, "original_name", "")
        if re.search("Dropout|DropPath|StochasticDepth", name):
            if getattr(module, "p", getattr(module, "drop_prob", None)) != 0:
                yield _DROPOUT
        elif "RReLU" in name:
            yield _RRELU
        elif re.search("BatchNorm|InstanceNorm", name):
            if getattr(module, "running_mean", None) is not None:
                yield _BATCH_NORM
        elif isinstance(rate := getattr(module, "dropout", None), float) and rate:
            yield _DROPOUT  # RNNs and attention layers keep their dropout as a number.


def _recorded_layers(model: torch.nn.Module) -> set[str]:
    """Return the kinds of layer whose training mode is written into a graph."""
    layers = set()
    for operator, arguments in chain(_operator_calls(model), _forward_calls(model)):
        is_on = any(arguments.get(name) for name in ("train", "training", "use_input_stats"))
        if "_norm" in operator:
            # Without running statistics, the layer does the same in both modes.
            if is_on and arguments.get("running_mean") is not None:
                layers.add(_BATCH_NORM)
        elif "rrelu" in operator:
            if is_on:
                layers.add(_RRELU)
        elif "bernoulli" in operator:
            # Stochastic depth draws its mask at a fixed rate. A model that samples computes one.
            if isinstance(rate := arguments.get("p"), float) and 0 < rate < 1:
                layers.add(_DROPOUT)
        elif arguments.get("dropout_p") or (is_on and arguments.get("p")):
            layers.add(_DROPOUT)
        elif is_on and arguments.get("dropout") and arguments.get("num_layers") != 1:
            layers.add(_DROPOUT)  # An RNN applies dropout only between its layers.
    return layers


def _operator_calls(model: torch.nn.Module) -> Iterator[_Call]:
    """Yield the recorded calls of the operators that depend on the mode."""
    for module in _submodules(model):
        if isinstance(module, torch.fx.GraphModule):
            yield from _exported_calls(module.graph)
        elif isinstance(module, torch.jit.ScriptModule):
            for name in module._c._method_names():
                yield from _script_calls(module._c._get_method(name).graph)


def _forward_calls(model: torch.nn.Module) -> Iterator[_Call]:
    """Yield such calls that a scripted `forward` makes through functions, such as `F.dropout`."""
    if isinstance(model, torch.jit.ScriptModule) and model._c._has_method("forward"):
        yield from _script_calls(_evaluation_graph(model._c))
    else:
        for child in torch.nn.Module.children(model):
            yield from _forward_calls(child)


def _evaluation_graph(module: Any) -> Any:
    """Return `forward` as it runs after `eval()`, inlined and with the numeric attributes known.

    `torch.jit.freeze` does that too, but it would also compute on the weights.
    """
    graph = module._get_method("forward").inlined_graph  # Each access makes a new graph.
    modules = {next(graph.inputs()).unique(): module}
    for node in graph.findAllNodes("prim::GetAttr"):
        owner, name, output = modules.get(node.input().unique()), node.s("name"), node.output()
        if owner is None:
            continue
        kind = output.type().kind()
        if kind in ("BoolType", "IntType", "FloatType"):
            constant = graph.insertConstant(False if name == "training" else owner.getattr(name))
            constant.node().moveBefore(node)
            output.replaceAllUsesWith(constant)
        elif kind == "ClassType" and isinstance(child := owner.getattr(name), type(module)):
            modules[output.unique()] = child
    torch._C._jit_pass_constant_propagation_immutable_types(graph)  # type: ignore[attr-defined]
    return graph


def _exported_calls(graph: Any) -> Iterator[_Call]:
    for node in graph.nodes:
        schema = getattr(node.target, "_schema", None)
        if schema and _MODE_OPERATORS.match(schema.name):
            defaults = {argument.name: argument.default_value for argument in schema.arguments}
            given = dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)
            yield schema.name, defaults | given


def _script_calls(block: Any) -> Iterator[_Call]:
    """Yield only the calls outside any `if`, since its branch may never run."""
    for node in block.nodes():
        if node.kind() == "prim::Loop":
            yield from _script_calls(next(node.blocks()))
        elif _MODE_OPERATORS.match(node.kind()) and _MODE_OPERATORS.match(node.schema()):
            names = (argument.name for argument in torch._C.parse_schema(node.schema()).arguments)
            yield node.kind(), dict(zip(names, map(_constant, node.inputs()), strict=False))


def _constant(value: Any) -> Any:
    """Evaluate a TorchScript argument: True for a tensor, None for what only a run would tell."""
    return True if value.type().kind() == "TensorType" else value.toIValue()
