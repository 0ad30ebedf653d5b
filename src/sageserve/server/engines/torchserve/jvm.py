"""TorchServe's JVM: its command line, its ports, and running it as our direct child.

The `torchserve` launcher is not used, since it drops signals and exit codes.
"""

import asyncio
import importlib.util
import logging
import random
import re
import shutil
import socket
import subprocess
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from sageserve.errors import SageserveError
from sageserve.server.engines.torchserve.config import EngineConfig
from sageserve.system import processes, watchdog
from sageserve.system.tasks import Spawn, in_thread

log = logging.getLogger(__name__)

_STARTED_LINE = "Model server started."
_JAR = "frontend/model-server.jar"
_GO_DIRECT = "To serve without a JVM, set SAGESERVE_ENGINE=direct."
_GET_JAVA = (
    "Install Java 11 or later (`apt-get install default-jre-headless`), or set JAVA_HOME. "
    + _GO_DIRECT
)
_TUNING = [
    "-XX:TieredStopAtLevel=1",  # The optimising compiler takes a core from the models.
    "-Xms16m",
    "-Dio.netty.allocator.maxOrder=7",  # Buffer pools grow by 1 MB, not 16.
    "-XX:-UsePerfData",  # That data goes under /tmp, whatever the temp folder is.
    "-XX:+ExitOnOutOfMemoryError",
    # With two cores, the JVM otherwise starts a thread for every batch.
    "-Djava.util.concurrent.ForkJoinPool.common.parallelism=2",
    "-Dio.netty.leakDetection.level=disabled",
    # The full log4j takes a quarter of the JVM's start.
    "-Dlog4j2.loggerContextFactory=org.apache.logging.log4j.simple.SimpleLoggerContextFactory",
    "-Dlog4j2.simplelogLevel=WARN",
    # Netty warns three times for each connection, about TCP options that unix sockets lack.
    "-Dorg.apache.logging.log4j.simplelog.io.netty.bootstrap.ServerBootstrap.level=ERROR",
]
# What TorchServe's own worker prints, apart from its line for every request.
_WORKERS_OUTPUT = re.compile(r"\w+ MODEL_LOG (?!Backend received inference|\[METRICS|\[PID)(.*)")


def _prepare_process() -> None:
    processes.die_with_parent()
    processes.use_batch_scheduling()


class Jvm:
    """Runs the JVM under a watchdog, and keeps its last lines of output to explain a failure."""

    def __init__(self, environ: Mapping[str, str], ping: watchdog.Probe, spawn: Spawn) -> None:
        home = environ.get("JAVA_HOME", "").strip()
        java = (home and shutil.which(f"{home}/bin/java")) or shutil.which("java")
        if not java:
            raise SageserveError(f"TorchServe needs Java, and none was found. {_GET_JAVA}")
        self.started = asyncio.Event()
        self._java = java
        self._ping = ping
        self._spawn = spawn
        self._tail: deque[str] = deque(maxlen=40)

    def prepare(self, config: EngineConfig, vmargs: Sequence[str], python: str) -> list[str]:
        """Write the JVM's files and return its arguments. It runs `python` on `paths.worker`."""
        root = config.paths.root
        for folder in ("bin", "store", "ts"):
            (root / folder).mkdir(exist_ok=True)
        shutil.copy(torchserve_package() / "version.txt", root / "ts")
        config.paths.config.write_text(config.render(), encoding="ascii")
        # Unloading runs `kill`, which slim images lack. The server ends workers itself.
        (root / "bin/kill").symlink_to(shutil.which("true") or "/bin/true")
        argv = [self._java, *_TUNING]
        if not any(re.match(r"-XX:\+Use\w+GC$", argument) for argument in vmargs):
            argv.append("-XX:+UseSerialGC")
        argv += [*vmargs, f"-Dmodel_server_home={root}", f"-Djava.io.tmpdir={root}"]
        argv.append(f"-Duser.dir={root}")  # TorchServe writes its API keys there.
        argv += ["-cp", str(torchserve_package() / _JAR), "org.pytorch.serve.ModelServer"]
        return [*argv, "--python", python, "-f", str(config.paths.config), "-ncs"]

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
        name, start_seconds = "TorchServe's JVM", watchdog.BUSY_SECONDS
        self._spawn(watchdog.watch(name, process.pid, self.started, start_seconds, self._ping))
        # The JVM's warnings repeat ours without the real cause, so they go only to the tail.
        async for raw in process.stdout:
            line = raw.decode(errors="replace").rstrip()
            if output := _WORKERS_OUTPUT.fullmatch(line):
                log.info("Worker: %s", output[1])
                continue
            log.debug("TorchServe: %s", line)
            if line == _STARTED_LINE:
                self.started.set()
            elif not line.startswith("\tat "):
                self._tail.append(line)
        code = await process.wait()
        if not self.started.is_set():
            await in_thread(_check_version, self._java)
        raise self.failure(f"{name} {processes.describe_exit(code)}.")

    def failure(self, message: str) -> SageserveError:
        """Build an error that shows the JVM's last lines above this message."""
        return SageserveError(message, "\n".join(f"TorchServe: {line}" for line in self._tail))


def grpc_ports(safe: range | None, public: int) -> tuple[int, int]:
    """Reserve two ports of the safe range for good. With no range, zeros let the JVM choose."""
    if safe is None:
        return 0, 0
    free = []
    # Try them in random order: a container that shares the range probably wants its first ports.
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
    """Hold a port if it is free, so that no other container takes it before the JVM binds it."""
    with socket.socket() as holder:
        try:
            holder.bind(("127.0.0.1", port))
        except OSError:
            return False
        # This admits the JVM, which sets the option too. Another server's `bind` above still fails.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.detach()
    return True


def _check_version(java: str) -> None:
    """Raise if this Java is too old. It costs a second JVM, so it only explains a failed start."""
    banner = subprocess.run([java, "-version"], capture_output=True, text=True, timeout=20).stderr
    match = re.search(r'version "(?:1\.)?(\d+)', banner)
    if match and int(match[1]) < 11:
        raise SageserveError(f"{java} is Java {match[1]}, too old for TorchServe. {_GET_JAVA}")


def torchserve_package() -> Path:
    """Find the folder of the `ts` package, without importing it."""
    spec = importlib.util.find_spec("ts")
    if spec is None or spec.origin is None or not (Path(spec.origin).parent / _JAR).exists():
        raise SageserveError(
            "TorchServe's jar is not installed. "
            f"Run `pip install --force-reinstall --no-deps torchserve==0.12.0`. {_GO_DIRECT}"
        )
    return Path(spec.origin).parent
