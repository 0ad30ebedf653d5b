"""The fork server, as the supervisor sees it."""

import asyncio
import contextlib
import itertools
import json
import logging
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sageserve import processes
from sageserve.errors import SageserveError

log = logging.getLogger(__name__)


@dataclass
class Fork:
    id: int
    pid: int | None = None
    code: int | None = None  # Still None at the end if the fork itself failed.
    fate: str = ""  # How it ended, in words.
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Forks:
    def __init__(self) -> None:
        self.ready = asyncio.Event()
        self._control, self._their_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        self._ids = itertools.count()
        self._forks: dict[int, Fork] = {}

    async def run(
        self, python: str, environment: Mapping[str, str], workspace: Path, preload: Sequence[str]
    ) -> None:
        """Run the fork server. It should never end, so this raises when it does."""
        fd = self._their_end.fileno()
        process = await asyncio.create_subprocess_exec(
            *processes.python_command(
                python, "sageserve.worker.forkserver", str(fd), str(workspace), *preload
            ),
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=[fd],
            start_new_session=True,
        )
        self._their_end.close()
        loop = asyncio.get_running_loop()
        with contextlib.suppress(ConnectionError):
            while message := await loop.sock_recv(self._control, 2**17):
                self._on_message(message)
        raise SageserveError(f"The fork server {processes.describe_exit(await process.wait())}.")

    async def fork(self, spec: Path, engine: socket.socket, reports: socket.socket) -> Fork:
        fork = Fork(next(self._ids))
        self._forks[fork.id] = fork
        await self._order({"id": fork.id, "spec": str(spec)}, engine.fileno(), reports.fileno())
        return fork

    async def kill(self, fork: Fork) -> None:
        """Returns when the worker and its children are gone."""
        if not fork.ended.is_set():
            await self._order({"id": fork.id})
        await fork.ended.wait()

    async def _order(self, order: object, *fds: int) -> None:
        while True:
            try:
                with contextlib.suppress(ConnectionError):  # `run` reports the death.
                    socket.send_fds(self._control, [json.dumps(order).encode()], fds)
                return
            except BlockingIOError:
                await asyncio.sleep(0.01)

    def _on_message(self, data: bytes) -> None:
        message = json.loads(data)
        match message["event"]:
            case "ready":
                for warning in message["warnings"]:
                    log.warning("%s", warning)
                self.ready.set()
            case "failed":
                error = SageserveError(message["message"])
                error.details = message["details"]
                raise error
            case "forked":
                self._forks[message["id"]].pid = message["pid"]
            case "exited":
                fork = self._forks.pop(message["id"])
                fork.code = code = message["code"]
                unborn = f"could not be forked: {message.get('reason')}"
                fork.fate = unborn if code is None else processes.describe_exit(code)
                fork.ended.set()
