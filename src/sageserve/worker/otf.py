"""TorchServe's wire protocol between the JVM and a worker.

Integers are signed, 32 bits and big-endian. A field is its length and then its bytes. A length of
-1 ends a list.
"""

import io
import socket
import struct
from collections.abc import Iterable
from typing import BinaryIO, NamedTuple

_INT = struct.Struct("!i")
_END = _INT.pack(-1)
_OK = _INT.pack(200) + _INT.pack(0)  # A code and an empty message.
_PLAIN_ENTRY = _INT.pack(0) + _OK  # No content type, then a status and an empty phrase.


def _field(data: bytes) -> bytes:
    return _INT.pack(len(data)) + data


# The JVM answers a job in chunks from the first entry that has this header with "true".
_NO_HEADERS = _INT.pack(0)
_MORE_TO_COME = _INT.pack(1) + _field(b"ts_stream_next") + _field(b"true")
_LAST_CHUNK = _INT.pack(1) + _field(b"ts_stream_next") + _field(b"false")


class Chunk(NamedTuple):
    request_id: str
    body: bytes


class _Reader:
    """Raises EOFError when the data ends early, and ValueError when it makes no sense."""

    def __init__(self, stream: BinaryIO) -> None:
        self.read = stream.read

    def number(self) -> int:
        try:
            number: int = _INT.unpack(self.read(4))[0]
        except struct.error:
            raise EOFError from None
        return number

    def field(self) -> bytes | None:
        """The next field, or None at the end of a list."""
        length = self.number()
        if length == -1:
            return None
        if length < 0:
            raise ValueError(f"A field of TorchServe's protocol claims {length} bytes.")
        data = self.read(length)
        if len(data) < length:
            raise EOFError
        return data


class Engine:
    """A worker's connection to the JVM."""

    def __init__(self, connection: socket.socket) -> None:
        self._send = connection.sendall
        self._reader = _Reader(open(connection.fileno(), "rb", 65536, closefd=False))  # noqa: SIM115
        self._chunked: bytes | None = None
        self.connection = connection

    def read_load(self) -> int | None:
        """Read the order to load. Its only news is the GPU id."""
        reader = self._reader
        self._expect(b"L")
        reader.field(), reader.field(), reader.number(), reader.field()
        gpu = reader.number()
        reader.field(), reader.read(1)
        return gpu if gpu >= 0 else None

    def confirm_load(self) -> None:
        self._send(_OK + _END)

    def read_batch(self) -> list[tuple[bytes, bytes]]:
        """The next batch, as each job's id and body."""
        self._expect(b"I")
        field = self._reader.field
        jobs = []
        while (job := field()) is not None:
            while field() is not None:  # A header's name.
                field()
            body = None
            while field() is not None:  # A parameter's name. The body is the only one.
                field()
                body = field()
            jobs.append((job, body or b""))
        return jobs

    def keep_alive(self, job: bytes) -> None:
        """Restart the JVM's response timeout. Within a batch, always name the same job."""
        self._chunked = job
        self._send(_OK + _field(job) + _PLAIN_ENTRY + _MORE_TO_COME + _field(b"") + _END)

    def answer(self, replies: Iterable[tuple[bytes, bytes]]) -> None:
        """End the batch, with a body for each of its jobs."""
        parts = [_OK]
        for job, body in replies:
            headers = _LAST_CHUNK if job == self._chunked else _NO_HEADERS
            parts += _field(job), _PLAIN_ENTRY, headers, _INT.pack(len(body)), body
        parts.append(_END)
        self._send(b"".join(parts))

    def _expect(self, command: bytes) -> None:
        found = self._reader.read(1)
        if not found:
            raise EOFError
        if found != command:
            raise ValueError(f"TorchServe sent the command {found!r}, not {command!r}.")


def read_chunks(frame: bytes | bytearray) -> list[Chunk]:
    """Take apart a frame that `send_intermediate_predict_response` has made."""
    reader = _Reader(io.BytesIO(frame))
    code, message = reader.number(), reader.field()
    if code != 200:
        raise ValueError(f"An intermediate response has the code {code}: {message!r}")
    chunks = []
    while (request_id := reader.field()) is not None:
        reader.field(), reader.number(), reader.field()
        for _ in range(2 * reader.number()):
            reader.field()
        chunks.append(Chunk(request_id.decode(), reader.field() or b""))
    return chunks
