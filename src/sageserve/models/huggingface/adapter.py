"""A PEFT adapter on disk, such as a LoRA, and where its base model is."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sageserve.errors import ModelError
from sageserve.models.files import entries, last_name, name_some, present, read_json
from sageserve.models.huggingface.checkpoints import is_checkpoint
from sageserve.models.huggingface.download import Source
from sageserve.models.huggingface.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from sageserve.models.huggingface.pretrained import Pretrained
from sageserve.models.huggingface.weight_files import files_to_load
from sageserve.models.integrity import refuse_damaged

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass(frozen=True)
class Adapter:
    """An adapter's folder and its adapter_config.json."""

    folder: Path
    config: dict[str, Any]
    own_base: Path | None  # The base model, if it has come with the adapter.
    base_revision: str | None

    @property
    def base_name(self) -> str:
        """The Hub id or the path from which the base was loaded for the training."""
        return str(self.config.get("base_model_name_or_path") or "")

    def base_source(self, model_id: Source | None) -> Source:
        """Return the base of an adapter that has come without one.

        That is HF_MODEL_ID, unless the adapter itself has come from there.
        """
        if model_id and not model_id.holds(self.folder):
            return model_id
        name = self.base_name
        base = Source(name, self.base_revision, "the adapter's base", "the base's revision")
        if _HUB_ID.fullmatch(name) or base.local_folder:
            return base
        fault = f"the base model {name!r}, which is not here" if name else "no base model"
        advice = "Set HF_MODEL_ID to the base's Hub id or full path, or save it beside the adapter"
        if model_id:
            advice = "Give the base's Hub id or full path as base_model_name_or_path in that file"
        raise ModelError(f"{self.folder / ADAPTER_CONFIG} names {fault}. {advice}.")


def find_adapter(found: Pretrained) -> Adapter | None:
    """Return the adapter that a model is, or has at its top or in a subfolder."""
    folder = found.model if _is_adapter(found.model) else _adapter_below(found.model)
    if folder is None:
        return None
    refuse_damaged(folder / ADAPTER_CONFIG)
    config = read_json(folder / ADAPTER_CONFIG)
    if "peft_type" not in config:
        raise ModelError(
            f"{folder / ADAPTER_CONFIG} has no peft_type, so peft has not written it. Load another "
            "library's adapter with a model_fn in code/inference.py."
        )
    name = last_name(config.get("base_model_name_or_path"))
    places = [place for place in (found.model, found.base, folder / name) if place]
    own_base = next(filter(_is_whole_model, places), None)
    return Adapter(folder, config, own_base, config.get("revision") or found.base_revision)


def _is_adapter(folder: Path) -> bool:
    if present(folder, ADAPTER_CONFIG):
        return True
    if weights := files_to_load(folder, ADAPTER_WEIGHTS):
        raise ModelError(
            f"{weights[0]} has no {ADAPTER_CONFIG} beside it, so it cannot be applied. Copy that "
            "file from where the adapter was saved, or remove the adapter."
        )
    return False


def _is_whole_model(folder: Path) -> bool:
    return os.path.isfile(folder / CONFIG) and bool(files_to_load(folder))


def _adapter_below(folder: Path) -> Path | None:
    """Find the adapter in a subfolder of a whole model.

    A checkpoint does not count, since the model above it is the training's result. Nor does any
    adapter of a model that brings its own code, which may load them as it needs them.
    """
    if "auto_map" in read_json(folder / CONFIG):
        return None
    adapters = [
        path
        for path in entries(folder)
        if os.path.isfile(path / ADAPTER_CONFIG)
        and not (path.name.startswith(".") or is_checkpoint(path))
    ]
    if len(adapters) > 1:
        raise ModelError(
            f"{folder} has several adapters, and nothing there says which to apply: "
            f"{name_some(adapters, folder)}. Keep only one, or copy its files to the top."
        )
    return adapters[0] if adapters else None
