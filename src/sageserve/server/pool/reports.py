"""What a pool has to tell the log and the metrics, which changes nothing in it."""

import logging
from typing import Any

from sageserve.errors import SageserveError
from sageserve.protocol import messages
from sageserve.server.pool.queue import Job
from sageserve.server.pool.stats import ModelStats
from sageserve.server.pool.worker import Worker

log = logging.getLogger(__name__)


class Reports:
    def __init__(self, model: str, stats: ModelStats) -> None:
        self._model = model
        self._stats = stats
        self._warned: set[str] = set()  # Every worker finds the same.

    def record(self, worker: Worker, report: messages.Report) -> None:
        match report:
            case messages.Warnings():
                for warning in report.lines:
                    if warning not in self._warned:
                        self._warned.add(warning)
                        log.warning("%s", warning, extra={"model": self._model})
            case messages.Samples():
                self._stats.record(report.samples)
            case messages.LoadTimes():
                for hook, seconds in report.seconds.items():
                    self._stats.hook(hook).observe(seconds)
            case messages.BatchStarted():
                self._stats.batch_size.observe(report.size)
            case messages.LogLine():
                self.log(worker, report.level, report.text, **report.fields)
            case messages.Loaded():
                self._stats.set_steps(report.capabilities.steps)

    def log(self, worker: Worker, level: int, text: str, /, **fields: Any) -> None:
        about = {"model": self._model, "worker": worker.process.pid}
        log.log(level, "%s", text, extra=fields | about)

    def log_failure(self, worker: Worker, job: Job, error: SageserveError) -> None:
        """For a request that its worker has begun, and cannot speak for."""
        text = f"Request {job.caller.id} failed with {error.status}: {error}"
        self.log(worker, logging.ERROR, text, **job.caller.log_fields)
