"""`sageserve tune`: measure real servers to choose the engine, workers, threads and batching."""

import importlib.util
import sys
import time
from pathlib import Path

import click
import psutil
from rich import progress

from sageserve.cli import options, terminal
from sageserve.cli.sample import Sample
from sageserve.cli.source import open_model
from sageserve.cli.tune import report
from sageserve.cli.tune.search import Allowed, search
from sageserve.cli.tune.trials import TUNED, Bench, Choice, Trial
from sageserve.cli.tune.verdict import Verdict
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
    allowed = Allowed(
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
        terminal.show_json(report.as_json(trials, verdict, env, caveats))
    else:
        report.show_trials(trials, verdict)
        report.show_verdict(verdict, env, caveats)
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


def _search_in_view(bench: Bench, cores: int, allowed: Allowed) -> list[Trial]:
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
