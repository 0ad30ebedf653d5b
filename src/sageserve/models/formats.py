"""Telling a model file's format by its content, since every kind is saved under every suffix."""

import enum
import os
import re
import zipfile
from pathlib import Path

from sageserve.models.files import entries

SUFFIXES = (".pt", ".pth", ".pt2")  # The default loader looks only at files with these.
_FOREIGN = {
    "TensorFlow": r".*\.(h5|keras|tflite|ckpt\.index)|saved_model\.pb",
    "Flax": r".*\.msgpack",
    "GGUF": r".*\.gguf",
    "OpenVINO": r"openvino_.*\.xml",
}


class FileFormat(enum.Enum):
    """The formats that torch saves a model in, each with its description for messages."""

    SCRIPT = "TorchScript"
    EXPORTED = "a torch.export program"
    COMPILED = "an AOTInductor package"
    PICKLE = "a file from torch.save"


def identify(path: Path) -> FileFormat | None:
    """Tell a file's format from its first byte or, for a zip, its table of contents."""
    with path.open("rb") as file:
        if file.read(1) == b"\x80":  # What torch.save wrote before it wrote zip files.
            return FileFormat.PICKLE
    try:
        with zipfile.ZipFile(path) as archive:
            names = ["/" + name for name in archive.namelist()]
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return None
    if any("/data/aotinductor/" in name for name in names):
        return FileFormat.COMPILED
    if any(name.endswith(("/archive_format", "_exported_program.json")) for name in names):
        return FileFormat.EXPORTED
    if any(name.endswith("/constants.pkl") for name in names):
        return FileFormat.SCRIPT
    return FileFormat.PICKLE if any(name.endswith("/data.pkl") for name in names) else None


def loads_by_itself(folder: Path) -> bool:
    """Return whether a folder has a model file that needs no code."""
    files = [f for f in folder.glob("*") if f.suffix.lower() in SUFFIXES and f.is_file()]
    readable = [file for file in files if os.access(file, os.R_OK)]
    return any(identify(file) not in (None, FileFormat.PICKLE) for file in readable)


def onnx_files(folder: Path) -> list[Path]:
    """List the ONNX files at the top of a folder, or only model.onnx if that is among them."""
    files = [path for path in entries(folder) if path.suffix.lower() == ".onnx"]
    return [path for path in files if path.name == "model.onnx"] or files


def describe_foreign_weights(folder: Path) -> str | None:
    """Explain a folder with no weights for torch, if it or a folder in it has another format's."""
    inside = [path for path in entries(folder) if os.access(path, os.R_OK | os.X_OK)]
    for path in (*entries(folder), *(path for each in inside for path in entries(each))):
        for name, pattern in _FOREIGN.items():
            if re.fullmatch(pattern, path.name):
                return (
                    f"{folder} has weights only for {name} ({path.relative_to(folder)}), which the "
                    "default loaders cannot read. Use the model's PyTorch or safetensors files, or "
                    "load these with a model_fn in code/inference.py."
                )
    return None
