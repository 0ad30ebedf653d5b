"""Which of a Hugging Face folder's files of weights a load reads, and which it leaves out."""

import os
import re
from pathlib import Path

from sageserve.models.files import read_json
from sageserve.models.huggingface.checkpoints import is_checkpoint

# The libraries read the first of each list that exists.
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_TRAINING_STATE = r"(training_args|optimizer|scheduler|scaler|rng_state|random_states).*"
_EXPORTS = r"openvino.*|consolidated.*|onnx|coreml|original"  # The same model, for other programs.
_OTHER_FOLDERS = r"\..*|code|global_step\d+"
_NOT_THE_MODEL = re.compile(f"{_TRAINING_STATE}|{_EXPORTS}|{_OTHER_FOLDERS}")
_PICKLED_COPY = re.compile(r"(pytorch|adapter)_model(-\d+-of-\d+)?\.bin")


def files_to_load(folder: Path, names: tuple[str, ...] = MODEL_WEIGHTS) -> list[Path]:
    """List the files that a library reads for the first of these names that a folder has."""
    for name in names:
        if not os.path.lexists(folder / name):
            continue
        if not name.endswith(".json"):
            return [folder / name]
        shards = read_json(folder / name).get("weight_map")
        if isinstance(shards, dict):
            return [folder / shard for shard in sorted(set(map(str, shards.values())))]
    return []


def all_weights(folder: Path) -> list[Path]:
    """List the files of weights in and below a folder, without checkpoints and exports."""
    files = []
    for parent, subfolders, names in os.walk(folder):
        subfolders[:] = [
            name
            for name in subfolders
            if not (_NOT_THE_MODEL.fullmatch(name) or is_checkpoint(Path(parent, name)))
        ]
        weights = [name for name in names if name.lower().endswith(_SUFFIXES)]
        files += [Path(parent, name) for name in weights if not _NOT_THE_MODEL.fullmatch(name)]
    return sorted(files)


def unread_weights(folder: Path, read: list[Path]) -> list[Path]:
    """List a model's weights other than those in `read` and in sentence-transformers' modules."""
    modules = [each for each in read_json(folder / "modules.json", list) if isinstance(each, dict)]
    layers = [folder / str(module["path"]) for module in modules if module.get("path")]
    loaded_folders = {file.parent for file in read}
    return [
        file
        for file in all_weights(folder)
        if file not in read
        and file.parent not in layers
        and not (_PICKLED_COPY.fullmatch(file.name) and file.parent in loaded_folders)
    ]
