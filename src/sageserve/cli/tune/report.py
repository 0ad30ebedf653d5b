"""`tune`'s trials and verdict, as a table or as JSON."""

import dataclasses
import json
from typing import Any

import click
from rich.table import Column

from sageserve.cli import terminal
from sageserve.cli.tune.trials import Trial
from sageserve.cli.tune.verdict import Verdict


def as_json(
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
