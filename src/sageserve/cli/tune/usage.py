"""How much of a stretch of time a server has spent computing, and how much without a core.

What is left of a request's time is a wait of the model's own, such as for a database.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

# The JVM compiles in the background, so no request waits for these threads.
_JIT_THREADS = ("C1 Compiler", "C2 Compiler")


@dataclass(frozen=True)
class Usage:
    """The kernel's counters at one moment. Only the difference between two has a meaning."""

    cpu_seconds: float  # Without the JVM, which computes while it is idle.
    run_queue_seconds: dict[str, float]  # By thread, since a thread's count ends with it.
    steal_seconds: float  # What a virtual machine's host has given to its other guests.

    @classmethod
    def read(cls, server: Iterable[psutil.Process]) -> "Usage":
        """This process is the server's caller, so its waits for a core count too."""
        cpu_seconds, run_queue = 0.0, dict(_run_queue_seconds(os.getpid()))
        for process in server:
            run_queue.update(_run_queue_seconds(process.pid))
            with contextlib.suppress(psutil.Error):
                # These four include the programs that a hook has run to their end.
                cpu_seconds += sum(process.cpu_times()[:4]) if process.name() != "java" else 0
        return cls(cpu_seconds, run_queue, psutil.cpu_times().steal)

    def computed_since(self, earlier: "Usage") -> float:
        return self.cpu_seconds - earlier.cpu_seconds

    def starved_since(self, earlier: "Usage") -> float:
        """The seconds for which threads were ready to run, and had no core."""
        queued = sum(
            seconds - earlier.run_queue_seconds.get(thread, 0)
            for thread, seconds in self.run_queue_seconds.items()
        )
        return queued + self.steal_seconds - earlier.steal_seconds


def _run_queue_seconds(pid: int) -> Iterator[tuple[str, float]]:
    threads = []
    with contextlib.suppress(OSError):  # The process may just have ended.
        threads = list(Path(f"/proc/{pid}/task").iterdir())
    for thread in threads:
        with contextlib.suppress(OSError):
            if not (thread / "comm").read_text(errors="replace").startswith(_JIT_THREADS):
                yield thread.name, int((thread / "schedstat").read_text().split()[1]) / 1e9
