"""AOTInductor packages: models compiled to a shared library."""

import os
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

_INPUT_DTYPE = re.compile(rb"_expected_dtype = (?:aoti|cached)_torch_dtype_(\w+)")


def is_compiled(model: Any) -> bool:
    # By name, because importing the class takes seconds and it moves between torch releases.
    return type(model).__name__ == "AOTICompiledModel"


def load_compiled(path: Path, device: torch.device) -> Any:
    from torch._inductor import aoti_load_package

    # Unchecked, the library reads a tensor of the wrong dtype or shape as raw memory.
    os.environ.setdefault("AOTI_RUNTIME_CHECK_INPUTS", "1")
    if device.index is not None:
        torch.cuda.set_device(device)  # The library loads onto the current card.
    model: Any = aoti_load_package(str(path))
    model.input_dtypes = _input_dtypes(path)
    return model


def _input_dtypes(path: Path) -> list[torch.dtype | None]:
    """A package records its inputs' dtypes only in the C++ source of those checks."""
    with zipfile.ZipFile(path) as package:
        sources = [package.read(name) for name in package.namelist() if name.endswith(".cpp")]
    names = _INPUT_DTYPE.findall(b"".join(sources))
    return [getattr(torch, name.decode(), None) for name in names]
