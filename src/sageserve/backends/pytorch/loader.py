"""The default model_fn: find the one model file, tell what it is, and load it."""

import functools
import re
import zipfile
from pathlib import Path
from typing import Any

import torch

from sageserve.backends.failures import is_out_of_memory, keep_export_errors, real_cause
from sageserve.backends.pytorch.compiled import load_compiled
from sageserve.backends.pytorch.training_mode import refuse_recorded_training
from sageserve.backends.runtimes.onnx_model import OnnxModel
from sageserve.errors import ModelError
from sageserve.logs.loggers import log
from sageserve.models.files import name_some
from sageserve.models.formats import (
    SUFFIXES,
    FileFormat,
    describe_foreign_weights,
    identify,
    loads_by_itself,
    onnx_files,
)
from sageserve.models.huggingface.pretrained import holds_pretrained
from sageserve.models.integrity import describe_corruption, describe_damage, refuse_damaged
from sageserve.models.mlflow_model import MlflowModel

_WEIGHTS_SUFFIXES = (".bin", ".ckpt", ".pkl")
_FIRST_WITH_PT2 = "2.6"  # Before it, the format and its loaders were prototypes.
_OWN_LOADER = "define model_fn(model_dir) in code/inference.py"


def load_model(model_dir: str, device: torch.device) -> Any:
    """Load the folder's model onto `device`, in evaluation mode."""
    keep_export_errors()
    try:
        path = _find_file(Path(model_dir))
        kind = None if path.suffix.lower() == ".onnx" else _identify(path)
    except OSError as error:
        raise ModelError(
            f"{error.filename} cannot be read: {error.strerror}. "
            "Check that it exists and that the server's user may read it."
        ) from None
    if kind is None:
        log.info("Serving %s with ONNX Runtime.", path)
        return OnnxModel(path, device)
    if kind is FileFormat.PICKLE:
        refuse_damaged(path)
        raise ModelError(_needs_model_fn(path))
    if kind is not FileFormat.SCRIPT and torch.__version__ < _FIRST_WITH_PT2:
        raise ModelError(
            f"{path} is {kind.value}, which needs torch {_FIRST_WITH_PT2} or later, and this is "
            f"{torch.__version__}. Use a newer image, or save the model with torch.jit.save."
        )
    try:
        if kind is FileFormat.SCRIPT:
            model = torch.jit.load(path, map_location=device).eval()  # type: ignore[no-untyped-call]
        elif kind is FileFormat.EXPORTED:
            model = _load_exported(path, device)
        else:
            return load_compiled(path, device)
    except Exception as error:
        if isinstance(error, ModelError) or is_out_of_memory(error):
            raise
        if damage := describe_corruption(path):
            raise ModelError(damage) from error
        cause = " ".join(str(real_cause(error)).split())
        advice = (
            "Save it again with that version, or, if it needs another package's operators, "
            f"{_OWN_LOADER} and import the package there"
        )
        if device.type == "cpu" and re.search(r"(?i)\b(lib)?cuda\b|nvidia", cause):
            advice = (
                "It was made for a GPU, and this worker has none. Use a GPU instance, or make it "
                "again from a model on the CPU"
            )
        raise ModelError(
            f"{path} is {kind.value}, but torch {torch.__version__} cannot load it. {advice}. "
            f"The cause: {cause:.500}"
        ) from error
    refuse_recorded_training(path, model)
    return model


def _find_file(folder: Path) -> Path:
    """Choose the model file at the top of a folder, or explain why there is none to choose."""
    entries = sorted(path for path in folder.iterdir() if not path.name.startswith("._"))
    files = [path for path in entries if path.is_file()]
    candidates = [path for path in files if path.suffix.lower() in SUFFIXES]
    # TorchScript comes first, so that exporting a model beside it changes nothing.
    for group in (
        [path for path in candidates if path.name == "model.pt"],
        [path for path in candidates if path.suffix in (".pt", ".pth")],
        [path for path in candidates if path.name == "model.pt2"],
    ):
        if len(group) == 1 and _identify(group[0]) is not FileFormat.PICKLE:
            if others := [path for path in candidates if path not in group]:
                log.info("Serving %s, and not %s.", group[0], name_some(others, folder))
            return group[0]
    # ONNX comes last, for the same reason.
    is_loadable = loads_by_itself(folder) or (not candidates and _has_mlflow_file(folder))
    if not is_loadable and (found := onnx_files(folder)):
        if len(found) == 1:
            return found[0]
        raise ModelError(
            f"{folder} holds several ONNX files: {name_some(found, folder)}. Keep one, name the "
            f"right one model.onnx, or {_OWN_LOADER}."
        )
    if len(candidates) == 1:
        return candidates[0]
    if (folder / "model.pt") in candidates:
        return folder / "model.pt"
    if candidates:
        raise ModelError(
            f"{folder} holds several model files: {', '.join(path.name for path in candidates)}. "
            f"Keep one, name the right one model.pt or model.pt2, or {_OWN_LOADER}."
        )
    if (mlflow := MlflowModel.read(folder)) and not holds_pretrained(folder):
        return _find_mlflow_file(mlflow)
    raise ModelError(_describe_no_file(folder, entries))


def _has_mlflow_file(folder: Path) -> bool:
    mlflow = MlflowModel.read(folder)
    return bool(mlflow and loads_by_itself(mlflow.torch_folder() or folder))


