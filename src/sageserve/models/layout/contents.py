"""What a model folder holds."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Script:
    module: str  # The name to import it under, perhaps dotted.
    file: Path | None = None  # None for an installed module.


@dataclass(frozen=True)
class Layout:
    root: Path  # The `model_dir` that scripts see, and their working folder.
    script: Script | None = None
    native_handler: str | None = None  # A prebuilt archive's own handler, as its manifest names it.
    import_paths: tuple[Path, ...] = ()  # In order, ahead of the installed packages.
    requirements: Path | None = None
    config_file: Path | None = None  # model-config.yaml, or the file that a manifest names.
    pretrained: Path | None = None  # What HF_MODEL_ID names. Hooks get it as `model_dir`.
    notes: tuple[str, ...] = ()  # Worth a line in the log.
    warnings: tuple[str, ...] = ()
