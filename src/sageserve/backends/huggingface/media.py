"""Strings in place of images and audio, which a pipeline would fetch as URLs or open as paths."""

import base64
import os
from typing import Any

from sageserve.backends.huggingface.bodies import decode_image
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest

_MAX_IMAGES = 4  # Of the largest size.
_SCHEMES = ("http://", "https://")
_PROCESSORS = ("image_processor", "feature_extractor", "video_processor", "processor")
# Where pipelines and chat templates look for media, beside the input itself.
_KEYS = ("image", "audio", "video", "url", "path", "base64", "inputs")


def takes_media(model: Any) -> bool:
    has_processor = any(getattr(model, name, None) is not None for name in _PROCESSORS)
    return has_processor and getattr(model, "task", "") not in ("text-to-audio", "text-to-speech")


class MediaReader:
    """Decodes such a string as base64, so that it is never tried as anything else."""

    def __init__(self, model: Any, options: Settings) -> None:
        self.pixels = 0  # Of the images that are held at once.
        self._options = options
        self._sees_images = getattr(model, "image_processor", None) is not None

    def refuse_places(self, value: Any, key: str = "inputs") -> None:
        """For a script's own predict_fn, which must find its other strings as they were sent."""
        if isinstance(value, dict):
            for name, item in value.items():
                self.refuse_places(item, name)
        elif isinstance(value, list):
            for item in value:
                self.refuse_places(item, key)
        elif _is_media(value, key) and _is_place(value) and not self._options.allow_urls:
            raise _refusal(value)

    def read(self, value: Any, key: str | None = "inputs") -> Any:
        if isinstance(value, dict):
            return {name: self.read(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self.read(item, key) for item in value]
        if not _is_media(value, key):
            return value
        if self._options.allow_urls and _is_place(value):
            return value
        encoded = value.partition(",")[2] if value.startswith("data:") else value
        try:
            data = base64.b64decode("".join(encoded.split()), validate=True)
        except ValueError:
            raise _refusal(value) from None
        is_image = self._sees_images and key != "audio"
        return self._decode(data) if is_image else data

    def _decode(self, data: bytes) -> Any:
        """A small body can hold many images that are each just within the limit."""
        image = decode_image(data, self._options.max_image_pixels)
        self.pixels += image.width * image.height
        if self.pixels > (most := _MAX_IMAGES * self._options.max_image_pixels):
            raise BadRequest(
                f"The request's images have over {most} pixels in all. Send fewer at a time, or "
                "raise SAGESERVE_MAX_IMAGE_PIXELS."
            )
        return image


def _is_media(value: Any, key: str | None) -> bool:
    return isinstance(value, str) and str(key).startswith(_KEYS)


def _is_place(text: str) -> bool:
    return text.startswith(_SCHEMES) or os.path.exists(text)


def _refusal(text: str) -> BadRequest:
    return BadRequest(
        f"{text!r:.100} is not base64. Send the file itself under its Content-Type, or as base64. "
        "URLs and paths work only with SAGESERVE_ALLOW_URLS=true, which lets every caller read "
        "what this server can."
    )
