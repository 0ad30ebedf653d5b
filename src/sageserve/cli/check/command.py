"""`sageserve check`: a rehearsal of a deployment."""

import logging
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from rich.table import Column
from rich.text import Text

from sageserve.cli import options, terminal
from sageserve.cli.check.rehearsal import STEPS, Report, examine
from sageserve.cli.sample import Sample
from sageserve.cli.terminal import counted, duration, size


@click.command(short_help="Rehearse a deployment, and report what would go wrong.")
@options.model
@options.sample(required=False)
@options.settings()
@click.option(
    "--in-image", metavar="NAMES", multiple=True, callback=lambda _, __, given: _names(given),
    help="Packages or modules that your image holds, between commas. May be repeated.",
)  # fmt: skip
@click.option(
    "--profile", type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write a profile of the sample request, for snakeviz or python -m pstats.",
)  # fmt: skip
@click.option("--strict", is_flag=True, help="Exit with 1 if there are warnings.")
@options.verbose
@options.as_json
def check(
    model: Path, input_file: Path | None, content_type: str | None, accept: str | None,
    given: dict[str, str], in_image: list[str], profile: Path | None, strict: bool, verbose: bool,
    as_json: bool,
) -> None:  # fmt: skip
    """Take MODEL through what SageMaker would: layout, requirements, load, ping, request, stop.

    Also points out misspelt hooks, undeclared imports, and sizes or times beyond SageMaker's
    limits.

    \b
      sageserve check my-model --input sample.json
    """
    sample = Sample.read(input_file, content_type, accept) if input_file else None
    environ = options.environment(given) | {"SAGEMAKER_MULTI_MODEL": "false"}
    settings = options.read_settings(environ)
    if profile:
        _check_profile(profile, sample, settings.stock_worker)
    if settings.log_level > logging.WARNING:
        environ["SAGEMAKER_CONTAINER_LOG_LEVEL"] = "WARNING"  # The report is made of them.
    echo = terminal.show_log_line if verbose else None
    found = examine(model, environ, settings, sample, in_image, profile, echo)
    code = found.error.exit_code if found.error else int(strict and bool(found.warnings))
    if as_json:
        terminal.show_json(_as_json(found, code))
    else:
        _show(found, code)
    sys.exit(code)


def _check_profile(file: Path, sample: Sample | None, is_stock_worker: bool) -> None:
    if not sample:
        raise click.UsageError("--profile needs a request to profile. Give one with --input FILE.")
    if is_stock_worker:
        raise click.UsageError("--profile needs our own worker. Unset SAGESERVE_STOCK_WORKER.")
    if not file.parent.is_dir():
        raise click.UsageError(f"The folder {file.parent} for --profile does not exist.")


def _names(given: tuple[str, ...]) -> list[str]:
    names = ",".join(given).replace(",", " ").split()
    for name in names:
        if not re.fullmatch(r"[^\W_]([\w.-]*[^\W_])?", name, re.ASCII):
            raise click.BadParameter(f"{name!r} is not a package's name. Leave out any version.")
    return names


Facts = dict[str, Any]
_MAX_SHOWN_CHARACTERS = 300
_USUAL_HOOKS = ("model_fn", "input_fn", "predict_fn", "output_fn")
_REPLACED_BY = {"transform_fn": _USUAL_HOOKS[1:], "batch_predict_fn": ("predict_fn",)}


def _as_json(report: Report, code: int) -> Facts:
    error = report.error and {
        "step": report.failed_step,
        "message": str(report.error),
        "details": report.error.details,
    }
    return {"ok": code == 0, "steps": report.steps, "warnings": report.warnings, "error": error}


def _show(report: Report, code: int) -> None:
    fixed = (Column(no_wrap=True), Column(no_wrap=True, style="bold"))
    table = terminal.table(*fixed, Column(overflow="fold"), header=False)
    for step in STEPS:
        if step in report.steps:
            table.add_row(Text("ok", "green"), step, "\n".join(_WORDING[step](report.steps[step])))
        elif not report.error:
            table.add_row("-", step, "none sent: give one with --input FILE", style="dim")
    if report.error:
        table.add_row(Text("FAIL", "bold red"), report.failed_step)
    terminal.show_table(table)
    out = terminal.out
    out.print()
    for warning in report.warnings:
        terminal.show_warning(warning, out)
    if report.error:
        terminal.show_error(str(report.error), report.error.details, out)
    elif report.warnings:
        verdict = "Failed (--strict)" if code else "Passed"
        out.print(
            f"{verdict} with {counted(len(report.warnings), 'warning')}.", style="bold yellow"
        )
    else:
        out.print("Passed.", style="bold green")


