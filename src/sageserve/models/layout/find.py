"""Work out what a model folder holds: its root, its script or archive, and its requirements."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from sageserve.errors import ModelError
from sageserve.models.files import entries, file_error, is_weights, name_some
from sageserve.models.layout import manifest
from sageserve.models.layout.contents import FoundScript, Layout, Script
from sageserve.models.layout.program import DEFAULT_PROGRAM, Program, fetch_submitted, list_scripts
from sageserve.models.mlflow_model import MLMODEL
from sageserve.models.source import is_blank, mentions_hook

REQUIREMENTS = "requirements.txt"
CONFIG = "model-config.yaml"


def find_layout(
    folder: Path,
    *,
    program: str | None,
    submit_directory: str | None,
    scratch: Path,
    multi_model: bool = False,
    shared: Layout | None = None,
    may_be_empty: bool = False,
) -> Layout:
    """Describe the model in `folder`. Whatever has to be unpacked goes to `scratch`.

    `shared` comes from `find_shared`. `may_be_empty` is for a model that will be downloaded.
    """
    folder = folder.absolute()
    wanted = Program(program or DEFAULT_PROGRAM)
    with _reading(folder):
        root = find_root(folder, wanted)
        layout = _own_layout(root, wanted, scratch, multi_model=multi_model)
        # The submit directory comes last, since the SDK often sets it to a path on the client.
        if layout is None:
            if not multi_model:
                mounted = folder.with_name("code")
                shared = _outside_layout(
                    wanted, submit_directory, scratch, wanted.is_default, mounted
                )
            elif shared is None and (found := wanted.installed()):
                shared = Layout(root, found.script, import_paths=found.folders)
            if shared is not None:
                layout = _borrow_script(root, shared, scratch, multi_model=multi_model)
            elif may_be_empty and wanted.is_default and not entries(root):
                layout = _borrow_script(root, Layout(root), scratch, multi_model=multi_model)
            else:
                # With no script to expect another `model_dir`, more kinds of file mark the root.
                root = find_root(folder, wanted, markers=(CONFIG, MLMODEL))
                layout = _without_script(root, program, submit_directory, multi_model=multi_model)
        layout = _without_blank_script(layout)
    if root != folder:
        layout = layout.with_note(f"The model lies under an extra top folder, in {root}.")
    return layout


def find_shared(
    *, program: str | None, submit_directory: str | None, scratch: Path
) -> Layout | None:
    """Find the script that a multi-model endpoint lends to models that have none."""
    wanted = Program(program or DEFAULT_PROGRAM)
    with _reading(submit_directory or program):
        return _outside_layout(wanted, submit_directory, scratch, is_optional=True)


@contextlib.contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise file_error(f"read {what}", error) from error


def find_root(folder: Path, wanted: Program, markers: tuple[str, ...] = ()) -> Path:
    """Step into the folders that wrap a model, as `tar czf model.tar.gz my-model` makes them."""
    root = folder
    while not (_holds_model(root, wanted) or _has_any(root, markers)):
        inside = entries(root)
        if len(inside) != 1 or not inside[0].is_dir() or _leads_back(inside[0]):
            return folder
        root = inside[0]
    return root


def _has_any(folder: Path, names: tuple[str, ...]) -> bool:
    return any((folder / name).is_file() for name in names)


def _leads_back(path: Path) -> bool:
    """Return whether a path is a link to one of its own parents."""
    return path.resolve() in {parent.resolve() for parent in path.parents}


def _holds_model(folder: Path, wanted: Program) -> bool:
    return (
        (folder / "code").is_dir()
        or manifest.has_manifest(folder)
        or bool(wanted.at(folder) or wanted.by_base_name(folder))
        or any(p.is_file() and (is_weights(p) or p.suffix == ".mar") for p in entries(folder))
    )


def _own_layout(root: Path, wanted: Program, scratch: Path, *, multi_model: bool) -> Layout | None:
    """Return the layout of a model that brings its own script or archive, or else None."""
    # Scripts in an unzipped archive are its handler's files, whatever their names.
    unzipped = manifest.read_manifest(root, root) if manifest.has_manifest(root) else None
    if unzipped is not None and unzipped.native_handler != "":
        return unzipped

    found = _own_script(root, wanted)
    if found is None and multi_model:
        found = _own_script(root, Program(DEFAULT_PROGRAM))
    archives = manifest.find_archives(root)
    if found is not None:
        layout = _plain_layout(root, found)
        if archives:
            names = name_some(archives, root)
            layout = layout.with_note(f"Ignoring {names}: a script beats an archive beside it.")
        return layout
    if unzipped is not None or not archives or manifest.has_torchscript(root):
        return unzipped
    # One program name cannot fit every model of a multi-model endpoint, so there it is optional.
    if multi_model or wanted.is_default:
        return manifest.open_archive(archives, root, scratch)
    if wanted.installed():
        return None
    layout = manifest.open_archive(archives, root, scratch)
    return layout if _own_script(layout.root, wanted) else None


def _own_script(root: Path, wanted: Program) -> FoundScript | None:
    # Exact paths come before the search by base name, which is a guess.
    code = root / "code"
    return wanted.at(code) or wanted.at(root) or wanted.below(code) or wanted.by_base_name(root)


def _outside_layout(
    wanted: Program,
    submit_directory: str | None,
    scratch: Path,
    is_optional: bool,
    mounted: Path | None = None,
) -> Layout | None:
    """Return the layout of a script that is in the image or in the submit directory.

    `is_optional` says that the defaults would be used if the script is missing.
    """
    if found := wanted.installed():
        return Layout(scratch, found.script, import_paths=found.folders)
    code = fetch_submitted(submit_directory, scratch, mounted) if submit_directory else None
    if code is None:
        return None
    if (found := wanted.at(code) or wanted.below(code)) is None:
        if is_optional:
            wanted.refuse_unnamed_script(code, blank=code / wanted.file_name)
        return None
    return Layout(
        root=code,
        script=found.script,
        import_paths=_folders(*found.folders, code, code / "lib"),
        requirements=_first_file(REQUIREMENTS, code, *found.folders),
        notes=(f"The script comes from SAGEMAKER_SUBMIT_DIRECTORY, {submit_directory}.",),
    )


def _plain_layout(root: Path, found: FoundScript | None = None) -> Layout:
    """Return the layout of a model that is not an archive."""
    code = root / "code"
    nested = [folder for folder in (found.folders if found else ()) if folder != root]
    layout = Layout(
        root=root,
        script=found.script if found else None,
        import_paths=_folders(*nested, code, root, code / "lib"),
        requirements=_first_file(REQUIREMENTS, code, *nested),
        config_file=_first_file(CONFIG, root, code),
    )
    if layout.requirements is None and (root / REQUIREMENTS).is_file():
        # This file is often left from training, and its pins could break a model that works.
        text = f"{root / REQUIREMENTS} is not installed. Move it into code/ if it is needed."
        is_from_mlflow = (root / MLMODEL).is_file()  # MLflow writes one for every model.
        return layout.with_note(text) if is_from_mlflow else layout.with_warning(text)
    return layout


def _borrow_script(root: Path, lender: Layout, scratch: Path, *, multi_model: bool) -> Layout:
    """Return the layout of a model that uses the script of `lender`."""
    if not root.is_dir():
        # A script may fetch its own weights, but it still needs a working folder.
        root = scratch / "model"
        root.mkdir()
    own = _plain_layout(root)
    layout = replace(
        own,
        script=lender.script,
        import_paths=_folders(*lender.import_paths, *own.import_paths),
        notes=lender.notes,
    )
    if multi_model or lender.requirements is None:
        return layout
    if own.requirements is not None:
        layout = layout.with_warning(
            f"{own.requirements} is not installed: the script has its own {REQUIREMENTS}."
        )
    return replace(layout, requirements=lender.requirements)


def _without_script(
    root: Path, program: str | None, submit_directory: str | None, *, multi_model: bool
) -> Layout:
    """Fall back on the default handlers, where that cannot be against the user's wishes."""
    wanted = Program(program or DEFAULT_PROGRAM)
    if not entries(root):
        state = "is empty" if root.is_dir() else "does not exist or is not a folder"
        also = f", and the program {program!r} was not found elsewhere" if program else ""
        raise ModelError(
            f"The model folder {root} {state}{also}. It must hold the model's file, its script in "
            "code/, or a .mar archive. Check the model's data location or the folder's mount."
        )

    if not any(map(is_weights, entries(root))):
        manifest.refuse_workflows(root)
    layout = _plain_layout(root)
    scripts = list_scripts(root)
    # A file in the root with no hook in it is a model's class or a training script.
    has_script = any(path.parent != root or mentions_hook(path) for path in scripts)
    searched = f"{root}, the installed modules"
    if submit_directory and not multi_model:
        searched += f", SAGEMAKER_SUBMIT_DIRECTORY ({submit_directory})"
    missing = f"The program {wanted.name!r} was not found (looked in {searched})."
    if scripts:
        missing += f" The model's scripts are: {name_some(scripts, root)}."
        advice = "Set SAGEMAKER_PROGRAM (the SDK's entry_point) to the one that has your functions."
    else:
        missing += " The model holds no script."
        advice = "To use one, put it in the model's code/ folder."

    if multi_model or wanted.is_default:
        wanted.refuse_unnamed_script(root, blank=root / "code" / DEFAULT_PROGRAM)
    if program and not (multi_model or (wanted.is_default and not has_script)):
        if layout.requirements and wanted.module == program:
            note = f"{missing} Expecting {REQUIREMENTS} to install it."
            return replace(layout, script=Script(program)).with_warning(note)
        raise ModelError(f"{missing} {advice}")
    if archives := manifest.find_archives(root):
        layout = layout.with_warning(
            f"Ignoring {name_some(archives, root)} and serving the TorchScript file beside it. "
            "To serve the archive, leave that file out of the model."
        )
    if program or has_script:
        return layout.with_warning(f"{missing} Using the default handlers. {advice}")
    return layout.with_note("The model has no script, so the default handlers are used.")


def _without_blank_script(layout: Layout) -> Layout:
    """Drop an empty inference.py from a layout, since that file asks for the defaults."""
    file = layout.script.file if layout.script else None
    if file and file.name == DEFAULT_PROGRAM and file.is_file() and is_blank(file):
        note = f"{file} is empty, so the default handlers are used."
        return replace(layout, script=None).with_note(note)
    return layout


def _folders(*paths: Path) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(path for path in paths if path.is_dir()))


def _first_file(name: str, *folders: Path) -> Path | None:
    return next((folder / name for folder in folders if (folder / name).is_file()), None)
