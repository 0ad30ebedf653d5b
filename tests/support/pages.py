"""The manual's pages, and a reader who types what they show."""

import contextlib
import functools
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt
from support.server import Server, clean_environment, free_port

ROOT = Path(__file__).parents[2]
PAGES = [
    str(file.relative_to(ROOT))
    for pattern in ("README.md", "docs/**/*.md", "examples/README.md", "examples/*/README.md")
    for file in sorted(ROOT.glob(pattern))
]

# Docker and the SDK have tests of their own. The others would change this machine, or need AWS.
_OUT_OF_REACH = re.compile(r"^(docker|aws|pip|scripts/)|s3://|--against")
_SERVES = re.compile(r"(\w+=\S+ )*(serve|sageserve serve .*)$")


@dataclass(frozen=True)
class Block:
    page: str
    language: str
    text: str

    @property
    def commands(self):
        """Each command, with the output that the page shows for it."""
        text = re.sub(r"\\\n *|(?<=\|)\n *", " ", self.text)
        if self.language == "console":
            return [part.partition("\n")[::2] for part in re.split(r"(?m)^\$ ", text)[1:]]
        return [(line, "") for line in text.splitlines()] if self.language == "sh" else []


@functools.cache
def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text())


def blocks(*pages):
    return [
        Block(page, token.info, token.content)
        for page in pages
        for token in tokens(page)
        if token.type == "fence"
    ]


def can_run(command):
    return not _OUT_OF_REACH.search(command)


class Reader(contextlib.ExitStack):
    """A shell in a folder. A server goes on in the background, until the next one starts."""

    def __init__(self, folder):
        super().__init__()
        self.folder, self.port = folder, free_port()
        self._assignments = []
        self._variables = {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "SAGEMAKER_BIND_TO_PORT": str(self.port),
            "SAGESERVE_HOST": "127.0.0.1",
            "CXX": "none",  # Compiling would add a minute to each `optimize`.
            "no_proxy": "127.0.0.1,localhost",
        }

    def type(self, command):
        """Returns the exit code and the output."""
        command = self._adapted(command)
        if re.fullmatch(r"\w+=\S+", command):
            self._assignments.append(command)
            return 0, ""
        shell = ["env", "-C", self.folder, "bash", "-ec"]
        if _SERVES.match(command):
            self.close()
            script = "\n".join([*self._assignments, f"exec env {command}"])
            self.enter_context(Server("", [*shell, script], **self._variables)).ready()
            return 0, ""
        done = subprocess.run(
            [*shell, "\n".join([*self._assignments, command])],
            env=clean_environment() | self._variables,
            input="",
            capture_output=True,
            text=True,
            timeout=300,
        )
        print(f"$ {command}\n{done.stdout}{done.stderr}")
        return done.returncode, done.stdout

    def _adapted(self, command):
        for old, new in {
            ":8080": f":{self.port}",
            "client.py": f"client.py --port {self.port}",
            "driver.py": f"driver.py --port {self.port}",
            "curl ": "curl --fail-with-body ",
            "sageserve tune": "sageserve tune --budget 20",
            "/tmp/": f"{self.folder}/",
        }.items():
            command = command.replace(old, new)
        return command
