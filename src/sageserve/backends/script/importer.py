"""Importing a user's script or handler, so that its own modules win over installed ones."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType

from sageserve.errors import ModelError

# The running worker depends on these, and their native parts cannot be loaded twice.
_IRREPLACEABLE = {"__main__", "numpy", "sageserve", "torch", "ts", *sys.stdlib_module_names}
_BACKENDS = os.path.dirname(os.path.dirname(__file__))
_ALIASES = os.path.join(_BACKENDS, "huggingface", "aliases")


def own_modules(folders: Sequence[str]) -> set[str]:
    """List the names of the top-level modules and packages in these folders."""
    names = set()
    for folder in filter(os.path.isdir, folders):
        for entry in os.listdir(folder):
            if entry.endswith(".py"):
                names.add(entry.removesuffix(".py"))
            elif "." not in entry and os.path.isfile(os.path.join(folder, entry, "__init__.py")):
                names.add(entry)
    return names


def leading_paths(folders: Sequence[str]) -> list[str]:
    """Return those of a model's import paths that come before the installed packages.

    A `lib` that is a package is the project's own code, so `lib/yaml` is not meant to be `yaml`.
    """
    packages = {f for f in folders[1:] if os.path.isfile(os.path.join(f, "__init__.py"))}
    return [f for f in folders if not (f in packages and os.path.basename(f) == "lib")]


def put_first(folders: Sequence[str]) -> None:
    """Put folders on the import path, and forget imported modules that they shadow."""
    first = leading_paths(folders)
    installed = [entry for entry in sys.path if entry not in folders]
    sys.path[:] = [*first, *installed, *(folder for folder in folders if folder not in first)]
    sys.path.append(_ALIASES)
    # Going through all modules' names writes to their pages, which costs a fork megabytes.
    if shadowed := {name for name in own_modules(first) - _IRREPLACEABLE if name in sys.modules}:
        for name in [name for name in sys.modules if name.partition(".")[0] in shadowed]:
            del sys.modules[name]


def import_script(name: str, file: str | None = None) -> ModuleType:
    """Import a module under `name`. With a `file`, no other module of that name can stand in."""
    try:
        if file is None or _file_of(name) == os.path.realpath(file):
            return importlib.import_module(name)
        return _import_file(name, file)
    except ModuleNotFoundError as error:
        raise _explain_missing_module(error) from error


def import_handler(handler: str) -> ModuleType:
    """Import the module of a TorchServe handler, which is named as in a manifest.

    TorchServe's own loader would hide a failed import behind a search of its built-in handlers.
    """
    location = handler.partition(":")[0]
    name = os.path.basename(location).removesuffix(".py")
    file = next((f for f in (location, f"{location}.py") if os.path.isfile(f)), None)
    if not name:
        raise ModelError(
            "The archive's manifest names no handler. Build it with `--handler`, "
            "or set TS_DEFAULT_SERVICE_HANDLER."
        )
    if file is None and "." not in name and importlib.util.find_spec(name) is None:
        if importlib.util.find_spec(f"ts.torch_handler.{name}") is None:
            raise ModelError(
                f"The handler {handler!r} is not a file, an installed module or one of "
                "TorchServe's own. Add it to the model, or correct its name."
            )
        name = f"ts.torch_handler.{name}"
    if file and (folder := os.path.dirname(os.path.abspath(file))) not in sys.path:
        sys.path.append(folder)  # As in TorchServe, a handler may import its neighbours.
    return import_script(name, file and os.path.abspath(file))


def _explain_missing_module(error: ModuleNotFoundError) -> ModelError:
    """Say which of the user's files imports the missing module, and how to add it."""
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [file for file in files if "importlib" not in file and not file.startswith(_BACKENDS)]
    where = f", which {own[-1]} imports" if own else ""
    return ModelError(
        f"ModuleNotFoundError: {error}{where}. Add its package to the model's requirements file "
        "(code/requirements.txt, or `torch-model-archiver --requirements-file`) or to the image."
    )


def _file_of(name: str) -> str | None:
    """Return the file that an import of this name would run."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return os.path.realpath(spec.origin) if spec and spec.origin else None


def _import_file(name: str, file: str) -> ModuleType:
    if name in sys.modules:
        name = f"{name}_script"  # A script called `code.py` must not replace the library.
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ModelError(f"{file} cannot be imported. The script must be a .py file.")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
