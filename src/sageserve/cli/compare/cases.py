"""The requests that `compare` replays, and where their old replies come from.

SageMaker's data capture, in files or on S3, has a request and its reply on each line. With
--against, the requests are files, and another running server gives the old replies.
"""

import base64
import functools
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from io import BufferedReader, RawIOBase
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

import click

from sageserve.cli import data_files, limits
from sageserve.cli.data_files import CORRUPTION_ERRORS, InputError, encode_text, is_s3, unreadable
from sageserve.cli.sample import (
    Response,
    Sample,
    fits_header,
    headers_for,
    media_headers,
    send_request,
)
from sageserve.cli.terminal import printable
from sageserve.config.media_types import bare_type
from sageserve.config.settings import MIB
from sageserve.errors import ModelError

Opener = Callable[[], BufferedReader]

MAX_LINE = 128 * MIB  # The largest request and reply take 67 MiB in base64.
# Why a request was not compared, with the words for each reason.
REASONS = {
    "damaged": "damaged",
    "cut_short": "cut short",  # One such entry stands for an unknown number of requests.
    "one_sided": "one-sided",
    "both_failed": "failed on both sides",
    "all_ignored": "with every value ignored",
}

_MAX_BYTES = limits.JOB_PAYLOAD_MB * MIB
_CONNECTIONS: dict[str, type[HTTPConnection]] = {"http": HTTPConnection, "https": HTTPSConnection}
_CONNECT_SECONDS = 10
_RANGE_BYTES = 4 * MIB
_ADVICE = "Check the address and the region, and that you may use s3:ListBucket and s3:GetObject."
_MANIFEST = re.compile(rb'\s*\[\s*\{\s*"prefix"\s*:')
_SIDES = {"endpointInput": "request", "endpointOutput": "reply"}
_METADATA_HEADERS = {
    "inferenceId": "X-Amzn-SageMaker-Inference-Id",
    "customAttributes": "X-Amzn-SageMaker-Custom-Attributes",
}


@dataclass(frozen=True)
class Case:
    """A request to replay, with its recorded reply if it comes from a capture."""

    source: str  # The file, and the line in it.
    event_id: str | None
    sample: Sample
    recorded: Response | None = None

    def size(self) -> int:
        return len(self.sample.body) + len(self.recorded.body if self.recorded else b"")


@dataclass(frozen=True)
class Skipped:
    """A request that cannot be compared, and the reason."""

    source: str
    reason: str  # A key of REASONS.
    detail: str


def open_capture(location: str, accept: str | None) -> Iterator[Case | Skipped]:
    """Check --capture and --accept at once, and read the capture lazily."""
    media_headers(None, accept)
    if not (is_s3(location) or os.path.lexists(location)):
        raise click.UsageError(f"--capture {printable(location)} does not exist.")
    return read_capture(location, accept)


def read_capture(location: str, accept: str | None) -> Iterator[Case | Skipped]:
    """Yield a case, or the reason for skipping it, for each line below a path or an S3 prefix."""
    list_files = _s3_objects if is_s3(location) else _local_files
    for name, opener in list_files(location):
        try:
            with opener() as stream:
                yield from read_lines(name, stream, accept)
        except OSError as error:
            raise unreadable(name, error) from None


def _local_files(location: str) -> Iterator[tuple[str, Opener]]:
    if not (files := data_files.files_in(Path(location))):
        raise InputError(f"{location} holds no files. Check the path to the capture.")
    for file in files:
        yield str(file), cast(Opener, functools.partial(file.open, "rb"))


def read_lines(name: str, stream: BufferedReader, accept: str | None) -> Iterator[Case | Skipped]:
    """Read one file of a capture. A damaged line costs only itself."""
    number = 0
    try:
        content = data_files.unpacked(stream)
        if _MANIFEST.match(content.peek(100)):
            raise InputError(
                f"{printable(name)} is a manifest, as a batch transform job's capture is. It "
                "lists files, and holds no requests or replies. Score the job's input with "
                "`sageserve transform`, or send it to the old image with --against."
            )
        text = data_files.open_lines(content)
        while line := text.readline(MAX_LINE):
            number += 1
            source = f"{name}:{number}"
            if len(line) == MAX_LINE and not line.endswith("\n"):
                yield _skip_damaged(line, source, f"it is over {MAX_LINE // MIB} MiB long")
                while line and not line.endswith("\n"):
                    line = text.readline(MIB)
            elif line := line.lstrip("\ufeff").strip():  # Joining files leaves a BOM before each.
                yield _parse_event(line, source, accept)
    except CORRUPTION_ERRORS as error:
        detail = f"the rest of the file is lost ({error})"
        yield Skipped(f"{name}:{number + 1}", "cut_short", detail)


def _parse_event(line: str, source: str, accept: str | None) -> Case | Skipped:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return _skip_damaged(line, source, "it is not JSON, or not one whole event")
    captured = event.get("captureData") if isinstance(event, dict) else None
    if not isinstance(captured, dict) or not any(map(captured.get, _SIDES)):
        return _skip_damaged(line, source, "it has no captureData with a request or a reply")
    for side, what in _SIDES.items():
        if not captured.get(side):
            return Skipped(source, "one_sided", f"it has no {what}: capture both Input and Output")
    metadata = event.get("eventMetadata")
    metadata = metadata if isinstance(metadata, dict) else {}
    try:
        sent_type, sent = _decode_side("endpointInput", captured["endpointInput"])
        got_type, got = _decode_side("endpointOutput", captured["endpointOutput"])
        # Accept is not recorded. The type that came back is the best sign of it.
        headers = {"Content-Type": sent_type, "Accept": accept or bare_type(got_type)}
        for key, name in _METADATA_HEADERS.items():
            headers[name] = _header_value(key, metadata.get(key))
    except ValueError as error:
        return Skipped(source, "damaged", str(error))
    sample = Sample(sent, {name: value for name, value in headers.items() if value})
    event_id = metadata.get("eventId")
    # The status is not recorded either, so every recorded reply counts as a success.
    return Case(source, str(event_id) if event_id else None, sample, Response(200, got_type, got))


