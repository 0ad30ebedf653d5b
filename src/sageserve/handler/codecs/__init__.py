"""Request bodies to arrays and plain values, and predictions to reply bodies."""

from sageserve.handler.codecs.bodies import is_one_line, read_body, write_body
from sageserve.handler.codecs.json_text import to_json
from sageserve.handler.codecs.media import Format, negotiate, parse_content_type

__all__ = [
    "Format",
    "is_one_line",
    "negotiate",
    "parse_content_type",
    "read_body",
    "to_json",
    "write_body",
]
