"""A model's template, as its pool sees it: a source of workers that share one load.

The pool knows nothing of it. While the template loads, the workers that wait for it are LOADING,
and whatever happens to that load happens to each of them.
"""

import asyncio
import functools
import logging
from pathlib import Path

from sageserve.config.model import ModelConfig
from sageserve.errors import SageserveError
from sageserve.protocol import messages
from sageserve.protocol.frames import Frame
from sageserve.server.pool import deadlines
from sageserve.server.pool.spawner import Spawner, WorkerProcess
from sageserve.server.pool.worker import OnExit, OnMessage
from sageserve.system import watchdog

log = logging.getLogger(__name__)

_FROZEN_SECONDS = 5  # A fork takes milliseconds.


class Template:
    def __init__(self, name: str, config: ModelConfig, spec: Path, forks: Spawner) -> None:
        self.is_loaded = False
        self.unsafe_reason: str | None = (
            None  # Why each worker loads the model for itself after all.
        )
        self._name = name
        self._log = logging.LoggerAdapter(log, {"model": name})
        self._config = config
        self._spec = spec
        self._forks = forks
        self._process: WorkerProcess | None = None
        self._waiting: list[WorkerProcess] = []  # They have a channel, and no process yet.
        self._ordered: WorkerProcess | None = None  # The one that is being forked.
        self._forking: asyncio.Task[None] | None = None
        self._has_forked = self._is_closed = False

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def fork(self, gpu: int | None, on_message: OnMessage, on_exit: OnExit) -> WorkerProcess:
        """Raises OSError if there are no descriptors for its channel."""
        worker = self._forks.prepare(on_message, on_exit)
        self._wait(worker)
        self._advance()
        return worker

    async def close(self) -> None:
        """Returns when the template has ended, or is given up."""
        self._is_closed = True
        if process := self._process:
            if self.is_loaded:
                process.stop()
            else:
                process.kill(show_stack=False)
            ended = asyncio.ensure_future(process.ended.wait())
            await asyncio.wait([ended], timeout=deadlines.STOPPING_SECONDS)

    def _advance(self) -> None:
        process = self._process
        if not self._waiting or self._is_closed:
            return
        if (
            process is None and self.unsafe_reason
        ):  # Not before its end: it may hold a port or a lock.
            while self._waiting:
                self._forks.order(self._take(self._waiting[0]), self._spec, None)
        elif process is None:
            try:
                self._process = self._forks.prepare(self._on_frame, self._on_exit)
            except OSError as error:
                self._end(self._waiting, None, f"could not be forked: {error}")
            else:
                self._forks.order(self._process, self._spec, None, as_template=True)
        elif self.is_loaded and not process.is_ending and not self._ordered:
            self._ordered = self._take(self._waiting[0])
            self._forking = self._forks.spawn(self._fork_from(process, self._ordered))

    async def _fork_from(self, template: WorkerProcess, worker: WorkerProcess) -> None:
        """If the template ends meanwhile, `_on_exit` takes over."""
        await template.born.wait()
        assert template.pid is not None
        try:
            template.send_channel(worker.id, worker)
            who = f"The template of {self._name!r}"
            await watchdog.wait_for(worker.born.wait(), who, template.pid, _FROZEN_SECONDS)
        except OSError as error:
            self._forks.give_up(worker, None, f"could not be forked: {error}")
        except SageserveError as error:
            self._log.warning("%s The model is loaded again.", error)
            template.kill(show_stack=True)
            return
        self._has_forked, self._ordered = True, None
        self._advance()

    def _on_frame(self, report: Frame | messages.Report) -> None:
        if isinstance(report, messages.Shared):
            self.is_loaded, self._has_forked = True, False
            self._advance()
            return
        if isinstance(report, messages.Unshared):
            self._stop_sharing(report.reason)
            assert self._process
            self._process.stop()
        # Log lines, warnings and metrics must count once.
        concerns_all = isinstance(report, messages.Failed | messages.Unshared)
        for worker in list(self._waiting) if concerns_all else self._waiting[:1]:
            worker.on_message(report)

    def _stop_sharing(self, reason: str) -> None:
        self.unsafe_reason = reason
        is_asked_for = self._config.sources["share_model"] != "default"
        self._log.log(
            logging.WARNING if is_asked_for else logging.INFO,
            "Each worker of %r loads the model for itself, because %s.", self._name, reason,
        )  # fmt: skip

    def _on_exit(self, code: int | None, exit_reason: str) -> None:
        is_expected = bool(self.unsafe_reason or (self._process and self._process.is_ending))
        if self.is_loaded and not is_expected:
            self._log.warning(
                "The template of %r %s. Its workers go on, and the next new one loads the model "
                "again.", self._name, exit_reason,
            )  # fmt: skip
        has_failed = not (self.is_loaded or is_expected)
        self._process, self.is_loaded = None, False
        worker, self._ordered = self._ordered, None
        if worker and self._forking:
            self._forking.cancel()
        if worker and not worker.born.is_set():
            self._wait(worker)
            if not (
                self._has_forked or self.unsafe_reason or self._is_closed
            ):  # Nor would the next.
                self._stop_sharing("its template ended or froze before its first fork")
        self._end(
            [each for each in self._waiting if has_failed or each.is_ending], code, exit_reason
        )
        self._advance()

    def _cancel(self, worker: WorkerProcess, is_overdue: bool) -> None:
        """The pool has given up on a worker that waits. That may be the end of the load."""
        process = self._process
        if process and not self.is_loaded and not process.is_ending:
            if is_overdue or all(each.is_ending for each in self._waiting):
                process.kill(show_stack=is_overdue)
            if is_overdue:
                failure = messages.Failed(str(deadlines.still_loading(self._config)))
                for other in [each for each in self._waiting if not each.is_ending]:
                    other.on_message(failure)
        if not (process and process.is_ending):  # Or it ends with the load, and its memory.
            self._end([worker], None, "was not wanted any more")

    def _wait(self, worker: WorkerProcess) -> None:
        worker.on_kill = functools.partial(self._cancel, worker)
        self._waiting.append(worker)

    def _take(self, worker: WorkerProcess) -> WorkerProcess:
        self._waiting.remove(worker)
        worker.on_kill = None
        return worker

    def _end(self, workers: list[WorkerProcess], code: int | None, exit_reason: str) -> None:
        for worker in list(workers):  # Later, since the pool may be in the middle of its call.
            asyncio.get_running_loop().call_soon(
                self._forks.give_up, self._take(worker), code, exit_reason
            )
