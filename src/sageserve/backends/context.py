"""TorchServe's context, through which a script or a handler sees its requests.

A worker has one context, not one for each request, because scripts keep the one that `model_fn`
was given and hang their own state on it.
"""

import linecache
import re
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from ts.context import Context

from sageserve.backends.request import current_requests
from sageserve.errors import ModelError, SageserveError

_SESSION_NAMES = ("session", "session_id")
# With concurrency, these attributes have a value for each request's thread, which tasks inherit.
_PER_THREAD: dict[str, ContextVar[Any]] = {
    name: ContextVar(name) for name in ("request_ids", "_request_processor")
}
_OWN_SESSION = (
    "The script sets context.session, which holds a session's state when "
    "SAGEMAKER_ENABLE_STATEFUL_SESSIONS is on. Edit that dict in place, or use another name."
)


class ScopedContext(Context):  # type: ignore[misc]
    """A context that also serves concurrent requests, sessions or a `stream_fn`.

    Until `end_load` it is a plain context, on which a script may set anything.
    """

    _is_concurrent = False
    _from_request: tuple[str, ...] = ()  # The attributes that are read from the current request.

    def __init__(self, is_concurrent: bool, from_request: tuple[str, ...], **facts: Any) -> None:
        super().__init__(**facts)
        self._after_load = is_concurrent, from_request

    def end_load(self) -> None:
        """Take over the attributes that depend on the request, and drop what the load has set."""
        self._is_concurrent, self._from_request = self._after_load
        for name in self._from_request:
            if self.__dict__.pop(name, None) is not None and name == "session":
                raise ModelError(_OWN_SESSION)
        if self._is_concurrent:
            del self.request_ids, self._request_processor

    def __getattr__(self, name: str) -> Any:
        if name in self._from_request:  # A session's request and a WebSocket always run alone.
            requests = self.request_processor
            return getattr(requests[0], name) if requests else None
        if name not in _PER_THREAD:
            raise AttributeError(f"'Context' object has no attribute {name!r}")
        try:
            return _PER_THREAD[name].get()
        except LookupError:
            raise SageserveError(
                "This thread belongs to no request, so the context cannot tell which one is meant. "
                "Start it with `target=contextvars.copy_context().run, args=(function,)`."
            ) from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _PER_THREAD and self._is_concurrent:
            _PER_THREAD[name].set(value)
        elif name not in self._from_request:
            super().__setattr__(name, value)
        elif name != "session":
            raise AttributeError(f"context.{name} comes from the request, and cannot be set.")
        elif value is not self.session:  # `context.session |= more` assigns it to itself.
            raise ModelError(_OWN_SESSION)


def new_context(is_concurrent: bool, has_sessions: bool, has_stream_fn: bool, **facts: Any) -> Any:
    """Make a context from TorchServe's arguments. It is a plain `Context` where that will do."""
    from_request: tuple[str, ...] = _SESSION_NAMES if has_sessions else ()
    if has_stream_fn:
        from_request += ("query_string",)
    if is_concurrent or from_request:
        return ScopedContext(is_concurrent, from_request, **facts)
    return Context(**facts)


def add_session_names(context: Any, script: ModuleType | None) -> None:
    """Let `session` and `session_id` read as None outside a session, even with sessions off.

    A script that sets one of them has its own use for the name, and may first ask `hasattr`.
    """
    source = "".join(linecache.getlines(getattr(script, "__file__", None) or ""))
    own = re.findall(r"(?<!self)\.(session|session_id)\s*=(?!=)", source)
    for name in _SESSION_NAMES:
        if name not in own:
            setattr(context, name, None)


def bind_requests(context: Any) -> None:
    """Point the context at this thread's current requests, as TorchServe's worker does."""
    requests = current_requests.get()
    ids = {0: requests[0].id} if len(requests) == 1 else dict(enumerate([r.id for r in requests]))
    context.request_ids = ids
    context.request_processor = requests
    if (metrics := context.metrics) is not None:
        metrics.request_ids = ids
