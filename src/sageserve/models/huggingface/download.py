"""Downloading a model from the Hugging Face Hub, in the calling process."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sageserve.config.settings import Settings
from sageserve.errors import NEEDS_TRANSFORMERS, ModelError
from sageserve.models.huggingface.file_names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG
from sageserve.models.huggingface.weight_files import all_weights, files_to_load, only_onnx_weights

_PICKLED_WEIGHTS = "pytorch_model*.bin*"
_TORCH_FILES = ["*.pt", "*.pth"]  # Only a script or a model's own code can read these.
# These formats are left out, since repositories often hold the same weights in several formats.
_OTHER_FORMATS = [
    "*.ckpt",
    "*.gguf",
    "*.h5",
    "*.mlmodel",
    "*.msgpack",
    "*.onnx*",
    "*.ot",
    "*.tflite",
    "*openvino*",
    "consolidated*",
    "coreml/*",
    "onnx/*",
    "original/*",
]
_ONNX_WEIGHTS = [
    "model.onnx*",
    "onnx/model.onnx*",
]  # Fetched if there are no other weights.
_TRAINING_STATE = ["checkpoint-*", "last-checkpoint/*", "optimizer.*", "rng_state*", "scheduler.pt"]
_YES, _NO = ("y", "yes", "t", "true", "on", "1"), ("n", "no", "f", "false", "off", "0")


class Source(NamedTuple):
    """Where a model is to come from."""

    name: str  # A Hub id or a full path.
    revision: str | None
    named_by: str  # The setting that gave the name, which messages ask the user to change.
    revision_named_by: str  # The same for the revision.

    @classmethod
    def from_settings(cls, settings: Settings) -> "Source | None":
        """Return what HF_MODEL_ID names, if it is set."""
        name = settings.hf_model_id
        return cls(name, settings.hf_revision, "HF_MODEL_ID", "HF_MODEL_REVISION") if name else None

    @property
    def local_folder(self) -> Path | None:
        """The model's folder, if it needs no download."""
        return Path(self.name) if self.name.startswith("/") and os.path.isdir(self.name) else None

    @property
    def name_in_cache(self) -> str:
        return f"models--{self.name.replace('/', '--')}"

    def holds(self, folder: Path) -> bool:
        """Return whether a folder is a part of this model, at its path or in the Hub's cache."""
        if self.local_folder:
            return folder.resolve().is_relative_to(self.local_folder.resolve())
        return self.name_in_cache in folder.parts

    def failure(self, cause: str) -> ModelError:
        return ModelError(f"Could not download {self.name} ({self.named_by}). {cause}")


def trusts_remote_code(settings: Settings) -> bool:
    """Read HF_TRUST_REMOTE_CODE, which is plain text until a Hugging Face model needs it."""
    trust = (settings.hf_trust_remote_code or "no").lower()
    if trust not in _YES + _NO:
        raise ModelError(f"HF_TRUST_REMOTE_CODE is {trust!r}, but it must be true or false.")
    return trust in _YES


def writable_caches(environ: Mapping[str, str], spare: Path) -> dict[str, str]:
    """Return the variables that move the caches of code and of Xet to `spare`, if they must move.

    The cache of models is not among them, since one that is read-only may still hold the model.
    """
    cache = environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = environ.get("HF_HOME") or f"{cache}/huggingface"
    names = {"HF_MODULES_CACHE": "modules", "HF_XET_CACHE": "xet"}
    return {
        variable: str(spare / name)
        for variable, name in names.items()
        if not (environ.get(variable) or _is_writable(os.path.expanduser(f"{home}/{name}")))
    }


def _is_writable(folder: str) -> bool:
    """Return whether a folder can be written to, or else be made."""
    path = Path(folder).absolute()
    nearest = next(filter(os.path.exists, (path, *path.parents)))
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


def choose_cache(spare: Path) -> Path:
    """Return the Hub's usual cache of models, or a folder in `spare` if that is read-only."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE) if _is_writable(HF_HUB_CACHE) else spare / "hub"


def download(source: Source, cache: Path, has_code: bool) -> Path:
    """Fetch a snapshot, with one form of its weights: safetensors, or else pickles, or else ONNX.

    `has_code` says whether a script or the model's own code may read further files of weights.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    name, revision = source.name, source.revision
    skipped = [*_OTHER_FORMATS, *_TRAINING_STATE, *([] if has_code else _TORCH_FILES)]

    def fetch(**patterns: Any) -> Path:
        return Path(snapshot_download(name, revision=revision, cache_dir=cache, **patterns))

    try:
        folder = fetch(ignore_patterns=[*skipped, _PICKLED_WEIGHTS])
        safetensors = {file.name for file in folder.glob("*.safetensors")} - set(ADAPTER_WEIGHTS)
        if not safetensors and not all_weights(fetch(ignore_patterns=skipped)):
            fetch(allow_patterns=_ONNX_WEIGHTS)
        return folder
    except LocalEntryNotFoundError:  # The Hub is out of reach, and the cache lacks some file.
        if cached := _cached(name, revision):
            return cached
        raise


def _cached(name: str, revision: str | None) -> Path | None:
    """Find a model that `from_pretrained` has left in the usual cache, with only what it needs."""
    from huggingface_hub import try_to_load_from_cache

    for config in (CONFIG, ADAPTER_CONFIG):
        file = try_to_load_from_cache(name, config, revision=revision)
        if isinstance(file, str):
            folder = Path(file).parent
            has_weights = files_to_load(folder) or files_to_load(folder, ADAPTER_WEIGHTS)
            if has_weights or only_onnx_weights(folder):
                return folder
    return None


def explain(error: Exception, source: Source) -> str:
    """Return advice on a failed download, followed by its cause."""
    if isinstance(error, ImportError):
        return NEEDS_TRANSFORMERS
    kind, cause = type(error).__name__, str(error)
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    token = os.environ.get("HF_TOKEN")
    if os.path.isdir(source.name):
        advice = f"To serve that folder, give its full path, {os.path.abspath(source.name)}"
    elif "Revision" in kind:
        advice = f"Check {source.revision_named_by}"
    elif "No space left" in cause:
        advice = "The disk is full: use a larger volume, or name another folder in HF_HOME"
    elif status in (401, 403, 404) or kind.startswith(("Repository", "Gated", "HFValidation")):
        advice = "Check its name. A private or gated model needs HF_TOKEN"
        if token:
            advice = "Check its name, and that the token's account may read it"
    else:
        advice = "If the endpoint cannot reach the Hub, put the model's files in model.tar.gz"
    return f"{advice}. The cause: {kind}: {' '.join(redact(cause, token).split()):.500}"


def redact(text: str, token: str | None) -> str:
    """Hide the token, and the query of any link, which holds its signature."""
    text = text.replace(token, "****") if token else text
    return re.sub(r'(https?://[^\s"?]+)\?[^\s"\\]+', r"\1", text)
