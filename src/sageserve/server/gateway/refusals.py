"""The log's word on requests that a limit turns away. Whoever can raise it sees no reply."""

import logging
import math
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

from sageserve.errors import Refusal

log = logging.getLogger(__name__)

_QUIET_SECONDS = 60  # An overload refuses thousands a second.
_logged_at: dict[str, float] = {}
_unlogged: Counter[str] = Counter()


def log_refusal(error: Exception, fields: Mapping[str, Any]) -> None:
    """Log the error if a limit is its cause, at most once a minute for each limit."""
    if not isinstance(error, Refusal) or not error.limit:
        return
    limit, now = error.limit, time.monotonic()
    if now - _logged_at.get(limit, -math.inf) < _QUIET_SECONDS:
        _unlogged[limit] += 1
        return
    _logged_at[limit], others = now, _unlogged.pop(limit, 0)
    more = f" Refusals like it since the last such line: {others}." if others else ""
    log.warning(
        "Request %s was refused with %d: %s%s", fields["request_id"], error.status, error, more,
        extra=fields,
    )  # fmt: skip
