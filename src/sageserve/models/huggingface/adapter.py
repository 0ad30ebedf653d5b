"""A PEFT adapter on disk, such as a LoRA, and where its base model is."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sageserve.config.model_yaml import BASE_KEY, BASE_REVISION_KEY
from sageserve.config.settings import Settings
from sageserve.errors import ModelError
from sageserve.models.files import entries, final_component, name_some, present, read_json
from sageserve.models.huggingface.checkpoints import is_checkpoint
from sageserve.models.huggingface.download import Source
from sageserve.models.huggingface.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from sageserve.models.huggingface.pretrained import Pretrained
from sageserve.models.huggingface.weight_files import files_to_load
from sageserve.models.integrity import refuse_damaged

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_KEY_ADVICE = f"{BASE_KEY} in model-config.yaml"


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

    def given_base(self, settings: Settings) -> Source | None:
        """Return the base that HF_MODEL_ID or the yaml names. `settings` are the model's own.

        The yaml wins on a multi-model endpoint. HF_MODEL_ID names no base if the adapter itself has
        come from there.
        """
        model_id = Source.from_settings(settings)
        if model_id and model_id.holds(self.folder):
            model_id = None
        if model_id and not (settings.multi_model and settings.base_model is not None):
            return model_id
        if (name := _text(settings.base_model, BASE_KEY)) is None:
            return None
        base = self._source(name, BASE_KEY, settings)
        if not (is_hub_id(name) or base.local_folder):
            fault = "there is no such folder" if name.startswith("/") else "that is neither"
            raise ModelError(
                f"{BASE_KEY} must be a Hub id or a folder's full path. It is {name!r:.200}, and "
                f"{fault}."
            )
        return base

    def base_source(self, settings: Settings) -> Source:
        """Return the base of an adapter that has come without one."""
        if given := self.given_base(settings):
            return given
        name = self.base_name
        base = self._source(name, f"the adapter's base, which {_KEY_ADVICE} can replace", settings)
        if is_hub_id(name) or base.local_folder:
            return base
        fault = f"the base model {name!r}, which is not here" if name else "no base model"
        advice = f"Give the base's Hub id or full path as {_KEY_ADVICE}"
        if not (settings.hf_model_id or settings.multi_model):
            advice += " or as HF_MODEL_ID, or save it beside the adapter"
        raise ModelError(f"{self.folder / ADAPTER_CONFIG} names {fault}. {advice}.")

    def _source(self, name: str, named_by: str, settings: Settings) -> Source:
        """Add the revision to a base's name. The one from the training is only that base's own."""
        if revision := _text(settings.base_model_revision, BASE_REVISION_KEY):
            return Source(name, revision, named_by, BASE_REVISION_KEY)
        revision = self.base_revision if name == self.base_name else None
        return Source(name, revision, named_by, f"the revision, which {BASE_REVISION_KEY} can set")


def is_hub_id(name: str) -> bool:
    return _HUB_ID.fullmatch(name) is not None


def _text(value: object, key: str) -> str | None:
    """Check that a key's value is text. YAML would read the revision 1.10 as the number 1.1."""
    if value is not None and not (isinstance(value, str) and value.strip()):
        raise ModelError(f"{key} is {value!r:.200}, but it must be text. Put a number in quotes.")
    return value.strip() if value else None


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
    name = final_component(config.get("base_model_name_or_path"))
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
