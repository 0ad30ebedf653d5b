"""`compare --against`: another running server, and the files that are sent to both."""

import http.client
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import urlsplit

import click

from sageserve.cli import limits
from sageserve.cli.compare.capture import Case
from sageserve.cli.inputs import (
    CORRUPTION_ERRORS,
    InputError,
    files_in,
    unpacked,
    unpacked_name,
    unreadable,
)
from sageserve.cli.sample import Response, Sample, fits_header, headers_for, send_request
from sageserve.cli.terminal import printable
from sageserve.config.settings import MIB

_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}
_CONNECT_SECONDS = 10
_MAX_BYTES = limits.JOB_PAYLOAD_MB * MIB


class OtherServer:
    """The server whose replies count as the old ones."""

    def __init__(self, url: str) -> None:
        self._url = url
        try:
            self._parts = parts = urlsplit(url)
            self._port = parts.port
        except ValueError:
            is_valid = False
        else:
            is_valid = parts.scheme in _CONNECTIONS and bool(parts.hostname) and not parts.username
        if not is_valid or " " in url or not fits_header(url):
            raise click.UsageError(
                "--against must look like http://127.0.0.1:8080, with no user or password."
            )
        self._path = parts.path if parts.path.strip("/") else "/invocations"
        if parts.query:
            self._path += f"?{parts.query}"

    def require_reachable(self) -> None:
        """Connect once, so that a wrong address fails before the model's slow load."""
        self._connect().close()

    def send(self, sample: Sample, timeout: float) -> Response:
        connection = self._connect()
        connection.sock.settimeout(timeout)
        try:
            return send_request(connection, "POST", self._path, sample)
        except (OSError, http.client.HTTPException) as error:
            return Response.broken(error)

    def _connect(self) -> http.client.HTTPConnection:
        kind = _CONNECTIONS[self._parts.scheme]
        port = kind.default_port if self._port is None else self._port
        connection = kind(self._parts.hostname or "", port, timeout=_CONNECT_SECONDS)
        try:
            connection.connect()
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"Cannot reach {self._url}: {getattr(error, 'strerror', None) or error}. "
                "Start that container, and publish its port."
            ) from None
        return connection


def read_inputs(
    paths: Sequence[Path], content_type: str | None, accept: str | None
) -> Iterator[Case]:
    """Make a case of each file. Media types are checked at once, and bodies are read lazily."""
    files = [file for path in paths for file in files_in(path)]
    if not files:
        raise click.UsageError("--input holds no files to send.")
    headers = [headers_for(unpacked_name(file), content_type, accept) for file in files]
    return map(_read_case, files, headers)


def _read_case(file: Path, headers: dict[str, str]) -> Case:
    try:
        with file.open("rb") as raw:
            body = unpacked(raw, headers["Content-Type"]).read(_MAX_BYTES + 1)
    except (OSError, *CORRUPTION_ERRORS) as error:
        raise unreadable(file, error) from None
    if len(body) > _MAX_BYTES:
        raise InputError(
            f"{printable(str(file))} is over {limits.JOB_PAYLOAD_MB} MiB, the most that SageMaker "
            "sends in one request. Split it."
        )
    return Case(str(file), None, Sample(body, headers))
