"""Connects each format in `config/media_types.py` to its reader and its writer."""

from typing import Any

from sageserve.backends.codecs import columns, csv_reader, csv_writer, json_text, numpy_files
from sageserve.backends.codecs.parsing import Body, body_text
from sageserve.backends.codecs.values import to_records
from sageserve.config.media_types import Format, MediaType, negotiate
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest

BY_LINE = (Format.CSV, Format.JSON_LINES)  # These formats hold one record on each line.


def read_body(body: Body | str, media: MediaType, settings: Settings, allow_missing: bool) -> Any:
    """Read a body as an array at its full precision, a container of arrays, or a parsed value.

    With `allow_missing`, a missing value in a table becomes NaN and is not refused.
    """
    if not body:
        raise BadRequest(f"The body is empty. Send the model's input as {media.name}.")
    _, kind, charset = media
    if isinstance(body, str):
        body, charset = body.encode(errors="surrogatepass"), None
    match kind:
        case Format.JSON | Format.JSON_LINES if settings.csv_columns:
            text = body_text(body, charset)
            return columns.read_json_records(text, kind, settings, allow_missing)
        case Format.JSON:
            return json_text.read_json(body, charset)
        case Format.NPY:
            return numpy_files.read_npy(body, settings)
        case Format.CSV:
            return csv_reader.read_csv(body_text(body, charset), settings, allow_missing)
        case Format.JSON_LINES:
            return json_text.read_json_lines(body_text(body, charset), settings.batch_transform)
        case Format.NPZ:
            return numpy_files.read_npz(body, settings)
        case Format.IMAGE:
            from sageserve.backends.codecs import image  # Only image models pay for Pillow.

            return image.read_image(body, settings.max_image_pixels)
    raise NotImplementedError(f"{kind.name} has no reader")


def write_body(
    prediction: Any, accept: str, settings: Settings, one_record: bool = False
) -> tuple[bytes, str]:
    """Write a prediction in the best type that is accepted, and return the body and that type.

    With `one_record`, a prediction that has lost its row axis still takes one line.
    """
    name, kind, _ = negotiate(accept, settings.default_accept)
    if one_record and kind in BY_LINE and len(to_records(prediction)) > 1:
        prediction = [prediction]
    match kind:
        case Format.JSON:
            return json_text.to_json(prediction), name
        case Format.NPY:
            return numpy_files.to_npy(prediction, widen=name != "tensor/pt"), name
        case Format.CSV:
            return csv_writer.to_csv(prediction, batch_transform=settings.batch_transform), name
        case Format.JSON_LINES:
            return json_text.to_json_lines(prediction), name
        case Format.NPZ:
            return numpy_files.to_npz(prediction), name
    raise NotImplementedError(f"{kind.name} has no writer")


def is_one_line(body: Body, media: MediaType) -> bool:
    """Whether a body is a single line of CSV or JSON Lines."""
    return media.format in BY_LINE and b"\n" not in body.strip()
