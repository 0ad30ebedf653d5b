"""PNG and JPEG."""

import io
import warnings

import numpy as np
from PIL import ImageOps
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from sageserve.errors import BadRequest
from sageserve.handler.codecs.text import Body
from sageserve.handler.codecs.values import Array

# Each scan of a progressive JPEG is a pass over all the pixels. Encoders write about ten.
MAX_JPEG_SCANS = 500


def read_image(body: Body, max_pixels: int) -> Array:
    """Upright RGB as uint8, shaped 1 x 3 x height x width. The bytes decide the format."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Callers must not be able to write to the log.
            pixels = _decode(body, max_pixels)
    except (BadRequest, MemoryError):
        raise
    except Exception as error:  # Pillow's parsers raise many types on damaged files.
        raise BadRequest(
            f"The image cannot be read: {error!s:.200}. Send the whole PNG or JPEG file as it is, "
            "without base64 or a form around it."
        ) from None
    return pixels.transpose(2, 0, 1)[np.newaxis].copy()


def _decode(body: Body, max_pixels: int) -> Array:
    # `Image.open` would try other formats too, and apply a pixel limit of its own.
    is_jpeg = body.startswith(b"\xff\xd8")
    if is_jpeg and body.count(b"\xff\xda") > MAX_JPEG_SCANS:
        raise ValueError(f"it has more than {MAX_JPEG_SCANS} scans")
    if not is_jpeg and not body.startswith(b"\x89PNG"):
        raise ValueError("it is neither PNG nor JPEG")
    image = (JpegImageFile if is_jpeg else PngImageFile)(io.BytesIO(body))
    if image.width * image.height > max_pixels:
        raise BadRequest(
            f"The image is {image.width} x {image.height}, over the limit of {max_pixels} "
            "pixels. Send a smaller one, or raise SAGESERVE_MAX_IMAGE_PIXELS."
        )
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
        return np.dstack([(np.asarray(image) >> 8).astype(np.uint8)] * 3)
    return np.asarray(image.convert("RGB"))
