"""A request as a worker holds it."""

import functools

from sageserve.backends.request import Headers, Request
from sageserve.protocol import frames
from sageserve.worker.websocket import Messages


class Invocation(Request):
    """A request, with the state of its reply."""

    is_streaming = is_paused = False
    is_over = False  # Nothing more can reach its caller.
    unread = 0  # The bytes that it has sent since it was paused.
    place: str | None = None  # Where it was when it became slow.
    messages: Messages | None = None  # Those that come in, on a WebSocket.

    def __init__(self, request: frames.Request, began: float) -> None:
        self.number, self.id, self.session_id, route, self.query, pairs, body = request
        self.is_websocket = route == frames.WEBSOCKET
        self.body, self.has_file = body or b"", body is None
        self.began, self.seconds = began, [0.0, 0.0, 0.0, 0.0]
        self.content_type = self.accept = None
        self._pairs = pairs
        for name, value in pairs:
            if (name := name.lower()) == b"content-type":
                self.content_type = value.decode(errors="replace")
            elif name == b"accept":
                self.accept = value.decode(errors="replace")
        super().reset_reply()

    @functools.cached_property
    def _request_header(self) -> Headers:  # type: ignore[override]
        """Few hooks ask for them."""
        return Headers((name.decode(), text.decode(errors="replace")) for name, text in self._pairs)

    def reset_reply(self) -> None:
        super().reset_reply()
        self.is_over |= self.is_streaming  # Running it again would repeat the chunks sent.
