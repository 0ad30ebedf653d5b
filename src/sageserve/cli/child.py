"""Run the real server as a child process, and read its log and its events."""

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
from sageserve.cli.terminal import CommandError
from sageserve.errors import SageserveError
from sageserve.logs import events
from sageserve.models.container_path import container_path_advice
from sageserve.system import processes

HOST = "127.0.0.1"
POLL_SECONDS = 0.02

Echo = Callable[[str], None] | None  # Gets each line of the server's log.

_MAX_KEPT_LINES = 200


class Child:
    """A server on a private loopback port. It starts at once, and stops when its block ends.

    Its replies show the text of exceptions, since the only caller is the model's own developer.

    Create it on the main thread, because the kernel kills it when the creating thread ends.
    """

    def __init__(self, source: ModelFolder, environ: Mapping[str, str], echo: Echo = None) -> None:
        self.port = _free_port()
        self.started_at = time.monotonic()
        self._source = source
        self._lines: deque[str] = deque(maxlen=_MAX_KEPT_LINES)
        self._events = tempfile.TemporaryFile()  # noqa: SIM115
        overrides = {
            "SAGESERVE_MODEL_DIR": str(source.folder),
            "SAGESERVE_HOST": HOST,
            "SAGESERVE_ERROR_DETAILS": environ.get("SAGESERVE_ERROR_DETAILS") or "true",
            "SAGEMAKER_BIND_TO_PORT": str(self.port),
            events.VARIABLE: processes.descriptor_path(self._events.fileno()),
        }
        if not echo:  # The user does not see the log, and tracebacks are taken from it as text.
            overrides["SAGESERVE_LOG_FORMAT"] = "text"
        self._process = subprocess.Popen(
            processes.python_command(sys.executable, "sageserve.entrypoint"),
            env={**environ, **overrides},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C reaches only the command, which passes it on once.
            preexec_fn=processes.die_with_parent,
        )
        self._reader = threading.Thread(target=self._read_log, args=[echo], daemon=True)
        self._reader.start()

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        # A second signal skips the wait for running requests. Two equal ones could merge into one.
        self._process.terminate()
        self._process.send_signal(signal.SIGINT)
        self.wait()
        self._events.close()

    @property
    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def process_tree(self) -> list[psutil.Process]:
        """Return the server's process and all its descendants."""
        with contextlib.suppress(psutil.Error):
            server = psutil.Process(self._process.pid)
            return [server, *server.children(recursive=True)]
        return []

    def ask_to_stop(self) -> None:
        self._process.terminate()

    def wait(self) -> int:
        """Wait for the server's exit code, and kill it after as long as SageMaker would."""
        try:
            self._process.wait(limits.STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
        self._reader.join(2)
        return self._process.wait()

    def facts(self) -> dict[str, dict[str, Any]]:
        """Return what the server has reported so far, by the name of each start-up event."""
        return dict(self._read_events())

    def warnings(self) -> list[str]:
        """Return the first line of each logged warning that is not about a single request."""
        warned = [r for r in self._records() if r["level"] == logging.WARNING and not r["request"]]
        return [self._first_line(record["message"]) for record in warned[:_MAX_KEPT_LINES]]

    def is_ready(self) -> bool:
        """Whether /ping succeeds. If the server has ended, the cause is raised."""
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
        connection = http.client.HTTPConnection(HOST, self.port, timeout)
        return send_request(connection, method, path, sample)

    def invoke(self, sample: Sample, timeout: float | None = None) -> Response:
        try:
            return self.request("POST", "/invocations", sample, timeout)
        except (ConnectionError, http.client.HTTPException) as error:
            raise SampleFailed(
                "The reply to the sample request broke off before its end. Mend what the log shows."
            ) from error

    def metrics(self) -> list[samples.Sample]:
        page = self.request("GET", "/metrics").body.decode()
        return [each for family in text_string_to_metric_families(page) for each in family.samples]

    def memory(self) -> dict[str, int]:
        """Return the bytes that the whole server takes, and those private to the workers."""
        values = {each.name: each.value for each in self.metrics()}
        return {
            "memory_bytes": int(values["sageserve_memory_bytes"]),
            "worker_memory_bytes": int(values["sageserve_model_memory_bytes"]),
        }

    def failure(self) -> CommandError:
        """Explain why the server has ended, with the output that led up to it."""
        code = self.wait()
        facts, details = self.facts(), self.output()
        message = f"The server {processes.describe_exit(code)}."
        if "failure" in facts:
            message = self._source.with_user_paths(facts["failure"]["message"])
        # Until the load begins, only the server's own messages can name the container's folder.
        if "requirements" in facts:
            message = self.with_path_advice(message, details)
        return CommandError(message, code if code > 0 else 1, details)

    def path_advice(self, failure: str) -> str | None:
        """Return advice if a failure's text shows that the model needs the container's path."""
        return container_path_advice(failure, self._source.origin)

    def with_path_advice(self, message: str, details: str) -> str:
        advice = self.path_advice(f"{message}\n{details}")
        return f"{message}\n{advice}" if advice else message

    def stop_and_explain(self, error: SageserveError) -> CommandError:
        """Stop the server, and return the error with what the server's output says about it."""
        self.ask_to_stop()
        self.wait()  # Until the server has ended, a traceback may still be on its way.
        message, details = str(error), error.details or self.output()
        if isinstance(error, SampleFailed):
            message = self.with_path_advice(message, details)
        return CommandError(message, error.exit_code, details)

    def output(self) -> str:
        """Return the latest prints and tracebacks, without the server's own log lines."""
        logged = {self._first_line(record["text"]) for record in self._records()}
        lines = [line for line in list(self._lines) if line.removesuffix("\n") not in logged]
        return "".join(lines[-80:]).strip("\n")

    def traceback(self, reply: Response) -> str:
        """Return the traceback that the server has logged for a failed request, if any."""
        if request := reply.request_id:
            for record in self._records():
                if record["request"] == request and record["exception"]:
                    return self._source.with_user_paths(record["exception"])
        return ""

    def _first_line(self, text: str) -> str:
        return self._source.with_user_paths(text).partition("\n")[0]

    def _records(self) -> list[dict[str, Any]]:
        return [facts for event, facts in self._read_events() if event == "log"]

    def _read_events(self) -> list[tuple[str, dict[str, Any]]]:
        self._events.seek(0)
        return [json.loads(line) for line in self._events if line.endswith(b"\n")]

    def _read_log(self, echo: Echo) -> None:
        assert self._process.stdout
        with self._process.stdout as log:
            for raw in log:
                line = self._source.with_user_paths(raw.decode(errors="replace"))
                self._lines.append(line)
                if echo:
                    with contextlib.suppress(OSError):  # Keep reading, or the server would block.
                        echo(line)


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return int(probe.getsockname()[1])
