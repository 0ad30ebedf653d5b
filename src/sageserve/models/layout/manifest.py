"""TorchServe archives in a model folder: finding them, opening them and reading the manifest."""

import json
import os
from pathlib import Path
from typing import Any

from sageserve.errors import ModelError
from sageserve.models.files import entries, name_some
from sageserve.models.formats import FileFormat, identify
from sageserve.models.layout.contents import Layout, Script

MANIFEST = "MAR-INF/MANIFEST.json"
FORMAT = 1  # The version of the manifest's "sageserve" key, which marks our own archives.

_REBUILD = "Build the archive again with torch-model-archiver or sageserve package."


def has_manifest(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def read_manifest(root: Path, origin: Path) -> Layout:
    """Return the layout of the unpacked archive in `root`, which messages call `origin`."""
    where = f"{MANIFEST} in {origin}"
    try:
        manifest = json.loads((root / MANIFEST).read_bytes())
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{where} is not valid JSON: {error}. {_REBUILD}") from error
    if not isinstance(manifest, dict):
        raise ModelError(f"{where} must hold a JSON object. {_REBUILD}")

    def value(section: dict[str, Any], key: str, kind: type) -> Any:
        found = section.get(key)
        if found is not None and not isinstance(found, kind):
            raise ModelError(f"{where} has {found!r} for {key!r}, a wrong type. {_REBUILD}")
        return found.strip() if isinstance(found, str) else found or kind()

    def inside(name: object) -> Path:
        path = Path(os.path.normpath(root / str(name).replace("\\", "/")))
        if not path.is_relative_to(os.path.normpath(root)):
            raise ModelError(f"{where} names {name!r}, which is outside the archive. {_REBUILD}")
        return path

    model = value(manifest, "model", dict)
    warnings = []

    def optional_file(key: str) -> Path | None:
        name = value(model, key, str)
        if name and not inside(name).is_file():
            warnings.append(f"{where} names the {key} {name!r}, which is not in the archive.")
            return None
        return inside(name) if name else None

    script, handler, import_paths = None, None, [root]
    if ours := value(manifest, "sageserve", dict):
        _check_format(ours.get("format"), origin)
        import_paths = [inside(name) for name in value(ours, "importPaths", list)]
        if module := value(ours, "module", str):
            file = value(ours, "file", str)
            script = Script(module, inside(file) if file else None)
        note = f"Serving {origin}, an archive made by sageserve, with the installed handler."
    else:
        handler = value(model, "handler", str)
        note = f"Serving the TorchServe archive {origin} with its own handler {handler!r}."
    return Layout(
        root=root,
        script=script,
        native_handler=handler,
        import_paths=tuple(import_paths),
        requirements=optional_file("requirementsFile"),
        config_file=optional_file("configFile"),
        notes=(note,),
        warnings=tuple(warnings),
    )


def _check_format(number: object, origin: Path) -> None:
    if not isinstance(number, int) or not 1 <= number <= FORMAT:
        raise ModelError(
            f"{origin} was packaged in sageserve's archive format {number!r}, and this release "
            f"reads format {FORMAT}. Upgrade sageserve, or package the model again with this one."
        )


def find_archives(root: Path) -> list[Path]:
    """List the .mar files and unzipped archives that lie directly in a folder."""
    return [
        path
        for path in entries(root)
        if (path.suffix.lower() == ".mar" and path.is_file()) or _is_unzipped(path)
    ]


def _is_unzipped(path: Path) -> bool:
    try:
        return has_manifest(path)
    except PermissionError:  # A volume's lost+found, for one, cannot be read.
        return False


def refuse_workflows(root: Path) -> None:
    if found := [p for p in entries(root) if p.suffix.lower() == ".war" or p.name == "WAR-INF"]:
        raise ModelError(
            f"{found[0]} is a TorchServe workflow, and workflows are not supported. Call its "
            "models from one script, or serve them as a SageMaker inference pipeline."
        )


def open_archive(archives: list[Path], root: Path, scratch: Path) -> Layout:
    """Return the layout of a folder's only archive, unpacking it into `scratch` if need be."""
    from sageserve.models.archive import unpack

    if len(archives) > 1:
        refuse_workflows(root)
        raise ModelError(
            f"{root} holds several archives: {name_some(archives, root)}. Keep one, or give each "
            "its own folder on a multi-model endpoint."
        )
    archive = archives[0]
    if archive.is_dir():
        return read_manifest(archive, archive)
    folder = scratch / "archive"
    unpack(archive, folder)
    # Zipping a folder, rather than what is in it, puts everything one level down.
    for candidate in (folder, *entries(folder)):
        if has_manifest(candidate):
            return read_manifest(candidate, archive)
    raise ModelError(
        f"{archive} has no {MANIFEST}, so it is not a TorchServe archive. "
        "Build it with torch-model-archiver or sageserve package."
    )


def has_torchscript(root: Path) -> bool:
    """Return whether sagemaker-pytorch-inference would serve a file here, and not an archive."""
    files = [path for path in entries(root) if path.suffix in (".pt", ".pth")]
    if root / "model.pt" in files:
        files = [root / "model.pt"]
    return len(files) == 1 and files[0].is_file() and identify(files[0]) is FileFormat.SCRIPT
