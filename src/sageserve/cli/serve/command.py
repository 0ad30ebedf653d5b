"""`sageserve serve`: the server on loopback, for curl and for boto3."""

from pathlib import Path

import click
import uvloop

from sageserve.cli import options
from sageserve.cli.hub_model import HubId, resolve_model
from sageserve.cli.options import flag, option


@click.command(short_help="Serve a model on this machine, for curl and for boto3.")
@options.model
@option(
    "-p --port",
    "The port to listen on. 0 takes any free one.",
    unset="SAGEMAKER_BIND_TO_PORT, or 8080",
    type=click.IntRange(0, 65535),
)
@flag(
    "--reload",
    "Restart the server when a file in MODEL changes, apart from .log files and editors' backups. "
    "Requests wait for the new server.",
)
@flag(
    "--multi-model",
    "Take MODEL for a folder of models, and load each when a call first names it as TargetModel.",
)
@options.settings()
def serve(
    model: Path | HubId, port: int | None, reload: bool, multi_model: bool, given: dict[str, str]
) -> None:
    """Serve MODEL on 127.0.0.1 until Ctrl-C.

    Beside the container's routes, it answers boto3's sagemaker-runtime client: pass its address
    as endpoint_url, with any endpoint name and any credentials. Requests pass through a proxy, so
    measure speed with `sageserve tune`.

    \b
      sageserve serve my-model --reload
      sageserve serve distilbert/distilgpt2
      sageserve serve my-models --multi-model
    """
    # Imported here, so that the other commands need not wait for aiohttp.
    from sageserve.cli.serve.local_endpoint import LocalEndpoint

    if multi_model:
        given["SAGEMAKER_MULTI_MODEL"] = "true"
    is_multi_model = options.read_settings(options.environment(given)).multi_model
    if is_multi_model and (isinstance(model, HubId) or not model.is_dir()):
        raise click.UsageError(
            f"A multi-model server needs a folder of models, and {model} is not a folder."
        )
    name = str(model)
    model, given = resolve_model(model, given)
    environ = options.environment(given)
    settings = options.read_settings(environ)
    endpoint = LocalEndpoint(model, name, environ, settings, reload)
    uvloop.run(endpoint.run(settings.port if port is None else port))
