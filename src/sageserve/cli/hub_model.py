"""A MODEL argument that is the id of a model on the Hugging Face Hub.

The server downloads such a model, exactly as it does for HF_MODEL_ID on SageMaker. But the argument
may be a mistyped path, so a child process (`main`) first asks the Hub whether the model exists. A
child sees the variables given with --env, and can be stopped if the Hub never answers. `config`
starts no server, so for that the same child fetches the small files that tell a model's kind.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from sageserve.cli import terminal
from sageserve.cli.model_folder import temp_folder
from sageserve.config.settings import Settings
from sageserve.errors import NEEDS_TRANSFORMERS
from sageserve.models.huggingface.file_names import ADAPTER_CONFIG, CONFIG, MODULES
from sageserve.system import processes

_LOOKUP_SECONDS = 15
_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_FILE_NAME = re.compile(
    r".*\.(tar|t?gz|bz2|xz|zip|[mw]ar|pt[2h]?|pkl|bin|ckpt|onnx|safetensors|csv|jsonl?|ya?ml|py)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class HubId:
    """A MODEL that names no file or folder, and has the form of an id on the Hub."""

    name: str

    def __str__(self) -> str:
        return self.name


class ModelArgument(click.Path):
    """Reads a MODEL as a path, unless there is no such path and it could be a Hub id."""

    def __init__(self) -> None:
        super().__init__(exists=True, path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not os.path.lexists(value) and _could_be_id(str(value)):
            return HubId(value)
        return super().convert(value, param, ctx)


def _could_be_id(name: str) -> bool:
    """Tell an id from a mistyped path, which is private and must not be sent to the Hub."""
    if not _HUB_ID.fullmatch(name) or _FILE_NAME.fullmatch(name):
        return False
    return not os.path.isdir(os.path.dirname(name))


def resolve_model(model: Path | HubId, given: dict[str, str]) -> tuple[Path, dict[str, str]]:
    """Return a model's path, and the command line's variables with those that the model needs.

    A Hub model gets HF_MODEL_ID and an empty folder, which lasts until the command ends.
    """
    if isinstance(model, Path):
        return model, given
    if given.get("HF_MODEL_ID", model.name) != model.name:
        raise _neither(model, "--env names another model in HF_MODEL_ID. Leave out one of them.")
    given = given | {"HF_MODEL_ID": model.name}
    settings = Settings.read({**os.environ, **given})
    if settings.toolkit == "pytorch":
        raise _neither(model, "SAGESERVE_TOOLKIT=pytorch rules that out. Unset it.")
    if settings.submit_directory:  # Without this, a script with a model_fn would get no download.
        given["SAGESERVE_TOOLKIT"] = "huggingface"
    elif os.path.isfile(program := given.get("SAGEMAKER_PROGRAM", "")):
        raise _neither(
            model,
            f"such a model has no folder in which to find --program {program}. Name the script's "
            "folder with -e SAGEMAKER_SUBMIT_DIRECTORY=/full/path.",
        )
    if problem := _ask_hub(model, given):
        raise _neither(model, problem)
    terminal.err.print(f"There is no path {model}, so this is the Hub's model of that name.")
    folder = click.get_current_context().with_resource(temp_folder()) / model.name
    folder.mkdir(parents=True)
    return folder, given


def fetch_configs(model: HubId, given: Mapping[str, str], folder: Path) -> str:
    """Put a Hub model's config files, and no weights, in a folder. Return why that fails, if so."""
    return _ask_hub(model, given, str(folder))


def _neither(model: HubId, problem: str) -> click.UsageError:
    """Explain why MODEL is neither a path nor a usable id."""
    return click.UsageError(
        f"There is no file or folder {model}. It could also be the id of a model on the Hugging "
        f"Face Hub, but {problem}"
    )


def _ask_hub(model: HubId, given: Mapping[str, str], folder: str = "") -> str:
    """Run `main` in a child, and return the problem that it prints, or nothing."""
    environ = {**os.environ, **given}
    settings = Settings.read(environ)
    if token := settings.hf_token or settings.hf_api_token:
        environ["HF_TOKEN"] = token
    revision = settings.hf_revision or ""
    command = processes.python_command(sys.executable, __name__, model.name, revision, folder)
    try:
        with terminal.spinner(f"Looking for {model} on the Hub"):
            done = subprocess.run(
                command, env=environ, capture_output=True, text=True, timeout=_LOOKUP_SECONDS
            )
    except subprocess.TimeoutExpired:
        return f"the Hub has not answered in {_LOOKUP_SECONDS} s."
    if done.returncode:
        return f"the search for it {processes.describe_exit(done.returncode)}."
    return done.stdout.strip()


def main() -> None:
    """Look a model up, or with a folder fetch its config files. Print why that fails, if so."""
    name, revision, folder = sys.argv[1:]
    try:
        from huggingface_hub import constants, get_token, model_info
    except ImportError:
        print(f"it cannot be fetched. {NEEDS_TRANSFORMERS}")
        return
    cached = Path(constants.HF_HUB_CACHE).glob(f"models--{name.replace('/', '--')}/snapshots/*")
    if not folder and any(cached):
        return
    try:
        has_token = bool(get_token())
    except OSError as error:
        print(f"the saved token cannot be read ({error}). Mend that, or point HF_HOME elsewhere.")
        return
    try:
        if folder:
            _copy_configs(name, revision or None, folder)
        else:
            model_info(name, revision=revision or None)
    except Exception as error:
        print(_explain(error, has_token))


def _copy_configs(name: str, revision: str | None, folder: str) -> None:
    """Copy a model's config files from the cache if it has the model, or else from the Hub.

    Nothing is added to the cache, where a model without its weights could pass for a whole one.
    """
    from huggingface_hub import hf_hub_download, model_info, try_to_load_from_cache

    names = (CONFIG, ADAPTER_CONFIG, MODULES)
    found = (try_to_load_from_cache(name, each, revision=revision) for each in names)
    if cached := [file for file in found if isinstance(file, str)]:
        for file in cached:
            shutil.copy(file, folder)
        return
    for file_info in model_info(name, revision=revision).siblings or ():
        if file_info.rfilename in names:
            hf_hub_download(name, file_info.rfilename, revision=revision, local_dir=folder)


def _explain(error: Exception, has_token: bool) -> str:
    """Put a failed search into words. The error's own text is left out: it may quote the token."""
    kind = type(error).__name__
    status = getattr(getattr(error, "response", None), "status_code", None)
    if "Revision" in kind:
        return "that model has no revision like the one in HF_MODEL_REVISION."
    if "Offline" in kind:
        return "it is not in the cache, and the Hub's offline mode is on."
    if "Validation" in kind:
        return "the Hub allows no such name."
    if status in (401, 403, 404) and has_token:
        return "the Hub has no such model that your token may read."
    if status in (401, 403, 404):
        return "the Hub has no such public model. A private or gated one needs HF_TOKEN."
    if status:
        return f"the Hub answered with status {status}."
    return f"the Hub cannot be reached ({kind})."
