"""`check`'s findings, in words or as JSON."""

from collections.abc import Callable, Iterator
from typing import Any

from rich.table import Column
from rich.text import Text

from sageserve.cli import terminal
from sageserve.cli.check.rehearsal import STEPS, Report
from sageserve.cli.terminal import counted, duration, size

Facts = dict[str, Any]
_SHOWN_CHARACTERS = 300
_USUAL_HOOKS = ("model_fn", "input_fn", "predict_fn", "output_fn")
_REPLACED_BY = {"transform_fn": _USUAL_HOOKS[1:], "batch_predict_fn": ("predict_fn",)}


def as_json(report: Report, code: int) -> Facts:
    error = report.error and {
        "step": report.failed_step,
        "message": str(report.error),
        "details": report.error.details,
    }
    return {"ok": code == 0, "steps": report.steps, "warnings": report.warnings, "error": error}


def show(report: Report, code: int) -> None:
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
            c if c.isprintable() or c == "\n" else " " for c in text[:_SHOWN_CHARACTERS]
        )
        yield shown + (" ..." if len(text) > _SHOWN_CHARACTERS else "")


def _stop(facts: Facts) -> Iterator[str]:
    yield f"exit code {facts['exit_code']} in {duration(facts['seconds'])}"


_WORDING: dict[str, Callable[[Facts], Iterator[str]]] = dict(
    zip(STEPS, (_layout, _requirements, _load, _ping, _request, _stop), strict=True)
)
