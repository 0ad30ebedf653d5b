"""Error types, and the bodies of the replies that carry them.

Each type has the HTTP status and the exit code that report it. A message names the cause and the
way out, because it is often all that the user will see.
"""

import errno
import json
import re
from pathlib import Path

# torch reports most failed allocations as a plain RuntimeError.
FAILED_ALLOCATION = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc"
    r"|CUDA(\]:|( driver)? error:)? out of memory|\bCU[A-Z_]+_ALLOC(ATION)?_FAILED"
    r"|CUBLAS_STATUS_NOT_INITIALIZED"  # cuBLAS says this when it has no room for its handle.
)
NEEDS_TRANSFORMERS = (
    "That needs transformers, which is not installed. Add it to the model's code/requirements.txt, "
    "run `pip install 'sageserve[huggingface]'`, or build the image with TOOLKIT=huggingface."
)


class SageserveError(Exception):
    """A failure that its message explains in full, so that no traceback is shown."""

    status = 500
    exit_code = 1
    header = b""  # The header lines that the reply needs beside its status.

    def __init__(self, message: str, details: str = "") -> None:
        """`details` goes to the log only, above the message: a traceback, or a child's output."""
        super().__init__(message)
        self.details = details

    def reword(self, message: str) -> None:
        """Replace the message with one that says more, and keep the type and the details."""
        self.args = (message,)


class SettingError(SageserveError):
    """A variable or a configuration file holds a value that is not allowed."""

    exit_code = 2


class ModelError(SageserveError):
    """The model's files, requirements or code keep it from loading."""

    exit_code = 3


class BadRequest(SageserveError):
    status = 400

    def __init__(self, message: str, *, param: str | None = None, code: str | None = None) -> None:
        """An error in OpenAI's shape shows the field at fault, and a code for programs."""
        super().__init__(message)
        self.param = param
        self.code = code


class NotFound(SageserveError):
    status = 404


class MethodNotAllowed(SageserveError):
    status = 405

    def __init__(self, *allowed: bytes) -> None:
        super().__init__(f"Use {b' or '.join(allowed).decode()} on this route.")
        self.header = b"allow: %s\r\n" % b", ".join(allowed).replace(b"GET", b"GET, HEAD")


class NotAcceptable(SageserveError):
    status = 406


class Conflict(SageserveError):
    status = 409


class Refusal(SageserveError):
    """A request that is turned away before it runs.

    `limit` names the setting or the resource that has run out, if one has. Such refusals are
    logged, because whoever can raise the limit does not see the reply.
    """

    def __init__(self, message: str, *, limit: str | None = None) -> None:
        super().__init__(message)
        self.limit = limit


class BodyTooLarge(Refusal):
    status = 413


class UnsupportedMediaType(SageserveError):
    status = 415


class UpgradeRequired(SageserveError):
    status = 426
    header = b"upgrade: websocket\r\nsec-websocket-version: 13\r\n"


class HeadTooLarge(SageserveError):
    status = 431


class CallerGone(SageserveError):
    """Stops a hook whose caller has hung up."""

    status = 499


class UnknownTransferCoding(SageserveError):
    status = 501


class Unavailable(Refusal):
    """The server cannot take the request now, and the caller may send it again."""

    status = 503
    header = b"retry-after: 1\r\n"


class QueueFull(Unavailable):
    """Too many requests are waiting."""


class TimedOut(SageserveError):
    status = 504


class OutOfResources(ModelError):
    """Memory, disk, descriptors or processes ran out. 507 makes SageMaker evict and retry."""

    status = 507


def text_of(error: object) -> str:
    """Return `str(error)` for an exception from a user's code, whose `__str__` may itself fail."""
    try:
        return str(error)
    except Exception:
        return "(its text cannot be shown, because its __str__ fails)"


def needs_direct_engine(what: str, has_stock_worker: bool = False) -> str:
    """Write the message for a feature that TorchServe cannot give."""
    instead = " in place of SAGESERVE_STOCK_WORKER" if has_stock_worker else ""
    return f"{what} needs the direct engine. Set SAGESERVE_ENGINE=direct{instead}."


def no_room(workspace: Path, error: OSError) -> OutOfResources:
    """Explain a failed write to the server's private folder."""
    return OutOfResources(
        f"Cannot write to the temp folder {workspace.parent}: {error.strerror}. "
        "Make room there, or name another in TMPDIR."
    )


def shortage(error: BaseException) -> OutOfResources | None:
    """Return the explanation, if this error means that descriptors or processes have run out."""
    code = error.errno if isinstance(error, OSError) else None
    if code in (errno.EMFILE, errno.ENFILE):
        return OutOfResources(f"File descriptors have run out ({error}). Raise `ulimit -n`.")
    is_out_of_threads = type(error) is RuntimeError and "start new thread" in text_of(error)
    if code == errno.EAGAIN or is_out_of_threads:
        return OutOfResources(
            f"No more processes or threads can be started ({error}). "
            "Raise the container's limit on them, or `ulimit -u`."
        )
    return None


def is_openai_path(path: str) -> bool:
    """Whether a path is /v1 or below it, where errors have OpenAI's shape."""
    return path == "/v1" or path.startswith("/v1/")


def error_body(
    status: int, message: str, request_id: str, path: str, cause: BaseException | None = None
) -> bytes:
    """Write the JSON body of every error reply, in the shape that the path's callers expect."""
    if is_openai_path(path):
        return openai_error(status, message, cause)
    return json.dumps({"code": status, "message": message, "requestId": request_id}).encode()


def openai_error(status: int, message: str, cause: BaseException | None = None) -> bytes:
    """Write an error in OpenAI's shape, for a reply's body or a stream's last event."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    if status == 429:
        kind = "rate_limit_error"
    error = {"message": message, "type": kind, "param": None, "code": None}
    if isinstance(cause, BadRequest):
        error |= {"param": cause.param, "code": cause.code}
    return json.dumps({"error": error}).encode()


def message_in(body: bytes | bytearray) -> str:
    """Read the message of an error reply, which a script may have written in a form of its own."""
    try:
        return str(json.loads(body)["message"])
    except (ValueError, LookupError, TypeError):
        return body[:2000].decode(errors="replace")
