"""Moved to `jvm`."""

from sageserve.server.engines.torchserve.jvm import (
    find_java,
    prepare,
    torchserve_package,
    with_shims,
)
from sageserve.server.engines.torchserve.jvm import numbered_gpus as numbered_cards

__all__ = ["find_java", "numbered_cards", "prepare", "torchserve_package", "with_shims"]
