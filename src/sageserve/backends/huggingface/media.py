"""Reads the images and audio in a request, so that no pipeline opens a URL or a path."""

import base64
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from sageserve.backends.codecs.values import as_numbers
from sageserve.backends.huggingface.bodies import decode_image, is_image
from sageserve.backends.huggingface.tasks.limits import Budget
from sageserve.backends.interface import ModelSetup
from sageserve.backends.object_search import instances_in
from sageserve.config.settings import Settings
from sageserve.errors import BadRequest, SageserveError

_SCHEMES = ("http://", "https://")
_PROCESSORS = ("image_processor", "feature_extractor", "video_processor", "processor")
# Pipelines and chat templates look for media under the keys that start like these.
_KEYS = ("image", "audio", "video", "url", "path", "base64", "inputs")
_RATES = (8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 88_200, 96_000)
_MIN_AUDIO_SECONDS = 0.05  # Less would not fill the first convolution of most models.
_HOW_TO_ALLOW = (
    "URLs and paths work only with SAGESERVE_ALLOW_URLS=true, which lets every caller read what "
    "this server can."
)


def takes_media(model: Any) -> bool:
    """Whether a pipeline reads images, audio or video, and so would open a URL or a path."""
    parts = (getattr(model, name, None) for name in _PROCESSORS)
    # A SentenceTransformer for text calls its tokenizer a processor.
    has_processor = any(part is not None and not hasattr(part, "tokenize") for part in parts)
    return has_processor and getattr(model, "task", "") not in ("text-to-audio", "text-to-speech")


def holds_media_pipeline(setup: ModelSetup, model: Any) -> bool:
    """Whether a pipeline that takes media is the model, or is in it or in the script's globals."""
    if (pipelines := sys.modules.get("transformers.pipelines")) is None:
        return False
    roots = [model, vars(setup.script) if setup.script else None]
    return any(map(takes_media, instances_in(roots, pipelines.Pipeline)))


def refuse_locations(data: Any) -> None:
    """Refuse URLs and paths in place of media, and leave all other strings as they were sent."""
    entries = [("inputs", data)]
    for key, value in entries:  # The list grows, so depth costs no recursion.
        if isinstance(value, dict):
            entries += value.items()
        elif isinstance(value, list):
            entries += ((key, item) for item in value if isinstance(item, str | list | dict))
        elif _is_media(value, key) and _is_location(value):
            raise BadRequest(
                f"{value!r:.100} is a URL or a path, which the script's pipeline for images or "
                "audio could open. Send a file as base64, and such a text under a key like "
                f'"text". {_HOW_TO_ALLOW}'
            )


class MediaReader:
    """Decodes one pipeline's media from base64, so that it is never tried as anything else."""

    def __init__(self, pipeline: Any, settings: Settings) -> None:
        self._settings = settings
        self._image_processor = getattr(pipeline, "image_processor", None)
        extractor = getattr(pipeline, "feature_extractor", None)
        self.sampling_rate: int = getattr(extractor, "sampling_rate", 16_000)

    def read(self, value: Any, budget: Budget, key: str | None = "inputs") -> Any:
        """Copy a value, with an image or bytes in place of each string that stands for media."""
        if isinstance(value, dict):
            return {name: self.read(item, budget, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self.read(item, budget, key) for item in value]
        if _is_media(value, key) and not (self._settings.allow_urls and _is_location(value)):
            value = _from_base64(value)
            if self._image_processor is not None and key != "audio":
                value = decode_image(value, self._settings.max_image_pixels)
        if is_image(value):
            self._check_shape(*value.size)
            budget.add_pixels(value.width * value.height)
        return value

    def read_audio(self, value: Any, budget: Budget) -> tuple[Any, float]:
        """Return a sound as its pipeline takes it, and its seconds. A URL or a path counts as 0."""
        rate = self.sampling_rate
        if isinstance(value, dict) and value.get("sampling_rate") in _RATES:
            value, rate = value.get("raw", value.get("array")), value["sampling_rate"]
        if isinstance(value, list) and (numbers := as_numbers(value)) is not None:
            value = numbers
        if isinstance(value := self.read(value, budget), str):
            return value, 0
        if isinstance(value, bytes | bytearray):
            value, rate = self._decode_audio(value, budget.seconds_left), self.sampling_rate
        samples = np.asarray(value)
        if samples.dtype.kind != "f" or samples.ndim != 1:
            raise BadRequest(
                "An input is not a sound. Send the file itself under its Content-Type, as base64 "
                'under "inputs", or one channel of samples from -1.0 to 1.0.'
            )
        if (seconds := len(samples) / rate) < _MIN_AUDIO_SECONDS:
            raise BadRequest(f"The sound is shorter than {_MIN_AUDIO_SECONDS} s. Send more of it.")
        budget.add_audio(seconds)
        samples = samples.astype(np.float32, copy=False)
        needs_resampling = rate != self.sampling_rate
        return {"raw": samples, "sampling_rate": rate} if needs_resampling else samples, seconds

    def _decode_audio(self, data: bytes | bytearray, max_seconds: float) -> Any:
        """Decode a file, but no more than is needed to see that it is too long."""
        source = ["ffmpeg", "-loglevel", "quiet", "-i", "pipe:0", "-t", f"{max_seconds + 1:f}"]
        result = ["-ac", "1", "-ar", str(self.sampling_rate), "-f", "f32le", "pipe:1"]
        try:
            output = subprocess.run([*source, *result], input=data, capture_output=True).stdout
        except FileNotFoundError:
            raise SageserveError(
                "Audio is decoded by ffmpeg, which is not installed. Add it to the image."
            ) from None
        if not output:
            raise BadRequest("ffmpeg finds no sound in the file. Send WAV, FLAC, MP3 or Ogg.")
        return np.frombuffer(output, np.float32)

    def _check_shape(self, width: int, height: int) -> None:
        """Refuse a thin image that would be huge once its shorter side has the model's size."""
        size = getattr(self._image_processor, "size", None)
        edges = size if isinstance(size, Mapping) else getattr(size, "__dict__", {})
        if (edge := edges.get("shortest_edge")) and not edges.get("longest_edge"):
            pixels = edge**2 * max(width, height) // max(min(width, height), 1)
            if pixels > max(self._settings.max_image_pixels, 16 * edge**2):
                raise BadRequest(
                    f"The image is {width} x {height}, and would have {pixels} pixels at the "
                    "model's scale. Send a less narrow one, or raise SAGESERVE_MAX_IMAGE_PIXELS."
                )


def _from_base64(text: str) -> bytes:
    encoded = text.partition(",")[2] if text.startswith("data:") else text
    try:
        return base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise _refusal(text) from None


def _is_media(value: Any, key: str | None) -> bool:
    return isinstance(value, str) and str(key).startswith(_KEYS)


def _is_location(text: str) -> bool:
    """Whether a pipeline would fetch this text as a URL, or open it as a path."""
    return text.startswith(_SCHEMES) or os.path.exists(text)


def _refusal(text: str) -> BadRequest:
    return BadRequest(
        f"{text!r:.100} is not base64. Send the file itself under its Content-Type, or as base64. "
        f"{_HOW_TO_ALLOW}"
    )
