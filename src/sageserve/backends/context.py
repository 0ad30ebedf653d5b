"""What the context gains with concurrency, sessions or a `stream_fn`.

It stays the one object that `model_fn` was given, so only its class changes.
"""

import linecache
import re
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from sageserve.errors import ModelError, SageserveError

_OWN_SESSION = (
    "The script sets context.session, which holds a session's state when "
    "SAGEMAKER_ENABLE_STATEFUL_SESSIONS is on. Edit that dict in place, or use another name."
)


def add_session_names(context: Any, script: ModuleType | None) -> None:
    """Both are None outside a session, even with sessions off.

    But a script that sets one has its own use for it, and may first ask `hasattr`.
    """
    source = "".join(linecache.getlines(getattr(script, "__file__", None) or ""))
    own = re.findall(r"(?<!self)\.(session|session_id)\s*=(?!=)", source)
    vars(context).update(dict.fromkeys({"session", "session_id"} - set(own)))


def extend(context: Any, *, is_concurrent: bool, has_sessions: bool, has_stream_fn: bool) -> None:
    """Call it after the load. What a script has hung on the context keeps its meaning otherwise."""
    properties: dict[str, property] = {}
    if is_concurrent:
        properties |= {name: _per_request(name) for name in ("request_ids", "_request_processor")}
    if has_sessions:
        if getattr(context, "session", None) is not None:
            raise ModelError(_OWN_SESSION)
        properties["session"] = _of_current_request("session").setter(_refuse)
        properties["session_id"] = _of_current_request("session_id")
    if has_stream_fn:
        properties["query_string"] = _of_current_request("query_string")
    if properties:
        context.__class__ = type("Context", (type(context),), properties)


def _per_request(name: str) -> property:
    """A value for each request's thread, which its tasks inherit."""
    variable: ContextVar[Any] = ContextVar(name)

    def get(_: Any) -> Any:
        try:
            return variable.get()
        except LookupError:
            raise SageserveError(
                "This thread belongs to no request, so the context cannot tell which one is meant. "
                "Start it with `target=contextvars.copy_context().run, args=(function,)`."
            ) from None

    def set(_: Any, value: Any) -> None:
        variable.set(value)

    return property(get, set)


def _of_current_request(name: str) -> property:
    """A session's requests and connections run alone, so there is only one."""
    return property(lambda context: getattr((context.request_processor or [None])[0], name, None))


def _refuse(context: Any, value: Any) -> None:
    if value is not context.session:  # `context.session |= more` assigns it to itself.
        raise ModelError(_OWN_SESSION)
