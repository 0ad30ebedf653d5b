"""What workers report for the log and the metrics, which changes nothing in their pool."""

import logging
from typing import Any

from sageserve.pool.stats import ModelStats

log = logging.getLogger(__name__)


class Reports:
    def __init__(self, stats: ModelStats) -> None:
        self._stats = stats
        self._warned: set[str] = set()  # Every worker finds the same.

    def record(self, report: dict[str, Any]) -> None:
        for warning in report.get("warnings", ()):
            if warning not in self._warned:
                self._warned.add(warning)
                log.warning("%s", warning)
        if report["event"] == "metrics":
            self._stats.record(report["samples"])
        elif report["event"] == "batch":
            self._stats.batch_size.observe(report["size"])
        elif report["event"] == "log":
            log.log(report["level"], "%s", report["text"], extra={"request": report["request"]})
