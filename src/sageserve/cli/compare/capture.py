"""Read SageMaker's data capture: JSON Lines, with a request and its reply on each line."""

import base64
import functools
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sageserve.cli.compare.cases import Case, Skipped
from sageserve.cli.inputs import (
    DAMAGE,
    InputError,
    as_bytes,
    as_text,
    files_in,
    unpacked,
    unreadable,
)
from sageserve.cli.media import bare
from sageserve.cli.sample import Response, Sample, fits_header
from sageserve.cli.terminal import printable
from sageserve.config.settings import MIB

Opener = Callable[[], io.BufferedReader]

MAX_LINE = 128 * MIB  # The largest request and reply take 67 MiB in base64.

_MANIFEST = re.compile(rb'\s*\[\s*\{\s*"prefix"\s*:')
_SIDES = {"endpointInput": "request", "endpointOutput": "reply"}
_METADATA_HEADERS = {
    "inferenceId": "X-Amzn-SageMaker-Inference-Id",
    "customAttributes": "X-Amzn-SageMaker-Custom-Attributes",
}


def read_capture(location: str, accept: str | None) -> Iterator[Case | Skipped]:
    for name, opener in _files(location):
        try:
            with opener() as stream:
                yield from read_lines(name, stream, accept)
        except OSError as error:
            raise unreadable(name, error) from None


def _files(location: str) -> Iterator[tuple[str, Opener]]:
    if location.lower().startswith("s3://"):
        from sageserve.cli.compare.s3 import objects_at  # boto3 is slow to import.

        yield from objects_at(location)
        return
    if not (files := files_in(Path(location))):
        raise InputError(f"{location} holds no files. Check the path to the capture.")
    for file in files:
        yield str(file), functools.partial(_open, file)


def _open(file: Path) -> io.BufferedReader:
    return file.open("rb")


def read_lines(
    name: str, stream: io.BufferedReader, accept: str | None
) -> Iterator[Case | Skipped]:
    number = 0
    try:
        content = unpacked(stream)
        if _MANIFEST.match(content.peek(100)):
            raise InputError(
                f"{printable(name)} is a manifest, as a batch transform job's capture is. It "
                "lists files, and holds no requests or replies. Score the job's input with "
                "`sageserve transform`, or send it to the old image with --against."
            )
        text = as_text(content)
        while line := text.readline(MAX_LINE):
            number += 1
            source = f"{name}:{number}"
            if len(line) == MAX_LINE and not line.endswith("\n"):
                yield _unreadable(line, source, f"it is over {MAX_LINE // MIB} MiB long")
                while line and not line.endswith("\n"):
                    line = text.readline(MIB)
            elif line := line.lstrip("\ufeff").strip():  # Joining files leaves a BOM before each.
                yield _parse(line, source, accept)
    except DAMAGE as error:
        yield Skipped(
            f"{name}:{number + 1}", "cut_short", f"the rest of the file is lost ({error})"
        )


def _parse(line: str, source: str, accept: str | None) -> Case | Skipped:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return _unreadable(line, source, "it is not JSON, or not one whole event")
    captured = event.get("captureData") if isinstance(event, dict) else None
    if not isinstance(captured, dict) or not any(map(captured.get, _SIDES)):
        return _unreadable(line, source, "it has no captureData with a request or a reply")
    for side, what in _SIDES.items():
        if not captured.get(side):
            return Skipped(source, "one_sided", f"it has no {what}: capture both Input and Output")
    metadata = event.get("eventMetadata")
    metadata = metadata if isinstance(metadata, dict) else {}
    try:
        (sent_type, sent), (got_type, got) = (_side(side, captured[side]) for side in _SIDES)
        # Accept is not recorded. The type that came back is the best sign of it.
        headers = {"Content-Type": sent_type, "Accept": accept or bare(got_type)}
        for key, name in _METADATA_HEADERS.items():
            headers[name] = _header(key, metadata.get(key))
    except ValueError as error:
        return Skipped(source, "damaged", str(error))
    sample = Sample(sent, {name: value for name, value in headers.items() if value})
    event_id = metadata.get("eventId")
    return Case(source, str(event_id) if event_id else None, sample, Response(200, got_type, got))


def _unreadable(line: str, source: str, why: str) -> Skipped:
    """A damaged line counts as one request, unless it may have swallowed any number of them."""
    if "\0" in line or line.count('"captureData"') > 2:  # A torn line runs into the next.
        return Skipped(source, "cut_short", f"{why}, and it may stand for many events")
    return Skipped(source, "damaged", why)


def _side(name: str, side: Any) -> tuple[str, bytes]:
    if not (isinstance(side, dict) and isinstance(data := side.get("data"), str)):
        raise ValueError(f"{name} has no text in data")
    encoding = str(side.get("encoding")).upper()
    if encoding not in ("BASE64", "CSV", "JSON"):
        raise ValueError(f"{name} has the encoding {encoding:.40}, not BASE64, CSV or JSON")
    try:
        body = base64.b64decode(data, validate=True) if encoding == "BASE64" else as_bytes(data)
    except ValueError as error:
        raise ValueError(f"the data of {name} cannot be decoded ({error})") from None
    return _header(f"{name}.observedContentType", side.get("observedContentType")), body


def _header(name: str, value: Any) -> str:
    """A header's value may be recorded as a list of them."""
    parts = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(part, str) and fits_header(part) for part in parts):
        raise ValueError(f"{name} is not text that a header can hold")
    return ",".join(parts)
