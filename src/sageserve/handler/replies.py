"""Turning whatever a hook returns into a reply."""

import io
from collections.abc import Iterator
from typing import Any

import torch

from sageserve.handler.codecs import to_json
from sageserve.handler.context import BYTES, Reply, Request
from sageserve.handler.event_loop import EventLoop


def to_bytes(value: Any) -> bytes | bytearray:
    if isinstance(value, BYTES):
        return value
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, memoryview):
        return value.tobytes()
    if isinstance(value, torch.Tensor):
        buffer = io.BytesIO()
        torch.save(value, buffer)
        return buffer.getvalue()
    return to_json(value)


def as_lines(results: list[Any]) -> tuple[bytes, str | None]:
    """Join what output_fn has returned for each record."""
    pairs = [result if isinstance(result, tuple) else (result, None) for result in results]
    return b"".join(to_bytes(pair[0]).rstrip(b"\r\n") + b"\n" for pair in pairs), pairs[0][1]


def make_reply(request: Request, result: Any, accept: str, loop: EventLoop) -> Reply:
    """`result` is a body or a generator of chunks, alone or in a tuple with its content type."""
    headers = request.get_response_headers()
    if isinstance(result, tuple):
        if len(result) < 2 or not (result[1] is None or isinstance(result[1], str)):
            raise TypeError("A hook that returns a tuple must return (body, content_type).")
        result, content_type = result[:2]
        headers["content-type"] = content_type or accept
    elif not headers or "content-type" not in headers:
        headers["content-type"] = accept
    if isinstance(result, bytes):
        return request.reply(result)
    if not isinstance(result, Iterator):
        if not hasattr(result, "__aiter__"):
            return request.reply(to_bytes(result))
        result = loop.iterate(result)
    # An error before the first chunk is an ordinary error, and until then headers may change.
    chunks = _chunks(result)
    return request.reply(_Stream(next(chunks, b""), chunks))


def _chunks(pieces: Iterator[Any]) -> Any:
    try:
        for piece in pieces:
            yield to_bytes(piece)
    finally:
        if hasattr(pieces, "close"):
            pieces.close()


class _Stream(Iterator[bytes | bytearray]):
    """A started generator, with the chunk already taken from it. Closing it closes the user's."""

    def __init__(self, first: bytes | bytearray, rest: Any) -> None:
        self._first = [first]
        self._rest = rest
        self.close = rest.close

    def __next__(self) -> bytes | bytearray:
        return self._first.pop() if self._first else next(self._rest)
