"""The proxy's connection to the server behind it, which a reload replaces."""

import asyncio
from typing import Any

import aiohttp
from yarl import URL

from sageserve.cli.child import HOST
from sageserve.errors import Unavailable


class Upstream:
    """An HTTP client for the current server. Requests wait while one starts."""

    def __init__(self) -> None:
        self._port: int | None = None
        self._refusal = ""
        self._settled = asyncio.Event()  # Clear while a server starts.
        # This client adds nothing to a request, changes nothing in a reply, and has no timeout.
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(),
        )

    @property
    def is_starting(self) -> bool:
        return not self._settled.is_set()

    def hold(self) -> None:
        """Let requests wait for the next server, so that none is answered by old code."""
        self._settled.clear()

    def connect(self, port: int) -> None:
        self._port = port
        self._settled.set()

    def refuse(self, reason: str) -> None:
        """Answer requests with 503 and this reason, until the next `hold` or `connect`."""
        self._port, self._refusal = None, reason
        self._settled.set()

    async def wait(self) -> None:
        """Wait until a server is ready. Raises `Unavailable` if requests are being refused."""
        await self._settled.wait()
        if self._port is None:
            raise Unavailable(self._refusal)

    async def send(self, method: str, path: str, **request: Any) -> aiohttp.ClientResponse:
        url = await self._url(path)
        try:
            return await self._client.request(method, url, allow_redirects=False, **request)
        except aiohttp.ClientError as error:
            raise _no_answer(error) from None

    async def open_websocket(
        self, path: str, headers: list[tuple[str, str]]
    ) -> aiohttp.ClientWebSocketResponse:
        url = await self._url(path)
        try:
            return await self._client.ws_connect(url, headers=headers, max_msg_size=0)
        except aiohttp.ClientConnectionError as error:
            raise _no_answer(error) from None

    async def ask(self, method: str, path: str, **request: Any) -> tuple[int, bytes]:
        """Send a request, and return the reply's status and whole body."""
        async with await self.send(method, path, **request) as reply:
            return reply.status, await reply.read()

    async def close(self) -> None:
        await self._client.close()

    async def _url(self, path: str) -> URL:
        await self.wait()
        return URL(f"http://{HOST}:{self._port}{path}", encoded=True)


def _no_answer(error: Exception) -> Unavailable:
    return Unavailable(f"The server did not answer: {error}. See its log.")
