"""Turn a `forward` into an ONNX file or a compiled package, and describe the calls it takes."""

import contextlib
import importlib.util
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from sageserve.backends.runtimes.artifact import input_name
from sageserve.backends.runtimes.calls import CallSignature, Tensors, Unsupported
from sageserve.backends.runtimes.onnx_session import import_onnxruntime
from sageserve.cli.optimize.builder import torchscript
from sageserve.cli.optimize.builder.target import DynamicAxis, ExportTarget
from sageserve.errors import ModelError

_OPSET = 20  # No earlier opset has Gelu.
_INVALID_INDEX = 2**31 - 1


def to_onnx(
    target: ExportTarget, example: Tensors, axes: list[DynamicAxis], file: Path
) -> CallSignature:
    """Write an ONNX file, in which these axes may have any size."""
    try:
        import_onnxruntime()
        import onnxscript  # noqa: F401
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass
    except (ImportError, ModelError):
        raise Unsupported("it needs the extra onnx: pip install 'sageserve[onnx]'") from None
    names = [input_name(index) for index in range(len(example))]
    if isinstance(target.module, torch.jit.ScriptModule):
        conditions = torchscript.to_onnx(target, example, axes, names, file, _OPSET)
        return _signature(target, example, axes, conditions)
    with _without_assumptions_on_size_1(), _with_recurrence_of_any_length():
        program = _export(target, example, axes)
        converted = torch.onnx.export(
            program,
            input_names=names,
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
            custom_translation_table={torch.ops.aten.embedding.default: _strict_embedding},
        )
    assert converted
    # The exporter's metadata and docstrings hold the paths of the machine that builds.
    ClearMetadataAndDocStringPass()(converted.model)
    converted.save(file, external_data=True)
    return _signature(target, example, axes, list(_conditions(program, axes)))


def to_compiled(
    target: ExportTarget, example: Tensors, axes: list[DynamicAxis], file: Path
) -> CallSignature:
    """Write an AOTInductor package, in which these axes may have any size."""
    from torch._inductor import aoti_compile_and_package, config

    if isinstance(target.module, torch.jit.ScriptModule):
        raise Unsupported("it needs torch.export, which does not take TorchScript")
    if not any(shutil.which(name) for name in config.cpp.cxx if name):
        raise Unsupported("there is no C++ compiler: install g++")
    options = {
        "freezing": True,
        # In a parallel loop, an index out of range would end the process. The libraries that
        # multiply and convolve still use all of a worker's threads.
        "cpp.threads": 1,
        # Precompiled headers save time only from the second compilation on.
        "aot_inductor.precompile_headers": False,
    }
    with _without_assumptions_on_size_1():
        program = _export(target, example, axes)
        aoti_compile_and_package(program, package_path=str(file), inductor_configs=options)
    return _signature(target, example, axes, list(_conditions(program, axes)))


def _strict_embedding(
    weight: Any,
    indices: Any,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    """Look up embeddings in ONNX, and fail on a negative id as torch does. Gather would wrap it."""
    from onnxscript import opset18

    op: Any = opset18
    zero, beyond = (op.CastLike(op.Constant(value_int=n), indices) for n in (0, _INVALID_INDEX))
    return op.Gather(weight, op.Where(op.Less(indices, zero), beyond, indices))


@contextlib.contextmanager
def _with_symbolic_len(module: torch.nn.Module) -> Iterator[None]:
    """Let a model's code take `len` of a tensor. Python's own would fix the number of rows."""

    def symbolic_len(value: Any) -> Any:
        return value.shape[0] if isinstance(value, torch.Tensor) else len(value)

    names = {type(each).__module__ for each in module.modules()}
    scopes = [vars(sys.modules[name]) for name in names if name in sys.modules]
    scopes = [scope for scope in scopes if "len" not in scope]
    for scope in scopes:
        scope["len"] = symbolic_len
    try:
        yield
    finally:
        for scope in scopes:
            del scope["len"]


@contextlib.contextmanager
def _with_recurrence_of_any_length() -> Iterator[None]:
    """Keep an LSTM or a GRU from being unrolled for one length, if this torch can."""
    with contextlib.ExitStack() as stack:
        if importlib.util.find_spec("torch.export._patches"):
            from torch.export import _patches

            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield


def _without_assumptions_on_size_1() -> Any:
    """Have a test for a size of 1 become a condition. By default, torch takes it to be false."""
    from torch.fx.experimental import _config

    return _config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def _export(
    target: ExportTarget, example: Tensors, axes: list[DynamicAxis]
) -> torch.export.ExportedProgram:
    """Capture a `forward`. Unlike tracing, this fails on a branch that depends on the data."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    shapes = tuple(
        {axis.dim: torch.export.Dim.AUTO for axis in axes if number in axis.tensors}
        for number in range(len(example))
    )
    inputs = tuple(each.clone(memory_format=torch.contiguous_format) for each in example)
    try:
        with _with_symbolic_len(target.module):
            return torch.export.export(target.flat, inputs, dynamic_shapes=(shapes,), strict=False)
    except GuardOnDataDependentSymNode:
        raise Unsupported("its forward's control flow depends on the values in a tensor") from None


def _conditions(program: torch.export.ExportedProgram, axes: list[DynamicAxis]) -> Iterator[str]:
    """Yield all that torch has assumed about the sizes. No artifact checks that by itself."""
    import sympy
    from torch.utils._sympy.printers import PythonPrinter

    names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in names]
    our_symbols: dict[Any, Any] = {}  # Each axis's symbol, by the one that torch has given it.
    constraints: list[Any] = []
    shape_env = None
    for axis in axes:
        symbol = sympy.Symbol(axis.name, integer=True)
        for size in (inputs[number].shape[axis.dim] for number in axis.tensors):
            if isinstance(size, torch.SymInt):
                shape_env, size = size.node.shape_env, size.node.expr
            if isinstance(size, sympy.Symbol):
                our_symbols.setdefault(size, symbol)
            constraints.append(sympy.Eq(symbol, size))
    if shape_env:
        checks = [each for group in shape_env.deferred_runtime_asserts.values() for each in group]
        constraints += [shape_env.replace(each.expr) for each in (*shape_env.guards, *checks)]
        for symbol in our_symbols:
            limits = shape_env.var_to_range[symbol]
            low, high = limits.lower, limits.upper
            constraints.append(symbol >= max(low, 1))
            if high < sys.maxsize:
                constraints.append(symbol <= high)
    for constraint in dict.fromkeys(each.xreplace(our_symbols) for each in constraints):
        unknown = {each.name for each in constraint.free_symbols} - {axis.name for axis in axes}
        if any(name.startswith("u") for name in unknown):
            continue  # torch gives this letter to a size that depends on the data, not on the call.
        if unknown:
            raise Unsupported(f"its shapes have a condition that cannot be checked, {constraint}")
        if constraint is not sympy.true:
            yield PythonPrinter().doprint(constraint)


def _signature(
    target: ExportTarget, example: Tensors, axes: list[DynamicAxis], conditions: list[str]
) -> CallSignature:
    """Describe the calls that an export takes. One with a negative id is left to the original."""
    shapes: list[list[int | str]] = [list(each.shape) for each in example]
    for axis in axes:
        for number in axis.tensors:
            shapes[number][axis.dim] = axis.name
    bounds = []
    for tensor, (low, _) in zip(example, target.ranges, strict=True):
        may_be_index = not tensor.is_floating_point() and low >= 0
        bounds.append([0 if may_be_index else -sys.float_info.max, sys.float_info.max])
    return CallSignature(target.structure, shapes, conditions, bounds)
