"""Request and reply bodies in the shapes of AWS's Hugging Face toolkit."""

import base64
import contextlib
import csv
import io
from collections.abc import Callable, Iterator
from typing import Any

from sageserve.backends.codecs.bodies import write_body
from sageserve.backends.codecs.json_text import parse_json, parse_json_lines, simplify, to_json
from sageserve.backends.codecs.numpy_files import read_npy
from sageserve.backends.codecs.parsing import Body, not_a_record, to_text
from sageserve.backends.codecs.values import as_numbers
from sageserve.backends.replies import to_bytes
from sageserve.config.media_types import (
    READABLE,
    WRITABLE,
    Format,
    MediaType,
    best_offer,
    split_media_type,
)
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest, NotAcceptable, UnsupportedMediaType

_COLUMNS = ("inputs", "question", "context")
_IMAGE_TYPES = tuple(f"image/{n}" for n in ("png", "jpeg", "tiff", "bmp", "gif", "webp", "x-image"))
_JSON_TYPES = [name for name, kind in WRITABLE.items() if kind in (Format.JSON, Format.JSON_LINES)]
_STREAM_TYPES = (*_JSON_TYPES, "text/event-stream", "text/plain")
REPLY_TYPES = tuple(dict.fromkeys((*WRITABLE, *_IMAGE_TYPES, *_STREAM_TYPES)))


class Lines(list[Any]):
    """The records of a JSON Lines body, each like a request of its own, or their results."""

    def map(self, predict: Callable[[Any], Any]) -> "Lines":
        results = Lines()
        for number, record in enumerate(self, 1):
            try:
                results.append(result := predict(record))
                if isinstance(result, Exception):  # From batch_predict_fn.
                    raise result
            except BadRequest as error:
                raise BadRequest(f"Record {number}: {error}") from error.__cause__
            if isinstance(result, Iterator):
                raise BadRequest("JSON Lines cannot be streamed. Send one record as JSON.")
        return results


def decode(body: Body | str, content_type: str | None, options: Settings) -> Any:
    name, parameters = split_media_type(content_type or "")
    kind, charset = READABLE.get(name), parameters.get("charset")
    if isinstance(body, str):
        body, charset = body.encode(errors="surrogatepass"), None
    if not body:
        raise BadRequest('The body is empty. Send JSON such as {"inputs": "Some text"}.')
    if kind is Format.JSON or name.endswith("+json"):
        return parse_json(to_text(body, charset))
    if kind is Format.JSON_LINES:
        return Lines(parse_json_lines(to_text(body, charset), options.batch_transform))
    if kind is Format.NPY:
        return read_npy(body, allow_pickle=options.allow_pickle)
    if kind is Format.CSV:
        return {"inputs": _read_csv(to_text(body, charset), options.batch_transform)}
    if kind is Format.IMAGE or name.startswith("image/"):
        return {"inputs": decode_image(body, options.max_image_pixels)}
    if name.startswith("audio/"):
        return {"inputs": bytes(body)}
    if name == "text/plain":
        text = to_text(body, charset)
        if options.batch_transform and "\n" in text.strip():
            raise BadRequest(
                "In batch transform, several lines of plain text may be one record or many. Send "
                'JSON Lines, with such as {"inputs": "Some text"} for each record.'
            )
        return {"inputs": text}
    problem = f"Content-Type {content_type!r:.100} is not supported" if name else "No Content-Type"
    raise UnsupportedMediaType(
        f"{problem}. Send application/json, application/jsonlines, text/csv, text/plain, an image "
        "or an audio type, or define input_fn in the inference script."
    )


def decode_image(body: Body, max_pixels: int) -> Any:
    from PIL import Image

    from sageserve.backends.codecs.image import MORE_FORMATS, read_pixels

    return Image.fromarray(read_pixels(body, max_pixels, MORE_FORMATS))


