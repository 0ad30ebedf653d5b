"""A session of ONNX Runtime, on a worker's device and within its share of the cores."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from sageserve.errors import ModelError

NEEDS_ONNX_RUNTIME = (
    "Add onnxruntime to the model's code/requirements.txt, run `pip install 'sageserve[onnx]'`, or "
    "build the image with ONNX=true."
)

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FAILED_ALLOCATION = ("Failed to allocate memory", "bad_alloc", "out of memory")
_FATAL = 4  # The library would log each failed call, which it also raises.


def turn_off_telemetry() -> None:
    """Keep the library from reporting each load to its makers. Call this before its import."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def import_onnxruntime() -> Any:
    turn_off_telemetry()
    try:
        import onnxruntime
    except ImportError as error:
        raise ModelError(
            f"ONNX Runtime cannot be imported ({error}). {NEEDS_ONNX_RUNTIME}"
        ) from None
    return onnxruntime


class OnnxSession:
    """Runs one ONNX file. Several threads may call it at once.

    A session has as many threads as torch. With one, it starts no thread, and so can be shared by
    workers that are forked from a template. With more, the template sees them and does not fork.
    """

    def __init__(self, path: Path, device: torch.device) -> None:
        onnxruntime = import_onnxruntime()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        # Threads that spin between calls would take the cores from the other workers.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.log_severity_level = _FATAL
        # The arena would keep the largest request's memory, and a pattern is kept for each shape.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        providers: list[Any] = [_CPU]
        if device.type == "cuda":
            if _CUDA not in onnxruntime.get_available_providers():
                raise _no_gpu(f"onnxruntime {onnxruntime.__version__} is a build for the CPU")
            providers.insert(0, (_CUDA, {"device_id": device.index or 0, "use_tf32": 0}))
        self._session = onnxruntime.InferenceSession(str(path), options, providers)
        if device.type == "cuda" and _CUDA not in self._session.get_providers():
            raise _no_gpu("its libraries for CUDA have failed to load, as the log shows")
        self._session.disable_fallback()  # After a failed call it would move to the CPU for good.
        self.inputs: list[Any] = self._session.get_inputs()
        self.output_names: list[str] = [each.name for each in self._session.get_outputs()]

    def run(self, inputs: Mapping[str, Any]) -> list[Any]:
        """Return all outputs. Arrays of numbers are tensors on the CPU."""
        arrays = {name: _as_array(value) for name, value in inputs.items()}
        try:
            outputs = self._session.run(None, arrays)
        except Exception as error:  # The library's own types of error have no common base.
            is_memory = any(words in str(error) for words in _FAILED_ALLOCATION)
            raise (MemoryError if is_memory else RuntimeError)(str(error)) from None
        return list(map(_as_tensor, outputs))


def _as_array(value: Any) -> Any:
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value


def _as_tensor(value: Any) -> Any:
    """Make a tensor of an array of numbers. Texts, sequences and maps stay as they are."""
    is_numeric = hasattr(value, "dtype") and value.dtype.kind in "biuf"
    return torch.from_numpy(value) if is_numeric else value


def _no_gpu(cause: str) -> ModelError:
    return ModelError(
        f"ONNX Runtime cannot use this worker's GPU: {cause}. Install an onnxruntime-gpu for CUDA "
        f"{torch.version.cuda} in its place. If the CPU is what you want, set TS_NUMBER_OF_GPU=0."
    )
