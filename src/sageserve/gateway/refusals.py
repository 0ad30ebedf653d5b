"""The log's word on requests that a limit turns away. Whoever can raise it sees no reply."""

import logging
import math
import re
import time
from collections import Counter
from collections.abc import Mapping
from typing import Any

log = logging.getLogger(__name__)

_SETTING = re.compile(r"\b(?:SAGEMAKER|SAGESERVE|TS)_[A-Z_]+")
_QUIET_SECONDS = 60  # An overload refuses thousands a second.
_logged_at: dict[str, float] = {}
_unlogged: Counter[str] = Counter()


def log_refusal(status: int, message: str, fields: Mapping[str, Any]) -> None:
    if status not in (413, 503) or not (found := _SETTING.search(message)):
        return
    setting, now = found[0], time.monotonic()
    if now - _logged_at.get(setting, -math.inf) < _QUIET_SECONDS:
        _unlogged[setting] += 1
        return
    _logged_at[setting], others = now, _unlogged.pop(setting, 0)
    more = f" Refusals like it since the last such line: {others}." if others else ""
    log.warning(
        "Request %s was refused with %d: %s%s", fields["request_id"], status, message, more,
        extra=fields,
    )  # fmt: skip
