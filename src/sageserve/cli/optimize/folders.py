"""The folders of one run: the original and each candidate as they are served, and the output."""

import os
import shutil
import tempfile
from pathlib import Path

import click

from sageserve.cli import options
from sageserve.cli.model_folder import ModelFolder
from sageserve.models.files import by_name, file_error, is_weights, mirror
from sageserve.models.optimized import FOLDER, in_model_folder


def check_output(output: Path, model: Path) -> None:
    """Refuse a folder that cannot be written now, and not after minutes of work."""
    options.require_folder_of(output, "--output")
    if output.resolve().is_relative_to(model.resolve()):
        raise click.UsageError(f"--output {output} is in the model's folder. Choose one beside it.")
    if os.path.lexists(output) and not (output.is_dir() and not os.listdir(output)):
        raise click.UsageError(f"--output {output} exists. Remove it, or choose another.")
    if not os.access(output.resolve().parent, os.W_OK | os.X_OK):
        raise click.UsageError(f"--output {output} cannot be written. Choose another.")


class Folders:
    """Makes copies of a model's folder, so that no script can write to the folder itself."""

    def __init__(self, source: ModelFolder, work: Path) -> None:
        self._origin = source.origin
        self._work = work
        try:
            files = by_name(source.folder).items()
        except OSError as error:
            raise file_error(f"read {source.origin}", error) from error
        self._files = {name: path for name, path in files if name.split("/")[0] != FOLDER}

    def stage(self, name: str, artifact: Path | None = None) -> ModelFolder:
        """Make a folder to serve. Its weights are links to one copy, since they may be large."""
        folder, copy = self._work / name / "model", self._work / "copy"
        try:
            if not copy.exists():
                mirror(self._files, copy, copies=lambda _: True)
            files = by_name(copy) | (in_model_folder(artifact) if artifact else {})
            mirror(files, folder, lambda path: not is_weights(path))
        except OSError as error:
            raise file_error(f"copy {self._origin} to the temp folder", error) from error
        return ModelFolder(folder, self._origin)

    def write(self, artifact: Path, output: Path) -> None:
        """Write the model with an artifact. The output appears only once it is complete."""
        output = output.resolve()
        try:
            draft = Path(tempfile.mkdtemp(prefix=".sageserve-optimize-", dir=output.parent))
            try:
                mirror(
                    self._files | in_model_folder(artifact), draft / "model", copies=lambda _: True
                )
                (draft / "model").replace(output)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        except OSError as error:
            raise file_error(f"write {output}", error) from error
