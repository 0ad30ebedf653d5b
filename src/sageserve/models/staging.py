"""The `model.mar` that TorchServe loads: a folder with a manifest and a link to the real files.

Nothing is copied, compressed or hashed, so staging takes the same time for any size of model.
"""

from pathlib import Path

import yaml
from model_archiver.manifest_components.manifest import Manifest
from model_archiver.manifest_components.model import Model

from sageserve.models.config import ModelConfig
from sageserve.models.layout import Layout
from sageserve.settings import LARGEST_INT
from sageserve.torchserve.config import MODEL_VERSION

_CONFIG_FILE = "model-config.yaml"


def stage(folder: Path, name: str, layout: Layout, config: ModelConfig) -> None:
    (folder / "MAR-INF").mkdir(parents=True)
    (folder / "model").symlink_to(layout.root)
    model = Model(
        model_name=name,
        serialized_file=None,
        handler=layout.native_handler or "sageserve.handler.stock",
        model_version=MODEL_VERSION,
        config_file=_CONFIG_FILE,
    )
    (folder / "MAR-INF/MANIFEST.json").write_text(str(Manifest("python", model)))
    # A yaml beats the `models=` block, even with keys that it leaves out, so it repeats them all.
    keys = {
        **{key: config.file[key] for key in ("deviceType", "deviceIds") if key in config.file},
        **config.torchserve_keys(),
        "maxRetryTimeoutInSec": LARGEST_INT // 1000,  # Never give up on replacing a worker.
    }
    (folder / _CONFIG_FILE).write_text(yaml.safe_dump(keys))