def _skip_damaged(line: str, source: str, why: str) -> Skipped:
    """Skip a damaged line. It counts as one request, unless it may have swallowed several."""
    if "\0" in line or line.count('"captureData"') > 2:  # A torn line runs into the next.
        return Skipped(source, "cut_short", f"{why}, and it may stand for many events")
    return Skipped(source, "damaged", why)


def _decode_side(name: str, side: Any) -> tuple[str, bytes]:
    """Return the content type and the body of a captured request or reply."""
    if not (isinstance(side, dict) and isinstance(data := side.get("data"), str)):
        raise ValueError(f"{name} has no text in data")
    encoding = str(side.get("encoding")).upper()
    if encoding not in ("BASE64", "CSV", "JSON"):
        raise ValueError(f"{name} has the encoding {encoding:.40}, not BASE64, CSV or JSON")
    try:
        body = base64.b64decode(data, validate=True) if encoding == "BASE64" else encode_text(data)
    except ValueError as error:
        raise ValueError(f"the data of {name} cannot be decoded ({error})") from None
    return _header_value(f"{name}.observedContentType", side.get("observedContentType")), body


def _header_value(name: str, value: Any) -> str:
    """Validate a recorded header value, which may be a list of values, and return it as text."""
    if value is None:
        return ""
    parts = value if isinstance(value, list) else [value]
    if not all(isinstance(part, str) and fits_header(part) for part in parts):
        raise ValueError(f"{name} is not text that a header can hold")
    return ",".join(parts)


def _s3_objects(url: str) -> Iterator[tuple[str, Opener]]:
    """Yield the name of each data object under an S3 URL, with a function that opens it."""
    name, _, prefix = url[len("s3://") :].partition("/")
    bucket = _Bucket(name)
    # Try it as a folder first, or the capture of `shop` would include that of `shop-test`.
    folder = f"{prefix.removesuffix('/')}/" if prefix else ""
    for start in dict.fromkeys([folder, prefix]):
        is_found = False
        for entry in bucket.entries(start):
            below = entry["Key"][start.rfind("/") + 1 :]
            if entry["Size"] and data_files.is_data(below.split("/")):
                is_found = True
                yield f"s3://{name}/{entry['Key']}", functools.partial(bucket.open, entry)
            if entry["Key"] == prefix and is_found:  # The URL names this one object.
                return
        if is_found:
            return
    raise InputError(f"There are no files under {url}. Check the prefix.")


class _Bucket:
    """Lists and reads the objects of an S3 bucket."""

    def __init__(self, name: str) -> None:
        from sageserve.models.aws import AwsService  # boto3 is slow to import.

        self._name = name
        self._s3 = AwsService("s3")

    def entries(self, prefix: str) -> Iterator[dict[str, Any]]:
        where = {"Bucket": self._name, "Prefix": prefix}
        while True:
            page = self._call(lambda s3: s3.list_objects_v2(**where), "list", prefix)
            yield from page.get("Contents", ())
            if not page.get("IsTruncated"):
                return
            where["ContinuationToken"] = page["NextContinuationToken"]

    def open(self, entry: dict[str, Any]) -> BufferedReader:
        def fetch(start: int, stop: int) -> Any:
            key, span = entry["Key"], f"bytes={start}-{stop - 1}"
            where = {"Bucket": self._name, "Key": key, "IfMatch": entry["ETag"], "Range": span}
            return self._call(lambda s3: s3.get_object(**where)["Body"].read(), "read", key)

        return BufferedReader(_RangeReader(fetch, entry["Size"]), _RANGE_BYTES)

    def _call(self, work: Callable[[Any], Any], verb: str, key: str) -> Any:
        try:
            return self._s3.call(work, doing=f"{verb} s3://{self._name}/{key}", advice=_ADVICE)
        except ModelError as error:  # The exit code must not blame the model.
            raise InputError(str(error)) from None


class _RangeReader(RawIOBase):
    """Reads an S3 object as a stream, with a request for each range of bytes.

    A single download would time out while a slow model works, and could not be resumed.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._at = fetch, size, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        stop = min(self._at + len(buffer), self._size)
        data = self._fetch(self._at, stop) if stop > self._at else b""
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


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
        except (OSError, HTTPException) as error:
            return Response.broken(error)

    def _connect(self) -> HTTPConnection:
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
    files = [file for path in paths for file in data_files.files_in(path)]
    if not files:
        raise click.UsageError("--input holds no files to send.")
    headers = [headers_for(data_files.unpacked_name(file), content_type, accept) for file in files]
    return map(_read_case, files, headers)


def _read_case(file: Path, headers: dict[str, str]) -> Case:
    try:
        with file.open("rb") as raw:
            body = data_files.unpacked(raw, headers["Content-Type"]).read(_MAX_BYTES + 1)
    except (OSError, *CORRUPTION_ERRORS) as error:
        raise unreadable(file, error) from None
    if len(body) > _MAX_BYTES:
        raise InputError(
            f"{printable(str(file))} is over {limits.JOB_PAYLOAD_MB} MiB, the most that SageMaker "
            "sends in one request. Split it."
        )
    return Case(str(file), None, Sample(body, headers))
