"""What the gateway and the workers say to each other.

TorchServe queues, batches and routes requests, but it mangles forms and headers, reads bodies
4 KB at a time, and carries neither cancellation nor back-pressure. So it is handed an opaque
envelope each way, and three things go around it:

- the *board*, shared memory that says which request is still wanted, who is running it, and what
  the finished requests of a running batch have answered;
- large request bodies, which lie in memory files that the worker opens;
- *direct* replies (large or streamed), each on its own connection to the gateway.
"""

import marshal
import mmap
import signal
import struct
from dataclasses import dataclass
from typing import Any

# Bodies above this size go around TorchServe.
LARGE = 16 * 1024
LONGEST_HEAD = 16 * 1024
MOST_BUNDLED = 16  # Requests in one envelope.

Headers = list[tuple[bytes, bytes]]
# The id, the query string, the headers, and the body or the path of its memory file.
Request = tuple[str, bytes, Headers, bytes | str]
# Going in, an envelope holds its first row on the board, its first ticket, and its requests.
# Coming back, it holds that ticket, the seconds taken, and a reply for each request: None for
# one that was not wanted, or was answered directly.
# Both ends are this package on one interpreter version, so marshal is safe, and it is quick.
pack = marshal.dumps
unpack = marshal.loads

# A reply is this prefix (ticket, status, length of the header lines), those lines, and the body.
REPLY = struct.Struct("<qHI")

# A direct reply is a series of frames, each behind its length. The first is a reply as above, but
# with no body. The others are the body, and an empty one ends it. A stream says so in its headers.
FRAME = struct.Struct("<I")
CHUNKED = b"transfer-encoding: chunked\r\n"

# The board has a row of 64-bit cells for each request inside TorchServe. The gateway writes the
# first, and the worker the others. Times are monotonic nanoseconds.
TICKET = 0  # The request's ticket, negated once its answer is no longer wanted.
STARTED = 1  # When the request began to run.
POSTED = 2  # The length of the reply that the worker has posted.
# Only in an envelope's first row:
TAKER = 3  # The pid of the worker that TorchServe has handed it to.
TAKEN = 4  # When that was.
BATCH = 5  # The size of that batch, in just one of its envelopes.
CELLS = 6

# Makes a worker print where its threads are, before it is killed for taking too long.
SHOW_STACK = signal.SIGRTMIN + 1


class Board:
    """The cells, and behind them room for each row's reply. Untouched pages take no memory."""

    _ROOM = 2 * LONGEST_HEAD + LARGE
    BYTES_A_ROW = CELLS * 8 + _ROOM

    def __init__(self, fd: int) -> None:
        memory = memoryview(mmap.mmap(fd, 0))
        end = len(memory) // self.BYTES_A_ROW * CELLS * 8
        self.cells = memory[:end].cast("q")
        self._replies = memory[end:]

    def post(self, row: int, reply: bytes) -> None:
        start = row // CELLS * self._ROOM
        self._replies[start : start + len(reply)] = reply
        self.cells[row + POSTED] = len(reply)

    def posted(self, row: int) -> bytes:
        start = row // CELLS * self._ROOM
        return bytes(self._replies[start : start + self.cells[row + POSTED]])


@dataclass
class WorkerSpec:
    """All that a worker needs to know of its model. It is stored as JSON."""

    name: str
    root: str
    import_paths: list[str]
    module: str | None
    script_file: str | None
    native_handler: str | None
    custom_handler: str | None
    python: str | None  # An environment of the model's own, which needs a cold worker.
    config_file: str | None
    config_keys: dict[str, Any]  # The values in force, under that file's keys.
    options: dict[str, Any]
    max_response_size: int
    decode_input: bool
    limit_image_pixels: bool
    envelope: str | None
    log_level: int
    threads: int | None  # None when the user has set thread variables.
    own_gpu: list[str] | None  # The cards by id, when each worker may see only its own.
    board: str
    reply_socket: str
    batch_size: int
    metrics_config: str | None
