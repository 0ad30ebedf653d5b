"""Reads the strings that stand for images and audio, so that no pipeline opens a URL or a path."""

import base64
import os
from typing import Any

from sageserve.backends.huggingface.bodies import decode_image
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest

_MAX_IMAGES = 4  # The images that are held at once may have the pixels of this many largest ones.
_SCHEMES = ("http://", "https://")
_PROCESSORS = ("image_processor", "feature_extractor", "video_processor", "processor")
# Pipelines and chat templates look for media under the keys that start like these.
_KEYS = ("image", "audio", "video", "url", "path", "base64", "inputs")


def takes_media(model: Any) -> bool:
    has_processor = any(getattr(model, name, None) is not None for name in _PROCESSORS)
    return has_processor and getattr(model, "task", "") not in ("text-to-audio", "text-to-speech")


def refuse_locations(value: Any, key: str = "inputs") -> None:
    """Refuse URLs and paths in place of media, and leave all other strings as they were sent."""
    if isinstance(value, dict):
        for name, item in value.items():
            refuse_locations(item, name)
    elif isinstance(value, list):
        for item in value:
            refuse_locations(item, key)
    elif _is_media(value, key) and _is_location(value):
        raise _refusal(value)


class MediaReader:
    """Decodes the media of one model call as base64, so that it is never tried as anything else."""

    def __init__(self, model: Any, settings: Settings) -> None:
        self._pixels = 0
        self._settings = settings
        self._sees_images = getattr(model, "image_processor", None) is not None

    def read(self, value: Any, key: str | None = "inputs") -> Any:
        """Copy a value, with an image or bytes in place of each string that stands for media."""
        if isinstance(value, dict):
            return {name: self.read(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self.read(item, key) for item in value]
        if not _is_media(value, key):
            return value
        if self._settings.allow_urls and _is_location(value):
            return value
        encoded = value.partition(",")[2] if value.startswith("data:") else value
        try:
            data = base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            raise _refusal(value) from None
        is_image = self._sees_images and key != "audio"
        return self._decode(data) if is_image else data

    def _decode(self, data: bytes) -> Any:
        """Decode an image and count its pixels, since a small body can hold many large images."""
        image = decode_image(data, self._settings.max_image_pixels)
        self._pixels += image.width * image.height
        if self._pixels > (limit := _MAX_IMAGES * self._settings.max_image_pixels):
            raise BadRequest(
                f"The request's images have over {limit} pixels in all. Send fewer at a time, or "
                "raise SAGESERVE_MAX_IMAGE_PIXELS."
            )
        return image


def _is_media(value: Any, key: str | None) -> bool:
    return isinstance(value, str) and str(key).startswith(_KEYS)


def _is_location(text: str) -> bool:
    """Whether a pipeline would fetch this text as a URL, or open it as a path."""
    return text.startswith(_SCHEMES) or os.path.exists(text)


def _refusal(text: str) -> BadRequest:
    return BadRequest(
        f"{text!r:.100} is not base64. Send the file itself under its Content-Type, or as base64. "
        "URLs and paths work only with SAGESERVE_ALLOW_URLS=true, which lets every caller read "
        "what this server can."
    )
