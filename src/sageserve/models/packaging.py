"""Package a model folder as a SageMaker tarball or as a self-contained TorchServe archive."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import IO

from model_archiver.manifest_components.manifest import Manifest
from model_archiver.manifest_components.model import Model

from sageserve.errors import ModelError
from sageserve.models.archive import DATE, Contents, Progress, write_tarball, write_zip
from sageserve.models.files import by_name, file_error, mirror, walk
from sageserve.models.formats import loads_by_itself, onnx_files
from sageserve.models.huggingface.pretrained import find_pretrained, holds_pretrained
from sageserve.models.layout.contents import Layout
from sageserve.models.layout.find import find_layout, find_root
from sageserve.models.layout.manifest import FORMAT, MANIFEST
from sageserve.models.layout.program import DEFAULT_PROGRAM, Program
from sageserve.models.mlflow_model import MlflowModel

_WORK_PREFIX = ".sageserve-package-"
_HUB_BLOBS = re.compile(r"/models--[^/]+/blobs/[0-9a-f]+$")
_BUNDLE = "_sageserve"
# The backends, and the layers below them that they import.
_BUNDLED_PACKAGES = ("backends", "config", "logs", "models", "protocol")
_BUNDLED_MODULES = (
    "__init__.py",
    "errors.py",
    "text.py",
    "system/__init__.py",
    "system/machine.py",
)
_ENTRY_NAME = "_sageserve_entry.py"
_ENTRY = f'''"""Where stock TorchServe enters this archive. Written by `sageserve package`."""

import os
import sys

sys.path.insert(0, os.path.join(os.path.dirname(os.path.abspath(__file__)), "{_BUNDLE}"))

from sageserve.backends.stock import handle
'''


@dataclass(frozen=True)
class Package:
    """A written archive: its path, its size in bytes, the names of its files, and any warnings."""

    path: Path
    size: int
    files: tuple[str, ...]
    warnings: tuple[str, ...]


def package_tarball(
    model: Path,
    output: Path,
    *,
    code: Path | None = None,
    program: str | None = None,
    progress: Progress | None = None,
) -> Package:
    """Write a model.tar.gz. The files in `code` join the model's code/, replacing namesakes."""
    with _Draft.open(model, output, code, program) as draft:
        if program and not Program(program).is_default:
            draft.warnings.append(
                f"A tarball cannot name its program: deploy it with SAGEMAKER_PROGRAM={program}."
            )
        return draft.write(write_tarball, draft.files, progress)


def package_mar(
    model: Path,
    output: Path,
    *,
    code: Path | None = None,
    program: str | None = None,
    name: str = "model",
    progress: Progress | None = None,
) -> Package:
    """Write a .mar that stock TorchServe registers as `name` and runs without sageserve."""
    with _Draft.open(model, output, code, program) as draft:
        layout = draft.layout
        contents: dict[str, Path | bytes] = dict(_gather(layout.root, output))
        if not layout.native_handler:  # An archive with a handler of its own is only zipped.
            ours = (_BUNDLE, "MAR-INF")  # These folders may be left from an earlier packaging.
            contents = {key: contents[key] for key in contents if key.split("/")[0] not in ours}
            contents.update(_bundled_handler())
            contents[_ENTRY_NAME] = _ENTRY.encode()
            contents[MANIFEST] = _manifest(layout, name, program)
        return draft.write(write_zip, contents, progress)


@dataclass(frozen=True)
class _Draft:
    """A model's files as they will lie in the archive, checked as `serve` would check them."""

    files: dict[str, Path]
    layout: Layout
    warnings: list[str]
    output: Path
    work: Path

    @classmethod
    @contextlib.contextmanager
    def open(
        cls, model: Path, output: Path, code: Path | None, program: str | None
    ) -> Iterator["_Draft"]:
        """Gather and check a model's files, and yield them with a work folder."""
        for folder in (model, code or model, output.absolute().parent):
            if not folder.is_dir():
                raise ModelError(f"{folder} does not exist or is not a folder. Check the path.")
        if output.is_dir():
            raise ModelError(f"{output} is a folder. Name the file to write.")
        try:
            root = find_root(model.absolute(), Program(program or DEFAULT_PROGRAM))
            files = _gather(root, output)
            if code is not None:
                added = _gather(code.absolute(), output)
                files |= {"code": code} | {f"code/{name}": path for name, path in added.items()}
            # The work is done beside the output, so that the finished file can be renamed to it.
            with tempfile.TemporaryDirectory(prefix=_WORK_PREFIX, dir=output.parent) as work:
                layout, warnings = _inspect(files, root, Path(work).absolute(), program)
                yield cls(files, layout, warnings, output, Path(work))
        except OSError as error:
            raise file_error(f"write {output}", error) from error

    def write(
        self,
        writer: Callable[[Contents, IO[bytes], Progress | None], None],
        contents: Contents,
        progress: Progress | None,
    ) -> Package:
        """Write the archive. The output appears only once it is complete."""
        partial = self.work / "partial"
        with partial.open("wb") as file:
            writer(contents, file, progress)
        partial.replace(self.output)
        names = [n for n, item in contents.items() if isinstance(item, bytes) or not item.is_dir()]
        size = self.output.stat().st_size
        return Package(self.output, size, tuple(sorted(names)), tuple(self.warnings))


