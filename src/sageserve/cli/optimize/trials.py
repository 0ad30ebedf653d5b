"""Serve each candidate beside the original, compare their replies, and time them in turns."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from sageserve.cli.child import Child
from sageserve.cli.compare.cases import Case
from sageserve.cli.compare.differences import IgnoredFields
from sageserve.cli.data_files import InputError
from sageserve.cli.feeder import Feeder, in_order
from sageserve.cli.limits import PAYLOAD_BYTES
from sageserve.cli.load_generator import encode, measure
from sageserve.cli.optimize.drift import Bounds, Drift
from sageserve.cli.optimize.job import Candidate
from sageserve.cli.sample import Response, SampleFailed
from sageserve.cli.terminal import printable
from sageserve.config.settings import MIB
from sageserve.models.optimized import NOT_USED

_MIN_GAIN = 1.1  # A smaller gain may be noise, and is not worth a second runtime in memory.
_MIN_LONE_SPEED = 0.97  # A batch delay can hide the whole gain from a lone caller.
_MAX_CALLERS = 32
_MAX_REPLY_BYTES = 32 * MIB  # Comparing so much takes several seconds.
_TURN_SECONDS = 1
_MIN_ROUNDS, _MAX_ROUNDS = 3, 7
_EMBEDDING_TASKS = ("sentence-embeddings", "feature-extraction", "image-feature-extraction")


@dataclass(frozen=True)
class Result:
    """A row of the report. Speeds are ratios over the original's, from the same rounds."""

    candidate: Candidate | None  # The original's row has none.
    problem: str | None = None  # Why it must not be written.
    speed: float | None = None  # Measured with enough callers to keep every worker busy.
    lone_speed: float | None = None
    per_second: float | None = None
    memory_bytes: int | None = None
    drift: Drift | None = None
    shapes: str | None = None  # Calls of any other shapes run on the original.

    @property
    def name(self) -> str:
        return self.candidate.value if self.candidate else "The original"

    @property
    def is_exact(self) -> bool:
        return self.candidate is None or self.candidate.is_exact


@dataclass(frozen=True)
class Criteria:
    """What counts as the same answer."""

    tolerance: float
    bounds: Bounds
    ignored: IgnoredFields


