"""Fetching the model that HF_MODEL_ID names, and an adapter's base, before any worker starts.

The download runs in a child process (`main`), so that it uses the model's own packages and leaves
no connection open in the server. The child's output goes to the log, and it writes its result to a
memory file, which works even if the disk is full.
"""

import asyncio
import contextlib
import json
import logging
import os
import sys
import threading
import time
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from sageserve.config.settings import Settings
from sageserve.errors import ModelError
from sageserve.models import source
from sageserve.models.files import name_some
from sageserve.models.formats import loads_by_itself
from sageserve.models.huggingface import download
from sageserve.models.huggingface.adapter import Adapter, find_adapter
from sageserve.models.huggingface.pretrained import find_pretrained
from sageserve.models.huggingface.weight_files import ADAPTER_WEIGHTS, all_weights
from sageserve.models.layout.contents import Layout
from sageserve.system import processes
from sageserve.system.tasks import in_thread

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5


async def with_download(
    layout: Layout, settings: Settings, python: Path | None, temp: Path
) -> Layout:
    """Download what a model needs from the Hub, and return the layout with those folders.

    HF_MODEL_ID names the model, unless the model's folder holds an adapter: then it names the base.
    """
    name = settings.hf_model_id
    adapter = await in_thread(_adapter_in, layout.root)
    if not (name or adapter):
        return layout
    if reason := await in_thread(_reason_to_ignore, settings, layout):
        if name and not settings.multi_model:
            log.info("HF_MODEL_ID is not downloaded: %s.", reason)
        return layout
    has_code = layout.script is not None or download.trusts_remote_code(settings)
    hub = _Hub(settings, python, temp, has_code)
    has_loader = await in_thread(_has_own_loader, layout)
    if adapter and has_loader:
        if name and not settings.multi_model:
            text = "model_fn gets HF_MODEL_ID as model_dir, so it must apply the adapter in %s."
            log.warning(text, adapter.folder)
        adapter = None
    if adapter and name:
        if adapter.own_base:
            log.info("HF_MODEL_ID is not downloaded: the adapter has its base beside it.")
            return layout
        return replace(layout, adapter_base=await hub.fetch_model_id(name))
    if name and not settings.multi_model:
        if not has_loader:
            await in_thread(_check_unused_weights, layout.root)
        folder = await hub.fetch_model_id(name)
        layout = replace(layout, pretrained=folder)
        adapter = None if has_loader else await in_thread(_adapter_in, folder)
    if adapter and not adapter.own_base:
        base, revision = adapter.base_source(name)
        folder = await hub.fetch(base, revision, "the adapter's base", "the adapter's revision")
        return replace(layout, adapter_base=folder)
    return layout


def _reason_to_ignore(settings: Settings, layout: Layout) -> str | None:
    """Say why nothing is to be downloaded, if the model can be served without that.

    Such a model's script may read HF_MODEL_ID for its own purposes.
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


def _has_own_loader(layout: Layout) -> bool:
    """Return whether a script's model_fn loads the model, and so applies any adapter itself."""
    script = layout.script
    return script is not None and (
        script.file is None or "model_fn" in source.defined_hooks(script.file)
    )


def _adapter_in(folder: Path) -> Adapter | None:
    """Find a folder's adapter. A worker explains what is wrong with a folder that has no model."""
    try:
        return find_adapter(find_pretrained(folder))
    except ModelError:
        return None


def _check_unused_weights(root: Path) -> None:
    """Warn of the weights that HF_MODEL_ID takes the place of. An adapter must not be passed by."""
    if any(path.name in ADAPTER_WEIGHTS for path in root.rglob("adapter_model.*")):
        find_adapter(find_pretrained(root))  # This raises whatever keeps it from being applied.
    if files := all_weights(root):
        text = "HF_MODEL_ID is served, so these weights in %s are not loaded: %s."
        log.warning(text, root, name_some(files, root))


@dataclass(frozen=True)
class _Hub:
    """Downloads for one model."""

    settings: Settings
    python: Path | None  # The interpreter of the model's own environment, if it has one.
    temp: Path  # The caches go here if their usual place is read-only.
    has_code: bool

    async def fetch_model_id(self, name: str) -> Path:
        return await self.fetch(name, self.settings.hf_revision, "HF_MODEL_ID", "HF_MODEL_REVISION")

    async def fetch(
        self, name: str, revision: str | None, origin: str, revision_origin: str
    ) -> Path:
        """Return the folder of a Hub id or a full path. The origins are for the messages."""
        if name.startswith("/") and Path(name).is_dir():
            return Path(name)
        began = time.monotonic()
        log.info("Downloading %s at revision %s.", name, revision or "main")
        with open(processes.memory_file("hub"), "rb") as file:
            job = [file.fileno(), name, revision, revision_origin, str(self.temp), self.has_code]
            python = str(self.python or sys.executable)
            command = processes.python_command(python, __name__, json.dumps(job))
            code = await self._run_logged(command, file.fileno())
            file.seek(0)
            result = json.loads(file.read() or "{}")
        if "folder" not in result:
            cause = result.get("error") or f"The download {processes.describe_exit(code)}."
            raise ModelError(f"Could not download {name} ({origin}). {cause}")
        log.info("Downloaded %s to %s in %.1f s.", name, result["folder"], time.monotonic() - began)
        return Path(result["folder"])

    async def _run_logged(self, command: list[str], result_fd: int) -> int:
        """Run the child with its output going to the log, and return its exit code."""
        environment = {**os.environ, **download.writable_caches(os.environ, self.temp)}
        if token := self.settings.hf_token or self.settings.hf_api_token:
            environment["HF_TOKEN"] = token
        process = await asyncio.create_subprocess_exec(
            *command,
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            pass_fds=[result_fd],
            start_new_session=True,
            preexec_fn=processes.die_with_parent,
        )
        assert process.stdout is not None
        try:
            async for raw in process.stdout:
                if line := raw.decode(errors="replace").strip():
                    log.info("%s", download.redact(line, token))
        except asyncio.CancelledError:  # The model is unloaded, or the server stops.
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            raise
        return await process.wait()


def main() -> None:
    """Download a model, and write its folder or the error to the given descriptor, as JSON."""
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    result_fd, name, revision, revision_origin, temp, has_code = json.loads(sys.argv[1])
    try:
        cache = download.choose_cache(Path(temp))
        blobs = cache / f"models--{name.replace('/', '--')}" / "blobs"
        threading.Thread(target=_report_progress, args=[blobs], daemon=True).start()
        result = {"folder": str(download.download(name, revision, cache, has_code))}
    except Exception as error:
        result = {"error": download.explain(error, revision_origin)}
    os.write(result_fd, json.dumps(result).encode())


def _report_progress(blobs: Path) -> None:
    while True:
        time.sleep(_PROGRESS_SECONDS)
        with contextlib.suppress(OSError):  # A file is renamed when it is finished.
            size = sum(file.stat().st_size for file in blobs.glob("*"))
            print(f"Downloaded {size / 1e6:,.0f} MB so far.", flush=True)
