"""Importing a user's script or handler, so that its own modules win over installed ones."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from sageserve.errors import ModelError

# The running worker depends on these, and their native parts cannot be loaded twice.
_IRREPLACEABLE = {"__main__", "numpy", "sageserve", "torch", "ts", *sys.stdlib_module_names}
_BACKENDS = os.path.dirname(os.path.dirname(__file__))
_ALIASES = os.path.join(_BACKENDS, "huggingface", "aliases")


def own_modules(folders: Sequence[str]) -> set[str]:
    """The top-level modules and packages in these folders."""
    names = set()
    for folder in filter(os.path.isdir, folders):
        for entry in os.listdir(folder):
            if entry.endswith(".py"):
                names.add(entry.removesuffix(".py"))
            elif "." not in entry and os.path.isfile(os.path.join(folder, entry, "__init__.py")):
                names.add(entry)
    return names


def leading(folders: Sequence[str]) -> list[str]:
    """Those that come before installed packages.

    A `lib` that is a package is the project's own code, so `lib/yaml` is not meant to be `yaml`.
    """
    packages = {f for f in folders[1:] if os.path.isfile(os.path.join(f, "__init__.py"))}
    return [f for f in folders if not (f in packages and os.path.basename(f) == "lib")]


def put_first(folders: Sequence[str]) -> None:
    """Put folders on the import path, and forget imported modules that they shadow."""
    first = leading(folders)
    installed = [entry for entry in sys.path if entry not in folders]
    sys.path[:] = [*first, *installed, *(folder for folder in folders if folder not in first)]
    sys.path.append(_ALIASES)
    shadowed = own_modules(first) - _IRREPLACEABLE
    for name in [name for name in sys.modules if name.partition(".")[0] in shadowed]:
        del sys.modules[name]


def import_script(name: str, file: str | None = None) -> ModuleType:
    """Import a module under `name`. With a `file`, no other module of that name can stand in."""
    try:
        if file is None or _file_of(name) == os.path.realpath(file):
            return importlib.import_module(name)
        return _import_file(name, file)
    except ModuleNotFoundError as error:
        raise missing_module(error) from error


def import_handler(handler: str) -> str:
    """Import a handler's module, and return the handler as TorchServe's loader should be given it.

    Left to itself, that loader hides a failed import behind a search of its built-in handlers.
    """
    location, colon, function = handler.partition(":")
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
    return import_script(name, file and os.path.abspath(file)).__name__ + colon + function


def missing_module(error: ModuleNotFoundError) -> ModelError:
    importer = None
    frame = error.__traceback__
    while frame:
        file = frame.tb_frame.f_code.co_filename
        if "importlib" not in file and not file.startswith(_BACKENDS):
            importer = file
        frame = frame.tb_next
    where = f", which {importer} imports" if importer else ""
    return ModelError(
        f"ModuleNotFoundError: {error}{where}. Add its package to the model's requirements file "
        "(code/requirements.txt, or `torch-model-archiver --requirements-file`) or to the image."
    )


def _file_of(name: str) -> str | None:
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
