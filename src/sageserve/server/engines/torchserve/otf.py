"""TorchServe's wire protocol between the JVM and a worker, from the worker's side.

Integers are signed, 32 bits and big-endian. A field is its length and then its bytes. A length of
-1 ends a list.
"""

import struct

LOAD, BATCH = b"L", b"I"
# Status 200, no message and no replies. It ends a load or a batch.
DONE = struct.pack("!iii", 200, 0, -1)

_number_at = struct.Struct("!i").unpack_from


def read_command(data: bytes) -> tuple[bytes, int] | None:
    """LOAD and the card's id (-1 for none), or BATCH and its size. None until it is whole."""
    at = 1

    def number() -> int:
        nonlocal at
        at += 4
        value: int = _number_at(data, at - 4)[0]
        return value

    def skip_field() -> bool:
        """False at the end of a list."""
        nonlocal at
        length = number()
        at += max(length, 0)
        return length >= 0

    try:
        if data[:1] == LOAD:
            skip_field(), skip_field(), number(), skip_field()  # Name, path, batch size, handler.
            gpu = number()
            skip_field()  # The envelope. One byte follows it.
            return (LOAD, gpu) if at < len(data) else None
        size = 0
        while skip_field():  # A job's id.
            size += 1
            while skip_field():  # A header's name, and then its value.
                skip_field()
            while skip_field():  # A parameter's name, and then its type and value.
                skip_field(), skip_field()
        return BATCH, size
    except struct.error:
        return None
