"""Convert TorchScript to ONNX, unless its graph has something that the conversion would lose."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sageserve.backends.pytorch.placement import EDITS_IN_PLACE, in_running_order
from sageserve.backends.runtimes.calls import Tensors, Unsupported
from sageserve.cli.optimize.builder.target import DynamicAxis, ExportTarget

_GIVES_VIEW = re.compile(r"-> \(?Tensor\(\w\)")  # Matches the schema of such an operator.
_READS_RANK = ("aten::dim", "prim::dtype", "prim::device", "aten::__is__", "aten::__isnot__")
_READS_SIZES = ("aten::size", "aten::len", "aten::numel")


def to_onnx(
    target: ExportTarget,
    example: Tensors,
    axes: list[DynamicAxis],
    names: list[str],
    file: Path,
    opset: int,
) -> list[str]:
    """Write the file, and return its conditions on the axes.

    The module's own graph is converted, with its branches. Only the wrapper around it is traced.
    """
    module: Any = target.module
    is_freezable = getattr(module, "training", None) is False
    if is_freezable:
        module = torch.jit.freeze(module, optimize_numerics=False)
    graph = module.inlined_graph
    if graph.findNode("prim::SetAttr"):
        raise Unsupported("its forward can change its attributes")
    if _edits_a_view(graph):
        raise Unsupported("its forward edits a tensor that has a view, which ONNX could miss")
    checked = set(_checked_before_raising(graph))
    if checked - {*_READS_SIZES}:
        raise Unsupported("its forward may raise for some values, which ONNX cannot do")
    dynamic = {
        name: {axis.dim: f"{name}_{axis.dim}" for axis in axes if number in axis.tensors}
        for number, name in enumerate(names)
    }
    torch.onnx.export(
        torch.jit.trace(target.flat, tuple(example), check_trace=False),  # type: ignore[no-untyped-call]
        tuple(example),
        str(file),
        input_names=names,
        dynamic_axes=dynamic,
        opset_version=opset,
        dynamo=False,
    )
    if not checked:
        return []
    # ONNX drops the module's checks of sizes, so the original keeps the sizes that go untried.
    return [f"{axis.name} <= {target.trial_sizes(axis)[-1]}" for axis in axes]


def _edits_a_view(graph: Any) -> bool:
    """Whether an operator writes to memory that a view shares."""
    shared: set[int] = set()
    for node in in_running_order(graph):
        if node.kind() == "prim::If":
            continue  # Its outputs are seen through `_sources`.
        is_edit = EDITS_IN_PLACE.search(node.schema())
        if is_edit and not shared.isdisjoint(_sources(node.inputsAt(0))):
            return True
        if _GIVES_VIEW.search(node.schema()):
            shared.update(_sources(node.inputsAt(0)), (each.unique() for each in node.outputs()))
    return False


def _sources(value: Any) -> Iterator[int]:
    """Yield the numbers of the values that may be this very tensor."""
    yield value.unique()
    node = value.node()
    is_unpacked = node.kind() in ("prim::ListUnpack", "aten::__getitem__")
    if node.kind() == "prim::If":
        for block in node.blocks():
            yield from _sources(list(block.outputs())[value.offset()])
    elif is_unpacked or EDITS_IN_PLACE.search(node.schema()):
        yield from _sources(node.inputsAt(0))


def _checked_before_raising(graph: Any) -> Iterator[str]:
    """Yield the operators that read a tensor in order to decide whether to raise."""
    branches = graph.findAllNodes("prim::If")
    waiting = [node.inputsAt(0) for node in branches if any(map(_may_raise, node.blocks()))]
    seen = set()
    while waiting:
        if (value := waiting.pop()).unique() in seen:
            continue
        seen.add(value.unique())
        node = value.node()
        if node.kind() == "aten::len" and node.inputsAt(0).node().kind() == "aten::size":
            continue  # This counts the axes, whose number a signature fixes.
        if not any(each.type().kind() == "TensorType" for each in node.inputs()):
            waiting += [
                *node.inputs(),
                *(out for block in node.blocks() for out in block.outputs()),
            ]
        elif node.kind() not in _READS_RANK:
            yield node.kind()


def _may_raise(block: Any) -> bool:
    return any(node.kind() == "prim::RaiseException" for node in in_running_order(block))
