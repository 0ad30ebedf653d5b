"""One worker process, from its fork to its end."""

import asyncio
import contextlib
import json
import os
import signal
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sageserve import wire
from sageserve.errors import ModelError, OutOfResources
from sageserve.supervisor.forks import Fork, Forks
from sageserve.supervisor.shims import Seat


class Worker:
    def __init__(self, forks: Forks, seat: Seat) -> None:
        self.seat = seat
        self.loaded = False
        self.abandoned = False  # TorchServe gave up on it, which is how it enforces timeouts.
        self.dismissed = asyncio.Event()
        self.fork = Fork(id=-1)
        self._forks = forks
        self._failure: ModelError | None = None

    async def run(self, spec: Path, on_report: Callable[["Worker", dict[str, Any]], None]) -> None:
        """Returns when the process is gone.

        We hold the JVM's connection open all the while, so that the JVM cannot see a crash before
        we do. If it gives up first, then, a timeout is the reason.
        """
        ours, theirs = socket.socketpair()
        with theirs:
            self.fork = await self._forks.fork(spec, self.seat.engine, theirs)
        reading = asyncio.create_task(self._read_reports(ours, on_report))
        ends = [asyncio.create_task(event.wait()) for event in (self.fork.ended, self.dismissed)]
        await asyncio.wait([*ends, self.seat.given_up], return_when=asyncio.FIRST_COMPLETED)
        self.abandoned = not any(end.done() for end in ends)
        for end in ends:
            end.cancel()
        if self.abandoned and self.fork.pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.fork.pid, wire.SHOW_STACK)
            await asyncio.sleep(0.05)
        await self._forks.kill(self.fork)
        # Its last report may still be on its way. A stray child could hold the socket for ever.
        await asyncio.wait([reading], timeout=0.5)
        reading.cancel()

    def dismiss(self) -> None:
        self.dismissed.set()
        if self.fork.pid and not self.loaded and not self.fork.ended.is_set():
            # The kill takes milliseconds to arrive, in which a load can use up the last memory.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.fork.pid, signal.SIGSTOP)

    async def release_seat(self) -> None:
        """Let the JVM see the death, and wait until it has."""
        with contextlib.suppress(OSError):
            self.seat.engine.shutdown(socket.SHUT_RDWR)
        await asyncio.wait([self.seat.given_up], timeout=5)

    def load_failure(self, startup_timeout: int) -> ModelError:
        if self._failure:
            return self._failure
        if self.abandoned:
            return ModelError(
                f"It was still loading after {startup_timeout} s. "
                "If it needs longer, raise SAGEMAKER_STARTUP_TIMEOUT."
            )
        kind = OutOfResources if self.fork.code in (None, -signal.SIGKILL) else ModelError
        return kind(f"Its worker {self.fork.fate}.")

    async def _read_reports(
        self, connection: socket.socket, on_report: Callable[["Worker", dict[str, Any]], None]
    ) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection, limit=2**26)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                report = json.loads(line)
                if report["event"] == "failed":
                    kind = OutOfResources if report["status"] == 507 else ModelError
                    self._failure = kind(report["message"][:4000])
                    self._failure.details = report["details"]
                else:
                    self.loaded |= report["event"] == "loaded"
                    on_report(self, report)
