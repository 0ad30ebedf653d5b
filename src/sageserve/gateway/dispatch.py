"""One model's requests inside TorchServe: sending them, and getting every one of them back."""

import asyncio
import os
import time
from collections import deque
from pathlib import Path

from sageserve import wire
from sageserve.errors import SageserveError, TimedOut
from sageserve.gateway.job import Job, Tickets
from sageserve.gateway.stats import ModelStats
from sageserve.gateway.upstream import Slot
from sageserve.models.config import ModelConfig
from sageserve.processes import descriptor_path, memory_file
from sageserve.torchserve.client import prediction_head

_MOST_ATTEMPTS = 5
_GRACE_SECONDS = 10  # For news that should be on its way.
# A passage through the JVM costs more than a small model does. So when batches are off, requests
# that are waiting anyway share an envelope, up to this much work. They still run one by one.
_BUNDLE_SECONDS = 0.002
_STUCK_NANOSECONDS = 50_000_000
_FILLER: wire.Request = ("", b"", [], b"")


class Dispatcher:
    def __init__(
        self,
        engine_name: str,
        config: ModelConfig,
        socket: Path,
        tickets: Tickets,
        waiting: deque[Job],
        stats: ModelStats,
    ) -> None:
        self._config = config
        self._socket = socket
        self._tickets = tickets
        self._waiting = waiting
        self._stats = stats
        self._head = prediction_head(engine_name)
        self._most_bundled = wire.MOST_BUNDLED if config.batch_size == 1 else 1
        self._seconds_each = _BUNDLE_SECONDS  # A running mean of what a request takes.
        # A slot's requests, by their rows on the board. A filler has none, and others drop out.
        self._inside: dict[Slot, dict[int, Job]] = {}
        self._places: dict[Job, tuple[Slot, int]] = {}
        self._idle: list[Slot] = []

        # A batch for each worker, and as many again so that none has to wait for its next.
        rows = 2 * config.max_workers * config.batch_size * self._most_bundled
        self._free_rows = deque(range(0, rows * wire.CELLS, self._most_bundled * wire.CELLS))
        self._board_fd = memory_file("board")
        os.ftruncate(self._board_fd, rows * wire.Board.BYTES_A_ROW)
        self._board = wire.Board(self._board_fd)
        self._cells = self._board.cells
        self.board_path = descriptor_path(self._board_fd)

    @property
    def is_busy(self) -> bool:
        return bool(self._inside)

    def close(self) -> None:
        for slot in (*self._idle, *self._inside):
            slot.close()
        self._inside.clear()
        del self._board, self._cells  # Unmaps it now, not at the next collection.
        os.close(self._board_fd)

    # The way in.

    def advance(self) -> None:
        waiting = self._waiting
        while waiting and (self._idle or self._free_rows):
            affordable = int(_BUNDLE_SECONDS / (self._seconds_each + 1e-9)) or 1
            count = min(len(waiting), self._most_bundled, affordable)
            self._send([waiting.popleft() for _ in range(count)])

    def _send(self, jobs: list[Job]) -> None:
        slot = self._idle.pop() if self._idle else Slot(self, self._free_rows.pop(), self._socket)
        cells, row = self._cells, slot.row
        ticket = slot.ticket = self._tickets.draw()
        cells[row + wire.TICKET] = -ticket  # As it stays for a filler.
        cells[row + wire.TAKER] = cells[row + wire.TAKEN] = cells[row + wire.BATCH] = 0
        inside = self._inside[slot] = {}
        requests = []
        for job in jobs:
            job.ticket = cells[row + wire.TICKET] = ticket
            cells[row + wire.STARTED] = cells[row + wire.POSTED] = 0
            inside[row] = self._tickets.jobs[ticket] = job
            self._places[job] = slot, row
            caller = job.exchange
            query = caller.url.partition(b"?")[2]
            requests.append((caller.id, query, caller.headers, caller.body.for_worker()))
            row += wire.CELLS
            ticket += 1
        envelope = wire.pack((slot.row, slot.ticket, requests or [_FILLER]))
        slot.send(self._head % len(envelope) + envelope)

    def recall(self, job: Job) -> None:
        """Void a request's ticket: no worker will begin it, and no answer to it will be taken."""
        del self._tickets.jobs[job.ticket]
        if place := self._places.pop(job, None):
            slot, row = place
            self._cells[row + wire.TICKET] = -job.ticket
            del self._inside[slot][row]
            self._count_run(job, row)
            if not self._taker(slot):
                asyncio.get_running_loop().call_soon(self._fill_batch, False)
        job.ticket = 0

    def not_begun(self) -> list[Job]:
        return [job for job, (_, row) in self._places.items() if not self._started(row)]

    def look_in(self, is_closing: bool) -> None:
        """See to it that nothing waits for longer than it must. Called many times a second."""
        self._collect_posted()
        if self._most_bundled > 1:  # Another worker may be free for those behind a slow request.
            stuck = time.monotonic_ns() - _STUCK_NANOSECONDS
            self._requeue([slot for slot in self._inside if 0 < self._taken_at(slot) < stuck])
        self._fill_batch(is_closing)
        self.advance()

    def _fill_batch(self, is_closing: bool) -> None:
        """TorchServe ends a batch only when it is full or the delay is over, so fill it.

        That is due when no more callers will come, and when a withdrawn request holds a place
        that would keep the last of a full batch of callers out.
        """
        untaken = [jobs for slot, jobs in self._inside.items() if not self._taker(slot)]
        if (is_closing or not all(untaken)) and not self._waiting:
            self._send_fillers(-len(untaken) % self._config.batch_size)

    def _send_fillers(self, count: int) -> None:
        for _ in range(min(count, len(self._idle) + len(self._free_rows))):
            self._send([])

    # The way back.

    def on_reply(self, slot: Slot, seconds: float, replies: list[bytes | None]) -> None:
        self._seconds_each += (seconds / len(replies) - self._seconds_each) / 8
        if self._most_bundled == 1 and (size := self._cells[slot.row + wire.BATCH]):
            self._stats.batch_size.observe(size)
        if None in replies:  # The worker may have let go of one that we were about to take back.
            self._requeue([slot])
        jobs = self._inside.pop(slot)
        for row, job in jobs.items():
            del self._places[job]
            self._count_run(job, row)
        self._idle.append(slot)
        self.advance()  # First, so that the worker's next requests are on their way.
        for row, job in jobs.items():
            if reply := replies[(row - slot.row) // wire.CELLS]:
                job.answer(reply)
            elif not job.direct:
                asyncio.get_running_loop().call_later(_GRACE_SECONDS, job.require_direct)

    def _collect_posted(self) -> None:
        for job, (_, row) in list(self._places.items()):
            reply = self._board.posted(row)
            if reply and wire.REPLY.unpack_from(reply)[0] == job.ticket:
                job.answer(reply)

    # When things go wrong.

    def on_lost(self, slot: Slot, reason: str) -> None:
        error = SageserveError(f"TorchServe lost the request: {reason}.")
        if slot not in self._inside:
            self._idle.remove(slot)
            self._free_rows.append(slot.row)
        elif self._taker(slot):
            # Its worker is about to end, and `worker_ended` will know why. This is for if not.
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._give_up, [slot], error)
        else:
            for job in list(self._inside[slot].values()):
                job.attempts += 1
                if job.attempts == _MOST_ATTEMPTS:
                    job.fail(error)
            self._give_up([slot], error)

    def worker_ended(self, pid: int, error: SageserveError, abandoned: bool) -> bool:
        """`abandoned` says that TorchServe gave up on it. Returns whether that was a timeout."""
        self._collect_posted()
        slots = [slot for slot in self._inside if self._taker(slot) == pid]
        timeout = self._config.response_timeout
        late = time.monotonic_ns() - timeout * 1e9 / 2
        timed_out = abandoned and any(0 < self._taken_at(slot) < late for slot in slots)
        if timed_out:
            error = TimedOut(
                f"The request ran past the timeout of {timeout} s, so its worker was replaced. "
                "Make it quicker, or raise SAGEMAKER_TS_RESPONSE_TIMEOUT."
            )
        self._give_up(slots, error)
        return timed_out

    def recover_dropped(self) -> None:
        """When a worker ends, TorchServe silently drops the batch that it was gathering for it."""
        if untaken := [slot for slot in self._inside if not self._taker(slot)]:
            self._give_up(untaken, SageserveError("TorchServe lost the request."))
            self._send_fillers(1)  # They have had their wait, so their batch is ended.

    def _give_up(self, slots: list[Slot], error: SageserveError) -> None:
        """Close slots. Requests that have begun fail, and the others go first in line."""
        slots = [slot for slot in slots if slot in self._inside]
        for slot in slots:
            slot.close()
        self._requeue(slots)
        begun = [job for slot in slots for job in self._inside[slot].values()]
        for job in begun:
            job.withdraw()
        for slot in slots:
            self._cells[slot.row + wire.TICKET] = 0
            del self._inside[slot]
            self._free_rows.appendleft(slot.row)
        self.advance()
        for job in begun:
            job.fail(error)

    def _requeue(self, slots: list[Slot]) -> None:
        for slot in reversed(slots):
            for row, job in reversed(list(self._inside[slot].items())):
                if self._take_back(job, row):
                    self.recall(job)
                    self._waiting.appendleft(job)

    def _take_back(self, job: Job, row: int) -> bool:
        """Write, then read, as a worker does to begin a request. So it never runs twice."""
        if self._started(row):
            return False
        self._cells[row + wire.TICKET] = -job.ticket
        if not self._started(row):
            return True
        self._cells[row + wire.TICKET] = job.ticket
        return False

    def _count_run(self, job: Job, row: int) -> None:
        if started := self._cells[row + wire.STARTED]:
            self._stats.queue_wait.observe(started / 1e9 - job.exchange.arrived)
            if self._most_bundled > 1:
                self._stats.batch_size.observe(1)

    def _taker(self, slot: Slot) -> int:
        return self._cells[slot.row + wire.TAKER]

    def _taken_at(self, slot: Slot) -> int:
        return self._cells[slot.row + wire.TAKEN]

    def _started(self, row: int) -> int:
        return self._cells[row + wire.STARTED]
