"""Arguments that several commands take."""

import functools
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import click

from sageserve.config.settings import Settings, variables
from sageserve.config.user import UserConfig

Command = Callable[..., None]

EXISTING = click.Path(exists=True, path_type=Path)
model = click.argument("model", type=EXISTING)
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
verbose = click.option("-v", "--verbose", is_flag=True, help="Show the server's log as it runs.")

# The flags that stand for a variable, by its field in `Settings`.
_FLAGS = {
    "engine": ("--engine", "torchserve|direct", "direct needs no Java."),
    "program": ("--program", "FILE", "The inference script, if not inference.py."),
    "min_workers": ("--workers", "N", "Worker processes."),
    "worker_concurrency": ("--concurrency", "N", "Requests that each worker runs at once."),
    "batch_size": ("--batch-size", "N", "The most requests in one batch."),
    "max_batch_delay": ("--batch-delay", "MS", "How long to wait for a batch to fill."),
    "batch_mode": ("--batch-mode", "loop|concat", "concat needs rows that are independent."),
    "response_timeout": ("--timeout", "SECONDS", "How long a request may run."),
}


def settings(*fields: str) -> Callable[[Command], Command]:
    """Add --env and flags for these settings, or for all the common ones.

    The command gets `given`, the variables that they amount to.
    """
    chosen = {name: variables()[name] for name in fields or _FLAGS}

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def with_variables(env: tuple[str, ...], **arguments: Any) -> None:
            given = dict(map(_assignment, env))
            for name, variable in chosen.items():
                if (value := arguments.pop(name)) is not None:
                    given[variable.name] = str(variable.kind.parse(value, _FLAGS[name][0]))
            command(given=given, **arguments)

        result: Command = click.option(
            "-e", "--env", multiple=True, metavar="NAME=VALUE",
            help="Set any variable, as the SDK's env would. May be repeated.",
        )(with_variables)  # fmt: skip
        for name, variable in reversed(chosen.items()):
            flag, metavar, help = _FLAGS[name]
            option = click.option(flag, name, metavar=metavar, help=f"{help} [{variable.name}]")
            result = option(result)
        return result

    return decorate


def sample(*, required: bool) -> Callable[[Command], Command]:
    file = click.option(
        "-i", "--input", "input_file", required=required,
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="The body of a sample request.",
    )  # fmt: skip
    content_type = click.option(
        "--content-type", metavar="TYPE", help="Its media type. [default: by the file's extension]"
    )
    accept = click.option("--accept", metavar="TYPE", help="The media type to ask for.")
    return lambda command: file(content_type(accept(command)))


def environment(given: Mapping[str, str]) -> dict[str, str]:
    return {**os.environ, **given}


def read_settings(environ: Mapping[str, str]) -> Settings:
    return Settings.read(environ, UserConfig.read(environ).properties)


def _assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise click.BadParameter(f"{text!r} must look like NAME=VALUE.", param_hint="--env")
    return name, value
