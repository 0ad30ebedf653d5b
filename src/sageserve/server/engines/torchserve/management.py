"""TorchServe's private management API, and the keys that it asks of every client."""

import asyncio
import contextlib
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from sageserve.errors import SageserveError, shortage


class ApiKeys:
    """The value of the `Authorization` header for each API. Both are empty until `read`.

    Our own connections use private sockets and would need no key. But TorchServe's gRPC services
    cannot be turned off, and the same check is all that keeps other local processes out of them.
    """

    def __init__(self, file: Path) -> None:
        self.inference = self.management = ""
        self._file = file

    def read(self) -> None:
        """Read the keys, which the JVM has written by the time that it reports its start."""
        try:
            keys = json.loads(self._file.read_bytes())
        except (OSError, ValueError) as error:
            raise SageserveError(f"TorchServe's API keys cannot be read: {error}.") from None
        self.inference = f"Bearer {keys['inference']['key']}"
        self.management = f"Bearer {keys['management']['key']}"


class Management:
    """The API's client. It asks for no synchronous change, which would stall other models."""

    def __init__(self, path: Path, keys: ApiKeys) -> None:
        self._path = path
        self._keys = keys
        # One thread, so that a DELETE never overtakes the POST that it is to undo.
        self._thread = ThreadPoolExecutor(1)

    async def ping(self) -> None:
        """Wait until the JVM reacts in any way. A ping does not queue behind the other calls."""
        with contextlib.suppress(OSError):
            reader, writer = await asyncio.open_unix_connection(self._path)
            with contextlib.closing(writer):
                headers = f"authorization: {self._keys.management}\r\nconnection: close"
                writer.write(f"GET /models?limit=1 HTTP/1.1\r\n{headers}\r\n\r\n".encode())
                await reader.read(2**16)

    async def has_models(self) -> bool:
        return bool((await self._call("GET", "/models"))["models"])

    async def register(self, name: str, folder: Path, workers: int) -> None:
        model = {"url": folder, "model_name": name, "initial_workers": workers}
        await self._call("POST", "/models", **model, synchronous="false")

    async def scale(self, name: str, workers: int) -> None:
        await self._call("PUT", f"/models/{name}", min_worker=workers, synchronous="false")

    async def unregister(self, name: str) -> None:
        await self._call("DELETE", f"/models/{name}")

    async def _call(self, method: str, path: str, **query: object) -> Any:
        work = self._thread.submit(self._request, method, f"{path}?{urlencode(query)}")
        return await asyncio.wrap_future(work)

    def _request(self, method: str, target: str) -> Any:
        connection = http.client.HTTPConnection("torchserve")
        try:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(60)
            connection.sock.connect(str(self._path))
            connection.request(method, target, headers={"Authorization": self._keys.management})
            response = connection.getresponse()
            answer = json.load(response)
        except (OSError, ValueError, http.client.HTTPException) as error:
            silence = SageserveError(f"TorchServe did not answer {method} {target}: {error}")
            raise shortage(error) or silence from None
        finally:
            connection.close()
        if response.status >= 400:
            raise SageserveError(f"TorchServe refused {method} {target}: {answer.get('message')}")
        return answer
