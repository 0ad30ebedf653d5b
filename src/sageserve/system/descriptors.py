"""Sharing out this process's file descriptors, so that callers cannot take those that we need."""

import contextlib
import os
import resource
from collections.abc import Callable

_WANTED = 65536
_MAX_RESERVE = 512


class Descriptors:
    """Counts the descriptors that callers hold: connections, and the memory files of bodies."""

    def __init__(self) -> None:
        """Raise the soft limit, which is usually 1024. Children inherit the new one."""
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _WANTED)), hard))
        self.limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        # Kept free for replacing workers, reading /proc, and the connection that brings a ping.
        self.reserve = min(self.limit // 8, _MAX_RESERVE)
        self._held = 0  # How many descriptors the callers hold.
        self._close_idle: Callable[[int], None] = lambda _: None
        self.recount()

    def reclaim_with(self, close_idle: Callable[[int], None]) -> None:
        """Name the function that closes up to a given number of idle connections."""
        self._close_idle = close_idle

    def take(self) -> None:
        self._held += 1

    def release(self) -> None:
        self._held -= 1

    def recount(self) -> None:
        """Count the server's own descriptors, and so find how many are left for callers."""
        try:
            ours = len(os.listdir("/proc/self/fd")) - self._held
        except OSError:
            ours = self.limit - self._held
        self._callers_share = max(self.limit - self.reserve - ours, self.reserve // 2)

    def make_room(self, count: int = 0) -> bool:
        """Return whether `count` more can be spared, after closing idle connections if need be."""
        if (lack := self._held + count - self._callers_share) <= 0:
            return True
        self._close_idle(lack + self.reserve // 8)  # Finding them is slow, so close a few more.
        return self._held + count <= self._callers_share
