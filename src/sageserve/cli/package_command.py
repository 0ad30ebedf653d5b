"""`sageserve package`: write a SageMaker tarball, or a self-contained TorchServe archive."""

import functools
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

import click

from sageserve.cli import options, terminal
from sageserve.cli.hub_model import HubId
from sageserve.cli.model_folder import open_model
from sageserve.cli.options import option
from sageserve.errors import SageserveError
from sageserve.models.packaging import Package, package_mar, package_tarball

_MAX_LISTED = 20
_FILE = click.Path(dir_okay=False, path_type=Path)
_FOLDER = click.Path(exists=True, file_okay=False, path_type=Path)


@click.command(short_help="Write a model.tar.gz or a self-contained .mar.")
@options.model
@option(
    "-o --output",
    "The file to write. Its extension, .tar.gz or .mar, chooses the format.",
    required=True,
    type=_FILE,
)
@option("--code", "A folder of scripts to add to the archive as code/.", type=_FOLDER)
@option(
    "--program FILE",
    "The name of the inference script.",
    unset="SAGEMAKER_PROGRAM, or inference.py",
    envvar="SAGEMAKER_PROGRAM",
)
@option(
    "--name",
    "The name under which TorchServe registers a .mar.",
    unset="the output's name, without .mar",
)
@options.as_json
def package(
    model: Path | HubId,
    output: Path,
    code: Path | None,
    program: str | None,
    name: str | None,
    as_json: bool,
) -> None:
    """Package MODEL for SageMaker (.tar.gz) or for any TorchServe (.mar).

    The same files always give the same bytes. A .mar carries sageserve's handler, so it runs
    where sageserve is not installed.

    \b
      sageserve package my-model --output model.tar.gz
      sageserve package weights --code src --output model.mar
    """
    if isinstance(model, HubId):
        raise click.UsageError(
            f"There is no file or folder {model}, and a Hub id cannot be packaged. For a model on "
            f"the Hub, deploy with HF_MODEL_ID={model} and no archive, or package the folder that "
            f"`hf download {model} --local-dir FOLDER` writes."
        )
    write: Callable[..., Package]
    if output.suffix.lower() == ".mar":
        write = functools.partial(package_mar, name=name or output.stem)
    elif not output.name.lower().endswith((".tar.gz", ".tgz")):
        raise click.UsageError(f"--output must end in .tar.gz or .mar, not {output.name!r}.")
    elif name:
        raise click.UsageError("Only a .mar has a name. Leave out --name.")
    else:
        write = package_tarball
    if output.resolve() == model.resolve():
        raise click.UsageError(f"{output} is the model itself. Choose another --output.")

    began = time.monotonic()
    with open_model(model) as source, terminal.byte_bar(f"Writing {output.name}") as update:

        def show(done: int, total: int | None) -> None:
            update(completed=done, total=total)

        try:
            result = write(source.folder, output, code=code, program=program, progress=show)
        except SageserveError as error:
            error.reword(source.with_user_paths(str(error)))
            raise
    result = replace(result, warnings=tuple(map(source.with_user_paths, result.warnings)))
    if as_json:
        terminal.show_json(asdict(result))
        return

    own = [file for file in result.files if not file.startswith(("_sageserve", "MAR-INF/"))]
    for file in own[:_MAX_LISTED]:
        terminal.out.print(f"  {file}")
    if others := len(result.files) - len(own[:_MAX_LISTED]):
        what = "more" if len(own) > _MAX_LISTED else "for the manifest and the handler"
        terminal.out.print(f"  and {others:,} {what}", style="dim")
    terminal.out.print(
        f"Wrote {output}: {terminal.counted(len(result.files), 'file')}, "
        f"{terminal.size(result.size)}, in {terminal.duration(time.monotonic() - began)}.",
        style="bold",
    )
    for warning in result.warnings:
        terminal.show_warning(warning)