def _gather(folder: Path, output: Path) -> dict[str, Path]:
    """Return files and folders by their names in the archive. A link stands for its target."""
    files = {}
    for name, path in by_name(folder).items():
        if _WORK_PREFIX in name or os.path.realpath(path) == os.path.realpath(output):
            continue
        if _HUB_BLOBS.search(path.as_posix()):
            continue  # The links in the cache's snapshots/ already bring these files.
        if not (path.is_file() or path.is_dir()):
            raise ModelError(f"{path} is a broken link, a pipe or a device. Mend or remove it.")
        files[name] = path
    return files


def _inspect(
    files: dict[str, Path], root: Path, work: Path, program: str | None
) -> tuple[Layout, list[str]]:
    """Find the layout and the warnings, in a tree of links that messages call `root`."""
    view, scratch = work / "view", work / "scratch"
    mirror(files, view)
    scratch.mkdir()
    try:
        layout = find_layout(view, program=program, submit_directory=None, scratch=scratch)
    except ModelError as error:
        raise type(error)(str(error).replace(str(view), str(root))) from error
    warnings = list(layout.warnings)
    if layout.script is None and layout.native_handler is None:
        try:
            _check_default_loaders(layout.root)
        except ModelError as error:
            warnings.append(str(error))
    warnings = [warning.replace(str(view), str(root)) for warning in warnings]
    if (script := layout.script) and script.file is None:
        warnings.append(f"The module {script.module} is not in the archive: it must be installed.")
    elif script and script.file and not script.file.is_relative_to(layout.root):
        raise ModelError(
            f"The program {script.file} lies outside the model. Add its folder with --code, "
            "and name the program by its path in that folder."
        )
    return layout, warnings


def _check_default_loaders(folder: Path) -> None:
    """Raise a `ModelError` if the default loaders would find no model in a folder."""
    if loads_by_itself(folder):
        return
    if holds_pretrained(folder):
        find_pretrained(folder)
    elif onnx_files(folder):
        return
    elif mlflow := MlflowModel.read(folder):
        if not loads_by_itself(mlflow.torch_folder() or folder):
            raise mlflow.needs_mlflow()
    else:
        raise ModelError(
            f"{folder} has no script, and no TorchScript, torch.export or ONNX file at its top, "
            "so it cannot load by itself. Add a model_fn in code/inference.py, or with --code, "
            "unless you deploy it with HF_MODEL_ID."
        )


def _bundled_handler() -> dict[str, Path]:
    """List the source files that a .mar carries, without importing them and so torch."""
    package = Path(__file__).parents[1]
    files = [package / name for name in _BUNDLED_MODULES]
    for name in _BUNDLED_PACKAGES:
        files += [path for path in walk(package / name) if path.is_file()]
    return {f"{_BUNDLE}/{path.relative_to(package.parent).as_posix()}": path for path in files}


def _manifest(layout: Layout, name: str, program: str | None) -> bytes:
    """Write torch-model-archiver's manifest, with our own key for the script."""

    def relative(path: Path | None) -> str | None:
        return path.relative_to(layout.root).as_posix() if path else None

    model = Model(name, serialized_file=None, handler=_ENTRY_NAME, model_version="1.0")
    manifest = json.loads(str(Manifest("python", model)))
    manifest["createdOn"] = datetime(*DATE).strftime("%d/%m/%Y %H:%M:%S")
    # These keys are set here because the archiver cuts paths down to their base names. Only a yaml
    # of the user's own is named, since any yaml overrules the timeouts in config.properties.
    files = {"requirementsFile": layout.requirements, "configFile": layout.config_file}
    for key, path in files.items():
        if path is not None:
            manifest["model"][key] = relative(path)
    script = layout.script
    manifest["sageserve"] = {
        "format": FORMAT,
        "program": program or (relative(script.file) if script else None),
        "module": script.module if script else None,
        "file": relative(script.file) if script else None,
        "importPaths": [relative(path) for path in layout.import_paths],
    }
    return json.dumps(manifest, indent=2).encode() + b"\n"
