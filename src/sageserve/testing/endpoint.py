"""The endpoint that a user's test calls, with no server or socket behind it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sageserve.testing.exchange import EndpointReply, LocalExchange
from sageserve.testing.local_server import LocalServer

_JSON = "application/json"
_SESSION = "X-Amzn-SageMaker-Session-Id"

Headers = Mapping[str, str] | None


class Endpoint:
    """Loads a model for the length of a `with` block. A failed load raises its own exception.

    `env` holds the endpoint's variables, beside those of this process.
    """

    def __init__(self, model_dir: str | os.PathLike[str], env: Mapping[str, object] | None = None):
        self._folder = Path(model_dir).absolute()
        self._env = {name: str(value) for name, value in (env or {}).items()}
        self._server: LocalServer | None = None
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> "Endpoint":
        if self._server:
            raise RuntimeError("This Endpoint is open already.")
        with contextlib.ExitStack() as cleanup:
            self._server = LocalServer(self._folder, self._env, cleanup)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._server = None
        self._cleanup.close()

    def invoke(
        self,
        body: Any,
        content_type: str | None = _JSON,
        accept: str | None = None,
        headers: Headers = None,
    ) -> EndpointReply:
        """Send one request. Text and bytes are sent as they are, and anything else as JSON."""
        return self.invoke_batch([body], content_type, accept, headers)[0]

    def invoke_batch(
        self,
        bodies: Sequence[Any],
        content_type: str | None = _JSON,
        accept: str | None = None,
        headers: Headers = None,
    ) -> list[EndpointReply]:
        """Send requests that reach the worker as one batch, of at most the model's batch size.

        A model that batches by default takes any number, and divides them as a server would.
        """
        server = self._open_server()
        if isinstance(bodies, str | bytes | bytearray | Mapping):
            raise TypeError("invoke_batch takes a list with a body for each request.")
        if len(bodies) > (size := server.config.batch_size) and not server.batches_by_default:
            raise ValueError(
                f"{len(bodies)} requests are no batch, since the batch size is {size}. "
                f'Pass env={{"SAGEMAKER_TS_BATCH_SIZE": "{len(bodies)}"}}.'
            )
        given = {name.lower() for name in headers or ()}  # These win, in any letter case.
        defaults = {"Content-Type": content_type, "Accept": accept}
        kept = {name: value for name, value in defaults.items() if name.lower() not in given}
        exchanges = [LocalExchange(body, {**kept, **(headers or {})}) for body in bodies]
        server.run(exchanges)
        return [exchange.reply() for exchange in exchanges]

    @contextlib.contextmanager
    def session(self) -> Iterator["EndpointSession"]:
        """Open a stateful session, and close it afterwards."""
        if not self._open_server().settings.sessions:
            raise ValueError(
                'For sessions, pass env={"SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "true"}.'
            )
        opening = self.invoke({"requestType": "NEW_SESSION"})
        if opening.exception:
            raise opening.exception
        session = EndpointSession(self, opening.json()["sessionId"])
        try:
            yield session
        finally:
            session.invoke({"requestType": "CLOSE"})

    def _open_server(self) -> LocalServer:
        if not self._server:
            raise RuntimeError("Use this Endpoint inside `with Endpoint(...) as endpoint:`.")
        return self._server


@dataclasses.dataclass(frozen=True)
class EndpointSession:
    """An open stateful session, as `Endpoint.session` yields it."""

    _endpoint: Endpoint
    id: str

    def invoke(
        self,
        body: Any,
        content_type: str | None = _JSON,
        accept: str | None = None,
        headers: Headers = None,
    ) -> EndpointReply:
        """Send one request in this session, as `Endpoint.invoke` does."""
        named = {**(headers or {}), _SESSION: self.id}
        return self._endpoint.invoke(body, content_type, accept, named)