def _read_csv(text: str, batch_transform: bool) -> list[Any]:
    """The `inputs` column if there is one, and else a dict for each row."""
    text = text.lstrip()
    first = text.partition("\n")[0].partition("\r")[0]
    reader = csv.reader(
        io.StringIO(text.rstrip(" \r\n"), newline=""),
        delimiter=max(",;\t", key=first.count),
        skipinitialspace=True,
        strict=True,
    )
    rows = []
    try:
        header = [
            n.lower() if n.lower() in _COLUMNS else n for n in map(str.strip, next(reader, []))
        ]
        if not set(header) & set(_COLUMNS) or any(header.count(name) > 1 for name in _COLUMNS):
            raise BadRequest(
                f"The CSV begins with {first!r:.100}, but its first line must name the columns, "
                "each once: inputs, or question and context."
            )
        for row in reader:
            # A spreadsheet leaves rows of commas alone. But `""` in the only column is a text.
            if not any(row) and (len(row), len(header)) != (1, 1):
                if batch_transform:
                    raise not_a_record(f"Line {reader.line_num} is blank")
            elif len(row) == len(header):
                rows.append(dict(zip(header, row, strict=True)))
            else:
                raise csv.Error(f"it has {len(row)} cells, and the header {len(header)}")
    except csv.Error as error:
        raise BadRequest(
            f"Line {reader.line_num} of the CSV cannot be read: {error}. Put a text that holds "
            "commas, quotes or line breaks in double quotes, and double the quotes inside it."
        ) from None
    return [row["inputs"] for row in rows] if "inputs" in header else rows


def encode(
    prediction: Any, accept: str, default: str, one_record: bool = False
) -> tuple[bytes | Iterator[Body], str]:
    """The reply's body and its Content-Type."""
    if isinstance(prediction, Iterator):
        name = best_offer(accept, default, _STREAM_TYPES)
        name = "application/jsonlines" if name == "application/json" else name
        return _stream(prediction, name), name
    more = _IMAGE_TYPES if _is_image(prediction) else ("text/plain",) * isinstance(prediction, str)
    name = best_offer(accept, default, (*WRITABLE, *more))
    if (kind := WRITABLE.get(name)) is None:
        return prediction.encode() if name == "text/plain" else write_image(prediction, name), name
    if kind is Format.JSON:
        return write_json(prediction), name
    if kind is Format.JSON_LINES:
        return b"".join(map(_line, [prediction] if one_record else _as_list(prediction))), name
    if kind is Format.CSV and (table := _write_dicts(prediction)) is not None:
        return table, name
    if hasattr(prediction, "__array__") or as_numbers(prediction) is not None:
        if kind is Format.CSV and isinstance(prediction, list):
            prediction = _as_list(prediction)
        return write_body(prediction, MediaType(name, kind), Settings(), one_record=False), name
    raise NotAcceptable(f"This result cannot be written as {name}. Accept application/json.")


def write_json(value: Any) -> bytes:
    def with_images(value: Any) -> Any:
        if _is_image(value):
            return base64.b64encode(write_image(value, "image/png")).decode()
        return simplify(value)

    return to_json(value, with_images)


def write_image(image: Any, media_type: str) -> bytes:
    file = io.BytesIO()
    image.save(file, media_type.removeprefix("image/").replace("x-image", "png"))
    return file.getvalue()


def _write_dicts(prediction: Any) -> bytes | None:
    """A header, and a row for each dict. None for a prediction that is not made of dicts."""
    # A pipeline answers one text with a list of one dict.
    rows = [
        row[0] if isinstance(row, list) and len(row) == 1 else row for row in _as_list(prediction)
    ]
    if not all(isinstance(row, dict) for row in rows):
        return None
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in rows for name in row}))
    if rows:
        writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> Any:
    return value if isinstance(value, str | None) else write_json(value).decode().strip('"')


def _stream(events: Any, media_type: str) -> Iterator[Body]:
    with contextlib.closing(events) if hasattr(events, "close") else contextlib.nullcontext():
        for event in events:
            if media_type == "text/event-stream":
                yield b"data: %s\n" % _line(event)
            elif media_type != "text/plain":
                yield _line(event)
            elif isinstance(event, dict):  # The last has the whole text once more.
                yield to_bytes(event.get("token", {}).get("text", ""))
            else:
                yield to_bytes(event)


def _line(value: Any) -> bytes:
    return write_json(value) + b"\n"


def _as_list(prediction: Any) -> list[Any]:
    """An item for each line of a reply. One text's embedding is one line."""
    is_vector = isinstance(prediction, list) and prediction and isinstance(prediction[0], float)
    return prediction if isinstance(prediction, list) and not is_vector else [prediction]


def _is_image(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.")
