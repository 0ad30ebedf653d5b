"""Read the records that `optimize` builds from, compares on and times."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from sageserve.cli.compare.cases import Case, Skipped
from sageserve.cli.data_files import InputError, encode_text, open_body, unpacked_name, unreadable
from sageserve.cli.terminal import printable
from sageserve.config.media_types import Format, content_type_of, format_of
from sageserve.config.settings import MIB

_MAX_BYTES = 256 * MIB


def first_records(items: Iterable[Case | Skipped], limit: int, splits_lines: bool) -> list[Case]:
    """Return the first different requests, since a repeat adds nothing to a calibration."""
    records: dict[object, Case] = {}
    size, skipped = 0, None
    for item in items:
        if isinstance(item, Skipped):
            skipped = skipped or item
            continue
        for case in _lines_of(item) if splits_lines and _is_json_lines(item) else [item]:
            key = case.sample.body, case.sample.headers.get("Content-Type")
            if key not in records:
                records[key] = replace(case, recorded=None)
                size += len(case.sample.body)
            if len(records) == limit or size > _MAX_BYTES:
                return list(records.values())
    if not records:
        why = f" In {printable(skipped.source)}, {skipped.detail}." if skipped else ""
        raise InputError(f"The samples hold no request.{why} Give some that the model answers.")
    return list(records.values())


def _is_json_lines(case: Case) -> bool:
    """Tell by the media type, or by a file's name if --content-type gives each line's own type."""
    types = (
        case.sample.headers.get("Content-Type"),
        content_type_of(unpacked_name(Path(case.source))),
    )
    return any(format_of(each or "") is Format.JSON_LINES for each in types)


def _lines_of(case: Case) -> Iterator[Case]:
    with contextlib.closing(open_body(case.sample.body)) as lines:
        try:
            for number, line in enumerate(lines, 1):
                if text := line.lstrip("\ufeff").strip():
                    sample = replace(case.sample, body=encode_text(text))
                    yield replace(case, source=f"{case.source}:{number}", sample=sample)
        except UnicodeError as error:
            raise unreadable(case.source, error) from None
