"""A model's template as the server sees it: a source of workers that share one load.

The pool knows nothing of it. While the template loads, the workers that wait for it are LOADING,
and whatever happens to that load happens to each of them. All I/O and timers go through the
`Spawner` and its processes, so tests can drive this logic with a fake clock.
"""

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
    """Starts a template process when a worker is wanted, and has it fork workers one at a time."""

    def __init__(self, name: str, config: ModelConfig, spec: Path, spawner: Spawner) -> None:
        self.is_loaded = False
        self.unsafe_reason: str | None = None  # Why each worker loads the model for itself.
        self._name = name
        self._log = logging.LoggerAdapter(log, {"model": name})
        self._config = config
        self._spec = spec
        self._spawner = spawner
        self._process: WorkerProcess | None = None
        self._waiting: list[WorkerProcess] = []  # Workers with a channel, but no process yet.
        self._forking: WorkerProcess | None = None  # The worker that the template is forking.
        self._has_forked = False  # The present template process has forked a worker.
        self._is_closed = False

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def fork(self, gpu: int | None, on_message: OnMessage, on_exit: OnExit) -> WorkerProcess:
        """Start a worker for the pool. Raises OSError if descriptors have run out."""
        worker = self._spawner.prepare(on_message, on_exit, self)
        self._waiting.append(worker)
        self._advance()
        return worker

    async def close(self) -> None:
        """End the template process, and wait a limited time for it to go."""
        self._is_closed = True
        if process := self._process:
            if self.is_loaded:
                process.stop()
            else:
                process.kill(show_stack=False)
            await process.wait(deadlines.STOPPING_SECONDS)

    def on_fork(self, process: WorkerProcess) -> None:
        """Go on, now that the template or a worker has its pid."""
        if process is self._forking:
            self._has_forked, self._forking = True, None
        elif process in self._waiting:  # A template forked it just before that template's end.
            self._waiting.remove(process)
        self._advance()

    def on_early_kill(self, worker: WorkerProcess, is_overdue: bool) -> None:
        """Drop a waiting worker. The load ends too if it is overdue, or if no other needs it."""
        if worker not in self._waiting:
            return
        process = self._process
        if process and not self.is_loaded and not process.is_ending:
            if is_overdue or all(each.is_ending for each in self._waiting):
                process.kill(show_stack=is_overdue)
            if is_overdue:
                failure = messages.Failed(str(deadlines.still_loading(self._config)))
                for other in [each for each in self._waiting if not each.is_ending]:
                    other.on_message(failure)
        # If the template is ending, the worker ends with it, when the load's memory is free.
        if not (process and process.is_ending):
            self._end([worker], None, "was not wanted any more")

    def _advance(self) -> None:
        """Take the next step towards a process for each waiting worker."""
        process = self._process
        if not self._waiting or self._is_closed:
            return
        if process:
            if self.is_loaded and process.pid and not process.is_ending and not self._forking:
                self._fork_from(process, self._waiting[0])
        elif self.unsafe_reason:  # Only after the template's end: it may hold a port or a lock.
            while self._waiting:
                self._spawner.request_fork(self._waiting.pop(0), self._spec, None)
        else:
            try:
                self._process = self._spawner.prepare(self._on_message, self._on_exit, self)
            except OSError as error:
                self._end(self._waiting, None, f"could not be forked: {error}")
            else:
                self._spawner.request_fork(self._process, self._spec, None, as_template=True)

    def _fork_from(self, template: WorkerProcess, worker: WorkerProcess) -> None:
        """Have the template fork a worker, and check every second that it has not frozen."""
        check = watchdog.LivenessCheck(f"The template of {self._name!r}", _FROZEN_SECONDS)

        def poll() -> None:
            if self._process is not template or self._forking is not worker:
                return
            try:
                check.count_second(template.thread_states())
            except SageserveError as error:
                self._log.warning("%s The model is loaded again.", error)
                template.kill(show_stack=True)
            else:
                self._spawner.call_later(1, poll)

        try:
            template.send_channel(worker.id, worker)
        except OSError as error:
            self._has_forked = True  # The fault is the server's, so a new template may be tried.
            self._end([worker], None, f"could not be forked: {error}")
            self._advance()
        else:
            self._forking = self._waiting.pop(0)
            self._spawner.call_later(1, poll)

    def _on_message(self, message: Frame | messages.Report) -> None:
        """Pass the template's reports on, as if the waiting workers had made them."""
        if isinstance(message, messages.Shared):
            self.is_loaded, self._has_forked = True, False
            self._advance()
            return
        if isinstance(message, messages.Unshared):
            self._stop_sharing(message.reason)
            assert self._process
            self._process.stop()
        # Log lines, warnings and metrics go through one worker, so that they count once.
        concerns_all = isinstance(message, messages.Failed | messages.Unshared)
        recipients = list(self._waiting) if concerns_all else self._waiting[:1]
        for worker in recipients:
            worker.on_message(message)

    def _on_exit(self, code: int | None, exit_reason: str) -> None:
        """Handle the template's end. If it died in its load, so does every waiting worker."""
        is_expected = bool(self.unsafe_reason or (self._process and self._process.is_ending))
        if self.is_loaded and not is_expected:
            self._log.warning(
                f"The template of {self._name!r} {exit_reason}. Its workers go on, and the next "
                "new one loads the model again."
            )
        died_loading = not (self.is_loaded or is_expected)
        self._process, self.is_loaded = None, False
        if self._forking:
            self._waiting.append(self._forking)
            self._forking = None
            # A template that never managed a fork suggests that the next would not either.
            if not (self._has_forked or self.unsafe_reason or self._is_closed):
                self._stop_sharing("its template ended or froze before its first fork")
        ending = [each for each in self._waiting if died_loading or each.is_ending]
        self._end(ending, code, exit_reason)
        self._advance()

    def _stop_sharing(self, reason: str) -> None:
        self.unsafe_reason = reason
        is_asked_for = self._config.sources["share_model"] != "default"
        self._log.log(
            logging.WARNING if is_asked_for else logging.INFO,
            f"Each worker of {self._name!r} loads the model for itself, because {reason}.",
        )

    def _end(self, workers: list[WorkerProcess], code: int | None, exit_reason: str) -> None:
        """Report that these waiting workers have ended without ever being forked."""
        for worker in list(workers):
            self._waiting.remove(worker)
            # The pool hears of it only later, since it may be in the middle of its call to us.
            discard = functools.partial(self._spawner.discard, worker.id, code, exit_reason)
            self._spawner.call_later(0, discard)
