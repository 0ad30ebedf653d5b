"""Running a model's `warmupRequests` through the same loop that will serve its callers."""

from collections.abc import Callable, Iterator
from pathlib import Path

from sageserve.backends.loader import LoadedModel
from sageserve.backends.request import ErrorPolicy
from sageserve.config.model_yaml import WarmupRequest
from sageserve.errors import ModelError, OutOfResources, message_in
from sageserve.protocol import frames, messages
from sageserve.protocol.spec import WorkerSpec
from sageserve.worker.channel import LocalEnd
from sageserve.worker.loop import WorkerLoop

_MAX_DEFAULT_BATCH = 16  # Thousands of copies of a tiny body would fit a budget of tokens.


class Warmup:
    """A model's warm-up requests. No reply, chunk or metric of theirs reaches the pool."""

    def __init__(self, spec: WorkerSpec) -> None:
        """Read the files now, so that a missing one need not wait for the model's load."""
        self._batch_size = spec.batch_size
        self._bodies = [(request, _read(spec.root, request.file)) for request in spec.warmup]
        self._failure: ModelError | None = None

    def run(self, model: LoadedModel, on_file: Callable[[str], None]) -> None:
        """Run each request, and raise if one fails. `on_file` is told of a file before it runs."""
        policy = ErrorPolicy(shows_details=True)  # A failure here is the cause of a failed load.
        loop = WorkerLoop(LocalEnd(self._check), model, policy)
        while self._bodies:  # Each body is freed once it has run.
            request, body = self._bodies.pop(0)
            on_file(request.file)
            for batch in self._batches(request, body, model.backend.capabilities):
                loop.run(batch, [])
                if self._failure:
                    raise self._failure

    def _check(self, frame: frames.Frame | messages.Report) -> None:
        """Note the first frame that tells of a failure."""
        if self._failure or not isinstance(frame, frames.Frame):
            return
        if frame.kind == frames.BREAK:
            self._failure = ModelError("The streamed reply broke off. The log has the cause.")
        elif frame.status >= 300:
            text = f"The reply has status {frame.status}: {message_in(frame.body)}"
            self._failure = OutOfResources(text) if frame.status == 507 else ModelError(text)

    def _batches(
        self, request: WarmupRequest, body: bytes, capabilities: messages.Capabilities
    ) -> Iterator[list[frames.Request]]:
        """Yield the request alone and then a full batch of it, as the pool would hand them over."""
        size = self._batch_size
        if capabilities.batch_tokens:
            size = max(1, min(capabilities.batch_bytes // max(len(body), 1), _MAX_DEFAULT_BATCH))
        named = {b"Content-Type": request.content_type, b"Accept": request.accept}
        headers = [(name, value.encode()) for name, value in named.items() if value]
        copies: list[frames.Request] = [
            (number, f"warmup-{number}", None, frames.INVOCATIONS, b"", headers, body)
            for number in range(size + 1)
        ]
        yield copies[:1]
        if size > 1 and capabilities.fuses_batches:
            yield copies[1:]
        elif size > 1:
            yield from ([each] for each in copies[1:])


def _read(root: str, file: str) -> bytes:
    path = Path(root, file)
    try:
        return path.read_bytes()
    except OSError as error:
        raise ModelError(
            f"warmupRequests names {file}, but {path} cannot be read: {error.strerror}. "
            "Add the file to the model, or correct its path, which counts from the model's root."
        ) from None
