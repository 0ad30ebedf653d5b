"""Installing a model's requirements, if it has any and the settings allow it."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from sageserve.config.settings import Settings
from sageserve.models.layout.contents import Layout

if TYPE_CHECKING:
    from sageserve.models.requirements.environments import Environments

log = logging.getLogger(__name__)


class Installer:
    def __init__(self, settings: Settings, environ: Mapping[str, str], folder: Path) -> None:
        self._settings = settings
        self._environ = environ
        self._folder = folder
        self._environments: Environments | None = None

    async def install(self, layout: Layout, base: Path | None = None) -> Path | None:
        """The Python that has a layout's requirements, if ours (or `base`) does not."""
        if layout.requirements is None:
            return None
        if not self._settings.install_requirements:
            log.info("SAGESERVE_INSTALL_REQUIREMENTS is false: skipping %s.", layout.requirements)
            return None
        if self._environments is None:
            # Imported here, since most models never need it.
            from sageserve.models.requirements.environments import Environments

            self._environments = Environments(
                self._folder, environ=self._environ, repository_arn=self._settings.repository_arn
            )
        return await self._environments.acquire(layout.requirements, base=base)

    def release(self, python: Path | None) -> None:
        if python and self._environments:
            self._environments.release(python)
