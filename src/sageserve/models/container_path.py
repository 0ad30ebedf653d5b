"""Advice for a model that names its folder in the container, and so cannot run outside one."""

import re
import shlex
from pathlib import Path

_IN_CONTAINER = Path("/opt/ml/model")
_MENTION = re.compile(rf"(?<![\w.-]){_IN_CONTAINER}(?![\w-])")


def container_path_advice(failure: str, model: Path) -> str | None:
    """Say why the model cannot run here, if the text of its failure names the container's folder.

    `model` is the user's folder or tarball. The script's source is not searched, since many
    scripts name that folder only as an unused default.
    """
    model = model.absolute()
    if not _MENTION.search(failure) or model == _IN_CONTAINER:
        return None
    unpacking, folder = "", model
    if model.is_file():
        folder = model.with_name(f"{model.name}.unpacked")
        archive, target = shlex.quote(str(model)), shlex.quote(str(folder))
        unpacking = f"  mkdir -p {target} && tar xf {archive} -C {target}\n"
    mount = shlex.quote(f"{folder}:{_IN_CONTAINER}:ro")
    return (
        f"The model names {_IN_CONTAINER}, which is its folder only inside the container. If the "
        "script is yours, build its paths from the model_dir that model_fn is given. If it is "
        "generated, as ModelBuilder's is, build the image (see docs/reference/deployment.md) and "
        "try the model there, with -e for each of its variables:\n"
        f"{unpacking}  docker run -p 127.0.0.1:8080:8080 -v {mount} sageserve:cpu serve"
    )
