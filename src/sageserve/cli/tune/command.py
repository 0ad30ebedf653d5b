"""`sageserve tune`: measure real servers to choose the engine, workers, threads and batching."""

import dataclasses
import importlib.util
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from rich.table import Column

from sageserve.cli import options, terminal
from sageserve.cli.child import Child
from sageserve.cli.hub_model import HubId, resolve_model
from sageserve.cli.load_generator import busy_share
from sageserve.cli.model_folder import ModelFolder, open_model
from sageserve.cli.options import WRITABLE_FILE, FiniteRange, flag, option
from sageserve.cli.sample import Sample
from sageserve.cli.tune.search import Permissions, Verdict, search
from sageserve.cli.tune.trials import TUNED, Bench, Trial
from sageserve.config.settings import variables
from sageserve.config.validators import SECRET
from sageserve.errors import SageserveError
from sageserve.system import machine

_EXIT_TARGET_MISSED = 5
_CLOSING_SECONDS = 1  # Time kept for the last server's stop and the report.
_WINDOW_SHARE = 1 / 120  # Each number of callers is measured for this share of the budget.
_MIN_WINDOW_SECONDS = 0.25
_PLOT_TYPES = (".png", ".svg", ".pdf")


@click.command(short_help="Measure which engine, workers and batching serve a model best.")
@options.model
@options.sample(required=True)
@option(
    "--max-p99-ms N",
    "The latency in milliseconds that 99% of requests must keep to.",
    required=True,
    type=FiniteRange(0, min_open=True),
)
@option(
    "--budget SECONDS",
    "The most time to spend, apart from a download.",
    default=300,
    type=FiniteRange(1, 86400),
)
@flag(
    "--allow-concat",
    "Also try joining a batch into one call. Allow it only if the model's rows are independent.",
)
@flag(
    "--allow-concurrency",
    "Also try many requests in each worker, on the direct engine. Allow it only if the hooks are "
    "thread-safe or async.",
)
@option(
    "--plot",
    "Draw throughput against p99 in this .png, .svg or .pdf file. This needs matplotlib.",
    type=WRITABLE_FILE,
)
@options.settings("engine", "program")
@options.as_json
def tune(
    model: Path | HubId,
    file: Path,
    content_type: str | None,
    accept: str | None,
    max_p99_ms: float,
    budget: float,
    allow_concat: bool,
    allow_concurrency: bool,
    plot: Path | None,
    given: dict[str, str],
    as_json: bool,
) -> None:
    """Find the settings that give MODEL the most throughput within a p99 latency.

    It starts real servers, one after another, and sends each the sample from more and more
    callers. Your own variables for workers, threads, concurrency and batching are set aside.
    Unless you name an engine, the direct one is tried beside TorchServe. If nothing meets the
    target, the exit code is 5.

    Run it on the kind of machine that you will deploy to, with nothing else running.

    \b
      sageserve tune my-model --input sample.json --max-p99-ms 50
    """
    deadline = time.monotonic() + budget - _CLOSING_SECONDS
    sample = Sample.read(file, content_type, accept)
    if plot:
        _check_plot(plot)
    is_on_hub = isinstance(model, HubId)
    model, given = resolve_model(model, given)
    environ = options.single_model_environment(given)
    if allow_concurrency:  # Like the variable, this selects the direct engine or refuses another.
        environ["SAGESERVE_WORKER_CONCURRENCY"] = "2"
    settings = options.read_settings(environ)
    allowed = Permissions(
        concat=allow_concat or settings.batch_mode == "concat",
        concurrency=(settings.worker_concurrency or 1) > 1,
        other_engine="engine" not in settings.sources and not settings.stock_worker,
    )
    # The tuned variables are dropped, but an engine that one of them has selected stays.
    engine = {"SAGESERVE_ENGINE": settings.engine} if "engine" in settings.sources else {}
    environ = {name: value for name, value in environ.items() if name not in TUNED} | engine
    cores = machine.usable_cores()
    busy = busy_share()
    with open_model(model) as source:
        if is_on_hub:
            deadline += _download(source, environ)
        window = max(_WINDOW_SHARE * budget, _MIN_WINDOW_SECONDS)
        bench = Bench(source, environ, sample, max_p99_ms, window, deadline)
        with terminal.steps(deadline - time.monotonic()) as announce:
            trials = search(bench, cores, allowed, announce)

    verdict = Verdict.of(trials)
    secrets = [each.name for each in variables().values() if each.validator is SECRET]
    kept = {name: value for name, value in given.items() if name not in (*TUNED, *secrets)}
    env = (kept | verdict.best.choice.variables()) if verdict.best.meets_target else None
    caveats = list(verdict.caveats(trials, cores, busy))
    caveats += [
        f"{name} is a secret, so add it to env yourself." for name in secrets if name in given
    ]
    if as_json:
        terminal.show_json(_as_json(trials, verdict, env, caveats))
    else:
        _show_trials(trials, verdict)
        _show_verdict(verdict, env, caveats)
    if plot:
        from sageserve.cli.tune.plot import draw  # matplotlib is optional.

        try:
            draw(trials, verdict, model.resolve().name, plot)
        except OSError as error:
            raise SageserveError(f"Cannot write {plot}: {error.strerror}.") from None
    sys.exit(0 if env else _EXIT_TARGET_MISSED)


