"""Decides where a model's weights and inputs lie: on which device, and in which memory layout."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from sageserve.backends import cuda
from sageserve.backends.pytorch.compiled import is_compiled
from sageserve.backends.runtimes.onnx_model import OnnxModel

CPU = torch.device("cpu")
_BLIND_TO_LAYOUT = re.compile(  # The operators whose results do not depend on the memory layout.
    r"(prim|aten)::(?!\w*view|as_strided|stride|is_contiguous|resize|set_$|PythonOp|Call|fork)"
)
# These operators give a view or a copy, by the layout. A later edit in place would show which.
_VIEW_OR_COPY = re.compile(r"aten::(reshape|flatten|contiguous|ravel)")
EDITS_IN_PLACE = re.compile(r"Tensor\(\w+!")  # A schema marks an edited argument in this way.


def worker_device(gpu_id: int | None) -> torch.device:
    """Return the GPU with this id, or the CPU if CUDA is not available.

    With no id, the GPU is plain `cuda`, unless the load has put all its tensors on other GPUs.
    """
    if not torch.cuda.is_available():
        return CPU
    in_use = cuda.gpus_in_use() if gpu_id is None else []
    if in_use and torch.cuda.current_device() not in in_use:
        gpu_id = in_use[0]
    return torch.device("cuda" if gpu_id is None else f"cuda:{gpu_id}")


def weights_of(model: Any) -> Iterator[torch.Tensor]:
    """Yield a module's parameters, and then the other tensors that it computes with."""
    if not isinstance(model, torch.nn.Module):
        return
    yield from model.parameters()
    yield from model.buffers()
    if is_frozen(model):
        graph: Any = model.graph
        outputs = (node.output() for node in graph.findAllNodes("prim::Constant"))
        tensors = (output.toIValue() for output in outputs if output.type().kind() == "TensorType")
        yield from (tensor for tensor in tensors if tensor.ndim)  # Scalars are Python's numbers.


def is_frozen(model: Any) -> bool:
    """Whether a model is frozen TorchScript, whose layers and weights are part of its graph."""
    is_script = isinstance(model, torch.jit.ScriptModule) and hasattr(model, "forward")
    return is_script and next(model.parameters(), None) is None


def input_device(model: Any, unknown: torch.device) -> torch.device:
    """Return the device of the model's first weight, or `unknown` if that cannot be told."""
    if isinstance(model, OnnxModel):
        return CPU  # ONNX Runtime copies its inputs to the GPU itself.
    if is_compiled(model):
        return CPU if model.get_metadata().get("AOTI_DEVICE_KEY") == "cpu" else unknown
    weight = next(weights_of(model), None)
    return unknown if weight is None else weight.device


def prepare(model: Any, device: torch.device) -> None:
    """Put a model in evaluation mode and on `device`, unless its loader placed it already."""
    if device != CPU and hasattr(model, "to") and all(w.is_cpu for w in weights_of(model)):
        model.to(device)
    if callable(getattr(model, "eval", None)):
        with contextlib.suppress(NotImplementedError):  # An exported program's mode is fixed.
            model.eval()


def put_channels_last(model: Any) -> bool:
    """Put the channels of a model's convolution weights last, and return whether that was safe.

    Convolutions on a CPU then run much faster. No value changes beyond rounding, but code can
    notice the layout. So the caller must pass only a model that no script touches, and the model
    must be TorchScript whose graph shows that it cannot notice.
    """
    if not isinstance(model, torch.jit.ScriptModule) or not hasattr(model, "forward"):
        return False
    layers = [m for m in model.modules() if getattr(m, "original_name", "") == "Conv2d"]
    weights = [w for layer in layers for w in layer.parameters(recurse=False) if w.ndim == 4]
    suitable = weights and all(w.is_cpu and w.dtype is torch.float32 for w in weights)
    if not suitable or _sees_layout(model.inlined_graph):
        return False
    for weight in weights:
        weight.data = weight.data.clone(memory_format=torch.channels_last)
    return True


def in_usual_layout(prediction: Any) -> Any:
    """Make a prediction's tensors contiguous again, since an output_fn may call `view`."""
    return pytree.tree_map_only(
        torch.Tensor, lambda t: t.contiguous() if t.layout is torch.strided else t, prediction
    )


def _sees_layout(graph: Any) -> bool:
    """Whether a graph's results could depend on the memory layout of its tensors."""
    may_alias = False
    for node in in_running_order(graph):
        if not _BLIND_TO_LAYOUT.match(node.kind()):
            return True
        if may_alias and EDITS_IN_PLACE.search(node.schema()):
            return True
        may_alias = may_alias or bool(_VIEW_OR_COPY.match(node.kind()))
    return False


def in_running_order(block: Any) -> Iterator[Any]:
    """Yield all the nodes of a TorchScript graph, each after those that may run before it."""
    for node in block.nodes():
        yield node
        # A loop's body is visited twice, since its start also follows its end.
        for inner in list(node.blocks()) * (2 if node.kind() == "prim::Loop" else 1):
            yield from in_running_order(inner)
