"""The `model.mar` that TorchServe loads: a folder with a manifest and a link to the real files.

Nothing is copied, compressed or hashed, so staging takes the same time for any size of model.
Stock TorchServe can serve the folder too, through `sageserve.backends.stock`.
"""

import json
from pathlib import Path

import yaml
from model_archiver.manifest_components.manifest import Manifest
from model_archiver.manifest_components.model import Model

from sageserve.config.model import ModelConfig
from sageserve.config.validators import MAX_INT
from sageserve.models.layout.contents import Layout
from sageserve.models.layout.manifest import FORMAT, MANIFEST
from sageserve.server.engines.torchserve.config import MODEL_VERSION, model_keys

_CONFIG_FILE = "model-config.yaml"
_LINK = "model"
_NEVER = MAX_INT // 1000  # Seconds, which TorchServe may turn into milliseconds.


def stage(
    folder: Path, name: str, layout: Layout, config: ModelConfig, handler: str | None
) -> None:
    """Write the folder. A `handler`, written for TorchServe, takes the place of the hooks."""
    (folder / MANIFEST).parent.mkdir(parents=True)
    (folder / _LINK).symlink_to(layout.root)
    model = Model(
        model_name=name,
        serialized_file=None,
        handler="sageserve.backends.stock",
        model_version=MODEL_VERSION,
        config_file=_CONFIG_FILE,
    )
    manifest = json.loads(str(Manifest("python", model)))
    manifest["sageserve"] = {
        "format": FORMAT,
        "root": _LINK,
        "handler": handler,
        "module": layout.script and layout.script.module,
        "file": layout.script and layout.script.file,
        "importPaths": layout.import_paths,
        "configFile": layout.config_file,
        "configKeys": config.yaml_keys(),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2, default=str))
    keys = {
        **{key: config.file[key] for key in ("deviceType", "deviceIds") if key in config.file},
        # The yaml overrides the `models=` property even for keys that it lacks, so give it all.
        **model_keys(config),
        # The pool times loads and each request, and never gives up on replacing a worker.
        **dict.fromkeys(("responseTimeout", "startupTimeout", "maxRetryTimeoutInSec"), _NEVER),
    }
    (folder / _CONFIG_FILE).write_text(yaml.safe_dump(keys))
