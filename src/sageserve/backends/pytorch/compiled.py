"""Loads AOTInductor packages, which are models compiled to a shared library.

The library reads a tensor of the wrong dtype or shape as raw memory. Its own optional checks
refuse a batch of one, so this module reads them from the C++ source in the package, which is the
only record of the inputs, and applies them in Python.
"""

import math
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.utils import _pytree as pytree

from sageserve.backends.pytorch.training_mode import refuse_compiled_training
from sageserve.errors import BadRequest, ModelError
from sageserve.logs.loggers import log
from sageserve.models.formats import FileFormat, identify

_CHECK = re.compile(r"(\w+)_expected_dtype = (?:aoti|cached)_torch_dtype_(\w+)")


@dataclass(frozen=True)
class _AxisSizes:
    """The sizes that one axis of an input may have."""

    min_size: int
    max_size: float
    symbol: str | None  # Axes with the same symbol must be equally long.

    def __str__(self) -> str:
        if self.min_size == self.max_size:
            return str(self.min_size)
        return f"{self.min_size}..{'' if self.max_size == math.inf else self.max_size}"


@dataclass(frozen=True)
class _ExpectedInput:
    """The tensor that the library expects as one of its inputs."""

    dtype: torch.dtype
    axes: list[_AxisSizes]
    layout: torch.memory_format

    def fit(self, tensor: torch.Tensor, symbols: dict[str, int]) -> torch.Tensor:
        """Check a tensor and give it the right layout. `symbols` collects the shared sizes."""
        pairs = list(zip(tensor.shape, self.axes, strict=False))
        in_range = all(axis.min_size <= size <= axis.max_size for size, axis in pairs)
        if tensor.dtype is not self.dtype or tensor.ndim != len(self.axes) or not in_range:
            raise BadRequest(
                f"The compiled model takes {self.dtype} of shape [{', '.join(map(str, self.axes))}]"
                f", but got {tensor.dtype} of shape {list(tensor.shape)}. Send that shape, or "
                "export the model with dynamic shapes."
            )
        for size, axis in pairs:
            if axis.symbol and symbols.setdefault(axis.symbol, size) != size:
                raise BadRequest(
                    f"The model's inputs share an axis, but got the lengths {symbols[axis.symbol]} "
                    f"and {size}. Make them equal."
                )
        return tensor.contiguous(memory_format=self.layout)


