"""One installation with pip: signing in to an index, running pip, and checking what it did."""

import asyncio
import collections
import contextlib
import logging
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sageserve.errors import ModelError, OutOfResources
from sageserve.system.processes import describe_exit, die_with_parent, kill_group
from sageserve.system.tasks import in_thread

log = logging.getLogger(__name__)

_BACKOFF_SECONDS = (0.5, 2.0)  # The wait before each retry.
_HEARTBEAT_SECONDS = 15  # How often the log says that pip is still at work.
_MAX_OUTPUT_LINES = 100
# These variables would send packages somewhere other than the new environment.
_REDIRECTS = {"PIP_TARGET", "PIP_PREFIX", "PIP_ROOT", "PIP_USER", "PIP_PYTHON", "PIP_SRC"}
_OPTIONS = (
    "--no-input", "--no-user", "--no-cache-dir", "--disable-pip-version-check", "--no-color",
    "--progress-bar=off", "--no-warn-script-location", "--retries=1",
)  # fmt: skip
_PROGRESS = re.compile(r"Collecting |Downloading |Processing |Building |Installing |WARNING: Retry")
_NOISE = re.compile(r"Using pip |Link requires a different|Requirement already satisfied|$")
_REASONS = (  # Patterns for the line that explains a failure, the most telling first.
    r"^Could not fetch URL (?!.*\b404\b).*",
    r"^(.+)\n\s*error: subprocess-exited-with-error",  # The last line of a failed build.
    r"^(?:ERROR: (?!.*for help visit)|(?=[\w.]+Error: ))(.+)",
    r".+",
)
_TRANSIENT = re.compile(
    r"connection error|Connection(Reset|Error| broken| aborted)|timed out|IncompleteRead"
    r"|incomplete-download|too many \d+ error|(429 Client|5\d\d Server) Error|HTTP error (429|5)"
)

_ARN = re.compile(
    r"arn:[^:]+:codeartifact:(?P<region>[a-z0-9]+(?:-[a-z0-9]+)*):(?P<owner>[^:]+)"
    r":repository/(?P<domain>[^/]+)/(?P<repository>[^/]+)"
)
# The worker needs our versions of these. A model may pin torch and numpy: its answers need them.
_NEEDED = ("orjson", "psutil", "sagemaker-inference", "torchserve")
# Any copy of these would hide our own modules.
_TOOLKITS = ("sagemaker-pytorch-inference", "sageserve", "torchserve-nightly")


@dataclass(frozen=True)
class Index:
    """A private package index."""

    url: str
    token: str = field(repr=False)