def _check_plot(file: Path) -> None:
    """Refuse a plot that cannot be drawn now, and not after minutes of measuring."""
    if importlib.util.find_spec("matplotlib") is None:
        raise click.UsageError("--plot needs matplotlib: pip install matplotlib")
    if file.suffix.lower() not in _PLOT_TYPES:
        raise click.UsageError(f"--plot must end in one of {', '.join(_PLOT_TYPES)}.")
    options.require_folder_of(file, "--plot")


def _download(source: ModelFolder, environ: dict[str, str]) -> float:
    """Have a server fetch a Hub model outside the budget, and return the seconds that it took."""
    with Child(source, environ) as child, terminal.spinner("Downloading the model"):
        child.wait_until_ready()
    return time.monotonic() - child.started_at


def _as_json(
    trials: list[Trial], verdict: Verdict, env: dict[str, str] | None, caveats: list[str]
) -> dict[str, Any]:
    def described(trial: Trial) -> dict[str, Any]:
        point = dataclasses.asdict(trial.point) if trial.point else None
        return dataclasses.asdict(trial) | {"meets_target": trial.meets_target, "point": point}

    return {
        "env": env,
        "gain": verdict.gain,
        "best": described(verdict.best),
        "defaults": described(verdict.default),
        "trials": [described(trial) for trial in trials],
        "warnings": caveats,
    }


def _show_trials(trials: list[Trial], verdict: Verdict) -> None:
    rows = [_cells(trial) for trial in trials]
    names = list(rows[0])
    if all(trial.choice.concurrency == 1 for trial in trials):
        names.remove("Concurrency")
    table = terminal.table(*(Column(name, justify="right", no_wrap=True) for name in names), "")
    for trial, row in zip(trials, rows, strict=True):
        remarks, style = list(_remarks(trial)), "" if trial.meets_target else "dim"
        if trial is verdict.best and trial.meets_target:
            remarks, style = ["best", *remarks], "bold green"
        table.add_row(*(str(row[name]) for name in names), ", ".join(remarks), style=style)
    terminal.show_table(table)
    if any(trial.is_repeat and trial.is_usable for trial in trials):
        terminal.out.print('A row marked "again" replaces the first, which may have been lucky.')


def _cells(trial: Trial) -> dict[str, object]:
    """Return a trial's row of the table, by the columns' names."""
    choice, point, is_batched = trial.choice, trial.point, trial.choice.has_fixed_batches
    return {
        "Engine": choice.engine,
        "Concurrency": choice.concurrency,
        "Workers": choice.workers,
        "Threads": choice.threads,
        "Batch": choice.batch_size or "automatic",
        "Delay": choice.delay if is_batched else "-",
        "Mode": (trial.mode_in_force or choice.mode) if is_batched else "-",
        "Callers": point.callers if point else "-",
        "Req/s": f"{point.per_second:,.1f}" if point else "-",
        "p99 ms": f"{point.p99_ms:.1f}" if point else "-",
    }


def _remarks(trial: Trial) -> Iterator[str]:
    if trial.is_default:
        yield "defaults"
    if trial.is_repeat:
        yield "again"
    if trial.point and not trial.meets_target:
        yield "errors" if trial.point.errors else "too slow"
    if trial.error:
        yield trial.error


def _show_verdict(verdict: Verdict, env: dict[str, str] | None, caveats: list[str]) -> None:
    out, best, point = terminal.out, verdict.best, verdict.best.point
    assert point
    out.print()
    if env is None:
        nearest = "Requests failed under load: see what `sageserve serve` logs."
        if not point.errors:
            nearest = (
                f"The lowest was {point.p99_ms:.1f} ms ({best.choice}). Raise --max-p99-ms, "
                "send less in each request, or use a faster machine."
            )
        out.print(f"Nothing meets a p99 of {best.target_ms:g} ms. {nearest}", style="bold red")
    else:
        if best.is_default:
            gain = "The defaults are best: nothing that was tried gained 5% over them."
        elif verdict.gain:
            gain = f"That is {verdict.gain:.2f}x the throughput of the defaults."
        else:
            gain = "The defaults miss the target."
        rate = f"{point.per_second:,.1f} requests a second at a p99 of {point.p99_ms:.1f} ms"
        out.print(f"Best: {rate}, with {terminal.counted(point.callers, 'caller')}.", style="bold")
        out.print(gain, end="\n\n")
        click.echo(f"env={json.dumps(env, indent=4)}")
    for caveat in caveats:
        terminal.show_warning(caveat, out)
