"""The gateway as the server sees it: listening, a timer for slow callers, and stopping."""

import asyncio
import errno
import time

from sageserve.config.settings import MIB, Settings
from sageserve.errors import SageserveError, Unavailable
from sageserve.server.endpoints.base import BaseEndpoint
from sageserve.server.gateway.body import BodyLimits
from sageserve.server.gateway.connection import Connection, GatewayState
from sageserve.server.gateway.routes import Routes
from sageserve.system.descriptors import Descriptors
from sageserve.system.tasks import report_fatal

_TICK_SECONDS = 0.5


class Gateway:
    """Serves an endpoint on the public port."""

    def __init__(self, settings: Settings, endpoint: BaseEndpoint, descriptors: Descriptors):
        in_flight = max(2 * settings.max_request_size, min(endpoint.memory.limit // 8, 512 * MIB))
        limits = BodyLimits(settings.max_request_size, in_flight, descriptors)
        routes = Routes(settings, limits, endpoint)
        self._state = GatewayState(routes, limits, settings.client_timeout, settings.access_log)
        self._descriptors = descriptors
        descriptors.reclaim_with(self._close_idle)

    async def listen(self, host: str, port: int) -> asyncio.AbstractServer:
        loop, state = asyncio.get_running_loop(), self._state
        try:
            return await loop.create_server(lambda: Connection(state), host, port, backlog=4096)
        except OSError as error:
            reason = "the port is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise SageserveError(
                f"Cannot listen on {host}:{port}: {reason}. "
                "Free the port, or choose another with SAGEMAKER_BIND_TO_PORT."
            ) from None

    async def drop_stalled_callers(self) -> None:
        """Check every connection on one timer, which costs less than a timer for each request."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            self._descriptors.recount()
            self._descriptors.make_room()
            for connection in list(self._state.connections):
                connection.tick(_TICK_SECONDS)
            self._state.recount_unsent()

    async def wait_until_quiet(self, seconds: float) -> None:
        """Wait until every request is answered and every reply has left, or the time is up."""
        deadline = time.monotonic() + seconds
        while any(c.is_busy for c in self._state.connections) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)

    def fail_unanswered(self, reason: str) -> int:
        """Answer every caller that is still waiting with 503, and return how many there were."""
        waiting = [c.current for c in self._state.connections if c.current]
        for exchange in waiting:
            exchange.close_after_reply()
            try:
                exchange.cancel_work()
            except Exception as error:  # A fault in the pool may be why the server is stopping.
                report_fatal(error)
            exchange.fail(Unavailable(reason))
        return len(waiting)

    def _close_idle(self, count: int) -> None:
        """Close up to `count` idle connections, those idle the longest first.

        The newest are spared, since their requests may have arrived and not been read yet.
        """
        idle = sorted((c for c in self._state.connections if c.is_idle), key=lambda c: c.active_at)
        spared = self._descriptors.reserve // 4 + 1
        for connection in idle[:-spared][:count]:
            connection.drop()