class Pip:
    """Runs pip on `copy`, a requirements file that the user and our messages know as `original`.

    Everything that pip writes, apart from the packages, goes to `work`.
    """

    def __init__(
        self,
        python: Path,
        copy: Path,
        original: Path,
        work: Path,
        environ: Mapping[str, str],
        index: Index | None,
    ) -> None:
        self._python = python
        self._copy = copy
        self._original = original
        self._work = work
        self._index = index
        self._real_home = Path(environ.get("HOME") or os.path.expanduser("~"))
        self._log = work / "pip.log"
        self._environ = {name: value for name, value in environ.items() if name not in _REDIRECTS}
        self._environ.update(
            HOME=str(work / "home"),
            TMPDIR=str(work),
            XDG_CACHE_HOME=str(work),
            PYTHONDONTWRITEBYTECODE="1",  # Not even bytecode goes to the image's packages.
            PYTHONUNBUFFERED="1",
        )

    async def install(self) -> None:
        """Install the requirements, and retry after a network failure."""
        await in_thread(self._make_home)
        if self._index is not None:
            await in_thread(self._use_index, self._index)
        for pause in (*_BACKOFF_SECONDS, None):
            code, output = await self._run(
                *("-m", "pip", "install", "--requirement", str(self._copy), *_OPTIONS),
                # Only the log says why an index gave nothing. With a log, builds need --verbose.
                *("--log", str(self._log), "--verbose"),
            )
            if code == 0:
                return
            reason = "\n".join([*await in_thread(self._unreachable_pages), *output])
            if pause is None or not _TRANSIENT.search(reason):
                raise _failure(self._original, code, reason)
            log.warning("pip met a network failure. Trying again in %g s.", pause)
            await asyncio.sleep(pause)

    async def uninstall(self, names: Iterable[str]) -> None:
        code, output = await self._run("-m", "pip", "uninstall", "--yes", *names)
        if code:
            raise _failure(self._original, code, "\n".join(output))

    async def try_import(self, module: str) -> str | None:
        """Import a module in the new environment, and return the output if that fails."""
        code, output = await self._run("-c", f"import {module}")
        return "\n".join(output or [f"Python {describe_exit(code)}"]) if code else None

    def _make_home(self) -> None:
        """Make a writable home folder for build tools, with the user's pip and git settings."""
        home = self._work / "home"
        home.mkdir()
        with contextlib.suppress(OSError):
            for path in self._real_home.glob(".*"):
                if path.name != ".cache":
                    (home / path.name).symlink_to(path)

    def _use_index(self, index: Index) -> None:
        """Pass the token in a netrc file: pip puts the index's URL on its builds' command lines."""
        netrc = self._work / "netrc"
        own = Path(self._environ.get("NETRC") or self._real_home / ".netrc")
        others = b""
        with contextlib.suppress(OSError):
            others = own.read_bytes()
        entry = f"\nmachine {urlsplit(index.url).hostname} login aws password {index.token}\n"
        netrc.touch(mode=0o600)
        netrc.write_bytes(others + entry.encode())
        self._environ.update(NETRC=str(netrc), PIP_INDEX_URL=index.url)

    async def _run(self, *arguments: str) -> tuple[int, list[str]]:
        """Run the environment's Python, and return its exit code and its last lines."""
        process = await asyncio.create_subprocess_exec(
            self._python,
            *arguments,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self._work,
            env=self._environ,
            limit=1 << 24,
            start_new_session=True,
            preexec_fn=die_with_parent,
        )
        assert process.stdout is not None
        output: collections.deque[str] = collections.deque(maxlen=_MAX_OUTPUT_LINES)
        reader = asyncio.ensure_future(self._follow(process.stdout, output))
        started = time.monotonic()
        try:
            while not (await asyncio.wait([reader], timeout=_HEARTBEAT_SECONDS))[0]:
                if process.returncode is not None:
                    break  # Something that a build left behind holds the pipe open.
                log.info("pip is still at work after %.0f s.", time.monotonic() - started)
            return await process.wait(), list(output)
        finally:
            kill_group(process.pid)
            reader.cancel()
            await process.wait()

    async def _follow(self, stream: asyncio.StreamReader, output: collections.deque[str]) -> None:
        """Log the lines that show progress, and keep those that may explain a failure."""
        async for raw in stream:
            line = self._redact(raw.decode(errors="replace").rstrip())
            line = line.replace(str(self._copy), str(self._original))
            if _PROGRESS.match(line.lstrip()):
                log.info("pip: %s", line.lstrip())
            if not _NOISE.match(line.lstrip()):
                output.append(line[:1000])

    def _unreachable_pages(self) -> list[str]:
        """Return the last few lines of pip's log about URLs that it could not fetch."""
        if not self._log.exists():
            return []
        with self._log.open(errors="replace") as file:
            found = [m[0] for line in file if (m := re.search(r"Could not fetch URL .*", line))]
        self._log.unlink()
        return [self._redact(line) for line in found[-3:]]

    def _redact(self, line: str) -> str:
        line = re.sub(r"(?<=://)[^/\s]+@", "****@", line)
        return line.replace(self._index.token, "****") if self._index else line


def _failure(requirements: Path, code: int, reason: str) -> ModelError:
    kind = ModelError
    if "No space left on device" in reason or "Disk quota exceeded" in reason:
        kind, advice = OutOfResources, "The disk is full: use a larger volume"
    elif "No module named pip" in reason:
        advice = "This Python has no pip: add it to the image"
    elif _TRANSIENT.search(reason):
        advice = "The index cannot be reached: ship wheels with the model"
    else:
        advice = "Correct the requirement"
    return kind(
        f"Could not install {requirements}: pip {describe_exit(code)}: {_gist(reason)}. {advice}, "
        "or install the packages in the image and set SAGESERVE_INSTALL_REQUIREMENTS=false.",
        reason,
    )


