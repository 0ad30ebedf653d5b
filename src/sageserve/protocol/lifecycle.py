"""The messages that start and end worker processes.

The server exchanges them with the fork server on a `SOCK_SEQPACKET` socket, one to a packet. There
it names a process by an id of its own, since the pid is known only after the fork.

With SAGESERVE_STOCK_WORKER the JVM starts the workers instead, and the `Stock` messages apply.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from sageserve.protocol import messages

STOCK_SCRIPT = Path(__file__).parents[1] / "worker/spawn/ts_worker.py"  # The JVM runs a copy.
STOCK_PLAN_FILE = "sageserve-worker.json"  # A `StockPlan`, in the staged model's folder.


@dataclass(frozen=True)
class ForkRequest:
    """Asks for a worker or a template. The two sockets of its channel travel with the message."""

    id: int
    spec: str  # The path of the pickled `WorkerSpec`.
    gpu: int | None
    as_template: bool


@dataclass(frozen=True)
class KillRequest:
    """Asks the fork server to kill a process. Only a parent knows that a pid is not yet reused."""

    id: int


@dataclass(frozen=True)
class Ping:
    """The watchdog's question to the fork server, which sends the same message back."""


@dataclass(frozen=True)
class Preloaded:
    """The fork server has finished its imports, and can fork. Otherwise it sends `Failed`."""

    warnings: Sequence[str]


@dataclass(frozen=True)
class Forked:
    """A process has begun. A template's worker tells the fork server so, which passes it on."""

    id: int
    pid: int
    template: int | None  # The pid of the process's template. A template has its own pid here.


@dataclass(frozen=True)
class Exited:
    """A process has ended, with the helpers that it had started, or could not be forked."""

    id: int
    code: int | None  # Negative for a signal, and None if the fork failed.
    exit_reason: str


@dataclass(frozen=True)
class StockPlan:
    """What TorchServe's own worker needs to know, and cannot learn from the JVM."""

    socket: str  # Where the engine listens for reports.
    python: str | None  # The interpreter of the model's own environment, if it has one.
    gpus: Sequence[str]  # Each GPU's name in CUDA_VISIBLE_DEVICES, by the JVM's number for it.
    visible_devices: str | None  # The value of that variable if the model has no GPUs.


@dataclass(frozen=True)
class StockStarted:
    """The first line from TorchServe's own worker. Its `Loaded` or `Failed` report follows."""

    model_id: str
    port: int  # The JVM's number for the worker. A replacement has the same.
    pid: int
    ranks: int  # How many processes make up this worker under torchrun.


Request = ForkRequest | KillRequest | Ping
Event = Preloaded | messages.Failed | Forked | Exited | Ping
Message = Request | Event | StockPlan | StockStarted
_MESSAGES: dict[str, type[Message]] = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    return messages.encode(message)


def decode(data: bytes) -> Message:
    """Read what `encode` has written."""
    name, fields = json.loads(data)
    return _MESSAGES[name](**fields)
