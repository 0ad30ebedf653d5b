"""Turning whatever a hook returns into a reply."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from sageserve.backends.codecs.json_text import to_json
from sageserve.backends.request import Reply, Request
from sageserve.backends.script.event_loop import EventLoop
from sageserve.errors import SageserveError


def to_bytes(value: Any) -> bytes:
    """A body or a chunk as bytes, which no later call of the script can change."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, torch.Tensor):
        buffer = io.BytesIO()
        torch.save(value.clone() if _is_part_of_a_buffer(value) else value, buffer)
        return buffer.getvalue()
    return to_json(value)


def _is_part_of_a_buffer(tensor: torch.Tensor) -> bool:
    """`torch.save` would write the whole buffer, with whatever other requests have left in it."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    return tensor.untyped_storage().nbytes() > tensor.numel() * tensor.element_size()


def as_lines(results: Iterable[Any]) -> tuple[bytes, str | None]:
    """Join what output_fn returns for each record. Each is encoded before the next is made."""
    lines, content_types = [], []
    for result in results:
        body, content_type = result[:2] if isinstance(result, tuple) else (result, None)
        lines.append(to_bytes(body).rstrip(b"\r\n") + b"\n")
        content_types.append(content_type)
    return b"".join(lines), content_types[0]


def make_reply(request: Request, result: Any, accept: str, loop: EventLoop) -> Reply:
    """`result` is a body or a generator of chunks, alone or in a tuple with its content type."""
    headers = request.get_response_headers()
    if isinstance(result, tuple):
        if len(result) < 2 or not (result[1] is None or isinstance(result[1], str)):
            raise SageserveError("A hook that returns a tuple must return (body, content_type).")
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
