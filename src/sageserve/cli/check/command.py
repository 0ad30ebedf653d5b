"""`sageserve check`: its options, and its report in words or as JSON."""

import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import click
from rich.table import Column
from rich.text import Text

from sageserve.cli import options, terminal
from sageserve.cli.check.rehearsal import STEPS, Facts, Rehearsal
from sageserve.cli.child import Echo
from sageserve.cli.hub_model import HubId, resolve_model
from sageserve.cli.options import option
from sageserve.cli.sample import Sample
from sageserve.cli.terminal import counted, duration, size

_MAX_SHOWN_CHARACTERS = 300
_BASIC_HOOKS = ("model_fn", "input_fn", "predict_fn", "output_fn")
_REPLACED_BY = {"transform_fn": _BASIC_HOOKS[1:], "batch_predict_fn": ("predict_fn",)}


def _package_names(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str]:
    names = ",".join(given).replace(",", " ").split()
    for name in names:
        if not re.fullmatch(r"[^\W_]([\w.-]*[^\W_])?", name, re.ASCII):
            raise click.BadParameter(f"{name!r} is not a package's name. Leave out any version.")
    return names


@click.command(short_help="Rehearse a deployment, and report what would go wrong.")
@options.model
@options.sample(required=False)
@options.settings()
@option(
    "--in-image NAMES",
    "Packages or modules that your image holds, between commas. Importing them then gets no "
    "warning. May be repeated.",
    multiple=True,
    callback=_package_names,
)
@option(
    "--profile",
    "Start the model once more, and write a cProfile record of the sample request to this file, "
    "for snakeviz or python -m pstats.",
    type=options.WRITABLE_FILE,
)
@options.flag("--strict", "Exit with 1 if there are warnings.")
@options.verbose()
@options.as_json
def check(
    model: Path | HubId,
    file: Path | None,
    content_type: str | None,
    accept: str | None,
    given: dict[str, str],
    in_image: list[str],
    profile: Path | None,
    strict: bool,
    echo: Echo,
    as_json: bool,
) -> None:
    """Take MODEL through what SageMaker would: layout, requirements, load, ping, request, stop.

    It also warns of undeclared imports, answers that vary, files that the model writes in its own
    folder, and sizes or times beyond SageMaker's limits. The sample is sent many times, to time
    a warm worker.

    \b
      sageserve check my-model --input sample.json
    """
    sample = Sample.read(file, content_type, accept) if file else None
    model, given = resolve_model(model, given)
    environ = options.single_model_environment(given)
    settings = options.read_settings(environ)
    if profile:
        _check_profile(profile, sample, settings.stock_worker)
    if settings.log_level > logging.WARNING:
        environ["SAGEMAKER_CONTAINER_LOG_LEVEL"] = "WARNING"  # The report needs the warnings.
    report = Rehearsal(environ, settings, sample)
    report.run(model, in_image, profile, echo)
    code = 1 if strict and report.warnings else 0
    if report.error:
        code = report.error.exit_code
    if as_json:
        terminal.show_json(_as_json(report, code))
    else:
        _show(report, code)
    sys.exit(code)


def _check_profile(file: Path, sample: Sample | None, is_stock_worker: bool) -> None:
    if not sample:
        raise click.UsageError("--profile needs a request to profile. Give one with --input FILE.")
    if is_stock_worker:
        raise click.UsageError("--profile needs our own worker. Unset SAGESERVE_STOCK_WORKER.")
    options.require_folder_of(file, "--profile")


def _as_json(report: Rehearsal, code: int) -> Facts:
    error = None
    if cause := report.error:
        error = {"step": report.failed_step, "message": str(cause), "details": cause.details}
    return {"ok": code == 0, "steps": report.steps, "warnings": report.warnings, "error": error}


def _show(report: Rehearsal, code: int) -> None:
    fixed = (Column(no_wrap=True), Column(no_wrap=True, style="bold"))
    table = terminal.table(*fixed, Column(overflow="fold"), header=False)
    for step in STEPS:
        if step in report.steps:
            table.add_row(Text("ok", "green"), step, "\n".join(_describe(step, report.steps[step])))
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
        count = counted(len(report.warnings), "warning")
        out.print(f"{verdict} with {count}.", style="bold yellow")
    else:
        out.print("Passed.", style="bold green")


def _describe(step: str, facts: Facts) -> Iterator[str]:
    """Yield the report's lines for a step that has passed."""
    if step == "layout":
        line = f"{counted(facts['files'], 'file')}, {size(facts['bytes'])}"
        if facts["script"]:
            line += f"; script {facts['script']}"
        if facts["config_file"]:
            line += f"; settings in {facts['config_file']}"
        yield from (line, *facts["notes"])
    elif step == "requirements" and facts["installed"]:
        yield f"{facts['file']}, installed in {duration(facts['seconds'])}"
    elif step == "requirements":
        yield f"{facts['file']}, with nothing installed for it" if facts["file"] else "none"
    elif step == "load":
        yield from _describe_load(facts)
    elif step == "ping":
        yield f"{facts['status']} in {duration(facts['seconds'])}"
    elif step == "request":
        yield from _describe_request(facts)
    else:
        yield f"exit code {facts['exit_code']} in {duration(facts['seconds'])}"


def _describe_load(facts: Facts) -> Iterator[str]:
    line = f"{duration(facts['seconds'])}; {counted(facts['workers'], 'worker')}"
    if facts["threads"]:
        line += f" of {counted(facts['threads'], 'thread')}"
    if facts["batch_size"] > 1:
        line += f", batches of {facts['batch_size']} ({facts['batch_mode']})"
    elif facts["batch_tokens"]:
        line += f", batches of what is waiting, up to about {facts['batch_tokens']} tokens"
    yield line
    if facts["batch_mode"] != "native":
        hooks = facts["hooks"]
        replaced = [name for hook in hooks for name in _REPLACED_BY.get(hook, ())]
        yield f"your hooks: {', '.join(hooks) or 'none'}"
        if defaults := [name for name in _BASIC_HOOKS if name not in [*hooks, *replaced]]:
            yield f"defaults: {', '.join(defaults)}"
    if "memory_bytes" in facts:
        workers = size(facts["worker_memory_bytes"])
        yield f"memory: {size(facts['memory_bytes'])} in all, {workers} private to the workers"
    if facts["is_shared"]:
        yield "the workers share one copy of the weights"
    elif facts["obstacle"]:
        yield f"each worker has its own copy of the weights, because {facts['obstacle']}"
    elif trial := facts.get("if_shared"):
        if "obstacle" in trial:
            yield f"SAGESERVE_SHARE_MODEL=true would not work, because {trial['obstacle']}"
        else:
            saved = size(trial["saved_bytes"]) if trial["saved_bytes"] > 0 else "nothing"
            yield f"SAGESERVE_SHARE_MODEL=true would save {saved} with {trial['workers']} workers"


def _describe_request(facts: Facts) -> Iterator[str]:
    first, warm = duration(facts["first_seconds"]), duration(facts["median_seconds"])
    yield f"{facts['status']} in {first}, then {warm}"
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
        start = text[:_MAX_SHOWN_CHARACTERS]
        shown = "".join(c if c.isprintable() or c == "\n" else " " for c in start)
        yield shown + (" ..." if len(text) > _MAX_SHOWN_CHARACTERS else "")
