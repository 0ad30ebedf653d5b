"""Turning bytes into text, for request bodies and users' files alike."""

import json


def encoding_of(start: bytes | bytearray, default: str = "utf-8") -> str:
    """Name the encoding of text that starts with these bytes, of which four are enough.

    UTF-16 and UTF-32 are recognized with or without a BOM, and UTF-8 by its BOM. All other text
    is taken to be in `default`.
    """
    encoding = json.detect_encoding(start)
    return default if encoding == "utf-8" else encoding


def to_text(data: bytes | bytearray, *, default: str = "utf-8", errors: str = "strict") -> str:
    """Decode bytes in the encoding that `encoding_of` names, leaving out a BOM."""
    return data.decode(encoding_of(data, default), errors)
