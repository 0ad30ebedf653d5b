"""What the body readers share: decoding text, splitting lines, and silencing parsers' warnings."""

import contextlib
import re
import threading
import warnings

from sageserve.errors import BadRequest
from sageserve.text import encoding_of

Body = bytes | bytearray

# Only real character sets: Python also has codecs, such as punycode, that take quadratic time.
_LEGACY_CHARSET = re.compile(
    r"(windows-|cp)125[0-8]|iso-8859-([1-9]|1[03-6])|latin-?1|macintosh"
    r"|shift[-_]jis|euc-(jp|kr)|gb(k|2312|18030)|big5"
)


def body_text(body: Body, charset: str | None) -> str:
    """Decode a body in its declared legacy charset, or else as UTF-8, UTF-16 or UTF-32."""
    if charset is None or not _LEGACY_CHARSET.fullmatch(charset):
        charset = encoding_of(body)
    try:
        return body.decode(charset)
    except UnicodeDecodeError as error:
        raise BadRequest(
            f"The body is not valid {charset} at byte {error.start}. Send it as UTF-8, or name "
            "its encoding in the Content-Type, as in 'charset=windows-1252'."
        ) from None


def to_lines(text: str) -> list[str]:
    """Split text at LF, CRLF or CR, and drop the blank lines at its end."""
    # `str.splitlines` would also split at characters that a JSON string may hold.
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    while lines and not lines[-1].strip():
        lines.pop()
    if not lines:
        raise BadRequest("The body holds only blank lines. Send at least one record.")
    return lines


def not_a_record(what: str) -> BadRequest:
    """Build the error for a line that would be skipped, which batch transform does not allow."""
    return BadRequest(
        f"{what}. Batch transform needs one reply for each line, and dropping this one would "
        "shift the joined output. Remove it from the input file."
    )


class _NoWarnings:
    """Hides warnings while any thread parses a body, so that callers cannot write to the log.

    Warning filters belong to the process. If each thread restored them by itself, two that
    overlapped could leave warnings off for good.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._saved = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._saved.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore")

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._saved.close()


no_warnings = _NoWarnings()
