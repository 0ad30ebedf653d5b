"""Which settings `tune` tries, and in what order.

A server takes seconds to start, so a grid is out of reach. The search climbs from the defaults: it
tries the untried neighbours of the best so far, the likeliest gains first.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from sageserve.cli.tune.trials import Bench, Choice, Trial
from sageserve.errors import SageserveError, SettingError

_MAX_BATCH = 256
_MAX_CONCURRENCY = 256
_MAX_WORKERS_PER_CORE = 16  # For a model that waits.
_DELAYS_MS = (1, 5, 20, 100)
_LEADERS = 2  # The runner-up's neighbours are tried too, since noise may have put it second.
_TRIALS_BEFORE_REPEATS = 4


@dataclass(frozen=True)
class Permissions:
    """What the search may change, beyond workers, threads and batch sizes."""

    # These two give right answers with only some models, so the user must vouch for them.
    concat: bool = False
    concurrency: bool = False
    other_engine: bool = False


@dataclass(frozen=True)
class SearchSpace:
    cores: int
    max_workers: int
    max_delay_ms: float
    modes: tuple[str, ...]  # The first is tried first.
    has_given_delay: bool
    allows_other_engine: bool
    allows_concurrency: bool
    model_waits: bool

    def neighbours(self, of: Choice) -> Iterator[Choice]:
        delays = [ms for ms in _DELAYS_MS if ms <= self.max_delay_ms] or [1]
        batched = of.batch_size > 1
        is_automatic = of.engine == "direct" and not self.has_given_delay
        first_delay = None if is_automatic else delays[:2][-1]
        base = of if batched else replace(of, delay_ms=first_delay, mode=self.modes[0])
        delay = 1 if of.delay_ms is None else of.delay_ms
        larger, smaller = (of.batch_size * 2, of.batch_size // 2) if batched else (8, 32)
        fewer, more = max(of.workers // 2, 1), min(of.workers * 2, self.max_workers)
        overlapping = list(self._with_concurrency(of))
        if self.model_waits:  # Overlapping its waits gains far more than anything else.
            many = min(of.workers * 4, self.max_workers)
            yield from map(
                _normalized, [*overlapping, replace(of, workers=many, threads=self._share(many))]
            )
        changes = [
            *self._on_other_engine(of),
            replace(base, batch_size=min(larger, _MAX_BATCH)),
            *(replace(of, workers=n, threads=self._share(n)) for n in (fewer, more)),
            replace(base, batch_size=smaller),
            *(replace(of, mode=mode) for mode in self.modes),
            *(replace(of, delay_ms=ms) for ms in delays if ms / 5 <= delay <= ms * 5),
            replace(of, threads=max(of.threads // 2, 1)),
            replace(of, threads=min(of.threads * 2, self._share(of.workers))),
            replace(of, workers=1, threads=self.cores),
            *([] if batched else [replace(base, batch_size=2)]),
            *overlapping,
        ]
        yield from map(_normalized, changes)

    def _on_other_engine(self, of: Choice) -> Iterator[Choice]:
        """A search that may change the engine starts on TorchServe, which is the default."""
        if self.allows_other_engine and of.engine != "direct":
            delay_ms = of.delay_ms if self.has_given_delay else None
            yield replace(of, engine="direct", delay_ms=delay_ms)

    def _with_concurrency(self, of: Choice) -> Iterator[Choice]:
        if self.allows_concurrency:
            yield replace(of, concurrency=min(max(of.concurrency * 4, 16), _MAX_CONCURRENCY))
            if of.concurrency > 2:
                yield replace(of, concurrency=max(of.concurrency // 2, 2))

    def _share(self, workers: int) -> int:
        return max(self.cores // workers, 1)


def _normalized(choice: Choice) -> Choice:
    """Without batches, the delay and the mode make no difference."""
    if choice.batch_size == 1:
        return replace(choice, delay_ms=0, mode="loop")
    if choice.concurrency > 1:  # One batch is decoded while another runs.
        return replace(choice, concurrency=max(choice.concurrency, 2 * choice.batch_size))
    return choice


def search(
    bench: Bench, cores: int, allowed: Permissions, on_start: Callable[[Choice | None], None]
) -> list[Trial]:
    """Every trial in order, beginning with the defaults."""
    on_start(None)
    began = time.monotonic()
    try:
        default = bench.run(None)
    except TimeoutError:
        raise SettingError(
            "The budget ran out before the defaults were measured. Raise --budget."
        ) from None
    trials = [default]
    space = _space(default, cores, allowed)

    def room() -> float:
        """How many more trials the budget holds, at the pace so far."""
        now = time.monotonic()
        return (bench.deadline - now) / (now - began) * len(trials)

    def attempt(choice: Choice, is_repeat: bool = False) -> None:
        on_start(choice)
        is_default = choice == default.choice
        try:
            trial = bench.run(None if is_default else choice)
        except SageserveError as error:  # Memory may not allow so many workers, for one.
            trial = Trial(choice, bench.target_ms, is_default, error=str(error))
        trial.is_repeat = is_repeat
        trials.append(trial)

    # The best of many noisy runs flatters itself, so it and the defaults are measured again.
    repeats = 2 if room() >= _TRIALS_BEFORE_REPEATS + 2 else 0
    with contextlib.suppress(TimeoutError):
        while room() > 1 + repeats and (choice := _next_choice(trials, space)):
            attempt(choice)
        best = max(trials, key=lambda trial: trial.score)
        if best is not default and best.meets_target and room() > 1.5:
            attempt(best.choice, is_repeat=True)
            attempt(default.choice, is_repeat=True)
    return trials


def _space(default: Trial, cores: int, allowed: Permissions) -> SearchSpace:
    # A model's own yaml can allow either too. A handler or batch_predict_fn has no use for concat.
    concat = allowed.concat or default.choice.mode == "concat"
    workers_per_core = 1 / max(1 - default.waiting_share, 1 / _MAX_WORKERS_PER_CORE)
    fuses_batches = concat and default.mode_in_force not in ("native", "list")
    return SearchSpace(
        cores=cores,
        max_workers=max(round(cores * workers_per_core), default.choice.workers),
        max_delay_ms=(default.target_ms - default.points[0].p50_ms) / 2,
        modes=("concat", "loop") if fuses_batches else ("loop",),
        has_given_delay=default.has_given_delay,
        allows_other_engine=allowed.other_engine,
        allows_concurrency=allowed.concurrency or default.choice.concurrency > 1,
        model_waits=default.waiting_share > 0,
    )


def _next_choice(trials: list[Trial], space: SearchSpace) -> Choice | None:
    tried = {_normalized(trial.choice) for trial in trials}
    leaders = sorted(trials, key=lambda trial: trial.score, reverse=True)[:_LEADERS]
    near = (
        choice
        for trial in leaders
        for choice in space.neighbours(trial.choice)
        # If even a lone caller waits too long, a larger batch cannot help.
        if trial.meets_target or choice.batch_size <= trial.choice.batch_size
    )
    return next((choice for choice in near if choice not in tried), None)


_MIN_GAIN = 1.05
_BUSY_GENERATOR = 0.8
_GENERATOR_SHARE_OF_CORES = 0.2
_BUSY_MACHINE = 0.3
_MIN_REQUESTS_FOR_P99 = 100


@dataclass(frozen=True)
class Verdict:
    best: Trial  # The nearest miss, if nothing meets the target.
    default: Trial

    @classmethod
    def of(cls, trials: list[Trial]) -> "Verdict":
        # A whole repeat replaces the first measurement.
        latest = {t.choice: t for t in trials if t.points and not (t.is_repeat and t.error)}
        default = latest[trials[0].choice]
        best = max(latest.values(), key=lambda trial: trial.score)
        verdict = cls(best, default)
        return cls(default, default) if verdict.gain and verdict.gain < _MIN_GAIN else verdict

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
        elif point.generator_cpu / cores > _GENERATOR_SHARE_OF_CORES:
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
        if point.requests < _MIN_REQUESTS_FOR_P99:
            yield (
                f"That p99 is the slowest of only {point.requests} requests. "
                "A larger --budget measures more."
            )
        if len(trials) == 1:
            yield "Only the defaults were measured. A larger --budget tries more."
        elif self.best.meets_target and not (self.best.is_default or self.best.is_repeat):
            yield "These settings were measured only once. A larger --budget measures them again."
