"""A server's life: start, serve until a signal or a fatal failure, and leave nothing behind."""

import asyncio
import contextlib
import fcntl
import logging
import os
import re
import shutil
import signal
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import uvloop

from sageserve.config.misspellings import misspellings
from sageserve.config.settings import IGNORED, Settings
from sageserve.config.user import UserConfig
from sageserve.errors import SageserveError
from sageserve.logs import output
from sageserve.server.assembly import assemble
from sageserve.server.endpoints.base import BaseEndpoint
from sageserve.server.endpoints.leaks import LeakWatch
from sageserve.server.gateway.server import Gateway
from sageserve.system import processes
from sageserve.system.descriptors import Descriptors
from sageserve.system.tasks import Tasks

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 25  # SageMaker sends SIGKILL 30 s after SIGTERM.
_HOOK_SECONDS = 5  # For a stream_fn to end at a stop.
_WORKSPACE_PREFIX = "sageserve-run-"


def run(environ: Mapping[str, str]) -> None:
    """Serve until told to stop. Raises the cause of any other end, once all is cleaned up."""
    user = UserConfig.read(environ)
    settings = Settings.read(environ, user.properties)
    output.set_level(settings.log_level)
    for warning in [*misspellings(environ), *_conflict_warnings()]:
        log.warning("%s", warning)
    if ignored := [f"{name} ({why})" for name, why in IGNORED.items() if environ.get(name)]:
        log.info("Ignoring %s.", ", ".join(ignored))
    processes.adopt_orphans()
    with _workspace(environ) as folder:
        try:
            # The loop is never closed, since the clean-up here ends all that its tasks own.
            uvloop.new_event_loop().run_until_complete(_serve(settings, user, environ, folder))
        finally:
            processes.kill_descendants()


async def _serve(
    settings: Settings, user: UserConfig, environ: Mapping[str, str], folder: Path
) -> None:
    """Start all parts, and wait for a signal or a fatal error. Then drain, and stop the workers."""
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in processes.STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, processes.STOP_SIGNALS)

    tasks = Tasks()
    descriptors = Descriptors()
    endpoint = assemble(settings, user, environ, folder, descriptors, tasks.spawn)
    gateway = Gateway(settings, endpoint, descriptors)
    listener = await gateway.listen(settings.host, settings.port)
    tasks.spawn(listener.serve_forever())
    tasks.spawn(gateway.drop_stalled_callers())
    tasks.spawn(LeakWatch(endpoint.memory, endpoint.models).run())
    starting = tasks.spawn(_start(endpoint, settings))

    async def wait_unless_fatal(*work: "asyncio.Task[Any]") -> None:
        await asyncio.wait([tasks.fatal, *work], return_when=asyncio.FIRST_COMPLETED)

    stop = asyncio.create_task(signals.get())
    await wait_unless_fatal(stop)
    starting.cancel()
    endpoint.stop_admitting()
    if not tasks.fatal.done():
        log.info("Stopping on %s.", stop.result().name)
        drained = asyncio.create_task(_drain(gateway, endpoint))
        second_signal = asyncio.create_task(signals.get())
        await wait_unless_fatal(drained, second_signal)

    cause = tasks.fatal.result() if tasks.fatal.done() else None
    if cut_off := gateway.fail_unanswered(f"The server has stopped. {cause or ''}".strip()):
        log.warning("Requests that the stop cut off: %d.", cut_off)
    exits = asyncio.create_task(endpoint.stop_workers())
    await gateway.wait_until_quiet(1)
    await wait_unless_fatal(exits)
    if tasks.fatal.done():
        await asyncio.wait([exits], timeout=1)  # A dead fork server would never report the exits.
        raise tasks.fatal.result()


async def _drain(gateway: Gateway, endpoint: BaseEndpoint) -> None:
    """Give the requests in progress, and the hooks of open WebSockets, time to finish."""
    hooks = asyncio.create_task(endpoint.wait_for_stream_fns())
    await asyncio.gather(
        gateway.wait_until_quiet(_DRAIN_SECONDS), asyncio.wait([hooks], timeout=_HOOK_SECONDS)
    )


async def _start(endpoint: BaseEndpoint, settings: Settings) -> None:
    """Start the endpoint, admit requests, and log the time since this process began."""
    await endpoint.start()
    endpoint.start_admitting()
    # Both times count from the boot, since the calendar time of that is rounded to seconds.
    began = psutil.Process().create_time() - psutil.boot_time()
    seconds = float(Path("/proc/uptime").read_text().split()[0]) - began
    engine = endpoint.engine_summary
    log.info("Ready on %s:%d after %.1f s, with %s.", settings.host, settings.port, seconds, engine)


@contextlib.contextmanager
def _workspace(environ: Mapping[str, str]) -> Iterator[Path]:
    """Create and later remove the private temp folder, the only one that we write to."""
    chosen = (environ.get(name, "").strip() for name in ("TMPDIR", "TEMP", "TMP"))
    temp = Path(next(filter(None, chosen), "/tmp")).absolute()
    try:
        _remove_leftovers(temp)
        folder = Path(tempfile.mkdtemp(prefix=_WORKSPACE_PREFIX, dir=temp))
    except OSError as error:
        raise SageserveError(
            f"Cannot write to the temp folder {temp}: {error.strerror}. "
            "Mount a writable folder there, or name one in TMPDIR."
        ) from None
    # The lock tells a live server's folder from a leftover, even from inside another container.
    fd = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):
        fcntl.flock(fd, fcntl.LOCK_SH)
    try:
        yield folder
    finally:
        for _ in range(3):  # A thread may still be writing.
            shutil.rmtree(folder, ignore_errors=True)
        os.close(fd)


def _remove_leftovers(temp: Path) -> None:
    """Remove the workspaces of servers that were killed, which nobody holds a lock on."""
    for folder in temp.glob(f"{_WORKSPACE_PREFIX}*"):
        with contextlib.suppress(OSError):
            status = folder.lstat()
            # A folder made a moment ago may not have its lock yet.
            if status.st_uid == os.getuid() and time.time() - status.st_mtime > 1:
                fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
                finally:
                    os.close(fd)


def _conflict_warnings() -> Iterator[str]:
    """Warn of other toolkits, which pip lets overwrite our files without a word."""
    for folder in sys.path:  # Listing folders spares the import of `importlib.metadata`.
        with contextlib.suppress(OSError):
            if any(name.startswith("sagemaker_pytorch_inference-") for name in os.listdir(folder)):
                yield (
                    f"sagemaker-pytorch-inference is installed in {folder}. It owns some of the "
                    "same files as sageserve, so a change to either breaks the other. Run "
                    "`pip uninstall -y sagemaker-pytorch-inference sagemaker-inference sageserve`, "
                    "then `pip install PATH`, where PATH is sageserve's wheel or checkout."
                )
                return
    command = Path(sysconfig.get_path("scripts"), "serve")
    with contextlib.suppress(OSError):
        text = command.read_text(errors="replace")
        runs = re.search(r"^from (\w+)[\w.]* import ", text, re.MULTILINE)
        if runs and not re.search("sageserve|sagemaker_pytorch_serving_container", text):
            yield (
                f"{command} has been overwritten, and starts {runs[1]} in place of sageserve. "
                "Start the container with `python -m sageserve`, or install sageserve last."
            )
