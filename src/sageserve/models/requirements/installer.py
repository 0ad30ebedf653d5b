"""Giving each requirements file a virtual environment that holds what the image lacks."""

import asyncio
import logging
import shutil
import site
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from sageserve.config.settings import Settings
from sageserve.errors import ModelError
from sageserve.models.files import file_error
from sageserve.models.layout.contents import Layout
from sageserve.system.tasks import in_thread, in_thread_shielded

if TYPE_CHECKING:  # Most models have no requirements, so `packaging` is imported on demand.
    from sageserve.models.requirements.reader import RequirementsFile

log = logging.getLogger(__name__)


@dataclass
class _Environment:
    """A virtual environment that is built or being built. The build's result is its Python."""

    build: "asyncio.Task[Path | None]"
    users: int = 0  # The callers that await the build or hold its result.

    def hold(self) -> None:
        self.users += 1

    def release(self) -> None:
        self.users -= 1

    @property
    def python(self) -> Path | None:
        built = self.build.done() and not self.build.cancelled() and not self.build.exception()
        return self.build.result() if built else None


class Installer:
    """Installs requirements into a bounded cache of virtual environments, all inside `folder`.

    Use it from one event loop.
    """

    def __init__(
        self, settings: Settings, environ: Mapping[str, str], folder: Path, keep: int = 8
    ) -> None:
        self._settings = settings
        self._environ = environ
        self._folder = folder.absolute()
        self._keep = keep
        # The environments by their fingerprint and base, the least recently used first.
        self._known: dict[tuple[str, Path | None], _Environment] = {}
        self._removals: set[asyncio.Future[None]] = set()

    async def install(self, layout: Layout, base: Path | None = None) -> Path | None:
        """`acquire` a layout's requirements, if it has any and the settings allow it."""
        if layout.requirements is None:
            return None
        if not self._settings.install_requirements:
            log.info("SAGESERVE_INSTALL_REQUIREMENTS is false: skipping %s.", layout.requirements)
            return None
        return await self.acquire(layout.requirements, base=base)

    async def acquire(self, requirements: Path, *, base: Path | None = None) -> Path | None:
        """Return a Python that meets the requirements, or None if ours (or `base`) does.

        `base` is a Python returned earlier, whose packages are visible in the new one too.
        """
        missing = await in_thread(self._read, requirements.absolute(), base)
        if missing is None:
            log.info("Everything in %s is installed already.", requirements)
            return None
        wanted, fingerprint = missing
        key = (fingerprint, base)
        if key not in self._known:
            self._known[key] = _Environment(asyncio.create_task(self._build(wanted, base)))
        environment = self._known[key]
        environment.hold()
        try:
            # Shielded, since other callers may be waiting for the same build.
            python = await asyncio.shield(environment.build)
        except BaseException:
            environment.release()
            if environment.python is None and (environment.build.done() or not environment.users):
                if self._known.get(key) is environment:
                    del self._known[key]
                environment.build.cancel()
                await asyncio.wait([environment.build])
            raise
        if python is None:  # Nothing was installed. The entry stays, so pip is not run again.
            environment.release()
            self._trim()
        return python

    def release(self, python: Path | None) -> None:
        """Give back what `acquire` returned."""
        for key, environment in self._known.items():
            if python and environment.python == python:
                environment.release()
                self._known[key] = self._known.pop(key)
                break
        self._trim()

    def _trim(self) -> None:
        """Remove the least recently used of the unused environments, until `keep` are left."""
        while True:
            bases = {base for _, base in self._known if base}
            unused = [
                key
                for key, environment in self._known.items()
                if not environment.users and environment.python not in bases
            ]
            if len(unused) <= self._keep:
                return
            if python := self._known.pop(unused[0]).python:
                removal = asyncio.ensure_future(in_thread(_remove, python.parents[1]))
                self._removals.add(removal)
                removal.add_done_callback(self._removals.discard)

    def _read(self, path: Path, base: Path | None) -> "tuple[RequirementsFile, str] | None":
        """Return a requirements file and its fingerprint, or None if it is satisfied already."""
        from sageserve.models.requirements.reader import read_requirements
        from sageserve.models.requirements.satisfied import is_satisfied

        try:
            wanted = read_requirements(path, self._environ)
            visible = [str(_site_folder(base)), *sys.path] if base else sys.path
            return None if is_satisfied(wanted, visible) else (wanted, wanted.fingerprint())
        except OSError as error:
            raise file_error(f"read {path}", error) from error
        except ModelError as error:
            raise _with_skip_advice(error) from error

    async def _build(self, wanted: "RequirementsFile", base: Path | None) -> Path | None:
        """Install into a new environment, and return its Python, or None if nothing was missing."""
        from sageserve.models.requirements.pip import Pip, list_versions, protect_worker, sign_in

        log.info("Installing %s.", wanted.path)
        arn, started = self._settings.repository_arn, time.monotonic()
        try:
            index = await in_thread(sign_in, arn) if arn else None
        except ModelError as error:
            raise _with_skip_advice(error) from error
        home: Path | None = None
        installed: dict[str, str] = {}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            home = Path(tempfile.mkdtemp(prefix="env-", dir=self._folder))
            python, work = home / "bin" / "python", home / "work"
            await in_thread_shielded(_create, python, work, base)
            copy = await in_thread_shielded(wanted.write_copy, work / "requirements")
            pip = Pip(python, copy, wanted.path, work, self._environ, index)
            await pip.install()
            installed = await protect_worker(pip, _site_folder(python), wanted.path)
            await in_thread_shielded(_remove, work)
        except OSError as error:
            raise _with_skip_advice(file_error(f"install {wanted.path}", error)) from error
        finally:
            if home is not None and not installed:
                await in_thread_shielded(_remove, home)
        names = list_versions(installed) or "nothing"
        log.info("Installed %s in %.1f s.", names, time.monotonic() - started)
        return python if installed else None


def _create(python: Path, work: Path, base: Path | None) -> None:
    """Create an empty environment that also sees the packages of `base`, or else ours."""
    import venv

    venv.EnvBuilder(symlinks=True).create(python.parents[1])
    work.mkdir()
    # --system-site-packages would miss the packages of a virtual environment that we run in.
    ours = {*site.getsitepackages(), site.getusersitepackages()}
    folders = [str(_site_folder(base))] if base else [path for path in sys.path if path in ours]
    # addsitedir also reads the .pth files there, on which editable installs depend. The name
    # sorts last, so that whatever is installed here comes first.
    lines = [f"import site; site.addsitedir({folder!a})\n" for folder in folders]
    (_site_folder(python) / "~image.pth").write_text("".join(lines))


def _site_folder(python: Path) -> Path:
    return next(python.parents[1].glob("lib/python*/site-packages"))


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _with_skip_advice(error: ModelError) -> ModelError:
    """Add to an error how the installation can be skipped."""
    return type(error)(f"{error} SAGESERVE_INSTALL_REQUIREMENTS=false skips this step.")
