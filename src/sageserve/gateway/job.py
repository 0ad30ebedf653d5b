"""An admitted request, from its admission to its answer."""

import asyncio
import itertools
from collections.abc import Callable

from sageserve import wire
from sageserve.errors import SageserveError
from sageserve.gateway.exchange import Exchange


class Job:
    __slots__ = ("_forget", "attempts", "direct", "exchange", "ticket")

    def __init__(self, exchange: Exchange, forget: Callable[["Job"], None]) -> None:
        self.exchange = exchange
        self.ticket = 0  # While it waits in the gateway.
        self.attempts = 0  # How often TorchServe has lost it.
        self.direct: asyncio.Transport | None = None
        self._forget = forget

    def withdraw(self) -> None:
        """Leave the line. If the request has not begun, no worker will run it."""
        self._forget(self)

    def answer(self, reply: bytes) -> None:
        self._forget(self)
        _, status, length = wire.REPLY.unpack_from(reply)
        end = wire.REPLY.size + length
        self.exchange.respond(status, reply[wire.REPLY.size : end], reply[end:])

    def fail(self, error: SageserveError) -> None:
        self._forget(self)
        self.exchange.fail(error)

    def require_direct(self) -> None:
        if not self.direct:
            self.fail(SageserveError("The worker could not reach the gateway with its reply."))


class Tickets:
    """A ticket stands for one passage of a request through TorchServe, and is never reused."""

    def __init__(self) -> None:
        # The first of a run of tickets, enough for one envelope.
        self.draw = itertools.count(wire.MOST_BUNDLED, wire.MOST_BUNDLED).__next__
        self.jobs: dict[int, Job] = {}
