"""What `tune`'s trials come to."""

from collections.abc import Iterator
from dataclasses import dataclass

from sageserve.cli.tune.trials import Trial

_NOISE = 1.05
_BUSY_GENERATOR = 0.8
_CROWDING_GENERATOR = 0.2
_BUSY_MACHINE = 0.3
_ENOUGH_FOR_P99 = 100


@dataclass(frozen=True)
class Verdict:
    best: Trial  # The nearest miss, if nothing meets the target.
    default: Trial

    @classmethod
    def of(cls, trials: list[Trial]) -> "Verdict":
        # A whole repeat replaces the first measurement.
        latest = {t.choice: t for t in trials if t.points and not (t.is_repeat and t.error)}
        default = latest[trials[0].choice]
        best = max(latest.values(), key=lambda trial: trial.merit)
        verdict = cls(best, default)
        return cls(default, default) if verdict.gain and verdict.gain < _NOISE else verdict

    @property
    def gain(self) -> float | None:
        """The best throughput over that of the defaults, if both meet the target."""
        if self.best.point and self.default.point and self.default.meets_target:
            return self.best.point.per_second / self.default.point.per_second
        return None

    def caveats(self, trials: list[Trial], cores: int, busy: float) -> Iterator[str]:
        """`busy` is the share of the machine that other programs took before the first trial."""
        point = self.best.point
        assert point
        if point.generator_cpu > _BUSY_GENERATOR:
            yield (
                f"The load generator was the limit: it used {point.generator_cpu:.0%} of its one "
                "core. The server may be faster than shown."
            )
        elif point.generator_cpu / cores > _CROWDING_GENERATOR:
            yield (
                f"The load generator was a limit: it took {point.generator_cpu / cores:.0%} of the "
                "cores that it shares with the server. The server may be faster than shown."
            )
        if busy > _BUSY_MACHINE:
            yield (
                f"Other programs were using {busy:.0%} of the machine, so these figures are "
                "unreliable. Stop them, and tune again."
            )
        if (share := trials[0].waiting_share) and all(t.choice.concurrency == 1 for t in trials):
            yield (
                f"The model waits for {share:.0%} of a request's time instead of computing. If its "
                "hooks are thread-safe or async, --allow-concurrency may do more with less memory."
            )
        if point.requests < _ENOUGH_FOR_P99:
            yield (
                f"That p99 is the slowest of only {point.requests} requests. "
                "A larger --budget measures more."
            )
        if len(trials) == 1:
            yield "Only the defaults were measured. A larger --budget tries more."
        elif self.best.meets_target and not (self.best.is_default or self.best.is_repeat):
            yield "These settings were measured only once. A larger --budget measures them again."
