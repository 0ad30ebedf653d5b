"""The options and arguments that several commands share."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from sageserve.cli import terminal
from sageserve.cli.child import Echo
from sageserve.cli.hub_model import ModelArgument
from sageserve.config.settings import Settings, variables
from sageserve.config.user import UserConfig

Command = Callable[..., None]
Decorator = Callable[[Command], Command]

EXISTING = click.Path(exists=True, path_type=Path)
WRITABLE_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)

# The flags that set a variable, by the variable's field in `Settings`, with their help.
_FLAGS = {
    "engine": ("--engine torchserve|direct", "What forms the batches. direct needs no Java."),
    "program": ("--program FILE", "The name of the inference script."),
    "min_workers": ("--workers N", "How many worker processes to start."),
    "worker_concurrency": (
        "--concurrency N",
        "How many requests each worker runs at once. Above 1, hooks must be thread-safe or async.",
    ),
    "batch_size": ("--batch-size N", "The most requests in one batch."),
    "max_batch_delay": ("--batch-delay MS", "How long to wait for a batch to fill."),
    "batch_mode": (
        "--batch-mode loop|concat",
        "loop calls the model for each request of a batch. concat joins them into one call, which "
        "is right only if the model's rows are independent.",
    ),
    "response_timeout": ("--timeout SECONDS", "How long a request may run."),
}
_DEFAULT_WORKERS = (
    "one for each core or GPU; 1 for a language model on a CPU, or with any other SAGEMAKER_TS_ "
    "variable or its flag"
)


class FiniteRange(click.FloatRange):
    """A range of floats without NaN and infinity, which click's own lets through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not math.isfinite(number := super().convert(value, param, ctx)):
            self.fail(f"{value} must be a finite number.", param, ctx)
        return number


def option(
    usage: str, help: str, name: str | None = None, unset: str = "", **attributes: Any
) -> Decorator:
    """Declare an option from its flags and any placeholder, as in "-o --output DIR".

    `name` is the command's parameter, where that is not the option's own name. `unset` says in
    words what applies without the option, where no single value does.
    """
    words = usage.split()
    if unset:
        help += f"  [default: {unset}]"
    if not words[-1].startswith("-"):
        attributes["metavar"] = words.pop()
    if name:
        words.append(name)
    attributes.setdefault("show_default", "default" in attributes)
    return click.option(*words, help=help, **attributes)


flag = functools.partial(option, is_flag=True)
model = click.argument("model", type=ModelArgument())
as_json = flag("--json", "Print the result as JSON.", "as_json")
content_type = option(
    "--content-type TYPE", "The media type of the input.", unset="by each file's extension"
)
ignore = option(
    "--ignore FIELD",
    "Leave a field of the replies out of the comparison: a key at any depth, a CSV column's "
    "header, or a JSONPath such as '$.meta.took'. May be repeated.",
    multiple=True,
)


def verbose(help: str = "Show the server's log as it runs.") -> Decorator:
    """Add --verbose, received as `echo`: a function that shows a line of the log, or None."""

    def to_echo(_: click.Context, __: click.Parameter, is_on: bool) -> Echo:
        return terminal.show_log_line if is_on else None

    return flag("-v --verbose", help, "echo", callback=to_echo)


def settings(*fields: str) -> Decorator:
    """Add --env, and the flags for these fields of `Settings`, or for all the common ones.

    The command receives them all as `given`, a dict of the variables that the user has set.
    """
    chosen = {name: variables()[name] for name in fields or _FLAGS}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_variables(env: tuple[str, ...], **arguments: Any) -> None:
            given = dict(map(_parse_assignment, env))
            for name, variable in chosen.items():
                if (value := arguments.pop(name)) is not None:
                    flag = _FLAGS[name][0].split()[0]
                    given[variable.name] = str(variable.validator.parse(value, flag))
            command(given=given, **arguments)

        help = "Set any environment variable, as the SDK's env would. May be repeated."
        result = option("-e --env NAME=VALUE", help, multiple=True)(with_variables)
        for name, variable in reversed(chosen.items()):
            usage, help = _FLAGS[name]
            default = _DEFAULT_WORKERS if name == "min_workers" else variable.shown_default
            unset = f"{variable.name}, or {default}".replace("`", "")
            result = option(usage, help, name, unset)(result)
        return result

    return decorate


def sample(*, required: bool) -> Decorator:
    """Add the options of a sample request, received as `file`, `content_type` and `accept`."""
    path = click.Path(exists=True, dir_okay=False, path_type=Path)
    help, unset = "A file with the body of a sample request.", "" if required else "no request"
    file = option("-i --input", help, "file", unset, type=path, required=required)
    return lambda command: file(content_type(accept("the model's choice")(command)))


def accept(unset: str) -> Decorator:
    return option("--accept TYPE", "The media type to ask the model for.", unset=unset)


def inputs(help: str) -> Decorator:
    """Add --input with any number of paths, received as `inputs` and `more_inputs`.

    An option of click's takes a fixed number of values, so a hidden argument takes the others.
    """
    first = option("-i --input FILE...", help, "inputs", multiple=True, type=EXISTING)
    others = click.argument("more_inputs", metavar="", nargs=-1, type=EXISTING)
    return lambda command: others(first(command))


def require_folder_of(file: Path, usage: str) -> None:
    if not file.parent.is_dir():
        raise click.UsageError(f"The folder {file.parent} for {usage} does not exist.")


def environment(given: Mapping[str, str]) -> dict[str, str]:
    """Return the server's environment: this process's, with the command line's on top."""
    return {**os.environ, **given}


def single_model_environment(given: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for a command that serves one model, whatever the variables say."""
    return environment(given) | {"SAGEMAKER_MULTI_MODEL": "false"}


def read_settings(environ: Mapping[str, str]) -> Settings:
    return Settings.read(environ, UserConfig.read(environ).properties)


def _parse_assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise click.BadParameter(f"{text!r} must look like NAME=VALUE.", param_hint="--env")
    return name, value
