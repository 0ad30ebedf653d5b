"""A multi-model endpoint, whose models SageMaker loads and unloads as it sees fit."""

import asyncio
import contextlib
import functools
import itertools
import logging
import math
import os
import shutil
import time
from collections.abc import Collection, Coroutine, Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from sageserve import errors
from sageserve.config.model import ModelConfig
from sageserve.config.settings import MIB
from sageserve.logs.loggers import Throttle
from sageserve.models.huggingface.hub import Downloads, with_download
from sageserve.models.layout.contents import Layout
from sageserve.models.layout.find import find_layout, find_shared
from sageserve.protocol import frames
from sageserve.server.endpoints.base import BaseEndpoint
from sageserve.server.endpoints.memory import Claim
from sageserve.server.endpoints.model import ServedModel
from sageserve.system.mapped_files import MappedFile
from sageserve.system.tasks import check_room_for_threads, in_thread, in_thread_shielded

log = logging.getLogger(__name__)

T = TypeVar("T")

# The most that a worker takes, on either engine. The reserve is for workers that replace others.
_DESCRIPTORS_EACH = 8
_THREADS_EACH, _THREAD_RESERVE = 6, 10
_UNLOAD_SECONDS = 2 * frames.EXIT_SECONDS  # At a stop, for a model's workers and then its template.
_MAX_AGE_SECONDS = 30  # A load that is older may be hanging, so no other load waits for it.
_MAX_WAIT_SECONDS = 60  # How long a second attempt waits for the other loads.
_MAX_FOLDERS = 10_000  # How many folders' sizes are remembered.
_THRASHING_SECONDS = 300
_WARN_EVERY_SECONDS = 60


class Reservation:
    """A model's name, held from the start of its load until nothing of the model is left."""

    def __init__(self, reservations: Collection["Reservation"]) -> None:
        self.undo = contextlib.AsyncExitStack()  # The steps that take its model down again.
        self.released = asyncio.Event()
        self.has_overlapped = False  # Another load has run at the same time as this one.
        self.taken = 0  # The memory that an attempt had taken when it was aborted.
        self._attempt_began: float | None = None  # Set during a load and its clean-up.
        self._reservations = reservations
        self._cancel_reason = ""
        self._step: asyncio.Task[Any] | None = None

    @property
    def is_cancelled(self) -> bool:
        return bool(self._cancel_reason)

    @property
    def _other_attempts(self) -> list["Reservation"]:
        return [r for r in self._reservations if r._attempt_began is not None and r is not self]

    def begin_attempt(self) -> None:
        """Record that a load begins, and which loads it overlaps with."""
        self._attempt_began = time.monotonic()
        for other in self._other_attempts:
            other.has_overlapped = self.has_overlapped = True

    def end_attempt(self) -> None:
        self._attempt_began = None

    def note_failure(self, claim: Claim) -> None:
        """Remember what an aborted attempt had taken, since the next one needs at least that."""
        self.taken = claim.aborted.result() if claim.aborted.done() else 0

    async def wait_for_turn(self) -> None:
        """Begin another attempt, once the other loads have ended."""
        self.end_attempt()
        deadline = time.monotonic() + _MAX_WAIT_SECONDS
        while (now := time.monotonic()) < deadline:
            ages = [now - (other._attempt_began or 0) for other in self._other_attempts]
            if all(age >= _MAX_AGE_SECONDS for age in ages):
                break
            await asyncio.sleep(0.02)
        self.begin_attempt()

    async def run(self, step: Coroutine[Any, Any, T]) -> T:
        """Run a part of the load, which `cancel` can end. The clean-up is never cancelled."""
        self._step = task = asyncio.create_task(step)
        if self.is_cancelled:
            task.cancel()
        await asyncio.wait([task])
        self._step = None
        if self.is_cancelled:
            cause = None if task.cancelled() else task.exception()
            raise errors.Unavailable(self._cancel_reason) from cause
        if (error := task.exception()) and (shortage := errors.shortage(error)):
            raise shortage from error
        return task.result()

    def cancel(self, reason: str = "It was unloaded before its load had ended.") -> None:
        """Mark the model as being unloaded, and cancel its load if that still runs."""
        if self._step and not self.is_cancelled:
            self._step.cancel()
        self._cancel_reason = self._cancel_reason or reason


