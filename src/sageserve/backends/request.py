"""A request as a backend sees it, and its reply."""

from asyncio import Task
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import get_ident
from time import perf_counter
from typing import Any

from ts.context import RequestProcessor

from sageserve.errors import SageserveError
from sageserve.protocol.frames import INVOCATIONS
from sageserve.protocol.messages import Generating, Usage

DECODE, PREDICT, ENCODE, WAIT = range(4)  # The steps among which a request's time is divided.

# The requests that this thread or task is working on. A script's own thread belongs to none.
current_requests: ContextVar[Sequence["Request"]] = ContextVar("current_requests", default=())

ReplyBody = bytes | bytearray | Iterator[bytes | bytearray]  # An iterator is streamed.


class Headers(dict[str, Any]):
    """A dict that keeps the sender's spelling of each name, and finds it in any letter case."""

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
    """The answer to one request."""

    status: int
    headers: dict[str, Any]
    body: ReplyBody
    is_followed: bool = False  # Another reply comes straight after it, so both can share a write.


@dataclass(frozen=True)
class ErrorPolicy:
    """What a caller is told of an exception that was not written for callers."""

    shows_details: bool = False  # Without this, the text is only logged, as it may hold a secret.
    steps: Mapping[int, str | None] = field(default_factory=dict)  # The name of each step.


class Request(RequestProcessor):  # type: ignore[misc]
    """A request's body and headers, the head of its reply, its timing and its cancellation.

    It extends TorchServe's record of a request, through which the context reads and sets headers.
    """

    route = INVOCATIONS
    query = b""
    session_id: str | None = None
    session: dict[Any, Any] | None = None
    is_one_record = False  # A batch transform job expects just one line back.
    sticky_error: str | None = None  # The error that has left CUDA unusable, if there is one.
    is_abandoned = False  # Nothing more can reach its caller, so a backend may stop its work.
    usage: Usage | None = None  # Only a backend that counts tokens reports this.
    cancellation: SageserveError | None = None  # What its async hooks end with, once it is set.
    thread = 0  # The id of the thread that runs its present step.
    task: "Task[Any] | None" = None  # The task of the async hook that it is in.
    _on_cancel: tuple[Callable[[], None], ...] = ()
    _step, _step_began = WAIT, 0.0
    _is_blocked = False

    def __init__(
        self,
        id: str,
        headers: Headers,
        body: bytes | bytearray,
        content_type: str | None,
        accept: str | None,
        error_policy: ErrorPolicy = ErrorPolicy(),
    ) -> None:
        self.id = id
        self.body = body
        self.content_type = content_type
        self.accept = accept
        self.error_policy = error_policy
        self.seconds = [0.0, 0.0, 0.0, 0.0]  # The time in each step.
        self._request_header = headers
        self.reset_reply()

    @property
    def query_string(self) -> str:
        return self.query.decode(errors="replace")

    @property
    def log_fields(self) -> dict[str, Any]:
        inference_id = self._request_header.get("X-Amzn-SageMaker-Inference-Id")
        return {"request_id": self.id, "inference_id": inference_id}

    def accept_or(self, default: str) -> str:
        """Return the Accept header, or the default if the caller takes anything."""
        accept = self.accept
        return accept if accept and accept != "*/*" else default

    def drop_body(self) -> None:
        """Free the body's memory, once the request cannot be decoded again."""
        self.body = b""

    def mark_as_one_record(self) -> None:
        self.is_one_record = True

    def note_sticky_error(self, text: str | None) -> None:
        """Remember what has broken CUDA, if anything has. The first cause is kept."""
        self.sticky_error = self.sticky_error or text

    def add_usage(self, usage: Usage) -> None:
        self.usage = self.usage + usage if self.usage else usage

    def report(self, progress: Generating) -> None:
        """Tell the server how the generation goes. On stock TorchServe there is none to tell."""

    # The reply.

    def reply(
        self, body: ReplyBody, content_type: str | None = None, is_followed: bool = False
    ) -> Reply:
        """Make a reply with the status and headers that hooks have set through the context."""
        if content_type is not None:
            self._response_header["content-type"] = content_type
        return Reply(self._status_code or 200, self._response_header, body, is_followed)

    def reset_reply(self) -> None:
        """Forget the status and headers that hooks have set."""
        self._status_code = 200
        self._reason_phrase = None
        self._response_header = Headers()

    # Timing.

    def begin(self, step: int) -> int:
        """Count the time from now on towards this step, and return the step that has ended."""
        now, ended = perf_counter(), self._step
        self.seconds[ended] += now - self._step_began
        self._step, self._step_began = step, now
        return ended

    @staticmethod
    def begin_all(requests: Sequence["Request"], step: int) -> None:
        """Begin a step of these requests on this thread, whose current requests they become."""
        current_requests.set(requests)
        now, thread = perf_counter(), get_ident()
        for request in requests:  # Calling `begin` on each would cost twice as much.
            request.seconds[request._step] += now - request._step_began
            request._step, request._step_began, request.thread = step, now, thread

    def mark_blocked(self, is_blocked: bool) -> None:
        """Say whether the present step is waiting for another request to be done with the model."""
        self._is_blocked = is_blocked

    def follow_task(self, task: "Task[Any]") -> None:
        """Remember an async hook's task until it ends, after which it would hold on to a result."""
        self.task = task
        task.add_done_callback(self._forget_task)

    def _forget_task(self, _: object) -> None:
        self.task = None

    # Cancellation.

    def cancel(self, why: SageserveError) -> None:
        """Have whatever waits on this request's behalf end with this error."""
        self.cancellation = self.cancellation or why
        for callback in self._on_cancel:
            callback()

    def when_cancelled(self, callback: Callable[[], None]) -> None:
        """Call back on cancellation. Another thread cancels, so the callback may run twice."""
        self._on_cancel += (callback,)
        if self.cancellation:
            callback()

    def release(self) -> None:
        """Free what an answered request holds, as the context points at it until the next one."""
        self._on_cancel = ()
        self.body = b""
