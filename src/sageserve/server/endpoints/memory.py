"""How much more memory our processes may take, and which load is aborted when it is short.

A load that fails with 507 makes SageMaker unload idle models and try again. So a load has to be
aborted before the kernel kills a process, which might be the worker of another model.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Protocol

from sageserve.config.settings import MIB
from sageserve.errors import OutOfResources
from sageserve.system.memory import Footprint
from sageserve.system.processes import paused
from sageserve.system.tasks import in_thread

_POLL_SECONDS = 0.02
_MAX_FILL_RATE = 16 * 1024 * MIB  # Bytes a second that a load might take.


class _Limits(Protocol):
    """Returns the size and the headroom of each memory limit, as `machine.memory_limits` does."""

    def __call__(self, *, needed_cache: int = 0) -> list[tuple[int, int]]: ...


class Claim:
    """The room that is set aside for a load in progress."""

    def __init__(self, need: int, pids: Callable[[], list[int]], model: str | None) -> None:
        self.need = need
        self.model = model  # None if the load only adds a worker to a model.
        self.pids = pids  # This function lists the processes of the load.
        self.aborted: asyncio.Future[int] = asyncio.Future()  # Set to the bytes taken.

    def abort(self, taken: int) -> None:
        """Make `Memory.watch` end this load, which has taken this many bytes so far."""
        if not self.aborted.done():
            self.aborted.set_result(taken)


class Memory:
    """Shares out memory among loads. Call the methods that read /proc in a thread."""

    def __init__(self, budget_mb: int | None, limits: _Limits, footprint: Footprint) -> None:
        self.footprint = footprint
        self.budget = budget_mb * MIB if budget_mb else None
        self.claims: set[Claim] = set()
        self._limits = limits
        self.limit = min(size for size, _ in self._limits())
        if self.budget:
            self.limit = min(self.limit, self.budget)
        # Kept free for requests, and for what a load allocates between two polls.
        self.reserve = min(max(self.limit // 25, 64 * MIB), 512 * MIB)

    def machine_headroom(self) -> int:
        """Return the bytes that are left under the machine's and the cgroup's limits."""
        needed = sum(file.size for file in self.footprint.weights() if file.is_on_disk())
        if needed:  # The libraries are added, since a cgroup has one figure for all mapped files.
            needed += self.footprint.of_libraries()
        return min(room for _, room in self._limits(needed_cache=needed))

    def headroom(self) -> int:
        """Return the bytes that are left under every limit, the user's budget included."""
        room = self.machine_headroom()
        return min(room, self.budget - self.footprint.of_server()) if self.budget else room

    async def check_room(self, need: int) -> None:
        """Raise `OutOfResources` unless this many bytes can be claimed."""
        taken = await self._taken()  # The headroom already excludes what loads have taken.
        room = await in_thread(self.headroom) - self.reserve
        room -= sum(max(0, claim.need - taken.get(claim, 0)) for claim in self.claims)
        if need > room:
            raise OutOfResources(
                f"It needs about {need // MIB} MiB of memory, and {max(room, 0) // MIB} MiB of "
                f"{self.limit // MIB} MiB can be spared."
            )

    @contextlib.contextmanager
    def claim(
        self, need: int, pids: Callable[[], list[int]], model: str | None = None
    ) -> Iterator[Claim]:
        """Set room aside for a load. Keep it until the load succeeds or its processes are gone."""
        claim = Claim(need, pids, model)
        self.claims.add(claim)
        try:
            yield claim
        finally:
            self.claims.remove(claim)

    async def watch(self, claim: Claim, load: Awaitable[None]) -> None:
        """Await a load, but raise if it is aborted, meanwhile or at its end."""
        task = asyncio.ensure_future(load)
        pause = 0.0
        try:
            while not claim.aborted.done():
                either: list[asyncio.Future[object]] = [task, claim.aborted]  # type: ignore[list-item]
                await asyncio.wait(either, timeout=pause, return_when=asyncio.FIRST_COMPLETED)
                if claim.aborted.done():
                    break
                if is_done := task.done():
                    task.result()
                    self.footprint.forget(claim.pids())
                if (spare := await in_thread(self.headroom) - self.reserve) < 0:
                    await self._abort_until_fit()
                if is_done and not claim.aborted.done():
                    return
                # Poll again before the load could have used up what is spare.
                pause = min(max(spare, 0) / _MAX_FILL_RATE, _POLL_SECONDS)
        finally:
            task.cancel()
        raise OutOfResources(
            f"It does not fit in what is left of {self.limit // MIB} MiB of memory."
        )

    async def _taken(self) -> dict[Claim, int]:
        """Measure the bytes that each load in progress has taken so far."""
        pids = {claim: claim.pids() for claim in self.claims}
        return await in_thread(lambda: {c: self.footprint.of_model(c.model, pids[c]) for c in pids})

    async def _abort_until_fit(self) -> None:
        """Abort loads until the rest fit, first the one that is furthest over its claim."""
        # Measuring takes long enough for a load to use up the reserve.
        with paused([pid for claim in self.claims for pid in claim.pids()]):
            sizes = await self._taken()
            spare = await in_thread(self.headroom) - self.reserve
        # Loads that are already aborted come first, since their memory is about to be free.
        for claim in sorted(sizes, key=lambda c: (not c.aborted.done(), c.need - sizes[c])):
            if spare < 0 and claim in self.claims:
                spare += sizes[claim]
                claim.abort(sizes[claim])
