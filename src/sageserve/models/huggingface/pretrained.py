"""Finding a Hugging Face model where a trainer, MLflow, timm or the Hub's cache has left it."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sageserve.errors import ModelError
from sageserve.models import optimized
from sageserve.models.files import (
    entries,
    file_error,
    final_component,
    name_some,
    present,
    read_json,
)
from sageserve.models.formats import SUFFIXES, describe_foreign_weights
from sageserve.models.huggingface.checkpoints import choose_version, is_checkpoint
from sageserve.models.huggingface.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG,
    MODULES,
    PROCESSOR_FILES,
    TOKENIZER_FILES,
)
from sageserve.models.huggingface.weight_files import is_torch_weights
from sageserve.models.mlflow_model import MLMODEL, MlflowModel

_MAX_DEPTH = 6  # MLflow's own store keeps a model five folders down.
_HEADER_BYTES = 2**20  # A safetensors file names its tensors at its start.
_NOT_SEARCHED = ("code", "_sageserve", optimized.FOLDER, "lost+found")
_WEIGHTS = re.compile(r".*\.safetensors(\.index\.json)?|(pytorch|adapter)_model.*\.bin.*")
_PROCESSOR_FOLDERS = ("processor", "image_processor", "feature_extractor")
_OWN_LOADER = "define model_fn(model_dir) in code/inference.py"


@dataclass(frozen=True)
class Pretrained:
    """Where the parts of a Hugging Face model are, and what its folder says about it."""

    model: Path  # This folder has config.json, adapter_config.json or both.
    tokenizer: Path | None = None
    processor: Path | None = None  # An image processor, a feature extractor or a processor.
    task: str | None = None
    base: Path | None = None  # An adapter's base, if another folder of the same model holds it.
    base_revision: str | None = None  # The revision of that base on the Hub, if MLflow names one.
    note: str | None = None  # A line for the log, which says what was taken and what was not.


def holds_pretrained(folder: Path) -> bool:
    """Return whether a folder is meant as a Hugging Face model, even a damaged or unclear one."""
    try:
        if _is_model(folder):
            return True
        if any(path.suffix.lower() in SUFFIXES for path in _torch_files(folder)):
            return False  # The model is that file, and a model below is at most a part of it.
        return any(map(_is_huggingface, _search(folder)))
    except OSError:
        return False


def find_pretrained(folder: Path) -> Pretrained:
    """Find the one Hugging Face model in or below a folder, or raise a `ModelError` with advice."""
    try:
        if _is_model(folder) and _has_weights(folder):
            return _describe(folder, folder)
        return _choose(folder)
    except OSError as error:
        raise file_error(f"read {folder}", error) from error


def is_timm(config: dict[str, Any]) -> bool:
    """Return whether timm has written a config.json."""
    return "pretrained_cfg" in config


def _choose(root: Path) -> Pretrained:
    """Choose among the models below a folder that has no whole model at its top."""
    if _is_model(root):
        # A script may have saved only the config and the tokenizer beside its checkpoints.
        found = [path for path in _subfolders(root) if is_checkpoint(path) and _is_model(path)]
        if not found:
            return _describe(root, root)
    else:
        found = list(_search(root))
    models = [path for path in found if _is_huggingface(path)]
    if not models:
        raise ModelError(
            describe_foreign_weights(root)
            or f"{root} has no config.json, so it is not a Hugging Face model. Save one there "
            f"with save_pretrained, or {_OWN_LOADER}."
        )
    if others := [path for path in found if path not in models]:
        raise ModelError(
            f"{root} has a Hugging Face model in {name_some(models, root)}, but also other "
            f"weights in {name_some(others, root)}, so it may be only a part of the model. "
            f"Remove what is not needed, or {_OWN_LOADER}."
        )
    # A folder without weights, such as an interrupted save, and an adapter's base are no rivals.
    models = [path for path in models if _has_weights(path) or present(path, MLMODEL)] or models
    bases = {path: _base_among(models, path) for path in models}
    models = [path for path in models if path not in bases.values()] or models
    choice = (models[0], "the only model") if len(models) == 1 else choose_version(models)
    if choice is None:
        raise ModelError(
            f"{root} holds several models, and nothing there says which to serve: "
            f"{name_some(models, root)}. Keep only one, or copy its files to the top of {root}."
        )
    folder, reason = choice
    model = _describe(folder, root, bases[folder])
    if folder == root:
        return model
    note = f"Serving {folder}, which is {reason} in {root}."
    return replace(model, note=f"{note} {model.note}" if model.note else note)


def _search(root: Path) -> Iterator[Path]:
    """Yield the folders that hold a model or torch's weights, without looking inside a model."""
    level, seen = [root], set()
    for _ in range(_MAX_DEPTH + 1):
        below = []
        for folder in level:
            if folder.resolve() in seen:
                continue
            seen.add(folder.resolve())
            is_whole = present(folder, MLMODEL, MODULES) or (
                _is_model(folder) and _has_weights(folder)
            )
            if is_whole or _is_model(folder) or _torch_files(folder):
                yield folder
            if not is_whole:
                below += _subfolders(folder)
        level = below


