"""Reads what sentence-transformers' CrossEncoder would do with a classifier's folder."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sageserve.backends.huggingface.pipelines import sentence_modules
from sageserve.backends.huggingface.pipelines.sentence_modules import UnsupportedSetting
from sageserve.errors import ModelError
from sageserve.models.huggingface.file_names import MODULES


class CrossEncoding(NamedTuple):
    """How a pair becomes a score."""

    prompt: str = ""  # It goes before the query.
    max_length: int | None = None
    activation: Callable[[torch.Tensor], torch.Tensor] = torch.sigmoid
    unsupported_reason: str | None = None  # Why we cannot give the library's scores, if we cannot.


def attach_settings(pipeline: Any, folder: Path) -> None:
    """Keep a reranker's settings on its pipeline, since a linked folder ends with the load."""
    if getattr(pipeline.model.config, "num_labels", None) == 1:
        pipeline.cross_encoding = _read(folder, pipeline.model.config)


def settings_of(pipeline: Any) -> CrossEncoding:
    """Return the settings from the load, or read them now for a pipeline of a script's own."""
    config = pipeline.model.config
    return getattr(pipeline, "cross_encoding", None) or _read(Path(config.name_or_path), config)


def _read(folder: Path, config: Any) -> CrossEncoding:
    """Follow a folder's settings. One that we cannot follow still leaves a sound classifier."""
    activation = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    activation = activation or getattr(config, "sbert_ce_default_activation_function", None)
    try:
        library = sentence_modules.library_config(folder)
        if library.get("model_type") != "CrossEncoder" or not (folder / MODULES).is_file():
            return CrossEncoding(activation=_activation(activation))
        if len(modules := json.loads((folder / MODULES).read_bytes())) != 1:
            raise UnsupportedSetting(f"{len(modules)} modules")
        text = sentence_modules.read_text_settings(folder, "sequence-classification")
        if text.chat_format or text.lowercases or not text.adds_special_tokens:
            raise UnsupportedSetting("its own way to prepare texts")
        prompt = sentence_modules.read_library_settings(folder, "CrossEncoder").default_prompt
        activation = library.get("activation_fn") or activation
        return CrossEncoding(prompt, text.max_length, _activation(activation))
    except UnsupportedSetting as error:
        reason = (
            f"This reranker has {error.what}, which needs sentence-transformers itself. "
            "Call its CrossEncoder in a script's predict_fn."
        )
        return CrossEncoding(unsupported_reason=reason)
    except ModelError as error:
        return CrossEncoding(unsupported_reason=str(error))


def _activation(name: str | None) -> Callable[[torch.Tensor], torch.Tensor]:
    return sentence_modules.activation_named(name) if name else torch.sigmoid
