"""The real `serve`, as a child process on a private loopback port."""

import contextlib
import http.client
import json
import logging
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import psutil
from prometheus_client import samples
from prometheus_client.parser import text_string_to_metric_families

from sageserve.cli import limits
from sageserve.cli.model_folder import ModelFolder
from sageserve.cli.sample import Response, Sample, SampleFailed, send_request
from sageserve.errors import SageserveError
from sageserve.logs import events
from sageserve.models.container_path import container_path_advice
from sageserve.system import processes

HOST = "127.0.0.1"
POLL_SECONDS = 0.02

_MAX_KEPT_LINES = 200


class Child:
    """Starts at once. Make it on the main thread, since it dies with the thread that made it."""

    def __init__(
        self,
        source: ModelFolder,
        environ: Mapping[str, str],
        echo: Callable[[str], None] | None = None,
    ) -> None:
        self.port = _free_port()
        self.started_at = time.monotonic()
        self._source = source
        self._lines: deque[str] = deque(maxlen=_MAX_KEPT_LINES)
        self._events = tempfile.TemporaryFile()  # noqa: SIM115
        ours = {
            "SAGESERVE_MODEL_DIR": str(source.folder),
            "SAGESERVE_HOST": HOST,
            "SAGESERVE_ERROR_DETAILS": environ.get("SAGESERVE_ERROR_DETAILS") or "true",
            "SAGEMAKER_BIND_TO_PORT": str(self.port),
            events.VARIABLE: processes.descriptor_path(self._events.fileno()),
        }
        if not echo:  # Only we read its log, for tracebacks to show.
            ours["SAGESERVE_LOG_FORMAT"] = "text"
        self._process = subprocess.Popen(
            processes.python_command(sys.executable, "sageserve.entrypoint"),
            env={**environ, **ours},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C comes to us alone, and we pass it on once.
            preexec_fn=processes.die_with_parent,
        )
        self._reader = threading.Thread(target=self._read_log, args=[echo], daemon=True)
        self._reader.start()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        # Two different signals, so that they count as two: the second skips the wait for requests.
        self._process.terminate()
        self._process.send_signal(signal.SIGINT)
        self.wait()
        self._events.close()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def process_tree(self) -> list[psutil.Process]:
        """The server and all that it has started."""
        with contextlib.suppress(psutil.Error):
            server = psutil.Process(self._process.pid)
            return [server, *server.children(recursive=True)]
        return []

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def wait(self) -> int:
        try:
            self._process.wait(limits.STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._reader.join(2)
        return self._process.wait()

    def facts(self) -> dict[str, dict[str, Any]]:
        """What the server has found, by the steps of its start that are done."""
        return dict(self._read_events())

    def warnings(self) -> list[str]:
        """Those that the server has logged, apart from refused requests."""
        warned = [r for r in self._records() if r["level"] == logging.WARNING and not r["request"]]
        return [
            self._source.with_user_paths(r["message"]).partition("\n")[0]
            for r in warned[:_MAX_KEPT_LINES]
        ]

    def is_ready(self) -> bool:
        """Raises the cause if the server has ended."""
        if self.has_ended:
            raise self.failure()
        with contextlib.suppress(OSError, http.client.HTTPException):
            return self.request("GET", "/ping").ok
        return False

    def wait_until_ready(self, deadline: float = float("inf")) -> None:
        while not self.is_ready():
            if time.monotonic() > deadline:
                raise TimeoutError
            time.sleep(POLL_SECONDS)

    def request(
        self, method: str, path: str, sample: Sample | None = None, timeout: float | None = 10
    ) -> Response:
        return send_request(
            http.client.HTTPConnection(HOST, self.port, timeout), method, path, sample
        )

    def invoke(self, sample: Sample, timeout: float | None = None) -> Response:
        try:
            return self.request("POST", "/invocations", sample, timeout)
        except (ConnectionError, http.client.HTTPException) as error:
            raise SampleFailed(
                "The reply to the sample request broke off before its end. Mend what the log shows."
            ) from error

    def samples(self) -> list[samples.Sample]:
        page = self.request("GET", "/metrics").body.decode()
        return [each for family in text_string_to_metric_families(page) for each in family.samples]

    def metrics(self) -> dict[str, float]:
        return {sample.name: sample.value for sample in self.samples()}

    def failure(self) -> SageserveError:
        """Why the server has ended, with the output that led up to it."""
        code = self.wait()
        unexplained = {"message": f"The server {processes.describe_exit(code)}."}
        error = SageserveError(
            self._source.with_user_paths(self.facts().get("failure", unexplained)["message"])
        )
        error.exit_code = code if code > 0 else 1
        error.details = self.output()
        # Before the load begins, only our own messages can name the container's folder.
        if "requirements" in self.facts():
            self.add_path_advice(error)
        return error

    def path_advice(self, failure: str) -> str | None:
        """What to do, if this text of a failure shows that the model needs the container's path."""
        return container_path_advice(failure, self._source.origin)

    def add_path_advice(self, error: SageserveError) -> None:
        if advice := self.path_advice(f"{error}\n{error.details}"):
            error.args = (f"{error}\n{advice}",)

    def stop_and_explain(self, error: SageserveError) -> None:
        """Stop the server, and add what its output says about a request's failure."""
        self.ask_to_stop()
        self.wait()  # Until then, a traceback may still be on its way.
        error.details = error.details or self.output()
        if isinstance(error, SampleFailed):
            self.add_path_advice(error)

    def output(self) -> str:
        """The latest prints and tracebacks, without the server's own log lines."""
        logged = {
            self._source.with_user_paths(r["text"]).partition("\n")[0] for r in self._records()
        }
        lines = [line for line in list(self._lines) if line.removesuffix("\n") not in logged]
        return "".join(lines[-80:]).strip("\n")

    def traceback(self, reply: Response) -> str:
        """What the log has on a failed request, beyond the message in its reply."""
        request = reply.request_id
        logged = [r["exception"] for r in self._records() if request and r["request"] == request]
        return self._source.with_user_paths(next(filter(None, logged), ""))

    def _records(self) -> list[dict[str, Any]]:
        return [facts for event, facts in self._read_events() if event == "log"]

    def _read_events(self) -> list[tuple[str, dict[str, Any]]]:
        self._events.seek(0)
        return [json.loads(line) for line in self._events if line.endswith(b"\n")]

    def _read_log(self, echo: Callable[[str], None] | None) -> None:
        assert self._process.stdout
        with self._process.stdout as log:
            for raw in log:
                line = self._source.with_user_paths(raw.decode(errors="replace"))
                self._lines.append(line)
                if echo:
                    with contextlib.suppress(OSError):  # Read on, or the server would block.
                        echo(line)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])
