"""A multi-model endpoint. SageMaker decides what is loaded; we make it cheap and tell the truth."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import logging
import math
import os
import shutil
import time
from collections.abc import Collection, Coroutine, Hashable
from pathlib import Path
from typing import Any, TypeVar

from sageserve.config.model import ModelConfig
from sageserve.config.settings import MIB
from sageserve.errors import (
    BadRequest,
    Conflict,
    NotFound,
    OutOfResources,
    SageserveError,
    Unavailable,
    no_room,
    shortage,
)
from sageserve.models.layout.contents import Layout
from sageserve.models.layout.find import find_layout, find_shared
from sageserve.protocol import frames
from sageserve.server.endpoints.base import BaseEndpoint
from sageserve.server.endpoints.model import ServedModel
from sageserve.system.tasks import check_room_for_threads, in_thread, to_the_end

log = logging.getLogger(__name__)

# What a worker takes at most, on either engine. The reserve is for those that replace others.
_DESCRIPTORS_EACH = 8
_THREADS_EACH, _THREAD_RESERVE = 6, 10
_UNLOAD_SECONDS = 2 * frames.EXIT_SECONDS  # At a stop, for a model's workers and then its template.


class MultiModel(BaseEndpoint):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self._numbers = itertools.count(1)
        self._history = History()
        self._shared: Layout | None = None
        self._shared_python: Path | None = None
        self._slots: dict[str, Reservation] = {}  # Every name that is loading, loaded or unloading.

    async def start(self) -> None:
        settings, launcher = self._settings, self._launcher
        scratch = self._folder / "shared"
        scratch.mkdir()
        self._shared = await in_thread(
            find_shared,
            program=settings.program,
            submit_directory=settings.submit_directory,
            scratch=scratch,
        )
        if self._shared and self._shared.script:
            log.info("Models without a script will use %s.", self._shared.script.file)
            self._shared_python = await self._installer.install(self._shared)
        if settings.hf_model_id:
            log.info("HF_MODEL_ID is not downloaded on a multi-model endpoint.")
        defaults = launcher.configure("", Layout(settings.model_folder))
        await launcher.workers.start(self._shared_python, defaults)
        log.info("Models will be loaded from %s.", settings.model_folder)
        await launcher.engine.start()
        await launcher.workers.ready.wait()

    async def load(self, name: str, url: str) -> None:
        self.check_health()
        while name in self._slots and self._slots[name].is_leaving:
            await self._slots[name].gone.wait()
        if name in self._slots:
            raise Conflict(
                f"The model {name!r} is {'loaded' if name in self.models else 'loading'}."
            )
        began = time.monotonic()
        slot = self._slots[name] = Reservation(self._slots.values())
        try:
            model, size = await self._load_in_turn(name, url, slot)
            self.check_health()
        except Exception as error:
            await self._take_down(name)
            if not isinstance(error, SageserveError):
                raise
            self.loads[error.status] += 1
            error.args = (f"The model {name!r} failed to load: {error}",)
            level = logging.ERROR if error.status == 500 else logging.WARNING
            log.log(level, "%s", error, extra={"model": name, "exception": error.details.strip()})
            raise
        slot.attempt_began = None
        self._add(model)
        model.pool.health.on_lost = functools.partial(self._drop, model)
        seconds = time.monotonic() - began
        log.info(
            "Loaded %r in %.2f s, taking %d MiB: %s. %s",
            name, seconds, size // MIB, model.describe(),
            " ".join([*model.layout.notes, *model.layout.warnings]), extra={"model": name},
        )  # fmt: skip
        if frames.WEBSOCKET in model.pool.capabilities.routes:
            note = "SageMaker has no way to call the stream_fn of %r among many models."
            log.warning(note, name, extra={"model": name})
        if warning := self._history.note_load(name, url):
            log.warning("%s", warning, extra={"model": name})

    async def unload(self, name: str) -> None:
        if not (slot := self._slots.get(name)):
            raise NotFound(f"The model {name!r} is not loaded.")
        slot.leave()
        if not (model := self.models.pop(name, None)):  # Whoever loads or unloads it clears up.
            await slot.gone.wait()
            return
        began, size = time.monotonic(), await self._remove(model)
        self._history.note_unload(model.url)
        log.info(
            "Unloaded %r in %.2f s, freeing %d MiB.", name, time.monotonic() - began, size // MIB,
            extra={"model": name},
        )  # fmt: skip

    async def stop_workers(self) -> None:
        """A model that is being unloaded has left `models`, but its workers need their time too."""
        leaving = [slot.gone.wait() for slot in self._slots.values() if slot.is_leaving]
        unloads = asyncio.gather(*leaving)
        await asyncio.gather(
            super().stop_workers(), asyncio.wait([unloads], timeout=_UNLOAD_SECONDS)
        )

    def _drop(self, model: ServedModel) -> None:
        """SageMaker loads a model afresh when an invocation gets 404, and never after a 503."""

        async def remove() -> None:
            await self._remove(model)

        if self.models.get(name := model.pool.name) is model:
            trouble = model.pool.health.trouble
            log.error("The model %r is dropped. %s", name, trouble, extra={"model": name})
            del self.models[name]
            self._slots[name].leave()
            self._spawn(remove())

    async def _remove(self, model: ServedModel) -> int:
        """Returns the memory that it had."""
        try:
            await model.drain()
            return await in_thread(self.memory.footprint.of_workers, model.pids)
        finally:
            await self._take_down(model.pool.name)

    async def _load_in_turn(
        self, name: str, url: str, slot: Reservation
    ) -> tuple[ServedModel, int]:
        """Loads run side by side. One that lacks room that way gets a second attempt, alone."""
        slot.begin_attempt()
        try:
            return await slot.run(self._load(name, url, slot))
        except OutOfResources as error:
            if not slot.had_company:
                raise
            log.info(
                "The load of %r waits for the others to end. %s", name, error, extra={"model": name}
            )
        await slot.undo.aclose()
        await slot.run(slot.wait_for_turn())
        return await slot.run(self._load(name, url, slot))

    async def _load(self, name: str, url: str, slot: Reservation) -> tuple[ServedModel, int]:
        launcher, memory, undo = self._launcher, self.memory, slot.undo
        scratch = self._folder / f"model-{next(self._numbers)}"
        self._check_room(1)
        layout = await self._find(url, scratch, slot)
        config = await in_thread(launcher.configure, name, layout)
        python = await self._installer.install(layout, base=self._shared_python)
        undo.callback(self._installer.release, python)
        is_shared = bool(config.share_model)
        if (count := config.min_workers + 2 * is_shared) > 1 or config.is_concurrent:
            self._check_room(count, config.min_workers * config.slots * config.is_concurrent)

        # Only a measured size can refuse a load, since a folder may hold files that are never read.
        # With nothing that SageMaker could evict, the model is tried in any case.
        folder_fingerprint = await in_thread(fingerprint, layout.root, config)
        need = max(self._history.size(url, folder_fingerprint), slot.taken)
        if need and (self.models or memory.claims):
            await memory.check_room(need)
        claimed = undo.enter_context(contextlib.ExitStack())
        claim = claimed.enter_context(memory.claim(need))
        model = launcher.create(name, url, layout, config, scratch, python)
        undo.push_async_callback(model.remove)
        claim.pids = model.loading_pids
        try:
            await memory.watch(claim, model.load())
        except SageserveError as error:
            slot.taken = claim.given_up.result() if claim.given_up.done() else 0
            error.args = (" ".join([str(error), *layout.warnings]),)
            raise
        claimed.close()
        # Mapped files are left out: another model may share them, and the kernel can reclaim them.
        own = await in_thread(memory.footprint.of_workers, model.pids, with_files=False)
        self._history.note_size(url, folder_fingerprint, own)
        return model, await in_thread(memory.footprint.of_workers, model.pids)

    def _check_room(self, workers: int, more_threads: int = 0) -> None:
        """Here a shortage is 507. Later it might strike the JVM, or a model that is loaded."""
        descriptors = self._descriptors
        descriptors.recount()
        if not descriptors.make_room(workers * _DESCRIPTORS_EACH + descriptors.reserve):
            raise OutOfResources(
                f"Too few of the {descriptors.limit} file descriptors are left. "
                "Raise `ulimit -n` to hold more models."
            )
        check_room_for_threads(workers * _THREADS_EACH + more_threads + _THREAD_RESERVE)

    async def _find(self, url: str, scratch: Path, slot: Reservation) -> Layout:
        folder = await in_thread(self._folder_at, url)
        try:
            scratch.mkdir()
        except OSError as error:
            raise no_room(self._folder, error) from None
        slot.undo.push_async_callback(in_thread, shutil.rmtree, scratch, True)
        return await to_the_end(
            find_layout,
            folder,
            program=self._settings.program,
            submit_directory=None,
            scratch=scratch,
            multi_model=True,
            shared=self._shared,
        )

    def _folder_at(self, url: str) -> Path:
        store, folder = self._settings.model_folder, Path(url).resolve()
        if not url.startswith("/") or store.resolve() not in folder.parents:
            raise BadRequest(f"Its url must be a folder under {store}, not {url!r}.")
        if not folder.is_dir():
            raise NotFound(f"There is no folder {url!r}.")
        return folder

    async def _take_down(self, name: str) -> None:
        try:
            await self._slots[name].undo.aclose()
        finally:
            self._slots.pop(name).gone.set()



_MAX_FOLDERS = 10_000
_THRASHING_SECONDS = 300
_WARN_EVERY_SECONDS = 60


def fingerprint(folder: Path, config: ModelConfig) -> Hashable:
    """What must be unchanged for a load to take as much memory as the last one from this folder."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                size += os.stat(os.path.join(parent, name)).st_size
    return size, config.min_workers, config.share_model


