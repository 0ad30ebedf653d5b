"""The real `sageserve` command, and the real boto3 client for it."""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import boto3
from botocore.config import Config
from support.server import Server, clean_environment

SAGESERVE = str(Path(sys.executable).with_name("sageserve"))


@dataclass
class Result:
    code: int
    out: str
    err: str

    def json(self):
        return json.loads(self.out)


def run(*arguments, **variables):
    """Run a command to its end, and see that it has left no temp files."""
    with tempfile.TemporaryDirectory(prefix="t") as temp:
        environment = clean_environment() | {"TMPDIR": temp, **variables}
        done = subprocess.run(
            [SAGESERVE, *map(str, arguments)],
            env={name: str(value) for name, value in environment.items()},
            capture_output=True,
            text=True,
            timeout=240,
        )
        print(done.stdout, done.stderr)
        assert not list(Path(temp).glob("sageserve-*"))
    return Result(done.returncode, done.stdout, done.stderr)


def serve(model, *arguments, **variables):
    return Server(model, (SAGESERVE, "serve", str(model), *arguments), **variables)


def client(server):
    return boto3.Session("fake", "fake", region_name="us-east-1").client(
        "sagemaker-runtime",
        endpoint_url=f"http://127.0.0.1:{server.port}",
        config=Config(retries={"total_max_attempts": 1}, proxies={}),
    )
