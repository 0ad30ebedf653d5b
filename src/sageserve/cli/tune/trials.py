"""Measure one choice of settings on a real server."""

import contextlib
import glob
import itertools
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from sageserve.cli.child import Child
from sageserve.cli.load_generator import Point, encode, measure
from sageserve.cli.model_folder import ModelFolder
from sageserve.cli.sample import Sample
from sageserve.cli.terminal import counted
from sageserve.errors import SageserveError

# The variables that `tune` chooses. The user's own values for them are ignored.
TUNED = (
    "SAGEMAKER_TS_BATCH_SIZE", "SAGEMAKER_TS_MAX_BATCH_DELAY", "SAGESERVE_BATCH_MODE",
    "SAGEMAKER_TS_MIN_WORKERS", "SAGEMAKER_TS_MAX_WORKERS", "TS_DEFAULT_WORKERS_PER_MODEL",
    "SAGEMAKER_MODEL_SERVER_WORKERS", "MMS_DEFAULT_WORKERS_PER_MODEL",
    "SAGESERVE_WORKER_CONCURRENCY", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS",
)  # fmt: skip
_MIN_WAIT_MS = 5  # A shorter wait may be only the server's own overhead.
# The JVM compiles in the background, so no request waits for these threads.
_JIT_THREADS = ("C1 Compiler", "C2 Compiler")


@dataclass(frozen=True)
class Choice:
    """One combination of the settings that `tune` varies."""

    workers: int
    threads: int
    batch_size: int | None  # None leaves a model that batches by default to do so.
    delay_ms: int | None  # None lets the direct engine choose the delay.
    mode: str
    concurrency: int = 1
    engine: str = "torchserve"

    def __str__(self) -> str:
        workers = f"{counted(self.workers, 'worker')} of {counted(self.threads, 'thread')}"
        batches = f"batch {self.batch_size}, {self.delay}, {self.mode}"
        if self.concurrency > 1:
            workers += f", concurrency {self.concurrency}"
        if not self.has_fixed_batches:
            batches = "no batching" if self.batch_size else "automatic batches"
        return f"{self.engine}, {workers}, {batches}"

    @property
    def has_fixed_batches(self) -> bool:
        """Whether a batch size above 1 is given, so that the delay and the mode count."""
        return (self.batch_size or 1) > 1

    @property
    def delay(self) -> str:
        return "automatic" if self.delay_ms is None else f"{self.delay_ms} ms"

    def variables(self) -> dict[str, str]:
        """Return the environment variables that select this choice."""
        # The workers are always named, since setting a batch size alone would make it one worker.
        # A batch size of None is left out, since any value would turn default batches off.
        values: dict[str, object] = {
            "SAGESERVE_ENGINE": self.engine,
            "SAGEMAKER_TS_BATCH_SIZE": self.batch_size,
            "SAGEMAKER_TS_MIN_WORKERS": self.workers,
            "SAGEMAKER_TS_MAX_WORKERS": self.workers,
            "OMP_NUM_THREADS": self.threads,
        }
        if self.concurrency > 1:
            values["SAGESERVE_WORKER_CONCURRENCY"] = self.concurrency
        if self.has_fixed_batches:
            values["SAGEMAKER_TS_MAX_BATCH_DELAY"] = self.delay_ms
            values["SAGESERVE_BATCH_MODE"] = self.mode
        return {name: str(value) for name, value in values.items() if value is not None}


@dataclass(frozen=True)
class CpuUsage:
    """The kernel's CPU counters at one moment. Only the difference of two has a meaning."""

    cpu_seconds: float  # Leaves out the JVM, which computes even while it is idle.
    run_queue_seconds: dict[str, float]  # Kept by thread, since a counter ends with its thread.
    steal_seconds: float  # Time that a virtual machine's host has given to its other guests.

    @classmethod
    def read(cls, server: Iterable[psutil.Process]) -> "CpuUsage":
        """Read the server's counters, and this process's waits for a core, as it is the caller."""
        cpu_seconds, run_queue = 0.0, dict(_run_queue_seconds(os.getpid()))
        for process in server:
            run_queue.update(_run_queue_seconds(process.pid))
            with contextlib.suppress(psutil.Error):
                if process.name() != "java":
                    # User and system time, of the process and of the programs that it has run.
                    cpu_seconds += sum(process.cpu_times()[:4])
        return cls(cpu_seconds, run_queue, psutil.cpu_times().steal)

    def starved_since(self, earlier: "CpuUsage") -> float:
        """Return the seconds for which threads were ready to run, and had no core."""
        queued = sum(
            seconds - earlier.run_queue_seconds.get(thread, 0)
            for thread, seconds in self.run_queue_seconds.items()
        )
        return queued + self.steal_seconds - earlier.steal_seconds


def _run_queue_seconds(pid: int) -> Iterator[tuple[str, float]]:
    """Yield each thread of a process, with the time that it has waited for a core."""
    for thread in map(Path, glob.glob(f"/proc/{pid}/task/*")):
        with contextlib.suppress(OSError):  # The thread may just have ended.
            if not (thread / "comm").read_text(errors="replace").startswith(_JIT_THREADS):
                yield thread.name, int((thread / "schedstat").read_text().split()[1]) / 1e9


