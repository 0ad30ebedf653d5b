"""A model's stateful sessions: which worker holds each, until when, and its waiting requests.

Each session has a queue of its own. Only its first request can be handed to a worker, so the
length of one session's backlog costs other requests neither time nor room in the model's queue.
"""

import math
import time
import uuid
from collections import OrderedDict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from sageserve.config.model import ModelConfig
from sageserve.errors import BadRequest, QueueFull, Unavailable
from sageserve.server.pool.queue import Job, Queue
from sageserve.server.pool.worker import Worker

SESSION_LOST = "The session's worker has ended, so its state is lost. Open a new session."


@dataclass(eq=False)
class Session:
    """A caller's tie to the one worker that keeps its state."""

    id: str
    worker: Worker
    expires: float  # By the pool's clock.
    expires_at: float  # By the calendar, for the caller.
    queue: Queue = field(default_factory=Queue)


class Sessions:
    """All the sessions of one pool."""

    def __init__(self, config: ModelConfig) -> None:
        self.waiting = 0  # The requests in all the sessions' queues.
        self._config = config
        # The oldest comes first. A session outlasts its worker, so that its caller is told why.
        self._open: OrderedDict[str, Session] = OrderedDict()
        self._by_id: dict[str, Session] = {}  # Closed sessions stay here until they are freed.
        self._ended: set[Session] = set()  # Closed sessions whose workers are yet to be told.
        # For each worker, the sessions that have requests waiting, in the order of their turns.
        self._turns: dict[Worker, OrderedDict[Session, None]] = {}
        self._earliest_arrival = math.inf  # No waiting request has arrived before this.

    def open(self, workers: list[Worker], now: float) -> Session:
        """Open a session on the worker with the fewest, preferring one that can run it now."""
        if sum(len(worker.sessions) for worker in workers) >= self._config.max_sessions:
            raise Unavailable(
                f"The limit of {self._config.max_sessions} sessions is reached. Close some, wait "
                "for them to expire, or raise SAGESERVE_MAX_SESSIONS.",
                limit="SAGESERVE_MAX_SESSIONS",
            )
        candidates = [worker for worker in workers if worker.can_keep_sessions]
        if not candidates:
            raise Unavailable("No worker can take a session now. Try again shortly.")
        worker = min(candidates, key=lambda each: (self._is_unavailable(each), len(each.sessions)))
        seconds = self._config.session_seconds
        # The id is random, since whoever knows it can use the session.
        session = Session(str(uuid.uuid4()), worker, now + seconds, time.time() + seconds)
        self._open[session.id] = self._by_id[session.id] = session
        worker.add_session(session.id)
        return session

    def _is_unavailable(self, worker: Worker) -> bool:
        websockets = sum(job.is_websocket for job in worker.held.values())
        return not worker.is_loaded or websockets >= self._config.websockets_per_worker

    def find(self, id: str, now: float) -> Session:
        """Return an open session, or raise. One whose state is lost never starts again empty."""
        session = self._open.get(id)
        if session is None or now >= session.expires:
            raise BadRequest(
                "The session is unknown here, has expired or was closed. Open a new session."
            )
        if not session.worker.can_keep_sessions:
            raise BadRequest(SESSION_LOST)
        return session

    def close(self, session: Session) -> None:
        """Close a session to new requests. The requests that it has admitted still run."""
        if self._open.pop(session.id, None):
            self._ended.add(session)

    def expire(self, now: float) -> float:
        """Close the sessions whose time is up, and return when the next one expires."""
        while self._open:
            oldest = next(iter(self._open.values()))
            if now < oldest.expires:
                return oldest.expires
            self.close(oldest)
        return math.inf

    def free_ended(self) -> None:
        """Have workers drop the state of ended sessions, once their last requests are done."""
        workers = {session.worker for session in self._ended}
        running = {job.session_id for worker in workers for job in worker.held.values()}
        for session in [session for session in self._ended if session.id not in running]:
            self._ended.remove(session)
            if not session.queue:  # Otherwise `remove` marks it as ended again.
                del self._by_id[session.id]
                session.worker.end_session(session.id)

    # Waiting requests.

    @property
    def workers(self) -> list[Worker]:
        """The workers for which requests are waiting."""
        return list(self._turns)

    @property
    def blocked(self) -> int:
        """How many requests wait behind another waiting request of their own session."""
        return self.waiting - sum(map(len, self._turns.values()))

    def waiting_for(self, worker: Worker) -> Collection[Session]:
        """This worker's sessions that have requests waiting, in the order of their turns."""
        return self._turns.get(worker, ())

    def next_requests(self, worker: Worker) -> Iterator[Job]:
        return (session.queue.oldest for session in self.waiting_for(worker))

    def all_requests(self, worker: Worker) -> list[Job]:
        return [job for session in self.waiting_for(worker) for job in session.queue.values()]

    def check_room(self, session: Session) -> None:
        """Refuse a session that has its equal share of a full queue.

        A session with no request waiting is never refused. So with n sessions, at most
        n + queue_size * (2 + ln n) requests wait in all.
        """
        size, sessions = self._config.queue_size, self.waiting - self.blocked
        if self.waiting >= size and len(session.queue) * sessions >= size:
            raise QueueFull(
                f"This session's queue is full: {len(session.queue)} of its requests are waiting. "
                "Wait for their answers, or raise TS_JOB_QUEUE_SIZE.",
                limit="a session's queue",
            )

    def add(self, job: Job) -> None:
        """Queue a session's new request, or one that was taken back from the worker."""
        session = self._by_id[job.session_id or ""]
        session.queue[job.number] = job
        if job.number < session.queue.oldest.number:
            session.queue.move_to_end(job.number, last=False)
        turns = self._turns.setdefault(session.worker, OrderedDict())
        turns[session] = None
        if job.message:  # The job was taken back before it began, so the session keeps its turn.
            turns.move_to_end(session, last=False)
        self._earliest_arrival = min(self._earliest_arrival, job.caller.arrived)
        self.waiting += 1

    def remove(self, job: Job) -> None:
        """Take a request out of its queue, if it is there. The session's turn is then over."""
        session = self._by_id.get(job.session_id or "")
        if not session or not session.queue.pop(job.number, None):
            return
        self.waiting -= 1
        turns = self._turns[session.worker]
        turns.move_to_end(session)
        if not session.queue:
            del turns[session]
            if not turns:
                del self._turns[session.worker]
            if session.id not in self._open:
                self._ended.add(session)

    def arrived_before(self, time: float) -> list[Job]:
        """The waiting requests that have arrived before this time. The pool must remove them."""
        if time <= self._earliest_arrival:
            return []
        late, self._earliest_arrival = [], math.inf
        for session in [session for turns in self._turns.values() for session in turns]:
            for job in session.queue.values():
                if job.caller.arrived >= time:
                    self._earliest_arrival = min(self._earliest_arrival, job.caller.arrived)
                    break
                late.append(job)
        return late
