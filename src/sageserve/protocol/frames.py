"""What a pool and a worker say to each other, over the two sockets of their channel.

The *inbox* takes requests to the worker, as one message for each request or joined batch. The pool
keeps a copy of the worker's end, so it can take back a message by reading it. The kernel gives a
message to one reader only: what the pool gets back has not begun, and never will.

The *stream* brings frames to the pool, and takes orders to the requests that are running.

A model's template has a channel too. Its inbox brings the channels of the workers to fork.
"""

import marshal
import signal
import struct
from typing import Final

INLINE_LIMIT = (
    16 * 1024
)  # A larger request body lies in a memory file, which travels with the message.
MAX_HEAD = 16 * 1024
MAX_MESSAGE = 64 * 1024
MAX_FILES = 250  # The kernel takes 253 descriptors with a message.

Headers = list[tuple[bytes, bytes]]
# The pool's number for it, its id, its session's, whether it opens a WebSocket, the query string,
# the headers, and the body unless it is large.
Request = tuple[int, str, str | None, bool, bytes, Headers, bytes | None]
IS_WEBSOCKET: Final = 3  # Its place in that tuple. marshal takes no named one.
# A message is its first request's number, and then the packed list of its requests. If that list
# is too long, it lies in a memory file too, ahead of those of the bodies.
NUMBER = struct.Struct("<Q")
# Both ends are this package on one interpreter version, so marshal is safe, and it is quick.
pack = marshal.dumps
unpack = marshal.loads

# A frame is this prefix, some header lines and a body. The prefix has the frame's kind, a request's
# number, the status, the monotonic times of the request's start and of the frame, and both lengths.
# A request's last frame then has the seconds that each of its three steps took, or 0.
FRAME = struct.Struct("<BQHddIIfff")
REPLY = 0  # A whole reply.
CHUNK = 1  # A piece of a streamed one. The first has the status and the header lines.
END = 2  # The stream is whole.
BREAK = 3  # The stream has failed, or was cancelled. A request ends with one REPLY, END or BREAK.
REPORT = 4  # The body is JSON about the worker itself: its load, a failure, logs or metrics.
# A WebSocket begins as a stream of status 101, and a BREAK has the reason for its close.
SAY_TEXT, SAY_BYTES = 5, 6  # A message for the caller.
LISTEN = 7  # The hook waits for one message, so none ever piles up in a worker.

ORDER = struct.Struct("<BQI")  # One of these, a request's number, and the length of what follows.
PAUSE = 0  # The caller has more to read than we will hold for it.
RESUME = 1
CANCEL = 2  # Nothing more can reach the caller.
ABORT = 3  # Its time is up.
TEXT, BYTES, NO_MORE = 4, 5, 6  # The answer to a LISTEN.
FORGET = 7  # The id of a session that has ended follows.

# Makes a worker print where its threads are, before it is killed for taking too long.
SHOW_STACK = signal.SIGRTMIN + 1
# Asks a worker to exit. SIGTERM would not do, since scripts and their libraries take that over.
STOP = signal.SIGRTMIN + 2
EXIT_SECONDS = 4  # After this long, a worker that was asked to exit is killed.
