"""One choice of settings, measured on a real server."""

import contextlib
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from sageserve.cli.child import Child
from sageserve.cli.model_folder import ModelFolder
from sageserve.cli.sample import Sample
from sageserve.cli.terminal import counted
from sageserve.cli.tune import load_generator
from sageserve.cli.tune.load_generator import Point
from sageserve.errors import SageserveError

# What `tune` chooses. The user's own values for these are set aside.
TUNED = (
    "SAGEMAKER_TS_BATCH_SIZE", "SAGEMAKER_TS_MAX_BATCH_DELAY", "SAGEMAKER_TS_MIN_WORKERS",
    "SAGEMAKER_TS_MAX_WORKERS", "SAGESERVE_BATCH_MODE", "TS_DEFAULT_WORKERS_PER_MODEL",
    "SAGEMAKER_MODEL_SERVER_WORKERS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS",
    "SAGESERVE_WORKER_CONCURRENCY",
)  # fmt: skip
_MIN_WAIT_MS = 5  # Less may be only the way through the server.


@dataclass(frozen=True)
class Choice:
    workers: int
    threads: int
    batch_size: int
    delay_ms: int | None  # None leaves it to the direct engine.
    mode: str
    concurrency: int = 1
    engine: str = "torchserve"

    def __str__(self) -> str:
        workers = f"{counted(self.workers, 'worker')} of {counted(self.threads, 'thread')}"
        batches = f"batch {self.batch_size}, {self.delay}, {self.mode}"
        if self.concurrency > 1:
            workers += f", concurrency {self.concurrency}"
        return f"{self.engine}, {workers}, {batches if self.batch_size > 1 else 'no batching'}"

    @property
    def delay(self) -> str:
        return "automatic" if self.delay_ms is None else f"{self.delay_ms} ms"

    def variables(self) -> dict[str, str]:
        # The workers are always named, since setting a batch size alone would make it one worker.
        values: dict[str, object] = {
            "SAGESERVE_ENGINE": self.engine,
            "SAGEMAKER_TS_BATCH_SIZE": self.batch_size,
            "SAGEMAKER_TS_MIN_WORKERS": self.workers,
            "SAGEMAKER_TS_MAX_WORKERS": self.workers,
            "OMP_NUM_THREADS": self.threads,
        }
        if self.concurrency > 1:
            values["SAGESERVE_WORKER_CONCURRENCY"] = self.concurrency
        if self.batch_size > 1:
            values["SAGEMAKER_TS_MAX_BATCH_DELAY"] = self.delay_ms
            values["SAGESERVE_BATCH_MODE"] = self.mode
        return {name: str(value) for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class CpuUsage:
    """The kernel's counters at one moment. Only the difference between two has a meaning."""

    cpu_seconds: float  # Without the JVM, which computes while it is idle.
    run_queue_seconds: dict[str, float]  # By thread, since a thread's count ends with it.
    steal_seconds: float  # What a virtual machine's host has given to its other guests.

    @classmethod
    def read(cls, server: Iterable[psutil.Process]) -> "CpuUsage":
        """This process is the server's caller, so its waits for a core count too."""
        cpu_seconds, run_queue = 0.0, dict(_run_queue_seconds(os.getpid()))
        for process in server:
            run_queue.update(_run_queue_seconds(process.pid))
            with contextlib.suppress(psutil.Error):
                # These four include the programs that a hook has run to their end.
                cpu_seconds += sum(process.cpu_times()[:4]) if process.name() != "java" else 0
        return cls(cpu_seconds, run_queue, psutil.cpu_times().steal)

    def computed_since(self, earlier: "CpuUsage") -> float:
        return self.cpu_seconds - earlier.cpu_seconds

    def starved_since(self, earlier: "CpuUsage") -> float:
        """The seconds for which threads were ready to run, and had no core."""
        queued = sum(
            seconds - earlier.run_queue_seconds.get(thread, 0)
            for thread, seconds in self.run_queue_seconds.items()
        )
        return queued + self.steal_seconds - earlier.steal_seconds


@dataclass
class Trial:
    choice: Choice
    target_ms: float
    is_default: bool = False
    is_repeat: bool = False
    mode_in_force: str = ""
    points: list[Point] = field(default_factory=list)
    error: str | None = None
    has_given_delay: bool = False  # The model's own settings name a batch delay.
    # A lone caller's mean request, less any time for which the server was kept from a core.
    cpu_ms: float = 0
    waiting_ms: float = 0

    @property
    def waiting_share(self) -> float:
        """The share of a lone request's time that the model waits, or 0 if it mostly computes."""
        if self.waiting_ms <= max(self.cpu_ms, _MIN_WAIT_MS):
            return 0
        return self.waiting_ms / (self.waiting_ms + self.cpu_ms)

    def split_time(self, lone: Point, before: CpuUsage, after: CpuUsage) -> None:
        """Divide a lone caller's time. On a busy machine, most of it is neither work nor a wait."""
        delay_ms = (self.choice.delay_ms or 0) if self.choice.batch_size > 1 else 0
        starved_ms = 1000 * after.starved_since(before) / lone.requests
        self.cpu_ms = 1000 * after.computed_since(before) / lone.requests
        self.waiting_ms = max(lone.mean_ms - delay_ms - self.cpu_ms - starved_ms, 0)

    def allows(self, point: Point) -> bool:
        return point.p99_ms <= self.target_ms and not point.errors

    @property
    def meets_target(self) -> bool:
        return any(map(self.allows, self.points))

    @property
    def point(self) -> Point | None:
        """The highest throughput within the target, or else the nearest miss."""
        return max(self.points, key=self._score, default=None)

    @property
    def score(self) -> tuple[int, float]:
        return max(map(self._score, self.points), default=(-2, 0))

    def _score(self, point: Point) -> tuple[int, float]:
        if self.allows(point):
            return 1, point.per_second
        return -1 if point.errors else 0, -point.p99_ms


@dataclass(frozen=True)
class Bench:
    source: ModelFolder
    environ: Mapping[str, str]
    engine: str  # The one that `environ` selects.
    sample: Sample
    target_ms: float
    window: float  # The seconds that each point is measured for.
    deadline: float

    def run(self, choice: Choice | None) -> Trial:
        """Measure a choice, or the defaults. Raises TimeoutError if time ran out before a point."""
        variables = choice.variables() if choice else {}
        with Child(self.source, {**self.environ, **variables}) as child:
            child.wait_until_ready(self.deadline)
            facts = child.facts()
            config, loaded = facts["config"], facts["load"]
            in_force = choice or Choice(
                config["min_workers"], config["threads"], config["batch_size"],
                config["max_batch_delay"], config["batch_mode"], config["worker_concurrency"],
                self.engine,
            )  # fmt: skip
            trial = Trial(in_force, self.target_ms, not choice, mode_in_force=loaded["mode"])
            trial.has_given_delay = config["sources"]["max_batch_delay"] != "default"
            try:
                left = max(self.deadline - time.monotonic(), 0.01)
                child.invoke(self.sample, timeout=left).require_success()
                self._climb(trial, child, config["queue_size"])
            except SageserveError as error:
                child.stop_and_explain(error)
                raise
            except ConnectionError:
                raise child.failure() from None
        return trial

    def _climb(self, trial: Trial, child: Child, queue_size: int) -> None:
        """Add callers until the target is missed.

        A lone caller comes first: a crowd fills every batch, and so hides what the delay costs.
        """
        choice, port = trial.choice, child.port
        capacity = choice.workers * max(choice.batch_size, choice.concurrency)
        # This warms up the engine and every worker.
        load_generator.measure(port, self.sample, capacity, self.window, self.deadline)
        caller_counts = (1, max(capacity // 2, 1), capacity, 2 * capacity, 4 * capacity)
        for callers in sorted({min(crowd, capacity + queue_size) for crowd in caller_counts}):
            before = CpuUsage.read(child.process_tree())
            try:
                point = load_generator.measure(
                    port, self.sample, callers, self.window, self.deadline
                )
            except TimeoutError:
                if not trial.points:
                    raise
                trial.error = "cut short by the budget"
                return
            trial.points.append(point)
            if callers == 1:
                trial.split_time(point, before, CpuUsage.read(child.process_tree()))
            if not trial.allows(point):
                return


# The JVM compiles in the background, so no request waits for these threads.
_JIT_THREADS = ("C1 Compiler", "C2 Compiler")


def _run_queue_seconds(pid: int) -> Iterator[tuple[str, float]]:
    threads = []
    with contextlib.suppress(OSError):  # The process may just have ended.
        threads = list(Path(f"/proc/{pid}/task").iterdir())
    for thread in threads:
        with contextlib.suppress(OSError):
            if not (thread / "comm").read_text(errors="replace").startswith(_JIT_THREADS):
                yield thread.name, int((thread / "schedstat").read_text().split()[1]) / 1e9
