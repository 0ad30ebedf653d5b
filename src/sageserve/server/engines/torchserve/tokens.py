"""Tokens: the empty predictions that stand for waiting requests inside TorchServe.

They have no identity. When the JVM hands a worker n of them, that worker gets the n oldest
requests. So a lost token is simply posted again, and a surplus one finds nothing to do. None is
ever answered, which lets them all share one connection.
"""

import contextlib
import socket
from pathlib import Path

from sageserve.server.engines.torchserve.api_keys import ApiKeys

_MAX_ON_A_CONNECTION = 10_000  # Netty remembers each unanswered request's method.


class Tokens:
    def __init__(self, inference_socket: Path, keys: ApiKeys, model: str) -> None:
        self.posted = 0  # Those that are believed to wait in the JVM.
        self._path = str(inference_socket)
        self._keys = keys
        self._head = f"POST /predictions/{model} HTTP/1.1\r\n"
        self._connection: socket.socket | None = None
        self._sent = 0

    def connect(self) -> None:
        """An idle model keeps its connection, since callers might take the descriptor."""
        self.close()
        with contextlib.suppress(OSError):
            self._connection = socket.socket(socket.AF_UNIX)
            self._connection.setblocking(False)
            self._connection.connect(self._path)

    def top_up(self, wanted: int) -> None:
        """What cannot be posted now is left for the next call."""
        if (count := wanted - self.posted) <= 0:
            return
        sent = 0
        if self._connection:
            token = f"{self._head}authorization: {self._keys.inference}\r\n\r\n".encode()
            with contextlib.suppress(OSError):
                sent = self._connection.send(token * count) // len(token)
        self.posted += sent
        self._sent += sent
        if sent < count or self._sent > _MAX_ON_A_CONNECTION:
            self.connect()

    def redeem(self, count: int) -> None:
        self.posted = max(0, self.posted - count)

    def count_all_as_lost(self) -> None:
        self.posted = 0
        if self._connection:  # The JVM closes one on which it has reported an error.
            self.connect()

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection, self._sent = None, 0
