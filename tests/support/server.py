"""The real `serve` command on a free loopback port, and plain ways to talk to it."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

SERVE = str(Path(sys.executable).with_name("serve"))
PING_LIMIT = 2  # The seconds after which SageMaker counts a ping as failed.
_OURS = re.compile(
    r"SAGEMAKER_|SAGESERVE_|TS_|MMS_|HF_(TASK|MODEL_|\w*TOKEN)|AWS_(?!CA_)|CUDA_|\w+_NUM_THREADS"
    r"|ORT_"
)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def clean_environment():
    kept = {name: value for name, value in os.environ.items() if not _OURS.match(name)}
    return kept | {
        "AWS_ACCESS_KEY_ID": "fake",
        "AWS_SECRET_ACCESS_KEY": "fake",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def until(condition, seconds=60, what=None):
    """Poll until the condition gives something true, and return that."""
    began = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - began) > seconds:
            pytest.fail(f"Still waiting after {seconds} s for {what or condition}")
        time.sleep(min(0.02 + waited / 10, 0.15))  # Polls take CPU time from what they wait for.
    return result


def together(*calls):
    """Run the calls at the same time, and return their results in order."""
    with ThreadPoolExecutor(len(calls)) as pool:
        return [future.result() for future in [pool.submit(call) for call in calls]]


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    @property
    def message(self):
        return self.json()["message"]


class Server:
    """Starts at once. Use it in a `with`, which stops it and shows its log if a test failed."""

    engine = ""  # The `engine` fixture sets it.

    def __init__(self, base_dir, command=(SERVE, "serve"), output=None, **variables):
        """`output` takes the place of the log file as its standard output."""
        self._files = tempfile.TemporaryDirectory(prefix="t")
        self._log = Path(self._files.name, "log")
        self.temp = Path(self._files.name, "tmp")
        self.temp.mkdir()
        environment = clean_environment() | {
            "SAGEMAKER_BASE_DIR": base_dir,
            "SAGEMAKER_BIND_TO_PORT": free_port(),
            "SAGESERVE_ENGINE": self.engine,
            "SAGESERVE_HOST": "127.0.0.1",
            "TMPDIR": self.temp,
            "STARTED_BY_TEST": self._files.name,  # Marks the processes that descend from ours.
            **variables,
        }
        self.port = environment["SAGEMAKER_BIND_TO_PORT"]
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                command,
                env={name: str(value) for name, value in environment.items()},
                stdin=subprocess.DEVNULL,
                stdout=output or log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.terminate()
            time.sleep(0.05)
            self.process.terminate()  # The second signal skips the wait for running requests.
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
            print(self.log[-20_000:])
            self._files.cleanup()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def config(self):
        """The text of the generated config.properties."""
        return next(self.temp.glob("*/config.properties")).read_text()

    def ready(self, seconds=120):
        def answers():
            assert self.process.poll() is None, f"The server ended:\n{self.log}"
            with contextlib.suppress(ConnectionError):
                return self.get("/ping").status == 200

        until(answers, seconds, "a healthy ping")
        return self

    def logged(self, text):
        until(lambda: text in self.log, what=f"{text!r} in the log")
        return True

    def cause_of(self, reply):
        """What the log says of a failed request, which is more than its caller is told."""
        id = reply.headers["x-request-id"]
        line = rf"Request {id} failed with \d+: (.*?)\n(Traceback|\d{{4}}-|\Z)"
        return until(lambda: re.search(line, self.log, re.DOTALL), what="a failure's record")[1]

    def exit_code(self, seconds=60):
        return self.process.wait(seconds)

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.exit_code(30)

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def child(self, word):
        """The direct child with this word in its command line."""
        direct = psutil.Process(self.process.pid).children()
        return next(child for child in direct if word in " ".join(child.cmdline()))

    def workers(self):
        return self._forks(are_templates=False)

    def templates(self):
        return self._forks(are_templates=True)

    def _forks(self, are_templates):
        found = []
        for fork in self.child("forkserver").children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if (fork.name() == "template") == are_templates:
                    found.append(fork)
        return found

    def leftovers(self):
        """Temp files, and live processes that this server started, even strays."""
        found = list(self.temp.iterdir())
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                marks = [process.environ().get("STARTED_BY_TEST", ""), *process.cmdline()]
                if any(self._files.name in mark for mark in marks):
                    found.append(process.cmdline())
        return found

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def raw(self, data=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(data)
        return connection

    def request(self, method, path, body=None, headers=None):
        with contextlib.closing(self.connect()) as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())

    def time_a_ping(self):
        began = time.monotonic()
        assert self.get("/ping").status == 200
        return time.monotonic() - began

    def get(self, path):
        return self.request("GET", path)

    def invoke(self, body, content_type="application/json", accept=None, **more):
        """Anything but text and bytes is sent as JSON. `more` may hold `path` and `headers`."""
        return self.request("POST", *_invocation(body, content_type, accept, **more))

    def send(self, body, content_type="application/json", accept=None, **more):
        """Like `invoke`, but returns the connection without waiting for the answer."""
        connection = self.connect()
        connection.request("POST", *_invocation(body, content_type, accept, **more))
        return connection

    def metric(self, name, **labels):
        from prometheus_client.parser import text_string_to_metric_families

        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        samples = [s for family in families for s in family.samples if s.name == name]
        return sum(s.value for s in samples if labels.items() <= s.labels.items())


def answer(connection):
    """Finish what `Server.send` began."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read())


def _invocation(body, content_type, accept, path="/invocations", headers=None):
    if not isinstance(body, str | bytes):
        body = json.dumps(body)
    named = {"Content-Type": content_type, "Accept": accept, **(headers or {})}
    body = body.encode() if isinstance(body, str) else body
    return path, body, {name: value for name, value in named.items() if value is not None}
