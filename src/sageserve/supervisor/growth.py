"""Adding workers while requests keep waiting. They are never taken away: that loses requests."""

import asyncio
import contextlib
import logging

from sageserve.errors import OutOfResources, SageserveError
from sageserve.gateway.line import Line
from sageserve.processes import in_thread
from sageserve.supervisor.crew import Crew
from sageserve.supervisor.memory import Memory
from sageserve.torchserve.client import Management

log = logging.getLogger(__name__)

_LOOK_SECONDS = 0.1
_LOOKS_WITH_BACKLOG = 5


async def grow(
    name: str, engine_name: str, most: int, crew: Crew, line: Line, memory: Memory, api: Management
) -> None:
    told_of_memory = False
    while crew.size < most:
        await _lasting_backlog(line)
        if len(crew.pids) < crew.size:  # A crash explains the wait.
            continue
        need = await in_thread(memory.of_workers, crew.pids) // crew.size
        try:
            promise = await memory.promise(need)
        except OutOfResources as error:
            if not told_of_memory:
                told_of_memory = True
                log.warning("Requests for %r are waiting, but no worker is added. %s", name, error)
            continue
        size = crew.size
        crew.resize(size + 1)
        try:
            with promise:
                await api.scale(engine_name, size + 1)
                await memory.watch(crew.wait_until_full(), memory.reserve)
        except SageserveError as error:
            if crew.seats > size:  # It has loaded and may be running a request, so it has to stay.
                log.warning("%r now has %d workers, and memory allows no more.", name, crew.size)
                return
            message = (
                f"An added worker failed, so {name!r} stays at {size}: {error}\n{error.details}"
            )
            log.warning("%s", message.strip())
            crew.resize(size)
            # TorchServe drops its newest seat, which is the failed one and holds no request.
            with contextlib.suppress(SageserveError):
                await api.scale(engine_name, size)
            return
        log.info("Requests were waiting, so %r now has %d workers.", name, crew.size)


async def _lasting_backlog(line: Line) -> None:
    pressure = 0
    while pressure < _LOOKS_WITH_BACKLOG:
        await asyncio.sleep(_LOOK_SECONDS)
        pressure = pressure + 1 if line.backlog else max(0, pressure - 1)
