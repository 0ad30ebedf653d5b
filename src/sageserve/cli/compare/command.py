"""`sageserve compare`: does the model answer as the old endpoint did?"""

import itertools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import click
from rich import progress

from sageserve.cli import limits, options, terminal
from sageserve.cli.compare.against import OtherServer, read_inputs
from sageserve.cli.compare.capture import Case, Skipped, read_capture
from sageserve.cli.compare.hints import Evidence, hint_for
from sageserve.cli.compare.tally import Tally
from sageserve.cli.comparer import AllIgnored, Comparer, IgnoredFields, status_of
from sageserve.cli.feeder import Feeder, in_order, start_feeder
from sageserve.cli.sample import Response, media_headers
from sageserve.cli.terminal import printable


def _tolerance(_: click.Context, __: click.Parameter, value: float) -> float:
    if not 0 <= value < math.inf:
        raise click.BadParameter(f"{value} must be a finite number, and not negative.")
    return value


@click.command(short_help="Compare a model's replies with recorded ones, or another server's.")
@options.model
@click.argument("more_inputs", metavar="", nargs=-1, type=options.EXISTING)
@click.option(
    "--capture", metavar="PATH", help="Data capture: a file, a folder or an s3:// prefix."
)
@click.option("--against", metavar="URL", help="A running container, such as the old image.")
@click.option(
    "-i", "--input", "inputs", metavar="FILE...", multiple=True, type=options.EXISTING,
    help="For --against: requests' bodies, or folders of them.",
)  # fmt: skip
@click.option("--content-type", metavar="TYPE", help="Their type. [default: by the extension]")
@click.option("--accept", metavar="TYPE", help="The type to ask for. [default: the recorded one]")
@click.option(
    "--rtol", default=1e-5, show_default=True, callback=_tolerance,
    help="How far a number may move, as a share of the old one.",
)  # fmt: skip
@click.option(
    "--atol", default=1e-6, show_default=True, callback=_tolerance,
    help="How far it may move beyond that. Whole numbers get only this.",
)  # fmt: skip
@click.option(
    "--ignore", metavar="FIELD", multiple=True,
    help="A field's name or a JSONPath to leave out. May be repeated.",
)  # fmt: skip
@click.option("--limit", metavar="N", type=click.IntRange(1), help="Stop after N requests.")
@click.option(
    "--examples", default=3, show_default=True, metavar="N", type=click.IntRange(0),
    help="How many differences of each kind to show.",
)  # fmt: skip
@options.settings()
@options.verbose
@options.as_json
def compare(
    model: Path, more_inputs: tuple[Path, ...], capture: str | None, against: str | None,
    inputs: tuple[Path, ...], content_type: str | None, accept: str | None, rtol: float,
    atol: float, ignore: tuple[str, ...], limit: int | None, examples: int, given: dict[str, str],
    verbose: bool, as_json: bool,
) -> None:  # fmt: skip
    """Send MODEL the requests that an endpoint got, and compare the replies by value.

    The old replies come from SageMaker's data capture, or from a running container. Differences
    exit with 6, and it is no pass if over 1% of the requests could not be compared.

    \b
      sageserve compare my-model --capture s3://bucket/capture/my-endpoint --limit 1000
      sageserve compare my-model --against http://127.0.0.1:8080 --input samples/*.json
    """
    comparer = Comparer(rtol, atol, IgnoredFields(ignore))
    other = None
    items: Iterator[Case | Skipped]
    if capture and not (against or inputs or more_inputs or content_type):
        media_headers(None, accept)
        if not (capture.lower().startswith("s3://") or os.path.lexists(capture)):
            raise click.UsageError(f"--capture {printable(capture)} does not exist.")
        items = read_capture(capture, accept)
    elif against and inputs and not capture:
        other = OtherServer(against)
        items = read_inputs([*inputs, *more_inputs], content_type, accept)
        other.check()
    else:
        raise click.UsageError(
            "Give either one --capture PATH, or --against URL with --input FILE... "
            "Only the second takes --content-type."
        )

    tally = Tally(examples)
    cases = itertools.islice(_replayable(items, tally), limit)
    with terminal.spinner("Looking for the first request"):
        first = next(cases, None)  # Without one, the model's load would be for nothing.
    if first:
        with (
            start_feeder(model, options.environment(given), verbose) as feeder,
            tally.keeping_counts(),
        ):
            _replay(itertools.chain([first], cases), feeder, other, comparer, tally, limit)
    if tally.compared:
        tally.warnings += [
            f"--ignore {printable(text)} matched nothing. Give a key's name, or a path from $."
            for text in comparer.ignored.unused
        ]
    if as_json:
        terminal.show_json(tally.as_json())
    else:
        tally.show()
    sys.exit(tally.exit_code)


def _replayable(items: Iterator[Case | Skipped], tally: Tally) -> Iterator[Case]:
    with tally.keeping_counts():  # Here too, so that the requests in flight are still judged.
        for item in items:
            if isinstance(item, Skipped):
                tally.add_skipped(item)
            else:
                yield item


def _replay(
    cases: Iterator[Case], feeder: Feeder, other: OtherServer | None, comparer: Comparer,
    tally: Tally, limit: int | None,
) -> None:  # fmt: skip
    def answer(case: Case) -> tuple[Response, Response]:
        old = other.send(case.sample, feeder.timeout) if other else case.recorded
        assert old
        return old, feeder.send(case.sample)

    def size(case: Case) -> int:
        return len(case.sample.body) + len(case.recorded.body if case.recorded else b"")

    load = feeder.child.facts()["load"]
    hooks = None if load["mode"] == "native" else load["hooks"]
    # The other server may be in use, and the old toolkit mixes up the headers of a batch.
    threads = 1 if other else feeder.threads
    answered = in_order(answer, cases, threads, size, feeder.workers * limits.PAYLOAD_BYTES)
    with terminal.live(progress.BarColumn(20), progress.TimeElapsedColumn()) as line:
        task = line.add_task("Comparing", total=limit)
        for case, (old, new) in answered:
            _judge(case, old, new, comparer, hooks, tally)
            advice = None if new.ok else feeder.child.path_advice(new.message)
            if advice and advice not in tally.warnings:
                tally.warnings.append(advice)
            label = f"{tally.matched:,} match, {tally.different:,} differ"
            line.update(task, description=label, advance=1)


def _judge(
    case: Case, old: Response, new: Response, comparer: Comparer, hooks: list[str] | None,
    tally: Tally,
) -> None:  # fmt: skip
    if old.status == new.status and not new.ok:  # A wrong --content-type must not make a pass.
        tally.add_skipped(Skipped(case.source, "both_failed", status_of(new)))
        return
    try:
        comparison = comparer.compare(old, new)
    except AllIgnored:
        tally.add_skipped(Skipped(case.source, "all_ignored", "--ignore leaves nothing of it"))
        return
    tally.add_gaps(case, comparison.gaps)
    if found := comparison.difference:
        tally.add_difference(case, found, hint_for(Evidence(found, case.sample, old, new, hooks)))
    else:
        tally.matched += 1
