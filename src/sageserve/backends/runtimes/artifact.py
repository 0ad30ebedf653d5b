"""Loads an artifact, which is a function from tensors to tensors, if this host can run it."""

import platform
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from sageserve.backends.runtimes.calls import Tensors, Unsupported
from sageserve.backends.runtimes.onnx_session import OnnxSession
from sageserve.models.optimized import COMPILED_FILE
from sageserve.system import machine

Artifact = Callable[[Tensors], Tensors]

# Of a processor's flags, these name instructions that a compiler may use on x86 or on Arm.
_INSTRUCTIONS = re.compile(
    r"s?sse[\d_]+a?|avx.*|amx.*|fma4?|f16c|bmi\d|abm|adx|movbe|popcnt|gfni|vaes|vpclmulqdq"
    r"|asimd.*|s[vm]e.*|bf16|i8mm|fphp|atomics|lrcpc"
)


@dataclass(frozen=True)
class Host:
    """The hardware that a model runs on, and its torch."""

    device: str  # The CPU, or a GPU with its compute capability.
    machine: str
    cpu_features: list[str]
    torch_version: str

    @classmethod
    def of(cls, device: torch.device) -> "Host":
        name = "the CPU"
        if device.type == "cuda":
            major, minor = torch.cuda.get_device_capability(device)
            name = f"a GPU of compute capability {major}.{minor}"
        features = sorted(filter(_INSTRUCTIONS.fullmatch, machine.cpu_flags()))
        return cls(name, platform.machine(), features, str(torch.__version__))

    def require_like(self, made_on: "Host", file: str) -> None:
        """Raise unless this host can run an artifact. Machine code needs more than ONNX does."""
        if self.device != made_on.device:
            raise Unsupported(
                f"it was made for {made_on.device}, and the model is on {self.device}"
            )
        if file != COMPILED_FILE:
            return
        if (self.torch_version, self.machine) != (made_on.torch_version, made_on.machine):
            raise Unsupported(
                f"it was compiled for torch {made_on.torch_version} on {made_on.machine}, and "
                f"this is torch {self.torch_version} on {self.machine}"
            )
        if missing := sorted({*made_on.cpu_features} - {*self.cpu_features}):
            raise Unsupported(
                f"it was compiled for a CPU with {', '.join(missing)}, unlike this one"
            )


def load_artifact(file: Path, device: torch.device) -> Artifact:
    return _load_compiled(file, device) if file.name == COMPILED_FILE else _load_onnx(file, device)


def input_name(index: int) -> str:
    return f"input_{index}"


def _load_onnx(file: Path, device: torch.device) -> Artifact:
    session = OnnxSession(file, device)
    used = {each.name for each in session.inputs}  # An exporter may drop an unused input.

    def run(tensors: Tensors) -> Tensors:
        named = {input_name(index): each for index, each in enumerate(tensors)}
        return [each.to(device) for each in session.run({name: named[name] for name in used})]

    return run


def _load_compiled(file: Path, device: torch.device) -> Artifact:
    from torch._inductor import aoti_load_package

    index = -1 if device.index is None else device.index
    compiled = aoti_load_package(str(file), device_index=index)

    def run(tensors: Tensors) -> Tensors:
        # The library reads a tensor as raw memory, in the layout that it was compiled for.
        inputs = [each.clone(memory_format=torch.contiguous_format) for each in tensors]
        outputs: Tensors = compiled(*inputs)
        return outputs

    return run
