"""TorchServe's JVM, as our direct child."""

import asyncio
import logging
import random
import re
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from pathlib import Path

from sageserve.errors import SageserveError
from sageserve.server.engines.torchserve.command import STARTED_LINE, check_version
from sageserve.system import processes, watchdog
from sageserve.system.tasks import Spawn, in_thread

log = logging.getLogger(__name__)

# What TorchServe's own worker prints, apart from its line for every request.
_WORKERS_OUTPUT = re.compile(r"\w+ MODEL_LOG (?!Backend received inference|\[METRICS|\[PID)(.*)")


def _prepare_process() -> None:
    processes.die_with_parent()
    processes.wake_politely()


class Jvm:
    def __init__(self, java: str, ping: Callable[[], Awaitable[None]], spawn: Spawn) -> None:
        self.started = asyncio.Event()
        self._java = java
        self._ping = ping
        self._spawn = spawn
        self._tail: deque[str] = deque(maxlen=40)

    async def run(self, argv: list[str], environment: dict[str, str], folder: Path) -> None:
        """Run the JVM. It should never end, so this raises when it does."""
        process = await asyncio.create_subprocess_exec(
            *argv,
            env=environment,
            cwd=folder,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=_prepare_process,
            limit=2**24,
        )
        assert process.stdout
        name, patience = "TorchServe's JVM", watchdog.BUSY_SECONDS
        self._spawn(watchdog.watch(name, process.pid, self.started, patience, self._ping))
        # Its warnings repeat what we report with the real cause, so they are kept for its death.
        async for raw in process.stdout:
            line = raw.decode(errors="replace").rstrip()
            if output := _WORKERS_OUTPUT.fullmatch(line):
                log.info("Worker: %s", output[1])
                continue
            log.debug("TorchServe: %s", line)
            if line == STARTED_LINE:
                self.started.set()
            elif not line.startswith("\tat "):
                self._tail.append(line)
        code = await process.wait()
        if not self.started.is_set():
            await in_thread(check_version, self._java)
        raise self.failure(f"{name} {processes.describe_exit(code)}.")

    def failure(self, message: str) -> SageserveError:
        error = SageserveError(message)
        error.details = "\n".join(f"TorchServe: {line}" for line in self._tail)
        return error


def grpc_ports(safe: range | None, public: int) -> tuple[int, int]:
    """Two ports from the safe range, reserved for the life of this process, or zeros for any."""
    if safe is None:
        return 0, 0
    free = []
    # In random order, since a neighbour that shares the range is likely to want its first ports.
    for port in random.sample(safe, len(safe)):
        if port != public and _reserve(port):
            free.append(port)
        if len(free) == 2:
            return free[0], free[1]
    raise SageserveError(
        f"SAGEMAKER_SAFE_PORT_RANGE ({safe[0]}-{safe[-1]}) has fewer than the two free ports that "
        "TorchServe needs. Widen the range."
    )


def _reserve(port: int) -> bool:
    """The JVM binds a second later. Until then, a neighbour must not find the port free."""
    with socket.socket() as holder:
        try:
            holder.bind(("127.0.0.1", port))
        except OSError:
            return False
        # Set only now, this lets in the JVM, which sets it too, but no neighbour's `bind` above.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.detach()
    return True
