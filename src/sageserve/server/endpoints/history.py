"""What a multi-model endpoint remembers of the folders that it has loaded."""

import contextlib
import math
import os
import time
from collections.abc import Hashable
from pathlib import Path

from sageserve.config.model import ModelConfig

_MAX_FOLDERS = 10_000
_THRASHING_SECONDS = 300
_WARN_EVERY_SECONDS = 60


def fingerprint(folder: Path, config: ModelConfig) -> Hashable:
    """What must be unchanged for a load to take as much memory as the last one from this folder."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                size += os.stat(os.path.join(parent, name)).st_size
    return size, config.min_workers, config.share_model


class History:
    def __init__(self) -> None:
        self._sizes: dict[str, tuple[Hashable, int]] = {}  # By url, the latest load last.
        self._unloaded_at: dict[str, float] = {}
        self._warned_at = -math.inf

    def size(self, url: str, fingerprint: Hashable) -> int:
        """The memory that this model took at its last load, or 0 if it is new or has changed."""
        known, size = self._sizes.get(url, (None, 0))
        return size if known == fingerprint else 0

    def note_size(self, url: str, fingerprint: Hashable, size: int) -> None:
        self._sizes.pop(url, None)
        self._sizes[url] = fingerprint, size
        if len(self._sizes) > _MAX_FOLDERS:
            oldest = next(iter(self._sizes))
            del self._sizes[oldest]
            self._unloaded_at.pop(oldest, None)

    def note_load(self, name: str, url: str) -> str | None:
        """Returns a warning if the model is back soon after it was unloaded."""
        now = time.monotonic()
        away = now - self._unloaded_at.pop(url, -math.inf)
        if away > _THRASHING_SECONDS or now - self._warned_at < _WARN_EVERY_SECONDS:
            return None
        self._warned_at = now
        return (
            f"The endpoint is thrashing: {name!r} was loaded again "
            f"{away:.0f} s after SageMaker unloaded it. Either the models in "
            "use do not fit in memory together, or ModelCacheSetting is Disabled. Enable the "
            "cache, use more memory or more instances, give each model fewer workers, or share "
            "libraries with SAGESERVE_PRELOAD."
        )

    def note_unload(self, url: str) -> None:
        if url in self._sizes:
            self._unloaded_at[url] = time.monotonic()