def _describe(folder: Path, root: Path, base: Path | None = None) -> Pretrained:
    """Describe the chosen model, whose tokenizer may lie in any folder up to `root`."""
    if not _is_model(folder):
        if mlflow := MlflowModel.read(folder):
            return _describe_mlflow(mlflow)
        raise _lacks_config(folder)
    above = [path for path in (folder, *folder.parents) if path.is_relative_to(root)]
    found = _with_parts(folder, above, base)
    notes = []
    below = [path for path in _subfolders(folder) if _is_model(path) and _has_weights(path)]
    # The loader applies an adapter that lies below a model, unless that is only a checkpoint.
    if left_out := [path for path in below if is_checkpoint(path) or present(path, CONFIG)]:
        notes.append(
            f"The model at the top of {folder} is used, and not {name_some(left_out, folder)}."
        )
    parts = {"base model": base, "tokenizer": found.tokenizer, "processor": found.processor}
    for name, place in parts.items():
        if place not in (None, folder):
            notes.append(f"The {name} comes from {place}.")
    return replace(found, task=_timm_task(folder), note=" ".join(notes) or None)


def _describe_mlflow(mlflow: MlflowModel) -> Pretrained:
    if "sentence_transformers" in mlflow.flavors:
        model = mlflow.subfolder("model.sentence_transformer")
        found = _describe(model, model)
    else:
        found = _describe_transformers_flavor(mlflow)
    note = f"The weights of the MLflow model are in {found.model}."
    if unused := mlflow.unused_settings():
        note += f" MLflow's own settings are not applied: {', '.join(unused)}."
    return replace(found, note=note)


def _describe_transformers_flavor(mlflow: MlflowModel) -> Pretrained:
    def setting(key: str) -> str | None:
        return mlflow.text("transformers", key)

    older = "pipeline" if present(mlflow.folder, "pipeline") else None  # As before MLflow 2.4.1.
    weights = setting("model_binary") or older
    adapter = setting("peft_adaptor")
    if not (name := adapter or weights):
        raise ModelError(
            f"{mlflow.folder} is an MLflow model without weights: it only refers to "
            f"{setting('source_model_name') or 'a model'} on the Hub. Save it with "
            "save_pretrained=True, or add the weights with "
            "mlflow.transformers.persist_pretrained_model."
        )
    model = mlflow.subfolder(name)
    base = mlflow.subfolder(weights) if adapter and weights else None
    if base and _has_adapter_layers(base):
        base = None
    found = _with_parts(model, [mlflow.folder / "components", model], base)
    return replace(found, task=setting("task"), base_revision=setting("source_model_revision"))


def _has_adapter_layers(folder: Path) -> bool:
    """Return whether a base was saved with an adapter's layers in it, which renames its weights.

    MLflow saves a base from a local path in this way, and transformers cannot load the result.
    """
    for path in filter(os.path.isfile, folder.glob("*.safetensors")):
        with open(path, "rb") as file:
            if b'.base_layer.weight"' in file.read(_HEADER_BYTES):
                return True
    return False