def fingerprint(folder: Path, config: ModelConfig) -> Hashable:
    """Sum up what must be unchanged for a load to take as much memory as the folder's last."""
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                size += os.stat(os.path.join(parent, name)).st_size
    return size, config.min_workers, config.share_model


class LoadSize(NamedTuple):
    """The memory that one load of a folder took."""

    fingerprint: Hashable
    own: int  # The bytes of its workers, apart from mapped files.
    mapped_weights: list[MappedFile]


class History:
    """What the endpoint remembers of the folders that it has loaded."""

    def __init__(self) -> None:
        self._sizes: dict[str, LoadSize] = {}  # By url, the latest load last.
        self._unloaded_at: dict[str, float] = {}
        self._warnings = Throttle(_WARN_EVERY_SECONDS)

    def size(self, url: str, fingerprint: Hashable, counted: list[MappedFile]) -> int:
        """Estimate the bytes that a model would add from its last load, or 0 if that is unknown.

        The `counted` files are weights of loaded models, which it can share.
        """
        last = self._sizes.get(url)
        if last is None or last.fingerprint != fingerprint:
            return 0
        shared = {file.id for file in counted}
        return last.own + sum(file.size for file in last.mapped_weights if file.id not in shared)

    def note_size(self, url: str, size: LoadSize) -> None:
        """Remember a load's size, and forget the oldest folder if there are too many."""
        self._sizes.pop(url, None)
        self._sizes[url] = size
        if len(self._sizes) > _MAX_FOLDERS:
            oldest = next(iter(self._sizes))
            del self._sizes[oldest]
            self._unloaded_at.pop(oldest, None)

    def note_load(self, name: str, url: str) -> None:
        """Warn if the model is back soon after it was unloaded."""
        away = time.monotonic() - self._unloaded_at.pop(url, -math.inf)
        if away <= _THRASHING_SECONDS and self._warnings.allow():
            text = (
                "The endpoint is thrashing: %r was loaded again %.0f s after SageMaker unloaded "
                "it. Either the models in use do not fit in memory together, or ModelCacheSetting "
                "is Disabled. Enable the cache, use more memory or more instances, give each model "
                "fewer workers, or share libraries with SAGESERVE_PRELOAD."
            )
            log.warning(text, name, away, extra={"model": name})

    def note_unload(self, url: str) -> None:
        if url in self._sizes:
            self._unloaded_at[url] = time.monotonic()


