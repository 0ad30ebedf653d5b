"""A sample request, and the reply to one."""

from dataclasses import dataclass
from pathlib import Path

import click

from sageserve.errors import SageserveError, message_in
from sageserve.file_types import content_type_of


class SampleFailed(SageserveError):
    exit_code = 4


@dataclass(frozen=True)
class Sample:
    body: bytes
    headers: dict[str, str]

    @classmethod
    def read(cls, file: Path, content_type: str | None, accept: str | None) -> "Sample":
        content_type = content_type or content_type_of(file)
        if not content_type:
            raise click.UsageError(
                f"The name {file.name} does not tell its media type. Give it with --content-type."
            )
        headers = {"Content-Type": content_type} | ({"Accept": accept} if accept else {})
        for name, value in headers.items():
            if not (value.isascii() and value.isprintable()):
                raise click.UsageError(f"--{name.lower()} must be a media type, not {value!r}.")
        return cls(file.read_bytes(), headers)


@dataclass(frozen=True)
class Response:
    status: int
    content_type: str
    body: bytes
    seconds: float

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def text(self) -> str | None:
        """None for a binary body."""
        try:
            return self.body.decode()
        except UnicodeDecodeError:
            return None

    @property
    def message(self) -> str:
        return message_in(self.body)

    def require_success(self) -> None:
        if self.ok:
            return
        advice = {
            400: "Check the file and --content-type.",
            406: "Choose another type with --accept.",
            415: "Choose another type with --content-type.",
            500: "Mend the script, or send what the model expects.",
        }.get(self.status, "")
        message = f"{self.message.rstrip('.')}. {advice}".strip()
        raise SampleFailed(f"The sample request got status {self.status}: {message}")
