"""Keep a model's pins from breaking the packages that our worker itself imports."""

import importlib.metadata
import logging
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sageserve.errors import ModelError
from sageserve.models.requirements.pip import Pip
from sageserve.models.requirements.satisfied import versions_in
from sageserve.system.tasks import in_thread

logger = logging.getLogger(__name__)

# Not torch or numpy: those are the model's to choose, since its answers depend on them.
_NEEDED = ("orjson", "psutil", "sagemaker-inference", "torchserve")
# Any other copy would hide our own.
_TOOLKITS = ("sagemaker-pytorch-inference", "sageserve", "torchserve-nightly")


async def protect(pip: Pip, site: Path, requirements: Path) -> dict[str, str]:
    """Undo the pins that we cannot follow, and try the rest. Returns what is left in `site`."""
    installed = await in_thread(versions_in, site)
    if unfit := await in_thread(_unfit, installed):
        logger.warning(
            "%s asks for %s, which our worker cannot run with. The image's own is used instead. "
            "Remove the pin.", requirements, list_versions(unfit),
        )  # fmt: skip
        await pip.uninstall(unfit)
        installed = await in_thread(versions_in, site)
    replacing = await in_thread(_hiding, site)
    if "torch" in replacing:
        logger.warning(
            "%s replaces the image's torch with version %s. That slows every start, and the "
            "new build may not suit this machine's GPU. Remove the pin if you can.",
            requirements, installed["torch"],
        )  # fmt: skip
    if replacing and (output := await pip.try_import("sageserve.worker.main")):
        named = {n: v for n, v in replacing.items() if n.replace("-", "_") in output.lower()}
        error = ModelError(
            f"{requirements} replaces the image's packages with {list_versions(named or replacing)}"
            f", and then our worker cannot start: {output.splitlines()[-1].rstrip('.')}. "
            "Loosen or remove that pin."
        )
        error.details = output
        raise error
    return installed


def list_versions(packages: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in sorted(packages.items()))


def _unfit(installed: Mapping[str, str]) -> dict[str, str]:
    ours = map(Requirement, importlib.metadata.requires("sageserve") or ())
    limits = {canonicalize_name(need.name): need.specifier for need in ours}
    return {
        name: version
        for name, version in installed.items()
        if name in _TOOLKITS
        or (name in _NEEDED and not limits[canonicalize_name(name)].contains(version, True))
    }


def _hiding(site: Path) -> dict[str, str]:
    """The packages there with a module that the image has too, under whatever package name."""

    def hides(package: importlib.metadata.Distribution) -> bool:
        modules = {file.parts[0].partition(".")[0] for file in package.files or ()}
        return any(map(find_spec, filter(str.isidentifier, modules - {"__pycache__"})))

    found = filter(hides, importlib.metadata.Distribution.discover(path=[str(site)]))
    return {canonicalize_name(package.name): package.version for package in found}