def _gist(output: str) -> str:
    """Pick the most telling line of pip's output, and name any package that it cannot build."""
    built = re.search(r"(?:^╰─>|Failed to build) '?([\w.-]+)'?( when .*)?$", output, re.MULTILINE)
    for pattern in _REASONS:
        if found := re.findall(pattern, output, re.MULTILINE):
            reason = str(found[-1]).strip().rstrip(".?")[:500]
            return f"It cannot build {built[1]}: {reason}" if built else reason
    return "It printed nothing"


def sign_in(arn: str) -> Index:
    """Get the URL and a token for the CodeArtifact repository that CA_REPOSITORY_ARN names."""
    from sageserve.models.aws import AwsService

    parts = _ARN.fullmatch(arn.strip())
    if parts is None:
        raise ModelError(
            f"CA_REPOSITORY_ARN is {arn!r}, which is not a repository's ARN. Its form is "
            "arn:aws:codeartifact:REGION:ACCOUNT:repository/DOMAIN/REPOSITORY."
        )
    domain = {"domain": parts["domain"], "domainOwner": parts["owner"]}

    def ask(client: Any) -> Index:
        token = client.get_authorization_token(**domain)["authorizationToken"]
        reply = client.get_repository_endpoint(
            **domain, repository=parts["repository"], format="pypi"
        )
        return Index(f"{reply['repositoryEndpoint'].rstrip('/')}/simple/", token)

    return AwsService("codeartifact", parts["region"]).call(
        ask,
        doing=f"sign in to {arn} (CA_REPOSITORY_ARN)",
        advice="The execution role needs codeartifact:GetAuthorizationToken, "
        "codeartifact:GetRepositoryEndpoint, codeartifact:ReadFromRepository and "
        "sts:GetServiceBearerToken.",
    )


async def protect_worker(pip: Pip, site: Path, requirements: Path) -> dict[str, str]:
    """Keep a model's pins from breaking the worker, and return the packages left in `site`.

    Pins that are known not to work are undone. The rest are tested by importing the worker.
    """
    installed = await in_thread(_versions_in, site)
    if incompatible := await in_thread(_incompatible, installed):
        log.warning(
            f"{requirements} asks for {list_versions(incompatible)}, which our worker cannot run "
            "with. The image's own is used instead. Remove the pin."
        )
        await pip.uninstall(incompatible)
        installed = await in_thread(_versions_in, site)
    replacing = await in_thread(_versions_in, site, _hides_a_module)
    if "torch" in replacing:
        log.warning(
            f"{requirements} replaces the image's torch with version {installed['torch']}. That "
            "slows every start, and the new build may not suit this machine's GPU. Remove the pin "
            "if you can."
        )
    if replacing and (output := await pip.try_import("sageserve.worker.main")):
        named = {n: v for n, v in replacing.items() if n.replace("-", "_") in output.lower()}
        raise ModelError(
            f"{requirements} replaces the image's packages with {list_versions(named or replacing)}"
            f", and then our worker cannot start: {output.splitlines()[-1].rstrip('.')}. "
            "Loosen or remove that pin.",
            output,
        )
    return installed


def list_versions(packages: Mapping[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in sorted(packages.items()))


def _incompatible(installed: Mapping[str, str]) -> dict[str, str]:
    """Select the packages that the worker is known not to run with."""
    ours = map(Requirement, metadata.requires("sageserve") or ())
    limits = {canonicalize_name(need.name): need.specifier for need in ours}
    return {
        name: version
        for name, version in installed.items()
        if name in _TOOLKITS
        or (name in _NEEDED and not limits[canonicalize_name(name)].contains(version, True))
    }


def _versions_in(
    site: Path, only: Callable[[metadata.Distribution], bool] | None = None
) -> dict[str, str]:
    """Return the version of each package in a site folder, or of those that `only` selects."""
    found = filter(only, metadata.Distribution.discover(path=[str(site)]))
    return {canonicalize_name(package.name): package.version for package in found}


def _hides_a_module(package: metadata.Distribution) -> bool:
    """Whether a package hides a module of the image, under any package name."""
    modules = {file.parts[0].partition(".")[0] for file in package.files or ()}
    return any(map(find_spec, filter(str.isidentifier, modules - {"__pycache__"})))
