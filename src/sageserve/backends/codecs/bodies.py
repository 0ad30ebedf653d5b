"""Choosing the reader or the writer for a media type."""

from typing import Any

from sageserve.backends.codecs.columns import from_records
from sageserve.backends.codecs.csv_reader import read_csv
from sageserve.backends.codecs.csv_writer import to_csv
from sageserve.backends.codecs.json_text import (
    read_json,
    read_json_lines,
    read_pairs,
    to_json,
    to_json_lines,
)
from sageserve.backends.codecs.numpy_files import read_npy, read_npz, to_npy, to_npz
from sageserve.backends.codecs.parsing import Body, to_text
from sageserve.backends.codecs.values import to_records
from sageserve.config.media_types import Format, MediaType
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest


def read_body(body: Body | str, media: MediaType, options: Settings, *, allow_missing: bool) -> Any:
    """An array at the body's full precision, a container of arrays, or a parsed value."""
    if not body:
        raise BadRequest(f"The body is empty. Send the model's input as {media.name}.")
    _, kind, charset = media
    if isinstance(body, str):
        body, charset = body.encode(errors="surrogatepass"), None
    if options.csv_columns and kind in (Format.JSON, Format.JSON_LINES):
        parsed = read_pairs(body, charset, kind is Format.JSON_LINES, options.batch_transform)
        return from_records(parsed, options.csv_columns, allow_missing=allow_missing)
    if kind is Format.JSON:
        return read_json(body, charset)
    if kind is Format.NPY:
        return read_npy(body, allow_pickle=options.allow_pickle)
    if kind is Format.CSV:
        return read_csv(to_text(body, charset), options, allow_missing=allow_missing)
    if kind is Format.JSON_LINES:
        return read_json_lines(body, charset, batch_transform=options.batch_transform)
    if kind is Format.NPZ:
        return read_npz(
            body, max_request_size=options.max_request_size, allow_pickle=options.allow_pickle
        )
    from sageserve.backends.codecs.image import read_image

    return read_image(body, options.max_image_pixels)


def is_one_line(body: Body, media: MediaType) -> bool:
    return media.format in (Format.CSV, Format.JSON_LINES) and b"\n" not in body.strip()


def write_body(prediction: Any, media: MediaType, options: Settings, *, one_record: bool) -> bytes:
    """With `one_record`, a prediction that lost its row axis still takes just one line."""
    kind = media.format
    if one_record and kind in (Format.CSV, Format.JSON_LINES) and len(to_records(prediction)) > 1:
        prediction = [prediction]
    if kind is Format.JSON:
        return to_json(prediction)
    if kind is Format.NPY:
        return to_npy(prediction, widen=media.name != "tensor/pt")
    if kind is Format.CSV:
        return to_csv(prediction, batch_transform=options.batch_transform)
    if kind is Format.JSON_LINES:
        return to_json_lines(prediction)
    return to_npz(prediction)
