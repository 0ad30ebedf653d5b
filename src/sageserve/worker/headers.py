"""A reply's status and headers, made safe to put on the wire."""

import functools
import re

from sageserve.backends.failures import valid_status
from sageserve.backends.request import Reply
from sageserve.errors import SageserveError
from sageserve.protocol import frames

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
# The gateway frames the reply itself.
_RESERVED = {"connection", "content-length", "transfer-encoding", "ts_stream_next", "x-request-id"}


def head_of(reply: Reply) -> tuple[int, bytes]:
    lines = b""
    for name, value in reply.headers.items():
        lines += _header_line(str(name), str(value))
    if len(lines) > frames.MAX_HEAD:
        raise SageserveError(f"The reply's headers are over the limit of {frames.MAX_HEAD} bytes.")
    return 200 if reply.status == 200 else valid_status(reply.status), lines


@functools.lru_cache(maxsize=64)
def _header_line(name: str, value: str) -> bytes:
    if not _TOKEN.fullmatch(name):
        raise SageserveError(f"{name!r} cannot be the name of a reply header.")
    if name.lower() in _RESERVED:
        return b""
    text = _CONTROLS.sub(" ", value).strip()
    return f"{name}: {text}\r\n".encode(errors="replace")
