"""A running server: its life, and what its processes hold."""

import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import client, contenders
from benchmarks.plan import Failed

_START_SECONDS = 120


class Server:
    """A contender's processes. Use it in a `with`.

    Daemons cannot be told apart, so its end ends all servers, and its figures count them all.
    """

    def __init__(self, contender, command, settings):
        self._folder = tempfile.TemporaryDirectory(prefix="bench")
        self._log = Path(self._folder.name, "log")
        temp = Path(self._folder.name, "tmp")
        temp.mkdir()
        settings = settings | {"TMPDIR": temp, "TEMP": temp}  # TorchServe reads TEMP.
        with self._log.open("wb") as log:
            self._began = time.perf_counter()
            self._process = subprocess.Popen(
                command,
                cwd=self._folder.name,
                env=contenders.variables(contender, settings),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, _, error, __):
        log = self._log.read_text(errors="replace")[-3000:] if error else ""
        # More than one round, since a server may replace a worker just before it dies itself.
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(processes, timeout=1)
        self._process.wait()
        self._folder.cleanup()
        if isinstance(error, Failed):
            raise Failed(f"{error}\nThe server's log ends:\n{log}")

    def wait_for(self, ask):
        """Seconds from the server's start until `ask` no longer fails."""
        while True:
            try:
                ask()
                return time.perf_counter() - self._began
            except client.NoAnswer as error:
                if self._process.poll() is not None:
                    raise Failed(f"The server ended with {self._process.returncode}.") from None
                if time.perf_counter() - self._began > _START_SECONDS:
                    raise Failed(f"No answer after {_START_SECONDS} s: {error}") from None
                time.sleep(0.02)

    def suspend(self):
        _each(psutil.Process.suspend, self._own_processes())

    def resume(self):
        _each(psutil.Process.resume, self._own_processes())

    def _own_processes(self):
        """This server's processes, apart from any daemons."""
        process = psutil.Process(self._process.pid)
        return [process, *process.children(recursive=True)]

    def processes(self):
        """Every server's processes. A daemon too stays a descendant of the namespace's first."""
        return _each(lambda p: p if p.name() != "wrk" else None, psutil.Process().children(True))

    def pss_mb(self):
        return sum(_each(lambda p: p.memory_full_info().pss, self.processes())) / 1e6


def _each(look, processes):
    """What `look` finds in the processes that are still there."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append(look(process))
    return [value for value in found if value is not None]
