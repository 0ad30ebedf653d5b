"""The packed formats on the two sockets of the channel between a pool and a worker.

The *inbox* takes requests to the worker, as one message for each request or fused batch. The pool
keeps a copy of the worker's end, so it can take back a message by reading it. The kernel gives a
message to one reader only: what the pool gets back has not begun, and never will.

The *stream* brings frames to the pool, and takes control messages to the running requests. The pool
never stops reading it, and pauses a single request instead, so a slow caller holds up no other.

A model's template has a channel too. Its inbox brings the channels of the workers to fork.
"""

import enum
import marshal
import signal
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

# A larger request body lies in a memory file, whose descriptor travels with the message.
INLINE_LIMIT = 16 * 1024
MAX_HEAD = 16 * 1024
MAX_MESSAGE = 64 * 1024
MAX_FILES = 250  # The kernel takes 253 descriptors with a message.

# The routes that reach a worker. A multi-model endpoint's invocations have the first one too.
INVOCATIONS = "/invocations"
WEBSOCKET = "/invocations-bidirectional-stream"
EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

Headers = list[tuple[bytes, bytes]]
# A request is the pool's number for it, its id, its session's id, its route, the query string, the
# headers, and the body unless that is in a memory file. marshal takes no named tuple.
Request = tuple[int, str, str | None, str, bytes, Headers, bytes | None]
SESSION_ID: Final = 2  # SESSION_ID and ROUTE are indexes into a `Request`.
ROUTE: Final = 3
# A message is its first request's number, and then the packed list of its requests. If that list
# is too long, it lies in a memory file too, ahead of the bodies' files.
NUMBER = struct.Struct("<Q")
# Both ends are this package on one interpreter version, so marshal is safe, and it is quick.
pack = marshal.dumps
unpack = marshal.loads

# The kinds of frame. A request ends with exactly one REPLY, END or BREAK.
REPLY = 0  # A whole reply.
CHUNK = 1  # A piece of a streamed reply. The first piece has the status and the header lines.
END = 2  # The stream is whole.
BREAK = 3  # The stream was cancelled, or has failed for the reason in the body.
REPORT = 4  # The body is one of the reports in `messages`, and the frame belongs to no request.
# A WebSocket begins as a stream of status 101, and its BREAK holds the reason for the close.
SEND_TEXT, SEND_BYTES = 5, 6  # A WebSocket message for the caller.
RECEIVE = 7  # The hook waits for the caller's next message, so messages never pile up in a worker.


@dataclass(slots=True)
class Frame:
    """A reply, or a piece of one, as the pool reads it from a worker's stream."""

    kind: int
    number: int  # The pool's number for the request.
    status: int
    began: float  # The monotonic time at which the worker began the request.
    sent: float  # The monotonic time at which it sent this frame.
    lines: bytes  # The reply's header lines.
    body: bytes
    seconds: Sequence[float] = ()  # In a request's last frame, the time in each of its three steps.


# On the socket, a frame is this prefix, its header lines and its body. The prefix holds the fields
# of `Frame` in their order, with the lengths in place of `lines` and `body`.
FRAME = struct.Struct("<BQHddIIfff")


class Control(enum.IntEnum):
    """What the pool can tell a worker about a running request, or about a session."""

    PAUSE = 0  # The caller has more to read than the server will hold for it.
    RESUME = 1
    CANCEL = 2  # Nothing more can reach the caller.
    ABORT = 3  # The request's time is up.
    TEXT = 4  # TEXT, BYTES and NO_MORE answer a RECEIVE frame.
    BYTES = 5
    NO_MORE = 6
    END_SESSION = 7  # The data is the id of a session whose state can be dropped.


# A control message is its `Control`, a request's number and a length, followed by that many bytes.
CONTROL = struct.Struct("<BQI")

# This signal makes a worker print where its threads are, before it is killed for taking too long.
SHOW_STACK = signal.SIGRTMIN + 1
# This signal asks a worker to exit. SIGTERM would not do, since scripts and libraries take it over.
STOP = signal.SIGRTMIN + 2
EXIT_SECONDS = 4  # After this long, a worker that was asked to exit is killed.
