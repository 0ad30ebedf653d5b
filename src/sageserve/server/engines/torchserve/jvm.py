"""TorchServe's JVM, as our direct child."""

import asyncio
import importlib.util
import logging
import random
import re
import shlex
import shutil
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path

from sageserve.errors import SageserveError
from sageserve.server.engines.torchserve.config import EngineConfig
from sageserve.system import processes, watchdog
from sageserve.system.tasks import Spawn, in_thread

log = logging.getLogger(__name__)

# What TorchServe's own worker prints, apart from its line for every request.
_WORKERS_OUTPUT = re.compile(r"\w+ MODEL_LOG (?!Backend received inference|\[METRICS|\[PID)(.*)")


def _prepare_process() -> None:
    processes.die_with_parent()
    processes.use_batch_scheduling()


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


STARTED_LINE = "Model server started."

_JAR = "frontend/model-server.jar"
_HERE = Path(__file__).parent
_GO_DIRECT = "To serve without a JVM, set SAGESERVE_ENGINE=direct."
_GET_JAVA = (
    "Install Java 11 or later (`apt-get install default-jre-headless`), or set JAVA_HOME. "
    + _GO_DIRECT
)
_TUNING = [
    "-XX:TieredStopAtLevel=1",  # The optimising compiler takes a core from the models.
    "-Xms16m",
    "-Dio.netty.allocator.maxOrder=7",  # Buffer pools grow by 1 MB, not 16.
    "-XX:-UsePerfData",  # It writes under /tmp, whatever the temp folder is.
    "-XX:+ExitOnOutOfMemoryError",
    # With two cores, the JVM otherwise starts a thread for every batch.
    "-Djava.util.concurrent.ForkJoinPool.common.parallelism=2",
    "-Dio.netty.leakDetection.level=disabled",
    # The full log4j takes a quarter of the JVM's start.
    "-Dlog4j2.loggerContextFactory=org.apache.logging.log4j.simple.SimpleLoggerContextFactory",
    "-Dlog4j2.simplelogLevel=WARN",
    # Three warnings for each connection, about TCP options that unix sockets lack.
    "-Dorg.apache.logging.log4j.simplelog.io.netty.bootstrap.ServerBootstrap.level=ERROR",
]


def find_java(environ: Mapping[str, str]) -> str:
    home = environ.get("JAVA_HOME", "").strip()
    java = (home and shutil.which(f"{home}/bin/java")) or shutil.which("java")
    if not java:
        raise SageserveError(f"TorchServe needs Java, and none was found. {_GET_JAVA}")
    return java


def check_version(java: str) -> None:
    """Asking costs a second JVM, so this is for explaining a start that has failed."""
    banner = subprocess.run([java, "-version"], capture_output=True, text=True, timeout=20).stderr
    match = re.search(r'version "(?:1\.)?(\d+)', banner)
    if match and int(match[1]) < 11:
        raise SageserveError(f"{java} is Java {match[1]}, too old for TorchServe. {_GET_JAVA}")


def with_shims(
    java: str, config: EngineConfig, vmargs: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """Write the files that the JVM needs, and return its arguments and environment."""
    root = config.paths.root
    argv = prepare(java, config, vmargs, "/bin/sh")
    # TorchServe records only the metrics listed here, and it insists on at least one.
    (root / "metrics.yaml").write_text(
        "dimensions: []\nts_metrics: {counter: [{name: Unused, unit: Count, dimensions: []}]}\n"
    )
    # With the shell as its Python, the JVM starts our shim, and nothing has to be executable.
    shim = shlex.join([sys.executable, "-I", "-S", str(_HERE / "shim.py"), str(config.paths.shims)])
    config.paths.worker.write_text(f'exec {shim} "$@"\n')
    environment = {
        "PATH": str(root / "bin"),
        "LC_ALL": "C.UTF-8",
        "MALLOC_ARENA_MAX": "2",  # Each worker costs it four threads.
    }
    return argv, environment | numbered_gpus(config)


def numbered_gpus(config: EngineConfig) -> dict[str, str]:
    """The JVM only counts the cards, and a UUID here would abort it."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(config.gpus)))}


def prepare(java: str, config: EngineConfig, vmargs: Sequence[str], python: str) -> list[str]:
    """The JVM's arguments. For each worker, it will run `python` on the file `paths.worker`."""
    root = config.paths.root
    for folder in ("bin", "store", "ts"):
        (root / folder).mkdir(exist_ok=True)
    shutil.copy(torchserve_package() / "version.txt", root / "ts")
    config.paths.config.write_text(config.render(), encoding="ascii")
    # Unloading runs `kill`, which slim images lack. The supervisor ends workers itself.
    (root / "bin/kill").symlink_to(shutil.which("true") or "/bin/true")
    collector = [] if any(re.match(r"-XX:\+Use\w+GC$", a) for a in vmargs) else ["-XX:+UseSerialGC"]
    return [
        java, *_TUNING, *collector, *vmargs,
        f"-Dmodel_server_home={root}",
        f"-Djava.io.tmpdir={root}",
        f"-Duser.dir={root}",  # TorchServe writes its API keys there.
        "-cp", str(torchserve_package() / _JAR),
        "org.pytorch.serve.ModelServer",
        "--python", python,
        "-f", str(config.paths.config),
        "-ncs",
    ]  # fmt: skip


def torchserve_package() -> Path:
    spec = importlib.util.find_spec("ts")
    if spec is None or spec.origin is None or not (Path(spec.origin).parent / _JAR).exists():
        raise SageserveError(
            "TorchServe's jar is not installed. "
            f"Run `pip install --force-reinstall --no-deps torchserve==0.12.0`. {_GO_DIRECT}"
        )
    return Path(spec.origin).parent
