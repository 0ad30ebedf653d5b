"""`sageserve compare`: check that a model answers as the old endpoint did."""

import functools
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from sageserve.cli import limits, options, terminal
from sageserve.cli.child import Echo
from sageserve.cli.compare.cases import Case, OtherServer, Skipped, open_capture, read_inputs
from sageserve.cli.compare.differences import AllIgnored, Comparer, IgnoredFields, status_of
from sageserve.cli.compare.hints import hint_for
from sageserve.cli.compare.tally import Tally
from sageserve.cli.feeder import Feeder, in_order, start_feeder
from sageserve.cli.hub_model import HubId, resolve_model
from sageserve.cli.options import option
from sageserve.cli.sample import Response
from sageserve.cli.terminal import printable

_tolerance = functools.partial(option, type=options.FiniteRange(0))


@click.command(short_help="Compare a model's replies with recorded ones, or another server's.")
@options.model
@option(
    "--capture PATH",
    "Take the requests and the old replies from a data capture: a file, a folder or an s3:// "
    "prefix.",
)
@option(
    "--against URL",
    "Take the old replies from this running container. A URL with no path means /invocations.",
)
@options.inputs("For --against, the requests' bodies: files, or folders of them.")
@options.content_type
@options.accept("that of the captured reply; with --against, the model's choice")
@_tolerance(
    "--rtol FLOAT",
    "The relative tolerance. Two numbers match if |new - old| <= atol + rtol * |old|.",
    default=1e-5,
)
@_tolerance("--atol FLOAT", "The absolute tolerance. Whole numbers get only this.", default=1e-6)
@options.ignore
@option("--limit N", "Stop after N requests.", unset="all", type=click.IntRange(1))
@option(
    "--examples N", "How many differences of each kind to show.", default=3, type=click.IntRange(0)
)
@options.settings()
@options.verbose()
@options.as_json
def compare(
    model: Path | HubId,
    more_inputs: tuple[Path, ...],
    capture: str | None,
    against: str | None,
    inputs: tuple[Path, ...],
    content_type: str | None,
    accept: str | None,
    rtol: float,
    atol: float,
    ignore: tuple[str, ...],
    limit: int | None,
    examples: int,
    given: dict[str, str],
    echo: Echo,
    as_json: bool,
) -> None:
    """Send MODEL the requests that an endpoint got, and compare the replies by value.

    The old replies come from SageMaker's data capture, or from a running container. The exit code
    is 6 if any reply differs, and 4 if over 1% of the requests could not be compared.

    \b
      sageserve compare my-model --capture s3://bucket/capture/my-endpoint --limit 1000
      sageserve compare my-model --against http://127.0.0.1:8080 --input samples/*.json
    """
    model, given = resolve_model(model, given)
    comparer = Comparer(rtol, atol, IgnoredFields(ignore))
    other = None
    items: Iterator[Case | Skipped]
    if capture and not (against or inputs or more_inputs or content_type):
        items = open_capture(capture, accept)
    elif against and inputs and not capture:
        other = OtherServer(against)
        items = read_inputs([*inputs, *more_inputs], content_type, accept)
        other.require_reachable()
    else:
        raise click.UsageError(
            "Give either one --capture PATH, or --against URL with --input FILE... "
            "Only the second takes --content-type."
        )

    tally = Tally(examples)
    cases = itertools.islice(_replayable(items, tally), limit)
    with terminal.spinner("Looking for the first request"):
        first = next(cases, None)  # With no request to send, the model need not be loaded.
    if first:
        environ = options.single_model_environment(given)
        with start_feeder(model, environ, echo) as feeder, tally.catching_input_errors():
            _Replay(feeder, other, comparer, tally).run(itertools.chain([first], cases), limit)
    if tally.compared:
        for text in comparer.ignored.unused:
            tally.add_warning(
                f"--ignore {printable(text)} matched nothing. Give a key's name, or a path from $."
            )
    if as_json:
        terminal.show_json(tally.as_json())
    else:
        tally.show()
    sys.exit(tally.exit_code)


def _replayable(items: Iterator[Case | Skipped], tally: Tally) -> Iterator[Case]:
    """Yield the cases and count the rest. After a read error, requests in flight still count."""
    with tally.catching_input_errors():
        for item in items:
            if isinstance(item, Skipped):
                tally.add_skipped(item)
            else:
                yield item


@dataclass(frozen=True)
class _Replay:
    """Sends the cases to the model, and tallies how each reply compares with the old one."""

    feeder: Feeder
    other: OtherServer | None
    comparer: Comparer
    tally: Tally

    def run(self, cases: Iterator[Case], limit: int | None) -> None:
        child, tally = self.feeder.child, self.tally
        load = child.facts()["load"]
        hooks = None if load["mode"] == "native" else load["hooks"]
        # The other server may be in use, and the old toolkit mixes up the headers of a batch.
        threads = 1 if self.other else self.feeder.threads
        budget = self.feeder.workers * limits.PAYLOAD_BYTES
        with terminal.progress_bar("Comparing", limit) as update:
            for case, (old, new) in in_order(self._replies, cases, threads, Case.size, budget):
                self._count(case, old, new, hooks)
                if not new.ok and (advice := child.path_advice(new.message)):
                    tally.add_warning(advice)
                label = f"{tally.matched:,} match, {tally.different:,} differ"
                update(description=label, advance=1)

    def _replies(self, case: Case) -> tuple[Response, Response]:
        old = self.other.send(case.sample, self.feeder.timeout) if self.other else case.recorded
        assert old
        return old, self.feeder.send(case.sample)

    def _count(self, case: Case, old: Response, new: Response, hooks: list[str] | None) -> None:
        tally = self.tally
        # Two equal failures are no match, or a wrong --content-type would make a pass.
        if old.status == new.status and not new.ok:
            tally.add_skipped(Skipped(case.source, "both_failed", status_of(new)))
            return
        try:
            comparison = self.comparer.compare(old, new)
        except AllIgnored:
            tally.add_skipped(Skipped(case.source, "all_ignored", "--ignore leaves nothing of it"))
            return
        tally.add_gaps(case, comparison.gaps)
        if found := comparison.difference:
            tally.add_difference(case, found, hint_for(found, case.sample, old, new, hooks))
        else:
            tally.add_match()
