"""The command that runs TorchServe's JVM.

The `torchserve` launcher drops signals and exit codes, so the JVM is started directly.
"""

import importlib.util
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from sageserve.errors import SageserveError
from sageserve.server.engines.torchserve.config import EngineConfig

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
    return argv, environment | numbered_cards(config)


def numbered_cards(config: EngineConfig) -> dict[str, str]:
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
