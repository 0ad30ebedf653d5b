"""`sageserve optimize`: its options, and finding the model's files."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import click

from sageserve.cli import options, terminal
from sageserve.cli.child import Child, Echo
from sageserve.cli.compare.cases import Case, Skipped, open_capture, read_inputs
from sageserve.cli.compare.differences import IgnoredFields
from sageserve.cli.hub_model import HubId, resolve_model
from sageserve.cli.model_folder import ModelFolder, open_model, temp_folder
from sageserve.cli.optimize.drift import DEFAULT_AGREEMENT, DEFAULT_ERROR_SHARE, MAX_CLASSES, Bounds
from sageserve.cli.optimize.folders import Folders, check_output
from sageserve.cli.optimize.job import Candidate
from sageserve.cli.optimize.samples import first_records
from sageserve.cli.optimize.search import MIN_INT8_RECORDS, Search, require_records
from sageserve.cli.optimize.trials import Criteria
from sageserve.cli.options import FiniteRange, option
from sageserve.errors import ModelError
from sageserve.models.files import by_name, entries, mirror
from sageserve.models.layout.find import find_layout

_EXIT_NOTHING_FASTER = 5


@click.command(short_help="Make a model faster, and prove that its answers are the same.")
@options.model
@options.inputs(
    "The records: files with a request's body, or folders of them. Each line of a JSON Lines file "
    "is one record."
)
@option(
    "--capture PATH",
    "Take the records from a data capture instead: a file, a folder or an s3:// prefix.",
)
@options.content_type
@options.accept("that of the captured reply; with --input, the model's choice")
@option(
    "-o --output DIR",
    "The new folder that gets a copy of the model with its optimized form.",
    required=True,
    type=click.Path(path_type=Path),
)
@option(
    "--tolerance SHARE",
    "How far a float may move, as a share of the largest in its field. All else must be equal. A "
    "model in half precision needs about 0.01.",
    default=1e-4,
    type=FiniteRange(0, 1),
)
@options.ignore
@options.flag(
    "--int8",
    "Also try candidates that are rounded to 8 bits, whose answers do change. This needs a CPU "
    f"and at least {MIN_INT8_RECORDS} different records. The next three options bound the change.",
)
@option(
    "--min-cosine N",
    "The lowest cosine that a list of floats may have with the original's.",
    default=0.97,
    type=FiniteRange(-1, 1),
)
@option(
    "--min-agreement SHARE",
    "The share of each field's labels that must stay the same. A label is a text, a whole number, "
    "the best of a ranking, or the place of a list's largest float.",
    unset=f"{DEFAULT_AGREEMENT}; none for a list of over {MAX_CLASSES} floats",
    type=FiniteRange(0, 1),
)
@option(
    "--max-error N",
    "How far any float may move.",
    unset=f"{DEFAULT_ERROR_SHARE:.0%} of the largest in its field, as a mean for lists and scores",
    type=FiniteRange(0),
)
@option(
    "--limit N",
    "The most records to use. Fewer are used if they are large or slow to answer.",
    default=200,
    type=click.IntRange(1),
)
@option(
    "--budget SECONDS",
    "The most time to spend, apart from a download.",
    default=900,
    type=FiniteRange(1, 86400),
)
@options.settings()
@options.verbose("Show the servers' logs and the exporters' output.")
@options.as_json
def optimize(
    model: Path | HubId,
    more_inputs: tuple[Path, ...],
    inputs: tuple[Path, ...],
    capture: str | None,
    content_type: str | None,
    accept: str | None,
    output: Path,
    tolerance: float,
    ignore: tuple[str, ...],
    int8: bool,
    min_cosine: float,
    min_agreement: float | None,
    max_error: float | None,
    limit: int,
    budget: float,
    given: dict[str, str],
    echo: Echo,
    as_json: bool,
) -> None:
    """Convert MODEL for ONNX Runtime and AOTInductor, and write the fastest that answers alike.

    Each candidate is served beside the original, and gets the same requests. If none is at least
    1.1 times as fast, nothing is written and the exit code is 5. Run it on the kind of machine
    that you will deploy to, with your endpoint's settings and nothing else running.

    \b
      sageserve optimize my-model --input samples/ --output my-model-fast
      sageserve optimize my-model --capture s3://bucket/capture --int8 --output my-model-int8
    """
    items = _read_samples(capture, inputs, more_inputs, content_type, accept)
    cases = first_records(items, limit, splits_lines=int8 or not capture)
    require_records(len(cases), MIN_INT8_RECORDS if int8 else 1)
    bounds = Bounds(min_cosine, min_agreement, max_error)
    criteria = Criteria(tolerance, bounds, IgnoredFields(ignore))
    candidates = [each for each in Candidate if int8 or each.is_exact]
    model, given = resolve_model(model, given)
    check_output(output, model)
    environ = options.single_model_environment(given)
    with open_model(model) as source, temp_folder() as work:
        folders = Folders(_model_files(source, environ, work), work)
        environ.pop("HF_MODEL_ID", None)  # The output holds the model's files.
        deadline = time.monotonic() + budget
        with terminal.steps() as announce:
            search = Search(folders, environ, cases, candidates, criteria, deadline, echo, announce)
            report = search.run(work, output)
    if as_json:
        terminal.show_json(report.as_json(output))
    else:
        report.show(output)
    sys.exit(0 if report.best else _EXIT_NOTHING_FASTER)


def _read_samples(
    capture: str | None,
    inputs: tuple[Path, ...],
    more_inputs: tuple[Path, ...],
    content_type: str | None,
    accept: str | None,
) -> Iterator[Case | Skipped]:
    if inputs and not capture:
        return read_inputs([*inputs, *more_inputs], content_type, accept)
    if not capture or inputs or more_inputs or content_type:
        raise click.UsageError(
            "Give either --input FILE... or --capture PATH. Only the first takes --content-type."
        )
    return open_capture(capture, accept)


def _model_files(source: ModelFolder, environ: dict[str, str], work: Path) -> ModelFolder:
    """Return the folder with the model's files, which may lie in a .mar or on the Hub."""
    settings = options.read_settings(environ)
    if settings.hf_model_id:
        return _download(source, environ, work)
    (scratch := work / "unpacked").mkdir()
    try:
        layout = find_layout(
            source.folder,
            program=settings.program,
            submit_directory=settings.submit_directory,
            scratch=scratch,
        )
    except ModelError as error:
        error.reword(source.with_user_paths(str(error)))
        raise
    return ModelFolder(layout.root, source.origin)


def _download(source: ModelFolder, environ: dict[str, str], work: Path) -> ModelFolder:
    """Have a server fetch a Hub model. It is copied, since the server's cache may end with it."""
    if entries(source.folder):
        raise ModelError(
            f"{source.origin} has files of its own beside HF_MODEL_ID, and the output must be one "
            "folder. Put the Hub model's files into that folder, and unset HF_MODEL_ID."
        )
    with Child(source, environ) as child, terminal.spinner("Downloading the model"):
        child.wait_until_ready()
        downloaded = Path(child.facts()["load"]["pretrained"])
        mirror(by_name(downloaded), work / "downloaded", copies=lambda _: True)
    return ModelFolder(work / "downloaded", Path(environ["HF_MODEL_ID"]))
