"""The settings that change how requests are decoded, batched and encoded."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """`Settings.handler_options` gives the values."""

    default_accept: str = "application/json"
    batch_mode: str = "loop"
    batch_transform: bool = False
    allow_pickle: bool = False
    input_dtype: str | None = None
    channels_last: bool = True
    max_image_pixels: int = 50_000_000
    max_request_size: int = 25 * 2**20
    csv_columns: Sequence[str] = ()
    toolkit: str | None = None
    hf_task: str | None = None
    hf_trust_remote_code: str | None = None
    allow_urls: bool = False
