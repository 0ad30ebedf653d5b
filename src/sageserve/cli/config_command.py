"""`sageserve config`: print the settings in force, and what TorchServe would be given."""

import logging
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
from rich.table import Column

from sageserve.cli import options, terminal
from sageserve.cli.data_files import is_s3
from sageserve.cli.hub_model import HubId, ModelArgument, fetch_configs, resolve_model
from sageserve.cli.model_folder import open_model, temp_folder
from sageserve.config.misspellings import misspellings
from sageserve.config.model import MODEL_NAME, ModelConfig, resolve_for
from sageserve.config.settings import IGNORED, Settings, variables
from sageserve.config.user import UserConfig
from sageserve.config.validators import SECRET
from sageserve.models.huggingface.language_model import is_language_model
from sageserve.models.layout.find import find_layout
from sageserve.server.engines import direct
from sageserve.server.engines.torchserve.config import EngineConfig, Paths
from sageserve.server.engines.torchserve.jvm import grpc_ports
from sageserve.system import machine

_WORKSPACE = Paths(Path("$TMPDIR/sageserve-run-XXXXXXXX"))  # A placeholder: each run has its own.


@click.command(short_help="Print the settings in force and TorchServe's config.properties.")
@click.argument("model", type=ModelArgument(), required=False)
@options.settings()
@options.as_json
def config(model: Path | HubId | None, given: dict[str, str], as_json: bool) -> None:
    """Print each setting's variable, value and source, then TorchServe's config.properties.

    Nothing is started. With a MODEL, its model-config.yaml counts too, and so do a language model's
    own defaults. Of a model on the Hub, only the config files are fetched. The direct engine has no
    config.properties.
    """
    folder, warnings = None, []
    if model is not None:
        folder, given = resolve_model(model, given)
        if isinstance(model, HubId) and (problem := fetch_configs(model, given, folder)):
            warnings.append(f"A language model's own defaults are not shown, since {problem}")
    environ = options.environment(given)
    user = UserConfig.read(environ)
    settings = Settings.read(environ, user.properties)
    gpus = len(machine.visible_gpus(environ)[: settings.number_of_gpu])
    settings, resolved = _resolve(folder, settings, user, gpus)
    resolved.check_engine(settings)
    rows = list(_rows(settings, resolved, given))
    warnings += [*resolved.warnings, *misspellings(environ)]
    warnings += [f"{name} is ignored: {why}." for name, why in IGNORED.items() if environ.get(name)]
    if settings.engine == "direct":
        properties = None
        warnings += direct.unused_settings(settings, user)
    else:
        ports = grpc_ports(settings.safe_ports, settings.port)
        only_model = None if settings.multi_model else resolved
        engine = EngineConfig(_WORKSPACE, user, only_model, gpus, ports, settings)
        properties = engine.render()
        warnings += engine.warnings()
    if as_json:
        terminal.show_json({"settings": rows, "properties": properties, "warnings": warnings})
        return

    names = Column("Variable", no_wrap=True)
    table = terminal.table(names, Column("Value", overflow="fold"), "Source")
    for row in rows:
        style = "dim" if row["source"] == "default" else "bold"
        table.add_row(row["variable"], _format_value(row["value"]), row["source"], style=style)
    terminal.show_table(table)
    if properties:
        terminal.out.print("\n# config.properties", style="bold")
        click.echo("# sageserve itself enforces the size and queue limits in the table above.")
        click.echo(properties.rstrip())
    for warning in warnings:
        terminal.show_warning(warning)


def _resolve(
    model: Path | None, settings: Settings, user: UserConfig, gpus: int
) -> tuple[Settings, ModelConfig]:
    """Work out the model's settings as the server would, from its files if it has any."""
    cores = machine.usable_cores()
    if model is None:
        return settings, resolve_for(settings, user, cores, gpus, MODEL_NAME, None)
    submitted = settings.submit_directory
    if submitted and is_s3(submitted):  # A script is not worth a download here.
        submitted = None
    with open_model(model) as source, temp_folder() as scratch:
        layout = find_layout(
            source.folder,
            program=settings.program,
            submit_directory=submitted,
            scratch=scratch,
            may_be_empty=bool(settings.hf_model_id),
        )
        file = layout.config_file
        resolved = resolve_for(settings, user, cores, gpus, MODEL_NAME, file)
        if settings.multi_model or not is_language_model(layout, settings.for_model(resolved.file)):
            return settings, resolved
        settings = settings.for_language_model()
        return settings, resolve_for(
            settings, user, cores, gpus, MODEL_NAME, file, shares_steps=True
        )


def _rows(
    settings: Settings, resolved: ModelConfig, given: Mapping[str, str]
) -> Iterator[dict[str, Any]]:
    """Yield each setting's variable, value and source. Secrets are masked."""
    for name, variable in variables().items():
        holder = resolved if name in resolved.sources else settings
        value, source = getattr(holder, name), holder.sources.get(name, "default")
        if name == "log_level":
            value = logging.getLevelName(value)
        elif name in ("max_batch_delay", "share_model") and value is None:
            value = "automatic"
        elif value and variable.validator is SECRET:
            value = "****"
        elif isinstance(value, range):
            value = f"{value[0]}-{value[-1]}"
        if source == variable.name:
            source = "command line" if source in given else "environment"
        yield {"variable": variable.name, "value": value, "source": source}


def _format_value(value: object) -> str:
    if value is None or value == ():
        return "-"
    if isinstance(value, tuple):
        return shlex.join(value)
    return str(value).lower() if isinstance(value, bool) else str(value)
