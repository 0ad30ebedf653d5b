"""Requests to the server under test: single ones that are checked, and load from wrk."""

import contextlib
import http.client
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import replies
from benchmarks.plan import CONNECTIONS, HERE, JSON, PORT, Failed

_TIMEOUT = 120


class NoAnswer(Failed):
    """A request failed, as it will while a server is starting."""


def call(method, path, body=None, content_type=JSON, port=PORT):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT)
    try:
        with contextlib.closing(connection):
            connection.request(method, path, body, {"Content-Type": content_type, "Accept": JSON})
            response = connection.getresponse()
            reply = response.read()
    except (OSError, http.client.HTTPException) as error:
        raise NoAnswer(f"{method} {path}: {error!r}") from None
    if response.status // 100 != 2:
        raise NoAnswer(f"{method} {path} answered {response.status}: {reply[:500]}")
    return reply


class Caller:
    """Sends the requests that were written beside a model."""

    def __init__(
        self, folder, content_type=JSON, path="/invocations", port=PORT, read=replies.numbers
    ):
        self._read = read
        self.content_type = content_type
        self._path = path
        self.port = port
        self._answers = json.loads((folder / "answers.json").read_text())
        self._files = [folder / "requests" / str(n) for n in range(len(self._answers))]

    @property
    def raw_requests(self):
        """Each request as it goes over a connection."""
        head = (
            f"POST {self._path} HTTP/1.1\r\nHost: a\r\nContent-Type: {self.content_type}\r\n"
            f"Accept: {JSON}\r\nContent-Length: %d\r\n\r\n"
        ).encode()
        return [head % file.stat().st_size + file.read_bytes() for file in self._files]

    def ask(self, number=0):
        """One request, which must get torch's answer."""
        number %= len(self._files)
        body = self._files[number].read_bytes()
        reply = call("POST", self._path, body, self.content_type, port=self.port)
        try:
            got = np.array(self._read(reply), float)
            expected = np.array(self._answers[number])
        except (ValueError, TypeError, KeyError):
            raise Failed(f"{self._path} answered no array of numbers: {reply[:500]}") from None
        if got.shape != expected.shape or not np.allclose(got, expected, rtol=1e-4, atol=1e-5):
            raise Failed(f"{self._path} did not answer as torch does: {reply[:500]}")

    def ask_each(self):
        for number in range(len(self._files)):
            self.ask(number)

    def ask_together(self, count=CONNECTIONS):
        """Different requests at once, so that a batch that crosses its answers is caught."""
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(self.ask, range(count)))

    def load(self, seconds, meanwhile=dict, connections=CONNECTIONS):
        """Run wrk, and call `meanwhile` half way. Returns wrk's figures with the ones it gives."""
        command = [
            *("wrk", "--threads=1", f"--connections={connections}", f"--duration={seconds}"),
            *(f"--timeout={_TIMEOUT}", f"--script={HERE / 'post.lua'}"),
            *(f"http://127.0.0.1:{self.port}{self._path}", "--", self.content_type, *self._files),
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as wrk:
            with contextlib.suppress(subprocess.TimeoutExpired):
                wrk.wait(seconds / 2)
            more = meanwhile()
            output = wrk.stdout.read()
        if wrk.returncode:
            raise Failed(f"wrk ended with {wrk.returncode}:\n{output}")
        figures = json.loads(output.splitlines()[-1])
        if figures.pop("failures"):
            raise Failed(f"Requests failed under load:\n{output}")
        return figures | more
