"""Reads PNG and JPEG, and further formats for Hugging Face pipelines."""

import io

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from sageserve.backends.codecs.parsing import Body, no_warnings
from sageserve.backends.codecs.values import Array
from sageserve.errors import BadRequest

# Each scan of a progressive JPEG is a pass over all the pixels. Encoders write about ten.
MAX_JPEG_SCANS = 500
MORE_FORMATS = ("BMP", "GIF", "TIFF", "WEBP")


def read_image(body: Body, max_pixels: int) -> Array:
    """Read a PNG or a JPEG as `read_pixels` does, shaped 1 x 3 x height x width."""
    return read_pixels(body, max_pixels).transpose(2, 0, 1)[np.newaxis].copy()


def read_pixels(body: Body, max_pixels: int, more_formats: tuple[str, ...] = ()) -> Array:
    """Read an image as upright RGB in uint8. Its bytes decide the format, not its media type."""
    try:
        with no_warnings:
            return _decode(_open(body, more_formats), max_pixels)
    except (BadRequest, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many types on damaged files.
        raise BadRequest(
            f"The image cannot be read: {error!s:.200}. Send the whole "
            f"{', '.join([*more_formats, 'PNG'])} or JPEG file as it is, without base64 or a form "
            "around it."
        ) from None


def _open(body: Body, more_formats: tuple[str, ...]) -> Image.Image:
    # PNG and JPEG are opened by their classes, since `Image.open` has a pixel limit of its own.
    if body.startswith(b"\x89PNG"):
        return PngImageFile(io.BytesIO(body))
    if body.startswith(b"\xff\xd8"):
        if body.count(b"\xff\xda") > MAX_JPEG_SCANS:
            raise ValueError(f"it has more than {MAX_JPEG_SCANS} scans")
        return JpegImageFile(io.BytesIO(body))
    try:
        return Image.open(io.BytesIO(body), formats=more_formats)
    except UnidentifiedImageError:
        raise ValueError(f"it is neither {', '.join([*more_formats, 'PNG'])} nor JPEG") from None


def _decode(image: Image.Image, max_pixels: int) -> Array:
    if image.width * image.height > max_pixels:
        raise BadRequest(
            f"The image is {image.width} x {image.height}, over the limit of {max_pixels} "
            "pixels. Send a smaller one, or raise SAGESERVE_MAX_IMAGE_PIXELS."
        )
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
        return np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * 3)
    return np.asarray(image.convert("RGB"))
