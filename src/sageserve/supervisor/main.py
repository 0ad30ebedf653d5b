"""A server's life: start, serve until a signal or a fatal failure, and leave nothing behind."""

import asyncio
import contextlib
import functools
import logging
import resource
import signal
from collections.abc import Mapping
from typing import Any

import psutil
import uvloop

from sageserve import logs, processes
from sageserve.gateway import server
from sageserve.gateway.body import BodyLimits
from sageserve.gateway.connection import Site
from sageserve.gateway.direct import DirectReply
from sageserve.gateway.routes import Routes
from sageserve.settings import IGNORED, MIB, Settings, misspellings
from sageserve.supervisor import incumbent
from sageserve.supervisor.hosts import BaseHost
from sageserve.supervisor.multi import MultiModel
from sageserve.supervisor.runtime import Runtime
from sageserve.supervisor.shims import meet_shim
from sageserve.supervisor.single import SingleModel
from sageserve.supervisor.workspace import workspace
from sageserve.torchserve.user_config import UserConfig

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 25  # SageMaker sends SIGKILL 30 s after SIGTERM.
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run(environ: Mapping[str, str]) -> None:
    """Serve until told to stop. Raises the cause of any other end, once all is cleaned up."""
    user = UserConfig.read(environ)
    settings = Settings.read(environ, user.properties)
    logs.configure(settings.log_level)
    for warning in misspellings(environ):
        log.warning("%s", warning)
    if conflict := incumbent.conflict():
        log.warning("%s", conflict)
    if ignored := [f"{name} ({why})" for name, why in IGNORED.items() if environ.get(name)]:
        log.info("Ignoring %s.", ", ".join(ignored))
    _allow_many_descriptors()
    processes.adopt_orphans()

    async def serve() -> None:
        await _serve(Runtime(settings, user, environ, *folders))

    with workspace(environ) as folders:
        try:
            # The loop is left as it is: its tasks own nothing that outlives the lines below.
            uvloop.new_event_loop().run_until_complete(serve())
        finally:
            processes.kill_descendants()


async def _serve(runtime: Runtime) -> None:
    loop, settings = asyncio.get_running_loop(), runtime.settings
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, signals.put_nowait, number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)

    store = MultiModel(runtime) if settings.multi_model else None
    host = store or SingleModel(runtime)
    in_flight = max(2 * settings.max_request_size, min(runtime.memory.limit // 8, 512 * MIB))
    limits = BodyLimits(settings.max_request_size, in_flight)
    routes = Routes(settings, limits, host, store)
    site = Site(routes, limits, settings.client_timeout, settings.access_log)

    def on_shim(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        runtime.spawn(meet_shim(runtime.occupants, reader, writer))

    on_reply = functools.partial(DirectReply, runtime.tickets)
    for listener in (
        await server.listen(site, settings.host, settings.port),
        await asyncio.start_unix_server(on_shim, runtime.shim_socket, backlog=1024),
        await loop.create_unix_server(on_reply, str(runtime.reply_socket), backlog=1024),
    ):
        runtime.spawn(listener.serve_forever())
    runtime.spawn(server.drop_stalled_callers(site))
    starting = runtime.spawn(_start(host))

    async def until_fatal(*work: "asyncio.Task[Any]") -> None:
        await asyncio.wait([runtime.fatal, *work], return_when=asyncio.FIRST_COMPLETED)

    stop = asyncio.create_task(signals.get())
    await until_fatal(stop)
    starting.cancel()
    host.stop_admitting()
    if not runtime.fatal.done():
        log.info("Stopping on %s.", stop.result().name)
        drained = asyncio.create_task(server.wait_until_quiet(site, _DRAIN_SECONDS))
        await until_fatal(
            drained, asyncio.create_task(signals.get())
        )  # A second one cuts it short.

    cause = runtime.fatal.result() if runtime.fatal.done() else None
    if cut_off := server.fail_unanswered(site, f"The server has stopped. {cause or ''}".strip()):
        log.warning("Requests that the stop cut off: %d.", cut_off)
    await server.wait_until_quiet(site, 1)
    if cause:
        raise cause


async def _start(host: BaseHost) -> None:
    await host.start()
    host.unavailable = None
    settings = host.runtime.settings
    with open("/proc/uptime") as uptime:
        born = psutil.Process().create_time() - psutil.boot_time()
        seconds = float(uptime.read().split()[0]) - born
    log.info(
        "Ready on %s:%d after %.1f s. TorchServe's settings are in %s.",
        settings.host, settings.port, seconds, host.runtime.folder / host.runtime.paths.config.name,
    )  # fmt: skip


def _allow_many_descriptors() -> None:
    """Each model and each caller takes a few, and the usual soft limit is 1024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
