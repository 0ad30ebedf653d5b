"""What a user's test calls."""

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
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> "Endpoint":
        if self._server:
            raise RuntimeError("This Endpoint is open already.")
        with contextlib.ExitStack() as undo:
            self._server = LocalServer(self._folder, self._env, undo)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._server = None
        self._undo.close()

    def invoke(
        self,
        body: Any,
        content_type: str | None = _JSON,
        accept: str | None = None,
        headers: Headers = None,
    ) -> EndpointReply:
        """Text and bytes are sent as they are, and anything else as JSON."""
        return self.invoke_batch([body], content_type, accept, headers)[0]

    def invoke_batch(
        self,
        bodies: Sequence[Any],
        content_type: str | None = _JSON,
        accept: str | None = None,
        headers: Headers = None,
    ) -> list[EndpointReply]:
        """Requests that reach the worker together. The model's batch size must allow so many."""
        server = self._open_server()
        if isinstance(bodies, str | bytes | bytearray | Mapping):
            raise TypeError("invoke_batch takes a list with a body for each request.")
        if len(bodies) > (size := server.config.batch_size):
            raise ValueError(
                f"{len(bodies)} requests are no batch, since the batch size is {size}. "
                f'Pass env={{"SAGEMAKER_TS_BATCH_SIZE": "{len(bodies)}"}}.'
            )
        named: dict[str, str | None] = {"Content-Type": content_type, "Accept": accept}
        given = {name.lower() for name in headers or ()}
        named = {name: named[name] for name in named if name.lower() not in given}
        calls = [LocalExchange(body, {**named, **(headers or {})}) for body in bodies]
        server.run(calls)
        return [call.reply() for call in calls]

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
    _endpoint: Endpoint
    id: str

    def invoke(
        self,
        body: Any,
        content_type: str | None = _JSON,
        accept: str | None = None,
        headers: Headers = None,
    ) -> EndpointReply:
        """As `Endpoint.invoke`, in this session."""
        named = {**(headers or {}), _SESSION: self.id}
        return self._endpoint.invoke(body, content_type, accept, named)
