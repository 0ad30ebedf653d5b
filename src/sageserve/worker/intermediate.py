"""The adapter for TorchServe's `send_intermediate_predict_response`, which works on both engines.

That function writes a frame of TorchServe's protocol to `context.cl_socket`. Its integers are 32
bits and big-endian. A field is its length and then its bytes, and a length of -1 ends a list.
"""

import io

from sageserve.errors import SageserveError


def read_chunks(frame: bytes | bytearray) -> list[tuple[str, bytes]]:
    """Return each request's id and chunk, or raise if the frame makes no sense."""
    read = io.BytesIO(frame).read

    def exactly(size: int) -> bytes:
        if len(data := read(size)) != size:
            raise SageserveError("An intermediate response is damaged.")
        return data

    def number() -> int:
        return int.from_bytes(exactly(4), "big", signed=True)

    def field() -> bytes:
        return exactly(number())

    if (code := number()) != 200:
        raise SageserveError(f"An intermediate response has the code {code}: {field()!r}")
    field()  # The frame's message.
    chunks = []
    while (length := number()) != -1:
        request_id = exactly(length).decode()
        field()  # The content type.
        number()  # The status.
        field()  # The status's phrase.
        for _ in range(2 * number()):  # The headers.
            field()
        chunks.append((request_id, field()))
    return chunks
