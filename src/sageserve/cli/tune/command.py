"""`sageserve tune`: measure real servers to choose the engine, workers, threads and batching."""

import dataclasses
import importlib.util
import json
import sys
import time
from pathlib import Path
from typing import Any

import click
import psutil
from rich import progress
from rich.table import Column

from sageserve.cli import options, terminal
from sageserve.cli.model_folder import open_model
from sageserve.cli.sample import Sample
from sageserve.cli.tune.search import Permissions, Verdict, search
from sageserve.cli.tune.trials import TUNED, Bench, Choice, Trial
from sageserve.errors import SageserveError
from sageserve.system import machine

_TARGET_MISSED = 5
_CLOSING_SECONDS = 1  # For the last server's stop, and the report.
_PLOT_TYPES = (".png", ".svg", ".pdf")


@click.command(short_help="Measure which engine, workers and batching serve a model best.")
@options.model
@options.sample(required=True)
@click.option(
    "--max-p99-ms", "target_ms", required=True, metavar="N",
    type=click.FloatRange(0, min_open=True), help="The latency that 99% of requests must keep to.",
)  # fmt: skip
@click.option(
    "--budget", default=300, show_default=True, metavar="SECONDS",
    type=click.FloatRange(1, 86_400), help="The most time to spend.",
)  # fmt: skip
@click.option(
    "--allow-concat", is_flag=True,
    help="Also try joining a batch into one call. Only if the model's rows are independent.",
)  # fmt: skip
@click.option(
    "--allow-concurrency", is_flag=True,
    help="Also try many requests in each worker. Only if the hooks are thread-safe or async.",
)  # fmt: skip
@click.option(
    "--plot", type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Draw throughput against p99 in this .png, .svg or .pdf.",
)  # fmt: skip
@options.settings("engine", "program")
@options.as_json
def tune(
    model: Path, input_file: Path, content_type: str | None, accept: str | None, target_ms: float,
    budget: float, allow_concat: bool, allow_concurrency: bool, plot: Path | None,
    given: dict[str, str], as_json: bool,
) -> None:  # fmt: skip
    """Find the settings that give MODEL the most throughput within a p99 latency.

    It starts real servers, one after another, and sends each the sample from more and more
    callers. Run it on the kind of machine that you will deploy to, with nothing else running.

    \b
      sageserve tune my-model --input sample.json --max-p99-ms 50
    """
    deadline = time.monotonic() + budget - _CLOSING_SECONDS
    sample = Sample.read(input_file, content_type, accept)
    if plot:
        _check_plot(plot)
    environ = options.environment(given) | {"SAGEMAKER_MULTI_MODEL": "false"}
    if allow_concurrency:  # It selects the engine, or refuses another, as the variable does.
        environ["SAGESERVE_WORKER_CONCURRENCY"] = "2"
    settings = options.read_settings(environ)
    allowed = Permissions(
        concat=allow_concat or settings.batch_mode == "concat",
        concurrency=(settings.worker_concurrency or 1) > 1,
        other_engine="engine" not in settings.sources and not settings.stock_worker,
    )
    # Concurrency's variable is set aside, but the engine that it has selected stays.
    engine = {"SAGESERVE_ENGINE": settings.engine} if "engine" in settings.sources else {}
    environ = {name: value for name, value in environ.items() if name not in TUNED} | engine
    cores = machine.usable_cores()
    busy = psutil.cpu_percent(interval=0.25) / 100
    with open_model(model) as source:
        window = max(budget / 120, 0.25)
        bench = Bench(source, environ, settings.engine, sample, target_ms, window, deadline)
        trials = _search_in_view(bench, cores, allowed)

    verdict = Verdict.of(trials)
    kept = {name: value for name, value in given.items() if name not in TUNED}
    env = kept | verdict.best.choice.variables() if verdict.best.meets_target else None
    caveats = list(verdict.caveats(trials, cores, busy))
    if as_json:
        terminal.show_json(_as_json(trials, verdict, env, caveats))
    else:
        show_trials(trials, verdict)
        show_verdict(verdict, env, caveats)
    if plot:
        from sageserve.cli.tune.plot import draw  # matplotlib is optional.

        try:
            draw(trials, verdict, model.resolve().name, plot)
        except OSError as error:
            raise SageserveError(f"Cannot write {plot}: {error.strerror}.") from None
    sys.exit(0 if env else _TARGET_MISSED)


def _check_plot(file: Path) -> None:
    """Now, not after five minutes of measuring."""
    if importlib.util.find_spec("matplotlib") is None:
        raise click.UsageError("--plot needs matplotlib: pip install matplotlib")
    if file.suffix.lower() not in _PLOT_TYPES:
        raise click.UsageError(f"--plot must end in one of {', '.join(_PLOT_TYPES)}.")
    if not file.parent.is_dir():
        raise click.UsageError(f"The folder {file.parent} for --plot does not exist.")


def _search_in_view(bench: Bench, cores: int, allowed: Permissions) -> list[Trial]:
    began = time.monotonic()
    with terminal.live(progress.BarColumn(20), progress.TimeElapsedColumn()) as line:
        line.live.refresh_per_second = 2  # Drawing takes time from the load generator.
        task = line.add_task("", total=bench.deadline - began)

        def on_start(choice: Choice | None) -> None:
            label = f"Measuring {choice or 'the defaults'}"
            line.update(task, description=label, completed=time.monotonic() - began)
            if line.disable:
                terminal.err.print(label)

        return search(bench, cores, allowed, on_start)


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


def show_trials(trials: list[Trial], verdict: Verdict) -> None:
    names = ("Workers", "Threads", "Batch", "Delay", "Mode", "Callers", "Req/s", "p99 ms")
    has_concurrency = any(trial.choice.concurrency > 1 for trial in trials)
    heads = ["Engine", *["Concurrency"] * has_concurrency, *names]
    table = terminal.table(*(Column(name, justify="right", no_wrap=True) for name in heads), "")
    for trial in trials:
        choice, point = trial.choice, trial.point
        is_best = trial is verdict.best and trial.meets_target
        batching = (choice.delay, trial.mode_in_force or choice.mode)
        figures = point and (str(point.callers), f"{point.per_second:,.1f}", f"{point.p99_ms:.1f}")
        remarks = [
            is_best and "best",
            trial.is_default and "defaults",
            trial.is_repeat and "again",
            point and not trial.meets_target and ("errors" if point.errors else "too slow"),
            trial.error,
        ]
        table.add_row(
            choice.engine,
            *[str(choice.concurrency)] * has_concurrency,
            *map(str, (choice.workers, choice.threads, choice.batch_size)),
            *(batching if choice.batch_size > 1 else ("-", "-")),
            *(figures or ("-", "-", "-")),
            ", ".join(remark for remark in remarks if isinstance(remark, str)),
            style="bold green" if is_best else "" if trial.meets_target else "dim",
        )
    terminal.show_table(table)


def show_verdict(verdict: Verdict, env: dict[str, str] | None, caveats: list[str]) -> None:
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
