"""Request bodies on their way in, and the bounds on the memory that bodies may take."""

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
    def __init__(self, each: int, total: int, descriptors: Descriptors) -> None:
        self.descriptors = descriptors
        self.each = each
        self.total = self.free = total
        self.replies_are_backed_up = False  # Replies that await their readers exceed `total`.

    def check(self, size: int, held: int = 0) -> None:
        """Refuse a body of this size, of which `held` bytes are already counted."""
        if size > self.each:
            raise too_large(self.each)
        if size > frames.INLINE_LIMIT and size - held > self.free:
            raise Unavailable(
                f"Too many large requests are waiting: they may take {self.total} bytes together. "
                "Try again shortly, or add workers or instances.",
                limit="memory for requests",
            )


class Body:
    """A small body is bytes. A large one moves to a memory file, which a worker reads itself."""

    __slots__ = ("_limits", "data", "file", "size")

    def __init__(self, limits: BodyLimits) -> None:
        self._limits = limits
        self.file: int | None = None
        self.data = b""
        self.size = 0

    def append(self, chunk: bytes) -> None:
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
                self._limits.descriptors.for_callers += 1
                chunk, self.data, self.size = self.data + chunk, b"", 0
            if os.write(self.file, chunk) < len(chunk):
                raise OSError("out of memory")
        except OSError as error:
            raise Unavailable(
                f"There is no room for the request body: {error}.", limit="files for requests"
            ) from None
        self._limits.free -= len(chunk)
        self.size = size

    def release(self) -> None:
        if self.file is not None:
            os.close(self.file)
            self.file = None
            self._limits.free += self.size
            self._limits.descriptors.for_callers -= 1