class Original:
    """The unchanged model's server with its replies, against which each candidate is tried."""

    def __init__(
        self, child: Child, criteria: Criteria, deadline: float, announce: Callable[[str], None]
    ) -> None:
        self._child = child
        self._feeder = Feeder(child)
        self._criteria = criteria
        self._deadline = deadline
        self._announce = announce
        self._gives_embeddings = child.facts()["load"]["task"] in _EMBEDDING_TASKS
        self._cases: list[Case] = []
        self._replies: list[Response] = []
        self._rates: list[float] = []

    @property
    def answered(self) -> list[Case]:
        """The records that the original has answered with success."""
        return [case for case, reply in zip(self._cases, self._replies, strict=True) if reply.ok]

    @property
    def refused(self) -> list[tuple[Case, Response]]:
        return [pair for pair in zip(self._cases, self._replies, strict=True) if not pair[1].ok]

    @property
    def has_unused_batch_hook(self) -> bool:
        """Whether the script joins requests itself, but gets no batches under these settings."""
        facts = self._child.facts()
        return "batch_predict_fn" in facts["load"]["hooks"] and facts["config"]["batch_size"] == 1

    def result(self) -> Result:
        """Return the original's own row of the report."""
        rate = statistics.median(self._rates) if self._rates else None
        memory = self._child.memory()["worker_memory_bytes"]
        return Result(None, speed=1, lone_speed=1, per_second=rate, memory_bytes=memory)

    def collect_replies(self, cases: list[Case], at_least: int, seconds: float) -> None:
        """Get the replies to the records. If they are slow or large, `at_least` are enough."""
        self._announce("Sending the records to the original")
        stop, size = time.monotonic() + seconds, 0
        for case in cases:
            self._cases.append(case)
            self._replies.append(self._send(self._feeder, case))
            size += len(self._replies[-1].body)
            is_costly = time.monotonic() > stop or size > _MAX_REPLY_BYTES
            if is_costly and len(self.answered) >= at_least:
                break
        if not self.answered:
            try:
                self._replies[0].require_success()
            except SampleFailed as error:
                error.reword(f"{printable(cases[0].source)}: {error}")
                raise self._child.stop_and_explain(error) from None
        again = self._drift(self._replies, self._send_together(self._feeder))
        if difference := again.beyond_rounding(self._criteria.tolerance):
            raise InputError(
                f"The original does not repeat its own answers ({printable(difference)}), so no "
                "candidate can be compared with it. Call eval() on the model, or leave out a "
                "field such as a time or an id with --ignore."
            )

    def try_candidate(self, candidate: Candidate, child: Child) -> Result:
        """Compare and time a candidate whose server is ready."""
        if unused := [each for each in child.warnings() if each.startswith(NOT_USED)]:
            return Result(candidate, f"its server warns: {unused[0]}")
        self._announce(f"Comparing {candidate.value}")
        drift, problem = self.compare(candidate, child)
        self._announce(f"Timing {candidate.value}")
        speeds, rate = self._time(child, min(self._feeder.threads, _MAX_CALLERS), _MIN_GAIN)
        lone_speeds, _ = self._time(child, 1, _MIN_LONE_SPEED)
        self._rates.append(rate)
        speed, lone_speed = statistics.median(speeds), statistics.median(lone_speeds)
        lower_quartile = sorted(speeds)[len(speeds) // 4]
        if speed < _MIN_GAIN or lower_quartile <= 1:
            problem = problem or ("slower" if speed < 1 else "not clearly faster")
        if lone_speed < _MIN_LONE_SPEED:
            problem = problem or "slower for a lone caller"
        return Result(
            candidate,
            problem,
            speed=speed,
            lone_speed=lone_speed,
            per_second=rate * speed,
            memory_bytes=child.memory()["worker_memory_bytes"],
            drift=drift,
        )

    def compare(self, candidate: Candidate, child: Child) -> tuple[Drift, str | None]:
        """Return a candidate's drift, and what is wrong with its answers, if anything."""
        feeder = Feeder(child)
        alone = [self._send(feeder, case) for case in self._cases]
        together = self._send_together(feeder)
        criteria = self._criteria
        seen = calibration_half(self.answered) if candidate is Candidate.CALIBRATED else ()
        drift = self._drift(self._replies, alone, seen)
        if candidate.is_exact:
            problem = drift.beyond_rounding(criteria.tolerance)
        else:
            problem = drift.beyond(criteria.bounds)
        if not problem and self._drift(alone, together).beyond_rounding(criteria.tolerance):
            problem = "an answer depends on who shares its batch"
        return drift, problem

    def _drift(
        self, old: list[Response], new: list[Response], without: Sequence[Case] = ()
    ) -> Drift:
        left_out = set(map(id, without))
        rows = zip(self._cases, old, new, strict=True)
        named = [(case.source, a, b) for case, a, b in rows if id(case) not in left_out]
        return Drift(named, self._criteria.ignored, self._gives_embeddings)

    def _send(self, feeder: Feeder, case: Case) -> Response:
        if time.monotonic() > self._deadline:
            raise TimeoutError
        return feeder.send(case.sample)

    def _send_together(self, feeder: Feeder) -> list[Response]:
        """Send the records so that they share batches, if the model has any."""
        budget = feeder.workers * PAYLOAD_BYTES
        replies = in_order(
            lambda case: self._send(feeder, case), self._cases, feeder.threads, Case.size, budget
        )
        return [reply for _, reply in replies]

    def _time(self, child: Child, callers: int, threshold: float) -> tuple[list[float], float]:
        """Return a candidate's speed in each round, and the original's requests a second.

        In a round both servers get the very same requests, and each goes first in turn. The rounds
        end early once all of them lie on one side of the threshold.
        """
        requests = itertools.cycle([encode(case.sample) for case in self.answered])

        def rate(server: Child, turn: list[bytes]) -> float:
            point = measure(server.port, iter(turn), callers, math.inf, self._deadline)
            if point.errors:
                raise SampleFailed("requests fail under load: see --verbose")
            return point.per_second

        warm_up = list(itertools.islice(requests, 2 * callers))
        rate(child, warm_up)
        count = max(2 * callers, math.ceil(_TURN_SECONDS * rate(self._child, warm_up)))
        speeds: list[float] = []
        rates: list[float] = []
        while len(speeds) < _MAX_ROUNDS:
            turn = list(itertools.islice(requests, count))
            order = (child, self._child) if len(speeds) % 2 else (self._child, child)
            measured = {server: rate(server, turn) for server in order}
            speeds.append(measured[child] / measured[self._child])
            rates.append(measured[self._child])
            count = max(2 * callers, math.ceil(_TURN_SECONDS * rates[-1]))
            if len(speeds) >= _MIN_ROUNDS and len({each > threshold for each in speeds}) == 1:
                break
        return speeds, statistics.median(rates)


def calibration_half(cases: list[Case]) -> list[Case]:
    """Return the records that a build may see. Every other one is kept to measure the drift on."""
    return cases[::2]
