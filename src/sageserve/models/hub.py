"""Fetching the model that HF_MODEL_ID names, once, before any worker starts.

The download runs in a child process (`main`), so that it uses the model's own packages and leaves
no connection open in the server. The child's output goes to the log, and it writes its result to a
memory file, which works even if the disk is full.
"""

import asyncio
import contextlib
import json
import logging
import os
import re
import sys
import threading
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from sageserve.config.settings import Settings
from sageserve.errors import NEEDS_TRANSFORMERS, ModelError
from sageserve.models import source
from sageserve.models.formats import loads_by_itself
from sageserve.models.layout.contents import Layout
from sageserve.system import processes

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5
_PICKLED_WEIGHTS = "pytorch_model*.bin*"
# These are not downloaded, since repositories often hold the same weights in several formats.
_OTHER_FORMATS = [
    "*.ckpt", "*.gguf", "*.h5", "*.mlmodel", "*.msgpack", "*.onnx*", "*.ot", "*.pt", "*.pth",
    "*.tflite", "*openvino*", "consolidated*", "coreml/*", "onnx/*", "original/*", "checkpoint-*",
]  # fmt: skip


def _reason_to_ignore(settings: Settings, layout: Layout) -> str | None:
    """Say why HF_MODEL_ID is not to be downloaded, if the model can be served without that.

    Such a model's script may read the variable for its own purposes.
    """
    script = layout.script
    if settings.handler_for(layout.native_handler) is not None:
        return "the model has a handler of its own"
    if settings.toolkit:
        return None if settings.toolkit == "huggingface" else "SAGESERVE_TOOLKIT is pytorch"
    file = script.file if script else None
    if file and source.needs_huggingface(file) and not find_spec(source.HUGGINGFACE):
        return None
    if script and (file is None or source.may_load_model(file)):
        return "the script loads the model. SAGESERVE_TOOLKIT=huggingface would download it"
    if loads_by_itself(layout.root):
        return "the folder has a model file. SAGESERVE_TOOLKIT=huggingface would download it"
    return None


async def with_download(
    layout: Layout, settings: Settings, python: Path | None, temp: Path
) -> Layout:
    """Download the model that HF_MODEL_ID names, if any, and return the layout with its folder."""
    if not (name := settings.hf_model_id):
        return layout
    if reason := _reason_to_ignore(settings, layout):
        log.info("HF_MODEL_ID is not downloaded: %s.", reason)
        return layout
    if name.startswith("/") and Path(name).is_dir():
        return replace(layout, pretrained=Path(name))
    token, began = settings.hf_token or settings.hf_api_token, time.monotonic()
    log.info("Downloading %s at revision %s.", name, settings.hf_revision or "main")
    with open(processes.memory_file("hub"), "rb") as file:
        arguments = [str(file.fileno()), name, settings.hf_revision or "", str(temp / "hub")]
        command = processes.python_command(str(python or sys.executable), __name__, *arguments)
        code = await _run_logged(command, file.fileno(), token)
        file.seek(0)
        result = json.loads(file.read() or "{}")
    if "folder" not in result:
        cause = result.get("error") or f"The download {processes.describe_exit(code)}."
        raise ModelError(f"Could not download {name} (HF_MODEL_ID). {_redact(cause, token)}")
    log.info("Downloaded %s to %s in %.1f s.", name, result["folder"], time.monotonic() - began)
    return replace(layout, pretrained=Path(result["folder"]))


async def _run_logged(command: list[str], result_fd: int, token: str | None) -> int:
    """Run the child with its output going to the log, and return its exit code."""
    process = await asyncio.create_subprocess_exec(
        *command,
        env={**os.environ, "HF_TOKEN": token} if token else None,
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        pass_fds=[result_fd],
        start_new_session=True,
        preexec_fn=processes.die_with_parent,
    )
    assert process.stdout is not None
    async for raw in process.stdout:
        if line := raw.decode(errors="replace").strip():
            log.info("%s", _redact(line, token))
    return await process.wait()


def _redact(text: str, token: str | None) -> str:
    """Hide the token, and the query of any link, which holds its signature."""
    text = text.replace(token, "****") if token else text
    return re.sub(r'(https?://[^\s"?]+)\?[^\s"\\]+', r"\1", text)


def main() -> None:
    """Download a model, and write its folder or the error to the given descriptor, as JSON."""
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    result_fd, *arguments = sys.argv[1:]
    try:
        result = {"folder": str(_download(*arguments))}
    except Exception as error:
        result = {"error": _explain(error)}
    os.write(int(result_fd), json.dumps(result).encode())


def _download(name: str, revision: str, spare_cache: str) -> Path:
    """Fetch a snapshot, with pickled weights only if the repository has no safetensors."""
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

    folder = fetch(*_OTHER_FORMATS, _PICKLED_WEIGHTS)
    return folder if any(folder.glob("*.safetensors")) else fetch(*_OTHER_FORMATS)


def _report_progress(blobs: Path) -> None:
    while True:
        time.sleep(_PROGRESS_SECONDS)
        with contextlib.suppress(OSError):  # A file is renamed when it is finished.
            size = sum(file.stat().st_size for file in blobs.glob("*"))
            print(f"Downloaded {size / 1e6:,.0f} MB so far.", flush=True)


def _explain(error: Exception) -> str:
    """Return advice on a failed download, followed by its cause."""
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
