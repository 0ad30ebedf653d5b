"""`sageserve check`: a rehearsal of a deployment."""

import logging
import re
import sys
from pathlib import Path

import click

from sageserve.cli import options, terminal
from sageserve.cli.check import report
from sageserve.cli.check.rehearsal import examine
from sageserve.cli.sample import Sample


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
        terminal.show_json(report.as_json(found, code))
    else:
        report.show(found, code)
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
