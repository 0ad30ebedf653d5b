"""The pool's end of a worker's two sockets. See `sageserve.protocol.frames`."""

import asyncio
import contextlib
import os
import socket
from array import array
from collections import deque
from typing import Any

from sageserve.protocol import frames, messages
from sageserve.protocol.frames import Control, Frame
from sageserve.server.pool.queue import Job
from sageserve.server.pool.worker import OnMessage
from sageserve.system.processes import memory_file

_READ_SIZE = 256 * 1024
_RETRY_SECONDS = 0.01
# The worker's copy of the inbox would share O_NONBLOCK, so each call passes a flag instead.
_NO_WAIT = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


class PoolEnd:
    """Writes a worker's inbox and reads its stream. It never blocks, and never stops reading."""

    _buffer = memoryview(bytearray(_READ_SIZE))  # Shared, since reads never overlap.

    def __init__(self, on_message: OnMessage) -> None:
        self.on_message = on_message  # `Pool._on_frame`, or for a template `Template._on_message`.
        self._loop = asyncio.get_running_loop()
        self._inbox, self.their_inbox = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._stream, self.their_stream = socket.socketpair()
        self._received = bytearray()
        self._unsent: deque[list[Job]] = deque()  # The inbox holds only about 200 kB.
        self._controls = bytearray()  # Control messages that the stream has not taken yet.
        self._awaits_room = False  # The event loop watches the stream for room to write.
        self._retry: asyncio.TimerHandle | None = None
        self._loop.add_reader(self._stream, self._read)

    def send(self, jobs: list[Job]) -> None:
        """Put jobs in the inbox as one message, now or as soon as there is room."""
        if self._unsent or not self._write(jobs):
            self._unsent.append(jobs)
            self._retry_soon()

    def send_channel(self, id: int, worker: "PoolEnd") -> None:
        """Have a template fork a worker, with the other end of this channel. Raises OSError."""
        ends = worker.their_inbox, worker.their_stream
        self._send_with_files(frames.NUMBER.pack(id), [end.fileno() for end in ends])

    def send_control(self, control: Control, number: int, data: bytes = b"") -> None:
        self._controls += frames.CONTROL.pack(control, number, len(data))
        self._controls += data
        self._flush_controls()

    def take_back(self) -> set[int]:
        """Empty the inbox by reading it, and return the numbers of its messages."""
        numbers = {jobs[0].number for jobs in self._unsent}
        self._unsent.clear()
        with contextlib.suppress(BlockingIOError):
            while True:  # The kernel drops the rest of each message, and closes its descriptors.
                head = self.their_inbox.recv(frames.NUMBER.size, _NO_WAIT)
                numbers.add(frames.NUMBER.unpack(head)[0])
        return numbers

    def poll(self) -> None:
        """Deliver the frames that have arrived, without waiting for the event loop."""
        while self._read() == _READ_SIZE:
            pass

    def close(self) -> None:
        self._loop.remove_reader(self._stream)
        self._loop.remove_writer(self._stream)
        if self._retry:
            self._retry.cancel()
        for each in (self._inbox, self.their_inbox, self._stream, self.their_stream):
            each.close()

    def _read(self) -> int:
        """Read the stream once, deliver the whole frames, and return how many bytes were read."""
        try:
            size = self._stream.recv_into(self._buffer, 0, _NO_WAIT)
        except BlockingIOError:
            return 0
        except ConnectionError:
            size = 0
        if not size:  # The worker has ended, and the fork server will say why.
            self._loop.remove_reader(self._stream)
        self._received += self._buffer[:size]
        for frame in self._whole_frames():
            self.on_message(messages.decode(frame.body) if frame.kind == frames.REPORT else frame)
        if self._unsent:
            self._flush_inbox()
        return size

    def _whole_frames(self) -> list[Frame]:
        """Take the complete frames out of the bytes received."""
        data: Any = self._received  # A bytearray's slices serve as bytes.
        whole, at, unpack = [], 0, frames.FRAME.unpack_from
        while (lines_at := at + frames.FRAME.size) <= len(data):
            kind, number, status, began, sent, lines_size, size, *seconds = unpack(data, at)
            body_at = lines_at + lines_size
            if (end := body_at + size) > len(data):
                break
            lines, body = data[lines_at:body_at], data[body_at:end]
            whole.append(Frame(kind, number, status, began, sent, lines, body, seconds))
            at = end
        del data[:at]
        return whole

    def _flush_controls(self) -> None:
        """Write what the stream has room for, and have the event loop call again for the rest."""
        try:
            del self._controls[: self._stream.send(self._controls, _NO_WAIT)]
        except BlockingIOError:
            pass
        except OSError:  # The worker has ended, which the fork server will report.
            self._controls.clear()
        if self._controls and not self._awaits_room:
            self._loop.add_writer(self._stream, self._flush_controls)
        elif self._awaits_room and not self._controls:
            self._loop.remove_writer(self._stream)
        self._awaits_room = bool(self._controls)

    def _flush_inbox(self) -> None:
        """Write the messages that the inbox had no room for."""
        while self._unsent and self._write(self._unsent[0]):
            self._unsent.popleft()
        if self._unsent:
            self._retry_soon()

    def _retry_soon(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._retry = self._loop.call_later(_RETRY_SECONDS, self._flush_inbox)

    def _write(self, jobs: list[Job]) -> bool:
        """Write one message. Returns False while the inbox is full or descriptors are short."""
        requests, files = [], []
        for job in jobs:
            request = job.caller.for_worker(job.number, job.session_id)
            requests.append(request)
            if request[-1] is None:  # The body lies in a memory file.
                files.append(job.caller.file)
        number, packed = frames.NUMBER.pack(jobs[0].number), frames.pack(requests)
        try:
            if len(number) + len(packed) > frames.MAX_MESSAGE:
                with os.fdopen(memory_file("batch"), "wb") as batch:
                    batch.write(packed)
                    batch.flush()
                    self._send_with_files(number, [batch.fileno(), *files])
            elif files:
                self._send_with_files(number + packed, files)
            else:
                self._inbox.send(number + packed, _NO_WAIT)
        except OSError:
            return False
        return True

    def _send_with_files(self, message: bytes, files: list[Any]) -> None:
        # `socket.send_fds` would do this, but it ignores its flags.
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", files))
        self._inbox.sendmsg([message], [rights], _NO_WAIT)
