"""Choose which settings `tune` tries, in what order, and which of them win.

A server takes seconds to start, so a grid is out of reach. The search climbs from the defaults: it
tries the untried neighbours of the best choices so far.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from sageserve.cli.tune.trials import Bench, Choice, Trial
from sageserve.errors import SageserveError, SettingError

_MAX_BATCH = 256
_MAX_CONCURRENCY = 256
_MAX_WORKERS_PER_CORE = 16  # Reached only by a model that mostly waits.
_DELAYS_MS = (1, 5, 20, 100)
_LEADERS = 2  # The runner-up's neighbours are tried too, since noise may have put it second.
_TRIALS_BEFORE_REPEATS = 4
_MIN_GAIN = 1.05  # A smaller gain over the defaults may be noise.
_MIN_REQUESTS_FOR_P99 = 100
# Above these shares of CPU time, the figures get a caveat.
_BUSY_GENERATOR = 0.8
_GENERATOR_SHARE_OF_CORES = 0.2
_BUSY_MACHINE = 0.3


@dataclass(frozen=True)
class Permissions:
    """What the search may change, beyond workers, threads and batch sizes."""

    # Concat and concurrency are right for only some models, so the user must vouch for them.
    concat: bool = False
    concurrency: bool = False
    other_engine: bool = False


class SearchSpace:
    """The bounds of the search, which follow from the machine and the trial of the defaults."""

    def __init__(self, default: Trial, cores: int, allowed: Permissions) -> None:
        workers_per_core = 1 / max(1 - default.waiting_share, 1 / _MAX_WORKERS_PER_CORE)
        self._default = default
        self._cores = cores
        self._max_workers = max(round(cores * workers_per_core), default.choice.workers)
        self._max_delay_ms = (default.target_ms - default.points[0].p50_ms) / 2
        self._allows_other_engine = allowed.other_engine
        # The model's own yaml can also allow concurrency or concat.
        self._allows_concurrency = allowed.concurrency or default.choice.concurrency > 1
        allows_concat = allowed.concat or default.choice.mode == "concat"
        # A TorchServe handler or a batch_predict_fn takes whole batches, and has no use for concat.
        takes_batches = default.mode_in_force in ("native", "list")
        self._modes = ["concat", "loop"] if allows_concat and not takes_batches else ["loop"]

    def neighbours(self, base: Choice) -> Iterator[Choice]:
        """Yield the choices that are one step away, the likeliest gains first."""
        if self._default.waiting_share:  # Overlapping a model's waits gains more than all else.
            yield from self._with_concurrency(base)
            yield self._with_workers(base, min(base.workers * 4, self._max_workers))
        if self._allows_other_engine and base.engine != "direct":  # TorchServe is the default.
            delay_ms = base.delay_ms if self._default.has_given_delay else None
            yield replace(base, engine="direct", delay_ms=delay_ms)

        delays = [ms for ms in _DELAYS_MS if ms <= self._max_delay_ms] or [1]
        if self._default.choice.batch_size is None:
            yield replace(base, batch_size=None)
        if base.batch_size and base.batch_size > 1:
            batched, first_size, second_size = base, base.batch_size * 2, base.batch_size // 2
        else:
            is_automatic = base.engine == "direct" and not self._default.has_given_delay
            delay_ms = None if is_automatic else max(delays[:2])
            batched = replace(base, delay_ms=delay_ms, mode=self._modes[0])
            first_size, second_size = 8, 32
        if base.batch_size:  # A model that batches already has more to gain from its workers.
            yield replace(batched, batch_size=min(first_size, _MAX_BATCH))
        yield self._with_workers(base, max(base.workers // 2, 1))
        yield self._with_workers(base, min(base.workers * 2, self._max_workers))
        yield replace(batched, batch_size=second_size)
        yield from (replace(base, mode=mode) for mode in self._modes)
        delay = 1 if base.delay_ms is None else base.delay_ms  # The automatic delay is short.
        yield from (replace(base, delay_ms=ms) for ms in delays if ms / 5 <= delay <= ms * 5)
        yield replace(base, threads=max(base.threads // 2, 1))
        yield replace(base, threads=min(base.threads * 2, self._cores_per_worker(base.workers)))
        yield replace(base, workers=1, threads=self._cores)
        if base.batch_size == 1:
            yield replace(batched, batch_size=2)
        elif base.batch_size is None:
            yield from (replace(batched, batch_size=size) for size in (first_size, 1))
        yield from self._with_concurrency(base)

    def _with_workers(self, base: Choice, workers: int) -> Choice:
        return replace(base, workers=workers, threads=self._cores_per_worker(workers))

    def _with_concurrency(self, base: Choice) -> Iterator[Choice]:
        if self._allows_concurrency:
            yield replace(base, concurrency=min(max(base.concurrency * 4, 16), _MAX_CONCURRENCY))
            if base.concurrency > 2:
                yield replace(base, concurrency=max(base.concurrency // 2, 2))

    def _cores_per_worker(self, workers: int) -> int:
        return max(self._cores // workers, 1)


def _normalized(choice: Choice) -> Choice:
    """Give choices that behave alike one form. Only a given batch has a delay and a mode."""
    if choice.batch_size is None and choice.concurrency > 1:  # That turns default batches off.
        choice = replace(choice, batch_size=1)
    if choice.batch_size is None or choice.batch_size == 1:
        return replace(choice, delay_ms=0, mode="loop")
    if choice.concurrency > 1:  # Allow two batches, so that one is decoded while another runs.
        return replace(choice, concurrency=max(choice.concurrency, 2 * choice.batch_size))
    return choice


def search(
    bench: Bench, cores: int, allowed: Permissions, announce: Callable[[str], None]
) -> list[Trial]:
    """Run trials until the budget is spent, and return them in order, the defaults first."""
    announce("Measuring the defaults")
    began = time.monotonic()
    try:
        default = bench.run(None)
    except TimeoutError:
        raise SettingError(
            "The budget ran out before the defaults were measured. Raise --budget."
        ) from None
    trials = [default]
    space = SearchSpace(default, cores, allowed)

    def trials_left() -> float:
        """Estimate how many more trials fit in the budget, from the time taken so far."""
        now = time.monotonic()
        return (bench.deadline - now) / (now - began) * len(trials)

    def attempt(choice: Choice, is_repeat: bool = False) -> None:
        announce(f"Measuring {choice}")
        is_default = choice == default.choice
        try:
            trial = bench.run(None if is_default else choice)
        except SageserveError as error:  # For example, so many workers may not fit in memory.
            trial = Trial(choice, bench.target_ms, is_default, error=str(error))
        trials.append(replace(trial, is_repeat=is_repeat))

    # The best of many noisy runs is biased upwards, so it and the defaults are measured again.
    repeats = 2 if trials_left() >= _TRIALS_BEFORE_REPEATS + 2 else 0
    with contextlib.suppress(TimeoutError):
        while trials_left() > 1 + repeats and (choice := _next_choice(trials, space)):
            attempt(choice)
        best = max(trials, key=lambda trial: trial.score)
        if best is not default and best.meets_target and trials_left() > 1.5:
            attempt(best.choice, is_repeat=True)
            attempt(default.choice, is_repeat=True)
    return trials


def _next_choice(trials: list[Trial], space: SearchSpace) -> Choice | None:
    """Return the first untried neighbour of the best trials, or None if there is none."""
    tried = {_normalized(trial.choice) for trial in trials}
    leaders = sorted(trials, key=lambda trial: trial.score, reverse=True)[:_LEADERS]
    for leader in leaders:
        for choice in map(_normalized, space.neighbours(leader.choice)):
            # If even a lone caller waits too long, a larger batch cannot help.
            is_larger = (choice.batch_size or 1) > (leader.choice.batch_size or 1)
            if (leader.meets_target or not is_larger) and choice not in tried:
                return choice
    return None


@dataclass(frozen=True)
class Verdict:
    """The best trial, beside that of the defaults."""

    best: Trial  # The nearest miss, if nothing meets the target.
    default: Trial

    @classmethod
    def of(cls, trials: list[Trial]) -> "Verdict":
        # A repeat replaces the first measurement.
        latest = {trial.choice: trial for trial in trials if trial.is_usable}
        default = latest[trials[0].choice]
        best = max(latest.values(), key=lambda trial: trial.score)
        verdict = cls(best, default)
        is_noise = verdict.gain is not None and 0 < verdict.gain < _MIN_GAIN
        return cls(default, default) if is_noise else verdict

    @property
    def gain(self) -> float | None:
        """The best throughput over that of the defaults, if both meet the target."""
        if self.best.point and self.default.point and self.default.meets_target:
            return self.best.point.per_second / self.default.point.per_second
        return None

    def caveats(self, trials: list[Trial], cores: int, busy: float) -> Iterator[str]:
        """Yield the reasons to doubt the result.

        `busy` is the share of the machine that other programs took before the first trial.
        """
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
            yield "The best row was measured only once. A larger --budget measures it again."
