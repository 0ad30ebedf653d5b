"""Which device a model and its inputs go to."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from sageserve.backends import cuda
from sageserve.backends.pytorch.compiled import is_compiled

CPU = torch.device("cpu")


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
