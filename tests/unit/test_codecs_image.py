import random

import numpy as np
import pytest
import torch
from PIL import Image
from support.defaults import for_model, for_script, saved

from sageserve.errors import BadRequest

GREY = Image.new("RGB", (4, 2), (51, 51, 51))


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "JPEG"), ("L", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "PNG")],
)
def test_every_mode_becomes_one_rgb_image(mode, kind):
    tensor = for_script(saved(GREY.convert(mode).save, kind), "application/x-image")
    torch.testing.assert_close(tensor, torch.full((1, 3, 2, 4), 0.2), atol=0.01, rtol=0)


def test_sixteen_bit_grey_is_scaled():
    body = saved(Image.fromarray(np.full((1, 1), 51 * 257, np.uint16)).save, "PNG")
    assert for_script(body, "image/png").flatten().tolist() == pytest.approx([0.2] * 3)


def test_photo_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert for_script(saved(GREY.save, "JPEG", exif=exif), "image/jpeg").shape == (1, 3, 4, 2)


def test_model_gets_its_own_dtype():
    assert for_model(saved(GREY.save, "PNG"), "image/png").dtype is torch.float64


def test_pixel_limit():
    body = saved(GREY.save, "PNG")
    assert for_script(body, "image/png", max_image_pixels=8).numel() == 24
    with pytest.raises(BadRequest, match=r"4 x 2.*SAGESERVE_MAX_IMAGE_PIXELS"):
        for_script(body, "image/png", max_image_pixels=7)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (saved(GREY.save, "GIF"), "neither PNG nor JPEG"),
        (saved(GREY.save, "PNG")[:45], "truncated"),
        (saved(GREY.save, "JPEG") + b"\xff\xda" * 500, "scans"),
    ],
    ids=["gif", "truncated", "scans"],
)
def test_bad_image_names_the_cause(body, message):
    with pytest.raises(BadRequest, match=message):
        for_script(body, "image/png")


def test_any_png_arrives_exactly():
    rng = random.Random(0)
    for _ in range(50):
        width, height = rng.randint(1, 9), rng.randint(1, 9)
        pixels = rng.randbytes(width * height * 3)
        body = saved(Image.frombytes("RGB", (width, height), pixels).save, "PNG")
        tensor = for_script(body, "image/png", input_dtype="uint8")
        assert tensor[0].permute(1, 2, 0).numpy().tobytes() == pixels
