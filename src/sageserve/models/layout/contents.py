"""What a model folder holds: the results of `find.find_layout`."""

from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Script:
    """The user's inference script."""

    module: str  # The name to import it under, perhaps dotted.
    file: Path | None = None  # None for an installed module.


@dataclass(frozen=True)
class FoundScript:
    """A script, with the folders that it needs first on the import path."""

    script: Script
    folders: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Layout:
    """Where a model's code, requirements and settings are."""

    root: Path  # The `model_dir` that scripts see, and their working folder.
    script: Script | None = None
    native_handler: str | None = None  # A prebuilt archive's own handler, as its manifest names it.
    import_paths: tuple[Path, ...] = ()  # In order, ahead of the installed packages.
    requirements: Path | None = None
    config_file: Path | None = None  # model-config.yaml, or the file that a manifest names.
    pretrained: Path | None = None  # What HF_MODEL_ID names. Hooks get it as `model_dir`.
    adapter_base: Path | None = None  # The base of an adapter that has come without one.
    notes: tuple[str, ...] = ()  # Lines for the log, at level INFO.
    warnings: tuple[str, ...] = ()

    def with_note(self, note: str) -> "Layout":
        return replace(self, notes=(*self.notes, note))

    def with_warning(self, warning: str) -> "Layout":
        return replace(self, warnings=(*self.warnings, warning))
