"""One model's waiting line.

Requests wait here, where they can be counted, timed and withdrawn. Only enough of them to keep
the workers busy are inside TorchServe, each in a slot with a row on the board.
"""

import asyncio
import itertools
import os
import time
from collections import deque
from pathlib import Path

from sageserve import wire
from sageserve.errors import SageserveError, TimedOut, Unavailable
from sageserve.gateway.exchange import Exchange
from sageserve.gateway.stats import ModelStats
from sageserve.gateway.upstream import Slot
from sageserve.models.config import ModelConfig
from sageserve.processes import descriptor_path, memory_file
from sageserve.torchserve.client import prediction_head

_TICK_SECONDS = 0.05
_GRACE_SECONDS = 10  # For news that is certain to be on its way.
_MOST_ATTEMPTS = 5


class Tickets:
    """A ticket stands for one passage of a request through TorchServe, and is never reused."""

    def __init__(self) -> None:
        self.draw = itertools.count(1).__next__
        self.jobs: dict[int, Job] = {}


class Job:
    __slots__ = ("direct", "exchange", "failed_attempts", "line", "slot", "ticket")

    def __init__(self, line: "Line", exchange: Exchange) -> None:
        self.line = line
        self.exchange = exchange
        self.ticket = 0  # While it waits in the gateway.
        self.slot: Slot | None = None
        self.direct: asyncio.Transport | None = None
        self.failed_attempts = 0

    def withdraw(self) -> None:
        self.line.withdraw(self)

    def fail(self, error: SageserveError) -> None:
        self.withdraw()
        self.exchange.fail(error)

    def require_direct(self) -> None:
        if not self.direct:
            self.fail(SageserveError("The worker could not reach the gateway with its reply."))