class History:
    def __init__(self) -> None:
        self._sizes: dict[str, tuple[Hashable, int]] = {}  # By url, the latest load last.
        self._unloaded_at: dict[str, float] = {}
        self._warned_at = -math.inf

    def size(self, url: str, fingerprint: Hashable) -> int:
        """The memory that this model took at its last load, or 0 if it is new or has changed."""
        known, size = self._sizes.get(url, (None, 0))
        return size if known == fingerprint else 0

    def note_size(self, url: str, fingerprint: Hashable, size: int) -> None:
        self._sizes.pop(url, None)
        self._sizes[url] = fingerprint, size
        if len(self._sizes) > _MAX_FOLDERS:
            oldest = next(iter(self._sizes))
            del self._sizes[oldest]
            self._unloaded_at.pop(oldest, None)

    def note_load(self, name: str, url: str) -> str | None:
        """Returns a warning if the model is back soon after it was unloaded."""
        now = time.monotonic()
        away = now - self._unloaded_at.pop(url, -math.inf)
        if away > _THRASHING_SECONDS or now - self._warned_at < _WARN_EVERY_SECONDS:
            return None
        self._warned_at = now
        return (
            f"The endpoint is thrashing: {name!r} was loaded again "
            f"{away:.0f} s after SageMaker unloaded it. Either the models in "
            "use do not fit in memory together, or ModelCacheSetting is Disabled. Enable the "
            "cache, use more memory or more instances, give each model fewer workers, or share "
            "libraries with SAGESERVE_PRELOAD."
        )

    def note_unload(self, url: str) -> None:
        if url in self._sizes:
            self._unloaded_at[url] = time.monotonic()



