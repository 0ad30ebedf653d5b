"""A model's stateful sessions: which worker holds each, and until when."""

import math
import time
import uuid
from collections import OrderedDict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from sageserve import wire
from sageserve.errors import BadRequest, Unavailable
from sageserve.models.config import ModelConfig

if TYPE_CHECKING:
    from sageserve.pool.queue import Queue
    from sageserve.pool.worker import Worker

LOST = "The session's worker has ended, so its state is lost. Open a new session."


@dataclass(eq=False)
class Session:
    id: str
    worker: "Worker"
    expires: float  # By the pool's clock.
    expires_at: float  # By the calendar, for the caller.


class Sessions:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        # The oldest first. One that is lost stays until it expires, to tell its caller so.
        self._known: OrderedDict[str, Session] = OrderedDict()
        self._ended: list[Session] = []  # Their workers are yet to be told.

    def open(self, workers: list["Worker"], now: float) -> Session:
        if sum(len(worker.sessions) for worker in workers) >= self._config.max_sessions:
            raise Unavailable(
                f"The limit of {self._config.max_sessions} sessions is reached. Close some, wait "
                "for them to expire, or raise SAGESERVE_MAX_SESSIONS.",
                limit="SAGESERVE_MAX_SESSIONS",
            )
        candidates = [worker for worker in workers if worker.can_keep_state]
        if not candidates:
            raise Unavailable("No worker can take a session now. Try again shortly.")
        worker = min(candidates, key=lambda each: (self._must_wait(each), len(each.sessions)))
        seconds = self._config.session_seconds
        session = Session(str(uuid.uuid4()), worker, now + seconds, time.time() + seconds)
        self._known[session.id] = session
        worker.sessions.add(session)
        return session

    def _must_wait(self, worker: "Worker") -> bool:
        websockets = sum(job.is_websocket for job in worker.held.values())
        places = self._config.places if self._config.is_concurrent else 1
        return not worker.is_loaded or websockets >= places

    def find(self, id: str, now: float) -> Session:
        session = self._known.get(id)
        if session is None or now >= session.expires:
            raise BadRequest(
                "The session is unknown here, has expired or was closed. Open a new session."
            )
        if not session.worker.can_keep_state:
            raise BadRequest(LOST)
        return session

    def close(self, session: Session) -> None:
        """Requests that it has admitted still run."""
        if self._known.pop(session.id, None):
            self._ended.append(session)

    def expire(self, now: float) -> float:
        """Returns when the next one is due."""
        while self._known:
            if now < (oldest := next(iter(self._known.values()))).expires:
                return oldest.expires
            self.close(oldest)
        return math.inf

    def free_ended(self, waiting: "Queue") -> None:
        """Have workers drop the state of ended sessions, once their last requests are done."""
        ended, self._ended = self._ended, []
        for session in ended:
            worker = session.worker
            if any(job.session is session for job in (*waiting.values(), *worker.held.values())):
                self._ended.append(session)
            else:
                worker.sessions.remove(session)
                if worker.is_loaded:
                    worker.process.order(wire.FORGET, 0, session.id.encode())