def _layout(facts: Facts) -> Iterator[str]:
    found = [
        f"{counted(facts['files'], 'file')}, {size(facts['bytes'])}",
        facts["script"] and f"script {facts['script']}",
        facts["config_file"] and f"settings in {facts['config_file']}",
    ]
    yield "; ".join(filter(None, found))
    yield from facts["notes"]


def _requirements(facts: Facts) -> Iterator[str]:
    if facts["installed"]:
        yield f"{facts['file']}, installed in {duration(facts['seconds'])}"
    else:
        yield f"{facts['file']}, with nothing installed for it" if facts["file"] else "none"


def _load(facts: Facts) -> Iterator[str]:
    threads = f" of {counted(facts['threads'], 'thread')}" if facts["threads"] else ""
    batches = f", batches of {facts['batch_size']} ({facts['batch_mode']})"
    yield (
        f"{duration(facts['seconds'])}; {counted(facts['workers'], 'worker')}{threads}"
        + (batches if facts["batch_size"] > 1 else "")
    )
    if facts["batch_mode"] != "native":
        hooks = facts["hooks"]
        replaced = [name for hook in hooks for name in _REPLACED_BY.get(hook, ())]
        yield f"your hooks: {', '.join(hooks) or 'none'}"
        if defaults := [name for name in _USUAL_HOOKS if name not in [*hooks, *replaced]]:
            yield f"defaults: {', '.join(defaults)}"
    if "memory_bytes" in facts:
        workers = size(facts["worker_memory_bytes"])
        yield f"memory: {size(facts['memory_bytes'])} in all, {workers} private to the workers"
    if facts["is_shared"]:
        yield "the workers share one copy of the weights"
    elif facts["obstacle"]:
        yield f"each worker has its own copy of the weights, because {facts['obstacle']}"
    elif trial := facts.get("if_shared"):
        yield f"SAGESERVE_SHARE_MODEL=true {_gain(trial)}"


def _gain(trial: Facts) -> str:
    if "obstacle" in trial:
        return f"would not work, because {trial['obstacle']}"
    saved = size(trial["saved_bytes"]) if trial["saved_bytes"] > 0 else "nothing"
    return f"would save {saved} with {trial['workers']} workers"


def _ping(facts: Facts) -> Iterator[str]:
    yield f"{facts['status']} in {duration(facts['seconds'])}"


def _request(facts: Facts) -> Iterator[str]:
    later = f", then {duration(facts['median_seconds'])}" if facts["median_seconds"] else ""
    yield f"{facts['status']} in {duration(facts['first_seconds'])}{later}"
    if hooks := facts["hook_seconds"]:
        parts = hooks | {"the rest": max(facts["mean_seconds"] - sum(hooks.values()), 0)}
        yield ", ".join(f"{name} {each / sum(parts.values()):.0%}" for name, each in parts.items())
    if "profile" in facts:
        yield f"profile in {facts['profile']}"
    yield (
        f"sent {size(facts['bytes'])} of {facts['content_type']}, "
        f"got {size(facts['reply_bytes'])} of {facts['reply_content_type'] or 'no stated type'}"
    )
    if text := (facts["reply"] or "").strip():
        shown = "".join(
            c if c.isprintable() or c == "\n" else " " for c in text[:_MAX_SHOWN_CHARACTERS]
        )
        yield shown + (" ..." if len(text) > _MAX_SHOWN_CHARACTERS else "")


def _stop(facts: Facts) -> Iterator[str]:
    yield f"exit code {facts['exit_code']} in {duration(facts['seconds'])}"


_WORDING: dict[str, Callable[[Facts], Iterator[str]]] = dict(
    zip(STEPS, (_layout, _requirements, _load, _ping, _request, _stop), strict=True)
)