T = TypeVar("T")

_YOUNG_SECONDS = 30  # An older load may be hanging, so nothing waits for it.
_MAX_WAIT = 60


class Reservation:
    def __init__(self, all_slots: Collection["Reservation"]) -> None:
        self.undo = contextlib.AsyncExitStack()  # The steps that take its model down again.
        self.gone = asyncio.Event()
        self.is_leaving = False
        self.had_company = False  # Another load ran at the same time as its own.
        self.taken = 0  # The memory that an attempt had taken when it was given up.
        self.attempt_began: float | None = None  # While it loads, or clears up after a failure.
        self._all_slots = all_slots
        self._step: asyncio.Task[Any] | None = None

    @property
    def other_attempts(self) -> list["Reservation"]:
        return [s for s in self._all_slots if s.attempt_began is not None and s is not self]

    def begin_attempt(self) -> None:
        self.attempt_began = time.monotonic()
        for other in self.other_attempts:
            other.had_company = self.had_company = True

    async def wait_for_turn(self) -> None:
        """Begin another attempt, once the other loads have ended."""
        self.attempt_began, deadline = None, time.monotonic() + _MAX_WAIT
        while (now := time.monotonic()) < deadline and any(
            now - (other.attempt_began or 0) < _YOUNG_SECONDS for other in self.other_attempts
        ):
            await asyncio.sleep(0.02)
        self.begin_attempt()

    async def run(self, step: Coroutine[Any, Any, T]) -> T:
        """Run a part of the load, which `leave` cancels. The clearing up is never cancelled."""
        self._step = task = asyncio.create_task(step)
        if self.is_leaving:
            task.cancel()
        await asyncio.wait([task])
        self._step = None
        if self.is_leaving:
            cause = None if task.cancelled() else task.exception()
            raise Unavailable("It was unloaded before its load had ended.") from cause
        if (error := task.exception()) and (lack := shortage(error)):
            raise lack from error
        return task.result()

    def leave(self) -> None:
        if self._step and not self.is_leaving:
            self._step.cancel()
        self.is_leaving = True
