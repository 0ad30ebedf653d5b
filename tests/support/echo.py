"""A bounded load in which every request carries an id that the model echoes."""

import asyncio
import json
import re
import threading
from collections import Counter

# The id is the first number of a row. It comes back from a joined call, so a wrong split shows.
SCRIPT = """
    import os, sys, time, torch
    def model_fn(model_dir): return None
    def input_fn(body, content_type):
        id, _, code = bytes(body[:300]).decode().rstrip().partition(" ")
        exec(code)
        return torch.tensor([[int(id), len(body)]])
    def predict_fn(data, model): return data * 1
"""


class Load:
    """Runs in a thread, until `requests` are answered or its `with` block ends."""

    def __init__(self, port, callers, requests, size=0, code=lambda id: "", path="/invocations"):
        self.statuses = Counter()
        self.errors = []  # The messages of replies that were not 200.
        self._port, self._size, self._code, self._path = port, size, code, path
        self._ids = iter(range(requests))
        self._fault = None
        self._thread = threading.Thread(target=self._run, args=(callers,))

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._ids = iter(())
        self.finish()

    def finish(self):
        """Raises if any answer was crossed or lost."""
        self._thread.join()
        if self._fault:
            raise self._fault
        return self

    @property
    def answered(self):
        return sum(list(self.statuses.values()))

    @property
    def is_running(self):
        return self._thread.is_alive()

    def _run(self, callers):
        async def main():
            await asyncio.gather(*(self._call_repeatedly() for _ in range(callers)))

        try:
            asyncio.run(main())
        except BaseException as error:
            self._fault = error

    async def _call_repeatedly(self):
        writer = None
        while (id := next(self._ids, None)) is not None:
            if writer is None:
                reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
            body = f"{id} {self._code(id)}".encode().ljust(self._size)
            writer.write(
                f"POST {self._path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n".encode()
            )
            writer.write(body)
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), 60)
            length = int(re.search(rb"content-length: (\d+)", head)[1])
            reply, status = json.loads(await reader.readexactly(length)), int(head[9:12])
            if status == 200:
                assert reply == [[id, len(body)]]
            else:
                assert reply["requestId"].encode() in head
                self.errors.append((id, reply["message"]))
            self.statuses[status] += 1
            if b"connection: close" in head:
                writer.transport.abort()
                writer = None
        if writer:
            writer.close()