@dataclass
class MultiModel(BaseEndpoint):
    """Loads and unloads models on request. A 507 tells SageMaker to unload others first."""

    _numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    _history: History = field(default_factory=History)
    _downloads: Downloads = field(default_factory=Downloads)
    _shared: Layout | None = None  # The script for models that have none of their own.
    _shared_python: Path | None = None
    # Each model that is loading, loaded or unloading has a reservation, by its name.
    _reservations: dict[str, Reservation] = field(default_factory=dict)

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
            log.info("On a multi-model endpoint, HF_MODEL_ID only names the base of adapters.")
        defaults = self._configure("", Layout(settings.model_folder))
        await launcher.workers.start(self._shared_python, defaults)
        log.info("Models will be loaded from %s.", settings.model_folder)
        await launcher.engine.start()
        await launcher.workers.ready.wait()

    async def load(self, name: str, url: str) -> None:
        """Load the model in the folder `url`, or raise and leave nothing of it behind."""
        self.check_health()
        while name in self._reservations and self._reservations[name].is_cancelled:
            await self._reservations[name].released.wait()
            self.check_health()  # A stop may have begun meanwhile.
        if name in self._reservations:
            state = "loaded" if name in self.models else "loading"
            raise errors.Conflict(f"The model {name!r} is {state}.")
        began = time.monotonic()
        reservation = self._reservations[name] = Reservation(self._reservations.values())
        try:
            model, size = await self._load_in_turn(name, url, reservation)
            self.check_health()
        except Exception as error:
            await self._take_down(name)
            if not isinstance(error, errors.SageserveError):
                raise
            self.loads[error.status] += 1
            error.reword(f"The model {name!r} failed to load: {error}")
            level = logging.ERROR if error.status == 500 else logging.WARNING
            log.log(level, "%s", error, extra={"model": name, "exception": error.details.strip()})
            raise
        reservation.end_attempt()
        self._add(model)
        seconds, fields = time.monotonic() - began, {"model": name}
        notes = " ".join([*model.layout.notes, *model.layout.warnings])
        text = "Loaded %r in %.2f s, taking %d MiB: %s. %s"
        log.info(text, name, seconds, size // MIB, model.describe(), notes, extra=fields)
        if frames.WEBSOCKET in model.pool.capabilities.routes:
            text = "SageMaker has no way to call the stream_fn of %r among many models."
            log.warning(text, name, extra=fields)
        self._history.note_load(name, url)

    async def unload(self, name: str) -> None:
        """Unload a model or cancel its load, and return once nothing of it is left."""
        if not (reservation := self._reservations.get(name)):
            raise errors.NotFound(f"The model {name!r} is not loaded.")
        reservation.cancel()
        if not (model := self.models.pop(name, None)):  # The earlier load or unload cleans up.
            await reservation.released.wait()
            return
        began = time.monotonic()
        size = await self._remove(model)
        self._history.note_unload(model.url)
        text = "Unloaded %r in %.2f s, freeing %d MiB."
        log.info(text, name, time.monotonic() - began, size // MIB, extra={"model": name})

    def stop_admitting(self) -> None:
        """Refuse new requests, and cancel the loads, which would only hold up the stop."""
        super().stop_admitting()
        for name, reservation in self._reservations.items():
            if name not in self.models:
                reservation.cancel("The server is stopping.")

    async def stop_workers(self) -> None:
        """Stop all workers, and wait also for the loads and unloads, which `models` lacks."""
        releases = [
            each.released.wait() for each in self._reservations.values() if each.is_cancelled
        ]
        unloads = asyncio.gather(*releases)
        await asyncio.gather(
            super().stop_workers(), asyncio.wait([unloads], timeout=_UNLOAD_SECONDS)
        )

    def _drop(self, name: str) -> None:
        """Remove a model that has lost its workers. SageMaker reloads after a 404, never a 503."""
        if model := self.models.pop(name, None):
            reason = model.pool.health.unhealthy_reason
            log.error("The model %r is dropped. %s", name, reason, extra={"model": name})
            self._reservations[name].cancel()
            self._spawn(self._remove(model))

    async def _remove(self, model: ServedModel) -> int:
        """Drain a model and take it down. Returns the bytes of memory that it had."""
        try:
            await model.drain()
            return await in_thread(self.memory.footprint.of_model, model.pool.name, model.pids)
        finally:
            await self._take_down(model.pool.name)

    async def _load_in_turn(
        self, name: str, url: str, reservation: Reservation
    ) -> tuple[ServedModel, int]:
        """Load beside any other loads. If room is short that way, try a second time alone."""
        reservation.begin_attempt()
        try:
            return await reservation.run(self._load(name, url, reservation))
        except errors.OutOfResources as error:
            if not reservation.has_overlapped:
                raise
            text = "The load of %r waits for the others to end. %s"
            log.info(text, name, error, extra={"model": name})
        await reservation.undo.aclose()
        await reservation.run(reservation.wait_for_turn())
        return await reservation.run(self._load(name, url, reservation))

    async def _load(self, name: str, url: str, reservation: Reservation) -> tuple[ServedModel, int]:
        """Make one attempt at a load, and return the model with its bytes of memory."""
        launcher, memory, undo = self._launcher, self.memory, reservation.undo
        scratch = self._folder / f"model-{next(self._numbers)}"
        self._check_room(1)
        layout = await self._find(url, scratch, reservation)
        config = await in_thread(self._configure, name, layout)
        python = await self._installer.install(layout, base=self._shared_python)
        undo.callback(self._installer.release, python)
        layout = await with_download(
            layout, self._settings, python or self._shared_python, self._folder, self._downloads
        )
        # A template is one more process, and forks another on the way to each worker.
        processes = config.min_workers + (2 if config.share_model else 0)
        threads = config.min_workers * config.slots if config.is_concurrent else 0
        if processes > 1 or config.is_concurrent:
            self._check_room(processes, threads)

        # Only a measured size can refuse a load, since a folder may hold files that are never read.
        # With nothing that SageMaker could evict, the model is tried in any case.
        folder_fingerprint = await in_thread(fingerprint, layout.root, config)
        last_size = self._history.size(url, folder_fingerprint, memory.footprint.weights())
        need = max(last_size, reservation.taken)
        if need and (self.models or memory.claims):
            await memory.check_room(need)
        # After a failure, the claim must last until the model's processes are gone.
        claimed = undo.enter_context(contextlib.ExitStack())
        on_lost = functools.partial(self._drop, name)
        model = launcher.create(name, url, layout, config, scratch, python, on_lost)
        undo.callback(memory.footprint.set_weights, name, [])
        undo.push_async_callback(model.remove)
        claim = claimed.enter_context(memory.claim(need, model.loading_pids, name))
        try:
            await memory.watch(claim, model.load(memory))
        except errors.SageserveError as error:
            reservation.note_failure(claim)
            error.reword(" ".join([str(error), *layout.warnings]))
            raise
        claimed.close()
        own = await in_thread(memory.footprint.of_workers, model.pids)
        self._history.note_size(url, LoadSize(folder_fingerprint, own, model.mapped_weights))
        return model, await in_thread(memory.footprint.of_model, name, model.pids)

    def _configure(self, name: str, layout: Layout) -> ModelConfig:
        config = self._launcher.configure(name, layout)
        for warning in config.warnings:
            log.warning("%s", warning, extra={"model": name})
        return config

    def _check_room(self, workers: int, more_threads: int = 0) -> None:
        """Raise 507 if descriptors or threads are short, before that strikes the JVM or a model."""
        descriptors = self._descriptors
        descriptors.recount()
        if not descriptors.make_room(workers * _DESCRIPTORS_EACH + descriptors.reserve):
            raise errors.OutOfResources(
                f"Too few of the {descriptors.limit} file descriptors are left. "
                "Raise `ulimit -n` to hold more models."
            )
        check_room_for_threads(workers * _THREADS_EACH + more_threads + _THREAD_RESERVE)

    async def _find(self, url: str, scratch: Path, reservation: Reservation) -> Layout:
        """Make the model's temp folder, and find out what its own folder holds."""
        folder = await in_thread(self._folder_at, url)
        try:
            scratch.mkdir()
        except OSError as error:
            raise errors.no_room(self._folder, error) from None
        reservation.undo.push_async_callback(in_thread, shutil.rmtree, scratch, True)
        return await in_thread_shielded(
            find_layout,
            folder,
            program=self._settings.program,
            submit_directory=None,
            scratch=scratch,
            multi_model=True,
            shared=self._shared,
        )

    def _folder_at(self, url: str) -> Path:
        """Return the folder that a load names. One outside the store could run any code."""
        store, folder = self._settings.model_folder, Path(url).resolve()
        if not url.startswith("/") or store.resolve() not in folder.parents:
            raise errors.BadRequest(f"Its url must be a folder under {store}, not {url!r}.")
        if not folder.is_dir():
            raise errors.NotFound(f"There is no folder {url!r}.")
        return folder

    async def _take_down(self, name: str) -> None:
        """Undo every step of a model's load, and release its name."""
        try:
            await self._reservations[name].undo.aclose()
        finally:
            self._reservations.pop(name).released.set()
