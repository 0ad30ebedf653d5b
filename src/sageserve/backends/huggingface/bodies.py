"""Reads requests and writes replies in the shapes of AWS's Hugging Face toolkit."""

import ast
import base64
import contextlib
import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from sageserve.backends.codecs.bodies import write_body
from sageserve.backends.codecs.csv_dialect import csv_rows
from sageserve.backends.codecs.json_text import parse_json, parse_json_lines, simplify, to_json
from sageserve.backends.codecs.numpy_files import read_npy
from sageserve.backends.codecs.parsing import Body, body_text, not_a_record
from sageserve.backends.codecs.values import as_numbers
from sageserve.backends.interface import Lines
from sageserve.backends.replies import to_bytes
from sageserve.config import media_types
from sageserve.config.media_types import HUGGINGFACE_WRITABLE, WRITABLE, Format
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest, NotAcceptable

REPLY_TYPES = tuple(HUGGINGFACE_WRITABLE)

_COLUMNS = ("inputs", "question", "context")
_STREAM_FORMATS = (Format.JSON, Format.JSON_LINES, Format.EVENT_STREAM, Format.PLAIN_TEXT)
_STREAM_TYPES = tuple(name for name in REPLY_TYPES if HUGGINGFACE_WRITABLE[name] in _STREAM_FORMATS)


class Columns(NamedTuple):
    """The names that a task gives a meaning to, so that such columns of a CSV are kept."""

    fields: Collection[str] = ()
    parameters: Collection[str] = ()


NO_COLUMNS = Columns()


class ServerSentEvents(Iterator[Any]):
    """A stream in OpenAI's framing. Its clients ask for JSON, so Accept has no say in it."""

    def __init__(self, events: Any) -> None:
        self._events = events

    def __next__(self) -> Any:
        return next(self._events)

    def close(self) -> None:
        self._events.close()


def decode(
    body: Body | str, content_type: str | None, settings: Settings, columns: Columns = NO_COLUMNS
) -> Any:
    """Read a body as the toolkit's default input_fn does, usually into a dict with `inputs`."""
    name, parameters = media_types.split_media_type(content_type or "")
    kind, charset = media_types.format_of(name), parameters.get("charset")
    if isinstance(body, str):
        body, charset = body.encode(errors="surrogatepass"), None
    if not body:
        raise BadRequest('The body is empty. Send JSON such as {"inputs": "Some text"}.')
    if kind is Format.JSON:
        return parse_json(body_text(body, charset))
    if kind is Format.JSON_LINES:
        return Lines(parse_json_lines(body_text(body, charset), settings.batch_transform))
    if kind is Format.NPY:
        return read_npy(body, settings)
    if kind is Format.CSV:
        return {"inputs": _read_csv(body_text(body, charset), settings.batch_transform, columns)}
    if kind is Format.IMAGE or name.startswith("image/"):
        return {"inputs": decode_image(body, settings.max_image_pixels)}
    if name.startswith("audio/"):
        return {"inputs": bytes(body)}
    if name == "text/plain":
        text = body_text(body, charset)
        if settings.batch_transform and "\n" in text.strip():
            raise BadRequest(
                "In batch transform, several lines of plain text may be one record or many. Send "
                'JSON Lines, with such as {"inputs": "Some text"} for each record.'
            )
        return {"inputs": text}
    texts = "application/json, application/jsonlines, text/csv, text/plain"
    raise media_types.unsupported(content_type, f"{texts}, an image or an audio type")


def decode_image(body: Body, max_pixels: int) -> Any:
    """Read an image as a Pillow image in RGB."""
    from PIL import Image

    from sageserve.backends.codecs.image import MORE_FORMATS, read_pixels

    return Image.fromarray(read_pixels(body, max_pixels, MORE_FORMATS))


def _read_csv(text: str, batch_transform: bool, columns: Columns) -> list[Any]:
    """Read the `inputs` column, or a dict for each row if other columns have a meaning too."""
    text = text.lstrip()
    first = text.partition("\n")[0].partition("\r")[0]
    delimiter = max(",;\t", key=first.count)
    lines = io.StringIO(text.rstrip(" \r\n"), newline="").readlines()
    reader = csv_rows(lines, delimiter)
    inputs = {*_COLUMNS, *columns.fields}
    known = {*inputs, *columns.parameters}
    rows: list[dict[str, Any]] = []
    try:
        names = [cell.strip() for cell in next(reader, [])]
        keys = [re.sub(r"[\s-]+", "_", name.lower()) for name in names]
        header = [key if key in known else name for key, name in zip(keys, names, strict=True)]
        if inputs.isdisjoint(header) or any(header.count(name) > 1 for name in known):
            raise BadRequest(
                f"The CSV begins with {first!r:.100}, but its first line must name the columns, "
                "each once: inputs, or question and context."
            )
        for row in reader:
            # Spreadsheets write rows of bare commas, but `""` in the only column is an empty text.
            is_quoted = len(header) == len(row) == 1 and '"' in lines[reader.line_num - 1]
            if not (is_quoted or any(map(str.strip, row))):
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
    kept = [name for name in header if name in (*columns.fields, *columns.parameters)]
    if "inputs" in header and not kept:
        return [row["inputs"] for row in rows]
    for name in set(kept).difference(columns.fields):
        for record in rows:
            if cell := record.pop(name):
                record[name] = _parameter_in(cell)
    return rows


