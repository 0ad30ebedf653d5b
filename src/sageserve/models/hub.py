"""Fetching the model that HF_MODEL_ID names, once, before any worker starts."""

import asyncio
import json
import logging
import os
import re
import sys
import time
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from sageserve.config.settings import Settings
from sageserve.errors import ModelError
from sageserve.models import source
from sageserve.models.formats import loads_by_itself
from sageserve.models.layout.contents import Layout
from sageserve.system import processes

log = logging.getLogger(__name__)


def _reason_to_ignore(settings: Settings, layout: Layout) -> str | None:
    """A model that serves without HF_MODEL_ID stays as it is, for its script may read that."""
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
    """The download runs in the model's own environment, and takes its connections with it."""
    if not (name := settings.hf_model_id):
        return layout
    if reason := _reason_to_ignore(settings, layout):
        log.info("HF_MODEL_ID is not downloaded: %s.", reason)
        return layout
    if name.startswith("/") and Path(name).is_dir():
        return replace(layout, pretrained=Path(name))
    token, began = settings.hf_token or settings.hf_api_token, time.monotonic()
    log.info("Downloading %s at revision %s.", name, settings.hf_revision or "main")
    process = await asyncio.create_subprocess_exec(
        *processes.python_command(
            str(python or sys.executable), "sageserve.models.download",
            name, settings.hf_revision or "", str(temp / "hub"),
        ),
        env={**os.environ, **({"HF_TOKEN": token} if token else {})},
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=processes.die_with_parent,
    )  # fmt: skip
    assert process.stdout is not None
    outcome: dict[str, str] = {}
    async for raw in process.stdout:
        line = raw.decode(errors="replace").strip()
        line = line.replace(token, "****") if token else line
        line = re.sub(r'(https?://[^\s"?]+)\?[^\s"\\]+', r"\1", line)  # Links are signed.
        if line.startswith('{"'):
            outcome = json.loads(line)
        elif line:
            log.info("%s", line)
    code = await process.wait()
    if "folder" not in outcome:
        cause = outcome.get("error") or f"The download {processes.describe_exit(code)}."
        raise ModelError(f"Could not download {name} (HF_MODEL_ID). {cause}")
    log.info("Downloaded %s to %s in %.1f s.", name, outcome["folder"], time.monotonic() - began)
    return replace(layout, pretrained=Path(outcome["folder"]))