def _find_mlflow_file(mlflow: MlflowModel) -> Path:
    """Return the file of an MLflow model, or raise if only MLflow could load it."""
    folder = mlflow.torch_folder()
    if folder is None:
        raise mlflow.needs_mlflow()
    path = _find_file(folder)
    if _identify(path) is FileFormat.PICKLE:
        raise mlflow.needs_mlflow()
    log.info("Serving %s, which is the file of the MLflow model in %s.", path, mlflow.folder)
    return path


def _describe_no_file(folder: Path, entries: list[Path]) -> str:
    """Explain a folder that has no model file, by what it has in place of one."""
    for path in entries:
        if path.suffix.lower() in SUFFIXES and not path.is_dir():
            refuse_damaged(path)  # A model file that was no candidate is a broken link.
        elif path.suffix == ".dvc" and path.stem.lower().endswith(SUFFIXES):
            refuse_damaged(path.with_suffix(""))
    if holds_pretrained(folder):
        return (
            f"{folder} holds a Hugging Face model, which PyTorch's default loader cannot read. "
            f"Serve it without SAGESERVE_TOOLKIT=pytorch or default_model_fn, or {_OWN_LOADER}."
        )
    files = [path for path in entries if not path.is_dir()]
    if found := [path for path in files if path.suffix == ".safetensors"]:
        return " ".join(filter(None, (describe_damage(found[0]), _needs_model_fn(found[0]))))
    if foreign := describe_foreign_weights(folder):
        return foreign
    weights = [path for path in files if path.suffix in _WEIGHTS_SUFFIXES]
    visible = [path for path in entries if not path.name.startswith(".")]
    names = [f"{path.name}/" if path.is_dir() else path.name for path in visible]
    hint = ""
    if weights:
        damage = describe_damage(weights[0])
        hint = f" Only your own code can rebuild a model from {weights[0].name}."
        hint += f" Also, {damage}" if damage else ""
    return (
        f"{folder} has no .pt, .pth, .pt2 or .onnx file. It holds: "
        f"{', '.join(names[:20]) or 'nothing'}."
        f"{hint} Add a TorchScript, torch.export or ONNX file at its top, or {_OWN_LOADER}."
    )


def _identify(path: Path) -> FileFormat:
    """Return a file's format, or raise with what is wrong with the file."""
    if kind := identify(path):
        return kind
    refuse_damaged(path)
    raise ModelError(
        f"{path} is a zip file, but not a PyTorch model. Save the model with torch.jit.save or "
        f"torch.export.save, or {_OWN_LOADER}."
    )


def _needs_model_fn(path: Path) -> str:
    """Write the message for a file that only a script can load, with a model_fn to copy."""
    location = f"os.path.join(model_dir, {path.name!r})"
    if _holds_module(path):
        what = "a pickled module, which needs its class's code"
        steps = [
            "from my_model import MyModel  # the class must import as it did when saved",
            f'return torch.load({location}, map_location="cpu", weights_only=False).eval()',
        ]
    elif path.suffix == ".safetensors":
        what = f"weights alone: only your own code can rebuild a model from {path.name}"
        steps = [
            "from safetensors.torch import load_model  # add safetensors to the requirements",
            "model = MyModel()  # the class that you trained",
            f"load_model(model, {location})",
            "return model.eval()",
        ]
    else:
        what = "a state dict or a checkpoint: weights without the model's code"
        steps = [
            "model = MyModel()  # the class that you trained",
            f'model.load_state_dict(torch.load({location}, map_location="cpu"))',
            "return model.eval()",
        ]
    body = "".join(f"        {step}\n" for step in steps)
    return (
        f"{path} is {what}. Add this to code/inference.py:\n\n"
        f"    import os\n    import torch\n\n    def model_fn(model_dir):\n{body}\n"
        f"Or replace {path.name} with a file from torch.jit.save or torch.export.save."
    )


def _holds_module(path: Path) -> bool:
    """Whether a module's attributes show at the start of the pickle, which is never run."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                name = next(name for name in archive.namelist() if name.endswith("data.pkl"))
                with archive.open(name) as member:
                    start = member.read(2**16)
        else:
            with path.open("rb") as file:
                start = file.read(2**16)
    except (zipfile.BadZipFile, StopIteration):
        return False
    return b"_parameters" in start and b"_buffers" in start


def _load_exported(path: Path, device: torch.device) -> Any:
    """Load a torch.export program straight onto `device`."""
    from torch.export.passes import move_to_device_pass

    # The file is opened here because, given a path, torch insists on the suffix .pt2.
    with path.open("rb") as file, _RedirectGpus(device):
        program = torch.export.load(file)
    # Unlike `to`, this pass also moves the devices that are written into the graph.
    return move_to_device_pass(program, device).module()


class _RedirectGpus(torch.overrides.TorchFunctionMode):
    """Makes `torch.device` give one device in place of any GPU, on this thread only.

    `torch.export.load` has no `map_location`. It would put the weights on the GPU that they were
    saved on, so that every worker would fill GPU 0 first, and a worker without a GPU would fail.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = torch.empty(0, device=device).device  # Plain `cuda` gets its index.
        _register_storage_hook()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return self._device if func is torch.device and result.type == "cuda" else result


@functools.cache
def _register_storage_hook() -> None:
    """Extend `_RedirectGpus` to pickled tensors. Outside that mode, the hook does nothing."""

    def restore(storage: Any, saved: str) -> Any:
        if saved.startswith("cuda") and (target := str(torch.device(saved))) != saved:
            return torch.serialization.default_restore_location(storage, target)  # type: ignore[no-untyped-call]
        return None

    # torch asks the hooks in the order of their numbers, and its own hook for CUDA has 20.
    torch.serialization.register_package(19, lambda storage: None, restore)