def _with_parts(model: Path, places: list[Path], base: Path | None) -> Pretrained:
    """Find a model's tokenizer and processor, in the first of `places` that has each."""
    places = [*places, base] if base else places

    def first(files: Iterable[str], subfolders: Iterable[str]) -> Path | None:
        folders = [place / name for place in places for name in ("", *subfolders)]
        return next((folder for folder in folders if present(folder, *files)), None)

    tokenizer = first(TOKENIZER_FILES, ("tokenizer", "processor"))
    return Pretrained(model, tokenizer, first(PROCESSOR_FILES, _PROCESSOR_FOLDERS), base=base)


def _timm_task(folder: Path) -> str | None:
    """Return the task of a model that timm has saved, since its config names no class."""
    config = read_json(folder / CONFIG)
    if not is_timm(config) or config.get("architectures"):
        return None
    return "image-feature-extraction" if config.get("num_classes") == 0 else "image-classification"


def _base_among(models: list[Path], adapter: Path) -> Path | None:
    """Find an adapter's base by its name, since a model of another name may be the merged one."""
    if present(adapter, CONFIG):
        return None
    name = final_component(read_json(adapter / ADAPTER_CONFIG).get("base_model_name_or_path"))
    named = [path for path in models if path.name == name and not present(path, ADAPTER_CONFIG)]
    return named[0] if len(named) == 1 else None


def _lacks_config(folder: Path) -> ModelError:
    if present(folder, MODULES):
        return ModelError(
            f"{folder} is a sentence-transformers model with no config.json at its top. Save it "
            "again with a newer sentence-transformers. Or add that library to "
            "code/requirements.txt, and return SentenceTransformer(model_dir).encode from "
            "model_fn, with SAGESERVE_TOOLKIT=huggingface."
        )
    name = ADAPTER_CONFIG if present(folder, *ADAPTER_WEIGHTS) else CONFIG
    return ModelError(
        f"{folder} has weights, but no {name} to say which model they are for. Copy that file "
        f"from where the model was saved. If the model's class is your own, {_OWN_LOADER}."
    )


def _is_huggingface(folder: Path) -> bool:
    """Return whether a folder holds a Hugging Face model, even one that has lost its config."""
    if _is_model(folder):
        return True
    try:
        mlflow = MlflowModel.read(folder)
    except ModelError:
        return True  # Describing the folder raises this error again.
    if mlflow:
        return not mlflow.flavors.keys().isdisjoint({"transformers", "sentence_transformers"})
    if present(folder, MODULES, *ADAPTER_WEIGHTS):
        return True
    has_companions = present(folder, *TOKENIZER_FILES, *PROCESSOR_FILES, "training_args.bin")
    return bool(has_companions) and _has_weights(folder) and not present(folder, CONFIG)


def _is_model(folder: Path) -> bool:
    """Return whether a folder has the config of a model or an adapter, even a damaged one."""
    if present(folder, ADAPTER_CONFIG) or _has_transformers_config(folder):
        return True
    config = read_json(folder / CONFIG)
    is_unreadable = not config and bool(present(folder, CONFIG))
    return is_timm(config) or (is_unreadable and _has_weights(folder))


def _has_transformers_config(folder: Path) -> bool:
    """Return whether `save_pretrained` wrote a folder. Other models have a config.json too."""
    try:
        config = json.loads((folder / CONFIG).read_bytes())
    except OSError:
        return False
    except (ValueError, RecursionError):  # Leave a broken config for transformers to explain.
        return not any(file.suffix.lower() in SUFFIXES for file in folder.iterdir())
    return isinstance(config, dict) and ("model_type" in config or "architectures" in config)


def _has_weights(folder: Path) -> bool:
    return any(_WEIGHTS.fullmatch(path.name) for path in entries(folder))


def _torch_files(folder: Path) -> list[Path]:
    return list(filter(is_torch_weights, entries(folder)))


def _subfolders(folder: Path) -> list[Path]:
    """List the readable folders in a folder that could hold a model."""
    visible = [path for path in entries(folder) if not path.name.startswith(".")]
    folders = [path for path in visible if path.name not in _NOT_SEARCHED and os.path.isdir(path)]
    # An unreadable checkpoint stays, so that the search fails and does not choose another.
    return [path for path in folders if os.access(path, os.R_OK | os.X_OK) or is_checkpoint(path)]
