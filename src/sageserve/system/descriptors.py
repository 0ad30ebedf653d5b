"""Sharing out this process's file descriptors, so that callers cannot take those that we need."""

import contextlib
import os
import resource
from collections.abc import Callable

_WANTED = 65536
_MAX_RESERVE = 512


class Descriptors:
    def __init__(self) -> None:
        """Raises the soft limit, which is usually 1024. Children inherit that."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED)), hard))
        self.limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # For replacing workers, reading /proc, and the connection that brings a ping.
        self.reserve = min(self.limit // 8, _MAX_RESERVE)
        self.for_callers = 0  # Connections, and the memory files of their bodies.
        self.close_idle: Callable[[int], None] = lambda _: None  # Up to so many connections.
        self.recount()

    def recount(self) -> None:
        try:
            ours = len(os.listdir("/proc/self/fd")) - self.for_callers
        except OSError:
            ours = self.limit - self.for_callers
        self._callers_share = max(self.limit - self.reserve - ours, self.reserve // 2)

    def make_room(self, count: int = 0) -> bool:
        """Whether so many can be spared, if need be by closing idle connections."""
        if (lack := self.for_callers + count - self._callers_share) <= 0:
            return True
        self.close_idle(lack + self.reserve // 8)  # Finding them is slow, so a few more go.
        return self.for_callers + count <= self._callers_share