class CheckedModel:
    """An `AOTICompiledModel` that refuses inputs unlike those it was compiled for."""

    def __init__(self, model: Any, source: str) -> None:
        self._model = model
        self._spec = call_spec(model)
        self._keywords = list(pytree.tree_unflatten([None] * self._spec.num_leaves, self._spec)[1])
        self._expected = [_read_checks(source, *check) for check in _CHECK.findall(source)]
        self.input_dtypes = [expected.dtype for expected in self._expected]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        in_order = {name: kwargs.pop(name) for name in self._keywords if name in kwargs}
        leaves, spec = pytree.tree_flatten((args, in_order | kwargs))
        positions = [index for index, leaf in enumerate(leaves) if torch.is_tensor(leaf)]
        if len(positions) != len(self._expected):
            raise BadRequest(
                f"The compiled model takes {len(self._expected)} arrays, but got "
                f"{len(positions)}. Send those that it was exported with."
            )
        symbols: dict[str, int] = {}
        for index, expected in zip(positions, self._expected, strict=True):
            leaves[index] = expected.fit(leaves[index], symbols)
        args, kwargs = pytree.tree_unflatten(leaves, spec)
        return self._model(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def is_compiled(model: Any) -> bool:
    # The class is known by name, since its import takes seconds and it moves between releases.
    return isinstance(model, CheckedModel) or type(model).__name__ == "AOTICompiledModel"


def call_spec(model: Any) -> Any:
    """Return the structure of the `(args, kwargs)` that the model was exported with."""
    return pytree.treespec_loads(model.loader.get_call_spec()[0])


def load_compiled(path: Path, device: torch.device) -> CheckedModel:
    """Load a package, unless its inputs cannot be checked or it was compiled in training mode."""
    with zipfile.ZipFile(path) as package:
        source = _read_source(package)
    if not _CHECK.search(source):
        raise ModelError(
            f"{path} is an AOTInductor package that does not record its inputs' shapes, so a "
            "request of the wrong shape could get a wrong answer. Compile it again with torch 2.8 "
            "or later, or define model_fn(model_dir) in code/inference.py to load it with "
            "torch._inductor.aoti_load_package, and check the shapes in input_fn."
        )
    refuse_compiled_training(path, source)

    from torch._inductor import aoti_load_package

    if device.index is not None:
        torch.cuda.set_device(device)  # The library loads onto the current GPU.
    return CheckedModel(aoti_load_package(str(path)), source)


def with_checks(model: Any, folder: Path) -> Any:
    """Add the checks to a package that a model_fn has loaded. Any other model stays as it is."""
    if not is_compiled(model) or isinstance(model, CheckedModel):
        return model
    sources = set(_loaded_sources(folder))
    if len(sources) == 1 and _CHECK.search(source := sources.pop()):
        return CheckedModel(model, source)
    log.warning(
        "The inputs of model_fn's AOTInductor package cannot be checked, so one of the wrong shape "
        "or dtype could get a wrong answer. Check them in input_fn, or load just one package, from "
        "torch 2.8 or later, from the top of the model's folder."
    )
    return model


def _loaded_sources(folder: Path) -> Iterator[str]:
    """Yield the source of each library from the folder's packages that this process has loaded.

    A loaded model does not know its file, but its library is mapped under its name in the package.
    """
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    for path in (*folder.glob("*.pt2"), *folder.glob("*/*.pt2")):
        if not path.is_file() or identify(path) is not FileFormat.COMPILED:
            continue
        with zipfile.ZipFile(path) as package:
            for member in map(PurePosixPath, package.namelist()):
                if member.suffix == ".so" and f"/{member.name}" in mapped:
                    yield _read_source(package, f"{member.parent}/")


def _read_source(package: zipfile.ZipFile, folder: str = "") -> str:
    """Join the C++ files of a package, or those in one of its folders."""
    names = [n for n in package.namelist() if n.startswith(folder) and n.endswith(".cpp")]
    return b"".join(map(package.read, names)).decode(errors="replace")


def _read_checks(source: str, name: str, dtype: str) -> _ExpectedInput:
    """Read the shape and the layout that the C++ source demands of the input `name`."""

    def by_axis(pattern: str) -> dict[int, int]:
        found = re.finditer(rf"if \({pattern}\)", source)
        return {int(match["axis"]): int(match["limit"]) for match in found}

    size, limit = rf"{name}_size\[(?P<axis>\d+)\]", r"(?P<limit>\d+)"
    fixed = by_axis(f"{limit} != {size}")
    # The compiler gives a dynamic size a minimum of 2, though its code also works for 1.
    lowest = {axis: 1 if n <= 2 else n for axis, n in by_axis(f"{size} < {limit}").items()} | fixed
    highest = by_axis(f"{size} > {limit}") | fixed
    shape = re.search(rf"assert_size_stride\({name}, \{{([^}}]*)", source)
    sizes = shape[1].replace(" ", "").split(",") if shape else []
    symbols = {axis: text for axis, text in enumerate(sizes) if text.isidentifier()}
    axes = [
        _AxisSizes(lowest.get(axis, 1), highest.get(axis, math.inf), symbols.get(axis))
        for axis in range(max([*lowest, *highest, *symbols], default=-1) + 1)
    ]
    channels_last = len(axes) == 4 and f"if (1 != {name}_stride[1])" in source
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return _ExpectedInput(getattr(torch, dtype), axes, layout)