def _parameter_in(cell: str) -> Any:
    """Read a cell as JSON if it is that, and else as a text. Spreadsheets write TRUE and FALSE."""
    try:
        return json.loads(cell.lower() if cell.lower() in ("true", "false") else cell)
    except (ValueError, RecursionError):
        pass
    if cell.startswith("['"):  # pandas writes a list of texts so.
        with contextlib.suppress(ValueError, SyntaxError, MemoryError, RecursionError):
            return ast.literal_eval(cell)
    return cell


def encode(
    prediction: Any, accept: str, default: str, one_record: bool = False
) -> tuple[bytes | Iterator[Body], str]:
    """Return the reply's body and its Content-Type. An iterator is written as a stream."""
    if isinstance(prediction, ServerSentEvents):
        return _stream_until_done(prediction), "text/event-stream"
    if isinstance(prediction, Iterator):
        name = media_types.best_offer(accept, default, _STREAM_TYPES)
        name = "application/jsonlines" if name == "application/json" else name
        return _stream(prediction, name), name
    offers = tuple(WRITABLE)
    if is_image(prediction):
        offers += Format.IMAGE.value.huggingface_replies
    elif isinstance(prediction, str):
        offers += Format.PLAIN_TEXT.value.huggingface_replies
    name = media_types.best_offer(accept, default, offers)
    kind = HUGGINGFACE_WRITABLE[name]
    if kind is Format.PLAIN_TEXT:
        return prediction.encode(), name
    if kind is Format.IMAGE:
        return _write_image(prediction, name), name
    if kind is Format.JSON:
        return to_json(prediction, _simplify_with_images), name
    if kind is Format.JSON_LINES:
        return b"".join(map(_line, [prediction] if one_record else _as_list(prediction))), name
    if kind is Format.CSV and (table := _write_dicts(prediction)) is not None:
        return table, name
    if hasattr(prediction, "__array__") or as_numbers(prediction) is not None:
        if kind is Format.CSV and isinstance(prediction, list):
            prediction = _as_list(prediction)
        return write_body(prediction, name, Settings())
    raise NotAcceptable(f"This result cannot be written as {name}. Accept application/json.")


def _simplify_with_images(value: Any) -> Any:
    """Extend `simplify`, so that an image in JSON becomes a PNG in base64."""
    if is_image(value):
        return base64.b64encode(_write_image(value, "image/png")).decode()
    return simplify(value)


def _write_image(image: Any, media_type: str) -> bytes:
    file = io.BytesIO()
    image.save(file, media_type.removeprefix("image/").replace("x-image", "png"))
    return file.getvalue()


def _write_dicts(prediction: Any) -> bytes | None:
    """Write CSV with a header and a row for each dict, or give None if it is not made of dicts."""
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
    if isinstance(value, str | None):
        return value
    return to_json(value, _simplify_with_images).decode().strip('"')


def _stream(events: Any, media_type: str) -> Iterator[Body]:
    """Write each event as a server-sent event, a line of JSON, or its bare text."""
    with contextlib.closing(events) if hasattr(events, "close") else contextlib.nullcontext():
        for event in events:
            if media_type == "text/event-stream":
                yield b"data: %s\n" % _line(event)
            elif media_type != "text/plain":
                yield _line(event)
            elif isinstance(event, dict):  # The last event repeats the text, and has no "token".
                yield to_bytes(event.get("token", {}).get("text", ""))
            else:
                yield to_bytes(event)


def _stream_until_done(events: ServerSentEvents) -> Iterator[Body]:
    yield from _stream(events, "text/event-stream")
    yield b"data: [DONE]\n\n"


def _line(value: Any) -> bytes:
    return to_json(value, _simplify_with_images) + b"\n"


def _as_list(prediction: Any) -> list[Any]:
    """Split a prediction into an item for each line of a reply. One embedding is one line."""
    is_vector = isinstance(prediction, list) and prediction and isinstance(prediction[0], float)
    return prediction if isinstance(prediction, list) and not is_vector else [prediction]


def is_image(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.")
