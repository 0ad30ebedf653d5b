"""Running a model's `warmupRequests` through the loop that will serve its callers."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sageserve.backends.executor import Runner
from sageserve.backends.request import ErrorPolicy
from sageserve.config.model_yaml import WarmupRequest
from sageserve.errors import ModelError, OutOfResources, message_in
from sageserve.protocol import frames
from sageserve.protocol.spec import WorkerSpec
from sageserve.worker.local_end import LocalEnd
from sageserve.worker.loop import Loop


class Warmup:
    def __init__(self, spec: WorkerSpec) -> None:
        """Reads the files, so that a missing one need not wait for the model's load."""
        self._spec = spec
        self._bodies = [(request, _read(spec.root, request.file)) for request in spec.warmup]
        self._failure: ModelError | None = None

    def run(
        self, runner: Runner, fuses_batches: bool, context: Any, on_file: Callable[[str], None]
    ) -> None:
        """Raises if a request fails. `on_file` is told of each file before it runs."""
        # No reply, chunk or metric of these reaches the pool.
        policy = ErrorPolicy(shows_details=True)  # A failure here is the cause of a failed load.
        loop = Loop(
            LocalEnd(self._judge), self._spec.settings.max_response_size, context, [], policy
        )
        while self._bodies:  # Each is let go once it has run.
            request, body = self._bodies.pop(0)
            on_file(request.file)
            for message in self._messages(request, body, fuses_batches):
                loop.run(runner, message, [])
                if self._failure:
                    raise self._failure

    def _judge(self, kind: int, number: int, status: int, lines: bytes, body: bytes) -> None:
        if kind == frames.BREAK:
            error = ModelError("The streamed reply broke off. The log has the cause.")
        elif status >= 300:
            text = f"The reply has status {status}: {message_in(body)}"
            error = OutOfResources(text) if status == 507 else ModelError(text)
        else:
            return
        self._failure = self._failure or error

    def _messages(
        self, request: WarmupRequest, body: bytes, fuses_batches: bool
    ) -> Iterator[list[frames.Request]]:
        """The request alone, and then a full batch of it, as the pool would hand them over."""
        named = {b"Content-Type": request.content_type, b"Accept": request.accept}
        headers = [(name, value.encode()) for name, value in named.items() if value]
        size = self._spec.batch_size
        copies: list[frames.Request] = [
            (n, f"warmup-{n}", None, frames.INVOCATIONS, b"", headers, body)
            for n in range(size + 1)
        ]
        yield copies[:1]
        if size > 1:
            yield from [copies[1:]] if fuses_batches else ([each] for each in copies[1:])


def _read(root: str, file: str) -> bytes:
    path = Path(root, file)
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(
            f"warmupRequests names {file}, but {path} cannot be read: {error.strerror}. "
            "Add the file to the model, or correct its path, which counts from the model's root."
        ) from None
