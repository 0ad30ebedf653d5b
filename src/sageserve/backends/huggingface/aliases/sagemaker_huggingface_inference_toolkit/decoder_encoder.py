"""The default input_fn and output_fn, for a script to call."""

import functools
import os
from typing import Any

from sageserve.backends.huggingface import bodies
from sageserve.config.settings import Settings

from .content_types import CSV, JSON, PNG, UTF8_TYPES, X_AUDIO, X_IMAGE


@functools.cache
def _settings() -> Settings:
    return Settings.read(os.environ).for_model({})


def decode(content: Any, content_type: str = JSON) -> Any:
    return bodies.decode(content, content_type, _settings())


def encode(content: Any, accept_type: str = JSON) -> Any:
    """Write a reply's body: as text for JSON and CSV, and otherwise as bytes."""
    body, name = bodies.encode(content, accept_type, JSON)
    return body.decode() if isinstance(body, bytes) and name in UTF8_TYPES else body


decode_json = functools.partial(decode, content_type=JSON)
decode_csv = functools.partial(decode, content_type=CSV)
decode_image = functools.partial(decode, content_type=X_IMAGE)
decode_audio = functools.partial(decode, content_type=X_AUDIO)


def encode_json(content: Any, accept_type: str | None = None) -> Any:
    return encode(content, JSON)


def encode_csv(content: Any, accept_type: str | None = None) -> Any:
    return encode(content, CSV)


def encode_image(image: Any, accept_type: str = PNG) -> Any:
    return encode(image, accept_type)
