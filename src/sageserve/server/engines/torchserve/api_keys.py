"""Moved to `management`."""

from sageserve.server.engines.torchserve.management import ApiKeys

__all__ = ["ApiKeys"]
