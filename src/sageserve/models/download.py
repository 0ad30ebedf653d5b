"""The process that downloads a model. It prints its progress, and then its outcome as JSON."""

import contextlib
import json
import os
import sys
import threading
import time
from pathlib import Path

from sageserve.errors import NEEDS_TRANSFORMERS

_PROGRESS_SECONDS = 5
_PICKLED = "pytorch_model*.bin*"
# Repositories often hold the same weights several times.
_OTHER_FORMATS = [
    "*.ckpt", "*.gguf", "*.h5", "*.mlmodel", "*.msgpack", "*.onnx*", "*.ot", "*.pt", "*.pth",
    "*.tflite", "*openvino*", "consolidated*", "coreml/*", "onnx/*", "original/*", "checkpoint-*",
]  # fmt: skip


def main() -> None:
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    try:
        outcome = {"folder": str(_download(*sys.argv[1:]))}
    except Exception as error:
        outcome = {"error": _explain(error)}
    print(f"\n{json.dumps(outcome)}", flush=True)


def _download(name: str, revision: str, spare_cache: str) -> Path:
    from huggingface_hub import constants, snapshot_download

    cache = Path(constants.HF_HUB_CACHE)
    with contextlib.suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
    if not (os.access(cache, os.W_OK) or constants.HF_HUB_OFFLINE):
        cache = Path(spare_cache)
    blobs = cache / f"models--{name.replace('/', '--')}" / "blobs"
    threading.Thread(target=_report_progress, args=[blobs], daemon=True).start()

    def fetch(*skipped: str) -> Path:
        return Path(
            snapshot_download(
                name, revision=revision or None, cache_dir=cache, ignore_patterns=list(skipped)
            )
        )

    folder = fetch(*_OTHER_FORMATS, _PICKLED)
    return folder if any(folder.glob("*.safetensors")) else fetch(*_OTHER_FORMATS)


def _report_progress(blobs: Path) -> None:
    while True:
        time.sleep(_PROGRESS_SECONDS)
        with contextlib.suppress(OSError):  # A finished file is renamed.
            size = sum(file.stat().st_size for file in blobs.glob("*"))
            print(f"Downloaded {size / 1e6:,.0f} MB so far.", flush=True)


def _explain(error: Exception) -> str:
    if isinstance(error, ImportError):
        return NEEDS_TRANSFORMERS
    kind, cause = type(error).__name__, str(error)
    status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
    if "Revision" in kind:
        advice = "Check HF_MODEL_REVISION"
    elif "No space left" in cause:
        advice = "The disk is full: use a larger volume, or name another folder in HF_HOME"
    elif status in (401, 403, 404) or kind.startswith(("Repository", "Gated", "HFValidation")):
        advice = "Check its name. A private or gated model needs HF_TOKEN"
    else:
        advice = "If the endpoint cannot reach the Hub, put the model's files in model.tar.gz"
    return f"{advice}. The cause: {kind}: {' '.join(cause.split()):.500}"
