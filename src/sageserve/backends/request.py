"""One request, and the TorchServe context through which hooks see it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import get_ident
from time import perf_counter
from typing import Any

from ts.context import RequestProcessor

from sageserve.errors import SageserveError

BYTES = (bytes, bytearray)  # A union would be built anew for each check.
DECODE, PREDICT, ENCODE, WAIT = range(4)  # What a request's time goes to.

# For log lines. A thread that a script starts belongs to no request.
current_requests: ContextVar[Sequence["Request"]] = ContextVar("current_requests", default=())


class Headers(dict[str, Any]):
    """Keeps the sender's spelling of each name, and finds it in any letter case."""

    def _spelling(self, name: object) -> Any:
        if not self or dict.__contains__(self, name) or not isinstance(name, str):
            return name
        wanted = name.lower()
        return next((key for key in self if key.lower() == wanted), name)

    def __contains__(self, name: object) -> bool:
        return dict.__contains__(self, self._spelling(name))

    def __getitem__(self, name: str) -> Any:
        return dict.__getitem__(self, self._spelling(name))

    def __setitem__(self, name: str, value: Any) -> None:
        dict.__setitem__(self, self._spelling(name), value)

    def get(self, name: str, default: Any = None) -> Any:
        return dict.get(self, self._spelling(name), default)


@dataclass(slots=True)
class Reply:
    status: int
    headers: dict[str, Any]
    body: bytes | bytearray | Iterator[bytes | bytearray]  # An iterator is streamed.


@dataclass(frozen=True)
class ErrorPolicy:
    """What a caller is told of an exception that was not written for callers."""

    shows_details: bool = False  # Otherwise its text, which may hold a secret, is only logged.
    hooks: Mapping[int, str | None] = field(default_factory=dict)  # By the step that each runs in.


class Request(RequestProcessor):  # type: ignore[misc]
    """TorchServe's record of a request's headers and reply status, with its id and body."""

    cuda_damage: str | None = None  # Set if CUDA is unusable after this request's failure.
    error_policy = ErrorPolicy()
    session: dict[Any, Any] | None = None
    session_id: str | None = None
    query = b""
    is_followed = False  # Another reply comes straight after its own, with no hook in between.
    is_one_record = False  # A batch transform job expects just one line back.
    cancellation: SageserveError | None = None  # What its async hooks end with, once it is set.
    on_cancel: tuple[Callable[[], None], ...] = ()
    thread = 0  # The one that runs its present step.
    task: Any = None  # Its latest async hook's.
    _step, _step_began = WAIT, 0.0

    def __init__(
        self,
        id: str,
        headers: Headers,
        body: bytes | bytearray,
        content_type: str | None,
        accept: str | None,
    ) -> None:
        self.id = id
        self.body = body
        self.content_type = content_type
        self.accept = accept
        self._request_header = headers
        self.seconds = [0.0, 0.0, 0.0, 0.0]  # By step.
        self.reset_reply()

    @property
    def query_string(self) -> str:
        return self.query.decode(errors="replace")

    @property
    def log_fields(self) -> dict[str, Any]:
        inference_id = self._request_header.get("X-Amzn-SageMaker-Inference-Id")
        return {"request_id": self.id, "inference_id": inference_id}

    def begin(self, step: int) -> int:
        """Returns the step that this ends."""
        now, ended = perf_counter(), self._step
        self.seconds[ended] += now - self._step_began
        self._step, self._step_began = step, now
        return ended

    def cancel(self, why: SageserveError) -> None:
        self.cancellation = self.cancellation or why
        for callback in self.on_cancel:
            callback()

    def when_cancelled(self, callback: Callable[[], None]) -> None:
        """Another thread cancels, so the callback may run twice."""
        self.on_cancel += (callback,)
        if self.cancellation:
            callback()

    def reset_reply(self) -> None:
        self._status_code = 200
        self._reason_phrase = None
        self._response_header = Headers()

    def reply(self, body: bytes | bytearray | Iterator[bytes | bytearray]) -> Reply:
        """A reply with the status and headers that hooks have set through the context."""
        return Reply(self._status_code or 200, self._response_header, body)


def focus(context: Any, requests: Sequence[Request], step: int) -> None:
    """Make index i of the context mean `requests[i]`, and have them begin a step on this thread.

    A worker has one context, not one for each request, because scripts keep the one that
    `model_fn` was given and hang their own state on it. See `scope` for concurrency.
    """
    ids = {0: requests[0].id} if len(requests) == 1 else dict(enumerate([r.id for r in requests]))
    context.request_ids = ids
    context.request_processor = requests
    if (metrics := context.metrics) is not None:
        metrics.request_ids = ids
    current_requests.set(requests)
    begin_all(requests, step)


def begin_all(requests: Sequence[Request], step: int) -> None:
    """`Request.begin` for each, on this thread. A call for each would cost twice as much."""
    now, thread = perf_counter(), get_ident()
    for request in requests:
        request.seconds[request._step] += now - request._step_began
        request._step, request._step_began, request.thread = step, now, thread