@dataclass(frozen=True)
class Trial:
    """A choice and its measurements. Its fields are the keys of a trial in --json."""

    choice: Choice
    target_ms: float
    is_default: bool = False
    is_repeat: bool = False
    mode_in_force: str = ""
    points: list[Point] = field(default_factory=list)
    error: str | None = None
    has_given_delay: bool = False  # The model's own settings name a batch delay.
    # How a lone caller's mean request divides. Time spent waiting for a core is in neither.
    cpu_ms: float = 0
    waiting_ms: float = 0

    @property
    def waiting_share(self) -> float:
        """The share of a lone request's time that the model waits, or 0 if it mostly computes."""
        if self.waiting_ms <= max(self.cpu_ms, _MIN_WAIT_MS):
            return 0
        return self.waiting_ms / (self.waiting_ms + self.cpu_ms)

    def allows(self, point: Point) -> bool:
        return point.p99_ms <= self.target_ms and not point.errors

    @property
    def is_usable(self) -> bool:
        """Whether the trial has figures to judge by. A repeat that was cut short has none."""
        return bool(self.points) and not (self.is_repeat and self.error)

    @property
    def meets_target(self) -> bool:
        return any(map(self.allows, self.points))

    @property
    def point(self) -> Point | None:
        """The point with the highest throughput within the target, or else the nearest miss."""
        return max(self.points, key=self._score, default=None)

    @property
    def score(self) -> tuple[int, float]:
        """A key that sorts a better trial higher."""
        return max(map(self._score, self.points), default=(-2, 0))

    def _score(self, point: Point) -> tuple[int, float]:
        """Rank a point: by throughput if it meets the target, else by latency, errors last."""
        if self.allows(point):
            return 1, point.per_second
        return (-1 if point.errors else 0), -point.p99_ms


@dataclass(frozen=True)
class Bench:
    """The model, the request and the target, which all trials share."""

    source: ModelFolder
    environ: Mapping[str, str]
    sample: Sample
    target_ms: float
    window: float  # The seconds that each point is measured for.
    deadline: float

    def run(self, choice: Choice | None) -> Trial:
        """Measure a choice, or the defaults. Raises TimeoutError if time ran out before a point."""
        variables = choice.variables() if choice else {}
        with Child(self.source, {**self.environ, **variables}) as child:
            child.wait_until_ready(self.deadline)
            config, load = child.facts()["config"], child.facts()["load"]
            trial = Trial(
                choice or self._default_choice(config, bool(load["batch_tokens"])),
                self.target_ms,
                is_default=not choice,
                mode_in_force=load["mode"],
                has_given_delay=config["sources"]["max_batch_delay"] != "default",
            )
            try:
                left = max(self.deadline - time.monotonic(), 0.01)
                child.invoke(self.sample, timeout=left).require_success()
                return self._measure(trial, child, config["queue_size"])
            except SageserveError as error:
                raise child.stop_and_explain(error) from None
            except ConnectionError:
                raise child.failure() from None

    def _default_choice(self, config: dict[str, Any], batches_by_default: bool) -> Choice:
        size = None if batches_by_default else config["batch_size"]
        batching = size, config["max_batch_delay"], config["batch_mode"]
        concurrency, engine = config["worker_concurrency"], config["engine"]
        return Choice(config["min_workers"], config["threads"], *batching, concurrency, engine)

    def _measure(self, trial: Trial, child: Child, queue_size: int) -> Trial:
        """Return the trial with a point for more and more callers, until the target is missed.

        A lone caller comes first, since many callers fill every batch and hide the delay's cost.
        """

        def load(callers: int) -> Point:
            requests = itertools.repeat(encode(self.sample))
            return measure(child.port, requests, callers, self.window, self.deadline)

        choice = trial.choice
        capacity = choice.workers * max(choice.batch_size or 1, choice.concurrency)
        load(capacity)  # This warms up the engine and every worker.
        counts = [1, max(capacity // 2, 1), capacity, 2 * capacity, 4 * capacity]
        if choice.batch_size is None:  # Its batches grow with the number of callers.
            counts = [1, *(capacity * 2**power for power in range(6))]
        for callers in sorted({min(count, capacity + queue_size) for count in counts}):
            before = CpuUsage.read(child.process_tree())
            try:
                point = load(callers)
            except TimeoutError:
                if not trial.points:
                    raise
                return replace(trial, error="cut short by the budget")
            trial = replace(trial, points=[*trial.points, point])
            if callers == 1:
                trial = _with_time_split(trial, point, before, CpuUsage.read(child.process_tree()))
            if not trial.allows(point):
                break
        return trial


def _with_time_split(trial: Trial, lone: Point, before: CpuUsage, after: CpuUsage) -> Trial:
    """Divide a lone caller's time into computing and the model's own waits, as for a database."""
    delay_ms = (trial.choice.delay_ms or 0) if trial.choice.has_fixed_batches else 0
    starved_ms = 1000 * after.starved_since(before) / lone.requests
    cpu_ms = 1000 * (after.cpu_seconds - before.cpu_seconds) / lone.requests
    waiting_ms = max(lone.mean_ms - delay_ms - cpu_ms - starved_ms, 0)
    return replace(trial, cpu_ms=cpu_ms, waiting_ms=waiting_ms)
