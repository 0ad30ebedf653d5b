"""The public listener."""

import asyncio
import errno
import functools
import time

from sageserve.errors import SageserveError, Unavailable
from sageserve.server.gateway.connection import Connection, Site
from sageserve.system.tasks import report_fatal

_TICK_SECONDS = 0.5


async def listen(site: Site, host: str, port: int) -> asyncio.AbstractServer:
    loop = asyncio.get_running_loop()
    site.limits.descriptors.close_idle = functools.partial(_close_idle, site)
    try:
        return await loop.create_server(lambda: Connection(site), host, port, backlog=4096)
    except OSError as error:
        reason = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise SageserveError(
            f"Cannot listen on {host}:{port}: {reason}. "
            "Free the port, or choose another with SAGEMAKER_BIND_TO_PORT."
        ) from None


def _close_idle(site: Site, count: int) -> None:
    """The longest idle go first. The newest stay, since their requests may be lying unread."""
    idle = sorted((c for c in site.connections if c.is_idle), key=lambda c: c.active_at)
    newest = site.limits.descriptors.reserve // 4 + 1
    for connection in idle[:-newest][:count]:
        connection.drop()


async def drop_stalled_callers(site: Site) -> None:
    """One timer for all connections costs less than one for each request."""
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        site.limits.descriptors.recount()
        site.limits.descriptors.make_room()
        for connection in list(site.connections):
            connection.tick(_TICK_SECONDS)
        site.recount_unsent()


async def wait_until_quiet(site: Site, seconds: float) -> None:
    """Wait until every request is answered and every reply has left, or the time is up."""
    deadline = time.monotonic() + seconds
    while any(c.is_busy for c in site.connections) and time.monotonic() < deadline:
        await asyncio.sleep(0.01)


def fail_unanswered(site: Site, reason: str) -> int:
    """Release every caller that is still waiting, and return how many there were."""
    waiting = [exchange for c in site.connections if (exchange := c.current)]
    for exchange in waiting:
        exchange.keep_alive = False
        if exchange.on_hangup:
            try:
                exchange.on_hangup()
            except Exception as error:  # A fault of the pool may be why the server stops.
                report_fatal(error)
        exchange.fail(Unavailable(reason))
    return len(waiting)
