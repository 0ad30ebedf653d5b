"""The gateway's end of direct replies: large and streamed ones. See `sageserve.wire`."""

import asyncio
from typing import cast

from sageserve import wire
from sageserve.errors import SageserveError
from sageserve.gateway.exchange import Exchange
from sageserve.gateway.job import Job, Tickets


class DirectReply(asyncio.Protocol):
    def __init__(self, tickets: Tickets) -> None:
        self._tickets = tickets
        self._buffer = bytearray()
        self._job: Job | None = None
        self._status = 0
        self._lines = b""
        self._body = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= wire.FRAME.size and not self._transport.is_closing():
            end = wire.FRAME.size + wire.FRAME.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            frame = buffer[wire.FRAME.size : end]
            del buffer[:end]
            if self._job:
                self._on_body(self._job, self._job.exchange, frame)
            else:
                self._on_head(bytes(frame))

    def connection_lost(self, error: Exception | None) -> None:
        if self._job and not self._job.exchange.done:
            self._job.fail(SageserveError("The worker ended in the middle of its reply."))

    def _on_head(self, frame: bytes) -> None:
        ticket, self._status, _ = wire.REPLY.unpack_from(frame)
        self._lines = frame[wire.REPLY.size :]
        self._job = self._tickets.jobs.get(ticket)
        if self._job is None:  # Closing tells the worker that the caller is gone.
            self._transport.close()
            return
        self._job.direct = self._transport
        if (b"\n" + self._lines).endswith(b"\n" + wire.CHUNKED):
            self._job.exchange.source = self._transport
            self._job.exchange.begin_stream(self._status, self._lines)

    def _on_body(self, job: Job, exchange: Exchange, frame: bytearray) -> None:
        if frame and exchange.stream_status:
            exchange.send_chunk(frame)
        elif frame:
            self._body = frame
        else:
            job.withdraw()
            if exchange.stream_status:
                exchange.end_stream()
            else:
                exchange.respond(self._status, self._lines, self._body)
