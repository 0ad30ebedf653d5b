"""Find and open the TorchServe archive in a model folder."""

from pathlib import Path

from sageserve.errors import ModelError
from sageserve.models.files import entries, name_some
from sageserve.models.formats import FileFormat, identify
from sageserve.models.layout.contents import Layout
from sageserve.models.layout.manifest import MANIFEST, has_manifest, read_manifest


def find_archives(root: Path) -> list[Path]:
    """The .mar files and unzipped archives that lie directly in a folder."""
    return [
        path
        for path in entries(root)
        if (path.suffix.lower() == ".mar" and path.is_file()) or _is_unzipped(path)
    ]


def _is_unzipped(path: Path) -> bool:
    try:
        return has_manifest(path)
    except PermissionError:  # A volume's lost+found, for one.
        return False


def refuse_workflows(root: Path) -> None:
    if found := [p for p in entries(root) if p.suffix.lower() == ".war" or p.name == "WAR-INF"]:
        raise ModelError(
            f"{found[0]} is a TorchServe workflow, and workflows are not supported. Call its "
            "models from one script, or serve them as a SageMaker inference pipeline."
        )


def open_archive(archives: list[Path], root: Path, scratch: Path) -> Layout:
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
    """Whether sagemaker-pytorch-inference serves this folder with its defaults, archive or not."""
    files = [path for path in entries(root) if path.suffix in (".pt", ".pth")]
    if root / "model.pt" in files:
        files = [root / "model.pt"]
    return len(files) == 1 and files[0].is_file() and identify(files[0]) is FileFormat.SCRIPT