class Line:
    def __init__(
        self,
        engine_name: str,
        config: ModelConfig,
        queue_timeout: int,
        socket: Path,
        tickets: Tickets,
    ) -> None:
        self.stats = ModelStats()
        self.workers = config.min_workers
        self.outage: str | None = None  # Why no worker can be had, for now.
        self.is_closing = False  # No more callers will come.
        self.jobs: set[Job] = set()
        self._config = config
        self._queue_timeout = queue_timeout
        self._socket = socket
        self._tickets = tickets
        self._head = prediction_head(engine_name)
        self._waiting: deque[Job] = deque()
        self._inside: dict[Slot, Job | None] = {}  # None for a filler or a withdrawn request.
        self._timer: asyncio.TimerHandle | None = None

        # A batch for each worker, and as many again so that none has to wait for its next.
        slots = 2 * config.max_workers * config.batch_size
        self._free = deque(range(slots))
        self._idle: list[Slot] = []
        self._board_fd = memory_file("board")
        os.ftruncate(self._board_fd, slots * wire.Board.BYTES_A_SLOT)
        self._board = wire.Board(self._board_fd)
        self._cells = self._board.cells
        self.board_path = descriptor_path(self._board_fd)

    @property
    def backlog(self) -> int:
        """The requests beyond those that the workers can hold."""
        return max(0, len(self.jobs) - self.workers * self._config.batch_size)

    def check_room(self) -> None:
        if self.outage or self.is_closing:
            raise Unavailable(self.outage or "The server is stopping.")
        if self.backlog >= self._config.queue_size:
            raise Unavailable(
                f"The queue is full: {self._config.queue_size} requests are waiting. "
                "Try again shortly, add workers or instances, or raise TS_JOB_QUEUE_SIZE."
            )

    def submit(self, exchange: Exchange) -> None:
        self.check_room()
        job = Job(self, exchange)
        exchange.on_hangup = job.withdraw
        self.jobs.add(job)
        self._waiting.append(job)
        self._advance()

    def withdraw(self, job: Job) -> None:
        """Forget a request. If it is inside TorchServe and has not begun, no worker will run it."""
        if job not in self.jobs:
            return
        self.jobs.remove(job)
        if job.direct:
            job.direct.close()
        if job.slot:
            self._cells[job.slot.row + wire.TICKET] = -job.ticket
            self._observe_wait(job, job.slot)
            if not self._taker(job.slot):
                asyncio.get_running_loop().call_soon(self._fill_batch)
            self._inside[job.slot] = None
            job.slot = None
        if job.ticket:
            del self._tickets.jobs[job.ticket]
        else:
            self._waiting.remove(job)

    def fail_all(self, error: SageserveError) -> None:
        for job in list(self.jobs):
            job.fail(error)

    def close(self) -> None:
        """For a line with no requests left."""
        for slot in (*self._idle, *self._inside):
            slot.close()
        self._inside.clear()
        if self._timer:
            self._timer.cancel()
        del self._board, self._cells  # Unmaps it now, not at the next collection.
        os.close(self._board_fd)

    # The way in.

    def _advance(self) -> None:
        while self._waiting and (self._idle or self._free):
            self._forward(self._waiting.popleft())
        if self._timer is None and self._inside:
            self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)

    def _forward(self, job: Job | None) -> None:
        slot = self._idle.pop() if self._idle else Slot(self, self._free.pop(), self._socket)
        ticket = slot.ticket = self._tickets.draw()
        board, row = self._cells, slot.row
        board[row + wire.TICKET] = ticket if job else -ticket
        board[row + wire.TAKER] = board[row + wire.BATCH] = 0
        board[row + wire.STARTED] = board[row + wire.POSTED] = 0
        self._inside[slot] = job
        envelope: wire.Envelope = (slot.index, ticket, "", b"", [], b"")
        if job:
            job.slot, job.ticket, request = slot, ticket, job.exchange
            self._tickets.jobs[ticket] = job
            query, body = request.url.partition(b"?")[2], request.body.for_worker()
            envelope = (slot.index, ticket, request.id, query, request.headers, body)
        packed = wire.pack_request(envelope)
        slot.send(self._head % len(packed) + packed)

    def _tick(self) -> None:
        self._timer = None
        self._collect_posted()
        self._expire()
        self._fill_batch()
        self._advance()

    def _expire(self) -> None:
        oldest = time.monotonic() - self._queue_timeout
        forwarded = (job for slot, job in self._inside.items() if job and not self._started(slot))
        waiting = itertools.takewhile(lambda job: job.exchange.arrived < oldest, self._waiting)
        for job in [*forwarded, *waiting]:
            if job.exchange.arrived < oldest:
                job.fail(
                    Unavailable(
                        f"The request waited {self._queue_timeout} s and no worker was free. "
                        "Add workers or instances, or raise SAGESERVE_QUEUE_TIMEOUT."
                    )
                )

    def _fill_batch(self) -> None:
        """TorchServe ends a batch only when it is full or the delay is over, so fill it.

        That is due when no more callers will come, and when a withdrawn request holds a place
        that would keep the last of a full batch of callers out.
        """
        untaken = [job for slot, job in self._inside.items() if not self._taker(slot)]
        if (self.is_closing or None in untaken) and not self._waiting:
            missing = -len(untaken) % self._config.batch_size
            for _ in range(min(missing, len(self._idle) + len(self._free))):
                self._forward(None)

    # The way back.

    def on_reply(self, slot: Slot, reply: bytes) -> None:
        job = self._inside.pop(slot)
        self._idle.append(slot)
        if batch := self._cells[slot.row + wire.BATCH]:
            self.stats.batch_size.observe(batch)
        if job:
            job.slot = None
            self._answer(job, reply)
        if self._waiting:
            self._advance()

    def _collect_posted(self) -> None:
        for slot, job in list(self._inside.items()):
            reply = self._board.posted(slot.row)
            if job and reply and wire.REPLY.unpack_from(reply)[0] == job.ticket:
                self._answer(job, reply)

    def _answer(self, job: Job, reply: bytes) -> None:
        _, status, length = wire.REPLY.unpack_from(reply)
        if status != wire.NOTHING:
            self.withdraw(job)
            end = wire.REPLY.size + length
            job.exchange.respond(status, reply[wire.REPLY.size : end], reply[end:])
        elif not job.direct:
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, job.require_direct)

    def on_lost(self, slot: Slot, reason: str) -> None:
        if slot not in self._inside:
            self._idle.remove(slot)
            self._free.append(slot.index)
        elif self._started(slot):
            # Its worker is about to end, and `worker_ended` will know why. This is for if not.
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._give_up, slot, reason)
        elif (job := self._inside[slot]) and job.failed_attempts < _MOST_ATTEMPTS:
            job.failed_attempts += 1
            self._send_again([slot])
        else:
            self._give_up(slot, reason)

    def worker_ended(self, pid: int, error: SageserveError, abandoned: bool) -> bool:
        """Fail what a worker was running, and send what it had not begun to another.

        `abandoned` says that TorchServe gave up on it. Returns whether that was a timeout.
        """
        self._collect_posted()
        slots = [slot for slot in self._inside if self._taker(slot) == pid]
        running = [slot for slot in slots if self._started(slot)]
        timeout = self._config.response_timeout
        late = time.monotonic_ns() - timeout * 1e9 / 2
        timed_out = abandoned and any(self._started(slot) < late for slot in running)
        if timed_out:
            error = TimedOut(
                f"The request ran past the timeout of {timeout} s, so its worker was replaced. "
                "Make it quicker, or raise SAGEMAKER_TS_RESPONSE_TIMEOUT."
            )
        self._send_again([slot for slot in slots if slot not in running])
        for slot in running:
            if job := self._discard(slot):
                job.fail(error)
        self._advance()
        return timed_out

    def recover_dropped(self) -> None:
        """When a worker ends, TorchServe silently drops the batch that it was gathering for it."""
        if untaken := [slot for slot in self._inside if not self._taker(slot)]:
            self._send_again(untaken)
            if self._idle or self._free:
                self._forward(None)  # They have had their wait, so their batch is ended.

    def _send_again(self, slots: list[Slot]) -> None:
        for slot in slots:
            if job := self._discard(slot):
                del self._tickets.jobs[job.ticket]
                self._forward(job)
        self._advance()

    def _give_up(self, slot: Slot, reason: str) -> None:
        if slot in self._inside:
            if job := self._discard(slot):
                job.fail(SageserveError(f"TorchServe lost the request: {reason}."))
            self._advance()

    def _discard(self, slot: Slot) -> Job | None:
        """Close a slot. If TorchServe still has its request, no worker will run that copy."""
        self._cells[slot.row + wire.TICKET] = 0
        slot.close()
        self._free.appendleft(slot.index)
        if job := self._inside.pop(slot):
            job.slot = None
        return job

    def _observe_wait(self, job: Job, slot: Slot) -> None:
        if started := self._started(slot):
            self.stats.queue_wait.observe(started / 1e9 - job.exchange.arrived)

    def _taker(self, slot: Slot) -> int:
        return self._cells[slot.row + wire.TAKER]

    def _started(self, slot: Slot) -> int:
        return self._cells[slot.row + wire.STARTED]
