"""Request bodies on their way in, and the limits on the memory that they may take."""

import os

from sageserve.errors import BodyTooLarge, Unavailable
from sageserve.protocol import frames
from sageserve.system.descriptors import Descriptors
from sageserve.system.processes import memory_file


def too_large(limit: int) -> BodyTooLarge:
    return BodyTooLarge(
        f"The request body is over the limit of {limit} bytes. "
        "Send less, or raise TS_MAX_REQUEST_SIZE.",
        limit="TS_MAX_REQUEST_SIZE",
    )


class BodyLimits:
    """The most bytes that each body may have, and a budget for all large bodies together."""

    def __init__(self, each: int, total: int, descriptors: Descriptors) -> None:
        self.descriptors = descriptors
        self.each = each
        self.total = self.free = total

    def check(self, size: int, held: int = 0) -> None:
        """Raise unless a body of this size fits. `held` of its bytes are counted already."""
        if size > self.each:
            raise too_large(self.each)
        if size > frames.INLINE_LIMIT and size - held > self.free:
            raise Unavailable(
                f"Too many large requests are waiting: they may take {self.total} bytes together. "
                "Try again shortly, or add workers or instances.",
                limit="memory for requests",
            )

    def take(self, size: int) -> None:
        self.free -= size

    def release(self, size: int) -> None:
        self.free += size


class Body:
    """A request's body: bytes while it is small, and then a memory file for a worker to read."""

    __slots__ = ("_limits", "data", "file", "size")

    def __init__(self, limits: BodyLimits) -> None:
        self._limits = limits
        self.file: int | None = None
        self.data = b""
        self.size = 0

    def append(self, chunk: bytes) -> None:
        """Add the next piece, or raise if that would break a limit."""
        size = self.size + len(chunk)
        if size <= frames.INLINE_LIMIT and size <= self._limits.each:
            self.data += chunk
            self.size = size
            return
        self._limits.check(size, self.size)
        try:
            if self.file is None:
                if not self._limits.descriptors.make_room(1):
                    raise OSError("too many files are open")
                self.file = memory_file("request")
                self._limits.descriptors.take()
                chunk, self.data, self.size = self.data + chunk, b"", 0
            if os.write(self.file, chunk) < len(chunk):
                raise OSError("out of memory")
        except OSError as error:
            raise Unavailable(
                f"There is no room for the request body: {error}.", limit="files for requests"
            ) from None
        self._limits.take(len(chunk))
        self.size = size

    def release(self) -> None:
        """Close the memory file, if there is one, and return its share of the limits."""
        if self.file is not None:
            os.close(self.file)
            self.file = None
            self._limits.release(self.size)
            self._limits.descriptors.release()
