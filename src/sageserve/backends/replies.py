"""Turning any value, or a stream of values, into a reply."""

import io
from collections.abc import Generator, Iterator
from typing import Any

import torch

from sageserve.backends.codecs.json_text import to_json
from sageserve.backends.request import Reply, Request


def make_reply(request: Request, body: Any, content_type: str | None) -> Reply:
    """Make a reply of a value, or a streamed reply of an iterator of values."""
    if not isinstance(body, Iterator):
        return request.reply(to_bytes(body), content_type)
    if content_type is not None:
        request.add_response_property("content-type", content_type)
    # An error before the first chunk is an ordinary error, and until then headers may change.
    chunks = to_chunks(body)
    return request.reply(_StartedStream(next(chunks, b""), chunks))


def to_bytes(value: Any) -> bytes:
    """Encode a body or a chunk as bytes, which no later call of the script can change."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, torch.Tensor):
        # `torch.save` writes a view's whole buffer, with whatever other requests have left in it.
        buffer = io.BytesIO()
        torch.save(value.clone() if _is_part_of_a_buffer(value) else value, buffer)
        return buffer.getvalue()
    return to_json(value)


def _is_part_of_a_buffer(tensor: torch.Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return tensor.untyped_storage().nbytes() > tensor.numel() * tensor.element_size()


def to_chunks(values: Iterator[Any]) -> Generator[bytes, None, None]:
    """Yield each value as bytes, and at the end close the iterator if it can be closed."""
    try:
        for value in values:
            yield to_bytes(value)
    finally:
        if hasattr(values, "close"):
            values.close()


class _StartedStream(Iterator[bytes]):
    """A generator whose first chunk was already taken from it. Closing this closes that."""

    def __init__(self, first: bytes, rest: Generator[bytes, None, None]) -> None:
        self._first = [first]
        self._rest = rest

    def __next__(self) -> bytes:
        return self._first.pop() if self._first else next(self._rest)

    def close(self) -> None:
        self._rest.close()
