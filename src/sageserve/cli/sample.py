"""A request that a command sends, and the response that it gets."""

import contextlib
import http.client
import json
import time
from dataclasses import dataclass
from pathlib import Path

import click

from sageserve.cli.terminal import printable
from sageserve.config.media_types import content_type_of
from sageserve.errors import SageserveError, message_in

MEDIA_TYPE_ADVICE = {
    406: "Choose another type with --accept.",
    415: "Choose another type with --content-type.",
}


class SampleFailed(SageserveError):
    """The user's sample request was refused, or its reply broke off."""

    exit_code = 4


@dataclass(frozen=True)
class Sample:
    """A request's body and headers."""

    body: bytes
    headers: dict[str, str]

    @classmethod
    def read(cls, file: Path, content_type: str | None, accept: str | None) -> "Sample":
        return cls(headers=headers_for(file, content_type, accept), body=file.read_bytes())


def headers_for(file: Path, content_type: str | None, accept: str | None) -> dict[str, str]:
    """Build a file's request headers. Its extension gives the default content type."""
    content_type = content_type or content_type_of(file)
    if not content_type:
        raise click.UsageError(
            f"The name {printable(file.name)} does not tell its media type. "
            "Give it with --content-type."
        )
    return media_headers(content_type, accept)


def media_headers(content_type: str | None, accept: str | None) -> dict[str, str]:
    """Build the Content-Type and Accept headers from their options, and validate them."""
    given = {"Content-Type": content_type, "Accept": accept}
    headers = {name: value for name, value in given.items() if value}
    for name, value in headers.items():
        if not fits_header(value):
            raise click.UsageError(f"--{name.lower()} must be a media type, not {value!r}.")
    return headers


def fits_header(value: str) -> bool:
    return value.isascii() and value.isprintable()


@dataclass(frozen=True)
class Response:
    """A server's reply, read in full, and the time that it took."""

    status: int  # 0 if no whole reply came. The body then says why.
    content_type: str
    body: bytes
    seconds: float = 0
    may_retry: bool = False  # The server was overloaded, and never ran the request.

    @classmethod
    def broken(cls, error: Exception) -> "Response":
        return cls(0, "", f"The reply broke off ({type(error).__name__}: {error}).".encode())

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def text(self) -> str | None:
        """The body as text, or None if it is binary."""
        try:
            return self.body.decode()
        except UnicodeDecodeError:
            return None

    @property
    def message(self) -> str:
        return message_in(self.body)

    @property
    def request_id(self) -> str | None:
        """The request's id, which only an error reply carries."""
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return str(json.loads(self.body)["requestId"])
        return None

    def require_success(self) -> None:
        """Raise `SampleFailed`, with advice, unless the status is 2xx."""
        if self.ok:
            return
        advice = {
            400: "Check the file and --content-type.",
            **MEDIA_TYPE_ADVICE,
            500: "Mend the script, or send what the model expects.",
        }.get(self.status, "")
        message = f"{self.message.rstrip('.')}. {advice}".strip()
        raise SampleFailed(f"The sample request got status {self.status}: {message}")


def send_request(
    connection: http.client.HTTPConnection, method: str, path: str, sample: Sample | None
) -> Response:
    """Make one request, and close the connection."""
    began = time.monotonic()
    body, headers = (sample.body, sample.headers) if sample else (None, {})
    with contextlib.closing(connection):
        # The server refuses an oversized body before all of it is sent. Read that refusal.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            connection.request(method, path, body, headers)
        response = connection.getresponse()
        content = response.read()
    content_type = response.getheader("Content-Type", "")
    # A language model answers a full queue with 429.
    may_retry = response.status in (429, 503) and "Retry-After" in response.headers
    return Response(response.status, content_type, content, time.monotonic() - began, may_retry)
