"""Finding the script that SAGEMAKER_PROGRAM names, without running any of the user's code.

It may be in a model, in the image, or in the code that SAGEMAKER_SUBMIT_DIRECTORY names.
"""

import contextlib
import importlib.machinery
import importlib.util
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from sageserve.errors import ModelError
from sageserve.models.files import entries, name_some, walk
from sageserve.models.layout.contents import FoundScript, Script
from sageserve.models.source import defined_hooks, mentions_hook

DEFAULT_PROGRAM = "inference.py"


@dataclass(frozen=True)
class Program:
    """A value of SAGEMAKER_PROGRAM: a file name, a path or a module, with or without `.py`."""

    name: str

    @property
    def _path(self) -> PurePosixPath:
        # The SDK passes on what the user typed, which on Windows has backslashes.
        return PurePosixPath(self.name.strip().replace("\\", "/").removesuffix(".py"))

    @property
    def file_name(self) -> str:
        return f"{self._path.name}.py"

    @property
    def is_default(self) -> bool:
        return f"{self._path}.py" == DEFAULT_PROGRAM

    @property
    def module(self) -> str | None:
        """The name to import, if this could be an installed module."""
        name = str(self._path)
        return name if all(part.isidentifier() for part in name.split(".")) else None

    def at(self, folder: Path) -> FoundScript | None:
        """Find the script exactly where the name says, relative to `folder`."""
        path = self._path
        if path.is_absolute() and path.is_relative_to(folder):
            path = path.relative_to(folder)
        if path.is_absolute() or ".." in path.parts or not path.name:
            return None
        if self.module and (file := _module_file(folder, self.module)):
            return FoundScript(Script(self.module, file), (folder,))
        file = folder / f"{path}.py"
        return _by_file(file, folder) if file.is_file() else None

    def by_base_name(self, folder: Path) -> FoundScript | None:
        """Find the script directly in `folder`. The name's folders may exist only on the client."""
        return Program(self._path.name).at(folder)

    def below(self, folder: Path) -> FoundScript | None:
        """Find the one script of this base name at any depth, since the SDK drops its folders."""
        if found := self.by_base_name(folder):
            return found
        matches = [path for path in walk(folder) if path.name == self.file_name]
        if self.is_default or len(matches) > 1:
            # Many a library has an inference.py that has nothing to do with serving.
            with_hooks = [path for path in matches if mentions_hook(path)]
            if with_hooks or self.is_default:
                matches = with_hooks
        if len(matches) > 1:
            raise ModelError(
                f"The program {self.name!r} could be any of these in {folder}: "
                f"{name_some(matches, folder)}. Set SAGEMAKER_PROGRAM to the path of one of them."
            )
        return _by_file(matches[0], folder) if matches else None

    def installed(self) -> FoundScript | None:
        """Find the script in the image: an importable module, or a file given by its full path."""
        if self._path.is_absolute():
            return self.by_base_name(Path(self._path.parent))
        if self.module is None:
            return None
        # Given a dotted name, find_spec would import the parent packages.
        top, _, rest = self.module.partition(".")
        if top in sys.stdlib_module_names:  # A missing code.py or test.py is not that module.
            return None
        try:
            spec = importlib.util.find_spec(top)
        except ValueError:
            return None
        if spec is None:
            return None
        if rest:
            folders = spec.submodule_search_locations or ()
            exists = any(_module_file(Path(folder), rest) for folder in folders)
        else:
            exists = spec.has_location
        return FoundScript(Script(self.module)) if exists else None

    def refuse_unnamed_script(self, folder: Path, blank: Path) -> None:
        """Raise if a file in `folder` defines hooks, since the defaults would answer instead.

        Call this once the program is known to be missing. An empty `blank` chooses the defaults.
        """
        candidates = list_scripts(folder)
        for child in entries(folder):
            with contextlib.suppress(PermissionError):  # A volume's lost+found raises this.
                candidates += filter(_may_be_script, walk(child) if child.is_dir() else [child])
        hooks = {path: names for path in candidates if (names := defined_hooks(path))}
        if not hooks:
            return
        first, *others = hooks
        code = folder / "code"
        name = first.relative_to(code if first.is_relative_to(code) else folder)
        also = f" Hooks are also defined in {name_some(others, folder)}." if others else ""
        remedy = f"set SAGEMAKER_PROGRAM={name} (the SDK's entry_point)"
        if first.suffix != ".py":
            remedy = f"rename it to {blank}"
        raise ModelError(
            f"The program {self.name!r} was not found, but {first} defines "
            f"{', '.join(hooks[first])}.{also} To use that script, {remedy}. To keep the default "
            f"hooks, add an empty {blank}."
        )


def list_scripts(root: Path) -> list[Path]:
    """List the files in a model that the user may have meant as its script."""
    code = root / "code"
    in_code = [path for path in walk(code) if not path.is_relative_to(code / "lib")]
    return [path for path in in_code + entries(root) if path.suffix == ".py"]


def _may_be_script(path: Path) -> bool:
    """Return whether a file is named like a Python file, or like a mis-saved inference.py."""
    name = path.name.lower()
    return name.endswith((".py", ".py.txt")) or name == Path(DEFAULT_PROGRAM).stem


def _module_file(folder: Path, module: str) -> Path | None:
    """Return the file that an import would load: a package first, and compiled forms too."""
    base = folder.joinpath(*module.split("."))
    suffixes = importlib.machinery.all_suffixes()
    candidates = (Path(f"{stem}{end}") for stem in (base / "__init__", base) for end in suffixes)
    return next((path for path in candidates if path.is_file()), None)


def _by_file(file: Path, top: Path) -> FoundScript:
    """Name a script as a part of its package if it has one, so that relative imports work."""
    names, home = [file.stem.replace(".", "_")], file.parent
    while home != top and home.name != "code" and (home / "__init__.py").is_file():
        names.insert(0, home.name)
        home = home.parent
    return FoundScript(Script(".".join(names), file), (home, file.parent))


def fetch_submitted(location: str, scratch: Path, mounted: Path | None = None) -> Path | None:
    """Turn SAGEMAKER_SUBMIT_DIRECTORY into a local folder, or None if only the client has it.

    `mounted` is where the SDK's local mode puts the folder of a `file://` location.
    """
    if location.lower().startswith("s3://"):
        return _unpack(_download(location, scratch / "sourcedir.tar.gz"), scratch)
    name = location.removeprefix("file://")
    candidates = [Path(name)]
    if name != location:
        candidates.append(Path(unquote(name)))
        if mounted:
            candidates.append(mounted)
    for path in candidates:
        if path.is_dir():
            return path.absolute()
        if path.is_file():
            return _unpack(path, scratch)
    return None


def _unpack(archive: Path, scratch: Path) -> Path:
    from sageserve.models.archive import unpack

    folder = scratch / "submitted"
    unpack(archive, folder)
    return folder


def _download(url: str, target: Path) -> Path:
    from sageserve.models.aws import AwsService

    bucket, _, key = url[len("s3://") :].partition("/")

    def download(s3: Any) -> None:
        body = s3.get_object(Bucket=bucket, Key=key)["Body"]
        with target.open("wb") as file:
            shutil.copyfileobj(body, file)

    AwsService("s3").call(
        download,
        doing=f"download {url} (SAGEMAKER_SUBMIT_DIRECTORY)",
        advice="It must be a tarball that the execution role may read with s3:GetObject. "
        "Or put the script in the model's code/ folder, which needs no network.",
    )
    return target
