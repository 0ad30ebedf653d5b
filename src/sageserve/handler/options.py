"""The settings that change how requests are decoded, batched and encoded."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """Each field has the name and the default of a field of `sageserve.settings.Settings`."""

    default_accept: str = "application/json"
    batch_mode: str = "loop"
    batch_transform: bool = False
    allow_pickle: bool = False
    input_dtype: str | None = None
    channels_last: bool = True
    max_image_pixels: int = 50_000_000
    max_request_size: int = 25 * 2**20
