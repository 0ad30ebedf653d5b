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
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from sageserve.config import model_yaml
from sageserve.config.settings import Settings
from sageserve.errors import ModelError
from sageserve.models import source
from sageserve.models.files import name_some
from sageserve.models.formats import loads_by_itself
from sageserve.models.huggingface import download
from sageserve.models.huggingface.adapter import Adapter, find_adapter
from sageserve.models.huggingface.download import Source
from sageserve.models.huggingface.file_names import ADAPTER_WEIGHTS
from sageserve.models.huggingface.pretrained import find_pretrained
from sageserve.models.huggingface.weight_files import all_weights, files_to_load
from sageserve.models.layout.contents import Layout
from sageserve.system import processes
from sageserve.system.tasks import in_thread

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 5


class Downloads:
    """What one server has fetched, so that models with one base share one download.

    A branch is not looked up again, so later adapters get the very files that earlier ones map.
    """

    def __init__(self) -> None:
        self._folders: dict[Hashable, Path] = {}
        self._failures: dict[Hashable, ModelError] = {}
        self._locks = defaultdict[Hashable, asyncio.Lock](asyncio.Lock)

    async def once(self, key: Hashable, fetch: Callable[[], Awaitable[Path]]) -> Path:
        """Return the folder that `fetch` has given for this key, and call it only if there is none.

        Loads that wait for a download share its failure. If it is cancelled, the next one resumes.
        """
        earlier_failure = self._failures.get(key)
        async with self._locks[key]:
            if key in self._folders and await in_thread(_has_weights, self._folders[key]):
                return self._folders[key]
            if (failure := self._failures.get(key)) is not earlier_failure:
                raise ModelError(str(failure))
            try:
                folder = self._folders[key] = await fetch()
            except ModelError as error:
                self._failures[key] = ModelError(str(error))  # The caller rewords the original.
                raise
            return folder


async def with_download(
    layout: Layout,
    settings: Settings,
    python: Path | None,
    temp: Path,
    downloads: Downloads | None = None,
) -> Layout:
    """Download what a model needs from the Hub, and return the layout with those folders.

    HF_MODEL_ID names the model, unless the model's folder holds an adapter: then it names the base.
    """
    model_id = Source.from_settings(settings)
    # On a multi-model endpoint, HF_MODEL_ID can only name the base of adapters.
    replacement = None if settings.multi_model else model_id
    if reason := await in_thread(_reason_to_ignore, settings, layout):
        if replacement:
            log.info("HF_MODEL_ID is not downloaded: %s.", reason)
        return layout
    hub = _Hub(settings, python, temp, layout.script is not None, downloads or Downloads())

    if await in_thread(_has_own_loader, layout):
        if not replacement:
            return layout
        if adapter := await in_thread(_adapter_in, layout.root):
            text = "model_fn gets HF_MODEL_ID as model_dir, so it must apply the adapter in %s."
            log.warning(text, adapter.folder)
        return replace(layout, pretrained=await hub.fetch(replacement))

    adapter = await in_thread(_adapter_in, layout.root)
    if replacement is not None and await in_thread(_is_served, replacement, layout.root, adapter):
        await in_thread(_warn_of_replaced_weights, replacement, layout.root)
        folder = await hub.fetch(replacement)
        layout = replace(layout, pretrained=folder)
        adapter = await in_thread(_adapter_in, folder)
    elif model_id and adapter and adapter.own_base:
        log.info("HF_MODEL_ID is not downloaded: the adapter has its base beside it.")
    own_yaml = await in_thread(model_yaml.read, layout.config_file) if layout.config_file else {}
    if adapter and not adapter.own_base:
        base = await in_thread(adapter.base_source, settings.for_model(own_yaml))
        return replace(layout, adapter_base=await hub.fetch(base))
    if model_yaml.BASE_KEY in own_yaml and (adapter or not layout.script):
        reason = "the adapter has its base beside it" if adapter else "the model has no adapter"
        log.warning("%s has no effect in %s: %s.", model_yaml.BASE_KEY, layout.config_file, reason)
    return layout


def _has_weights(folder: Path) -> bool:
    """Return whether a download is still there, since the Hub's cache may have been cleared."""
    files = files_to_load(folder)
    return bool(files) and all(map(os.path.isfile, files))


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


def _is_served(model_id: Source, root: Path, adapter: Adapter | None) -> bool:
    """Return whether HF_MODEL_ID is the model to serve, and not the base of an adapter here."""
    named = model_id.local_folder
    if named and named.is_relative_to(root) and _adapter_in(named):
        return True  # The variable chooses one of the folder's adapters or checkpoints.
    if adapter is None and any(file.name in ADAPTER_WEIGHTS for file in root.rglob("adapter_*")):
        find_adapter(find_pretrained(root))  # Raise with the reason why the adapter is unusable.
    return adapter is None


def _warn_of_replaced_weights(model_id: Source, root: Path) -> None:
    if files := [file for file in all_weights(root) if not model_id.holds(file.parent)]:
        text = "HF_MODEL_ID is served, so these weights in %s are not loaded: %s."
        log.warning(text, root, name_some(files, root))


@dataclass(frozen=True)
class _Hub:
    """Downloads for one model."""

    settings: Settings
    python: Path | None  # The interpreter of the model's own environment, if it has one.
    temp: Path  # The caches go here if their usual place is read-only.
    has_script: bool
    downloads: Downloads

    async def fetch(self, model: Source) -> Path:
        """Return a model's folder, after downloading it if it is on the Hub."""
        if model.local_folder:
            return model.local_folder
        has_code = self.has_script or download.trusts_remote_code(self.settings)
        key = model.name, model.revision or "main", has_code
        return await self.downloads.once(key, lambda: self._download(model, has_code))

    async def _download(self, model: Source, has_code: bool) -> Path:
        name, began = model.name, time.monotonic()
        log.info("Downloading %s at revision %s.", name, model.revision or "main")
        with open(processes.memory_file("hub"), "rb") as file:
            job = [file.fileno(), model, str(self.temp), has_code]
            python = str(self.python or sys.executable)
            command = processes.python_command(python, __name__, json.dumps(job))
            code = await self._run_logged(command, file.fileno())
            file.seek(0)
            result = json.loads(file.read() or "{}")
        if "folder" not in result:
            cause = result.get("error") or f"The download {processes.describe_exit(code)}."
            raise model.failure(cause)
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
    result_fd, fields, temp, has_code = json.loads(sys.argv[1])
    model = Source(*fields)
    try:
        cache = download.choose_cache(Path(temp))
        blobs = cache / model.name_in_cache / "blobs"
        threading.Thread(target=_report_progress, args=[blobs], daemon=True).start()
        result = {"folder": str(download.download(model, cache, has_code))}
    except Exception as error:
        result = {"error": download.explain(error, model)}
    os.write(result_fd, json.dumps(result).encode())


def _report_progress(blobs: Path) -> None:
    while True:
        time.sleep(_PROGRESS_SECONDS)
        with contextlib.suppress(OSError):  # A file is renamed when it is finished.
            size = sum(file.stat().st_size for file in blobs.glob("*"))
            print(f"Downloaded {size / 1e6:,.0f} MB so far.", flush=True)
