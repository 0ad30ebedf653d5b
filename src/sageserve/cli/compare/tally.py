"""Count the results of `compare`, and report them in words or as JSON."""

import contextlib
import dataclasses
import decimal
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sageserve.cli import terminal
from sageserve.cli.compare.cases import REASONS, Case, Skipped
from sageserve.cli.compare.differences import KINDS, MEASURES, Difference, Gap
from sageserve.cli.data_files import InputError
from sageserve.cli.terminal import counted, printable

_EXIT_DIFFERENT = 6

_MAX_SKIPPED_PERCENT = 1
# A gap is rounded up, so that the figure shown works as a tolerance.
_ROUNDING = decimal.Context(prec=3, rounding=decimal.ROUND_UP)


@dataclass
class _Examples:
    """The count of one kind of finding, its first few examples, and the hints given for it."""

    limit: int
    count: int = 0
    examples: list[dict[str, Any]] = field(default_factory=list)
    hints: Counter[str] = field(default_factory=Counter)

    def add(self, example: dict[str, Any], hint: str | None = None) -> None:
        self.count += 1
        if len(self.examples) < self.limit:
            self.examples.append(example)
        if hint:
            self.hints[hint] += 1


class Tally:
    """The findings so far. Its memory does not grow with the number of requests."""

    def __init__(self, examples: int) -> None:
        self.matched = 0
        self.warnings: list[str] = []
        self.error: str | None = None  # Why the run has ended early.
        self._differences = {kind: _Examples(examples) for kind in KINDS}
        self._skipped = {reason: _Examples(examples) for reason in REASONS}
        self._largest: dict[str, dict[str, Any]] = {}  # The largest gap of each measure.

    @property
    def different(self) -> int:
        return sum(group.count for group in self._differences.values())

    @property
    def compared(self) -> int:
        return self.matched + self.different

    @property
    def not_compared(self) -> int:
        return sum(group.count for group in self._skipped.values())

    @property
    def exit_code(self) -> int:
        if self.different:
            return _EXIT_DIFFERENT
        return InputError.exit_code if self._inconclusive_reason() else 0

    @contextlib.contextmanager
    def catching_input_errors(self) -> Iterator[None]:
        """Record an input error instead of raising it, so that earlier findings are reported."""
        try:
            yield
        except InputError as error:
            self.error = str(error)

    def add_match(self) -> None:
        self.matched += 1

    def add_difference(self, case: Case, found: Difference, hint: str | None) -> None:
        where = {"event_id": case.event_id, "source": case.source, "place": found.place}
        what = {"old": found.old, "new": found.new, "places": found.places}
        self._differences[found.kind].add(where | what, hint)

    def add_gaps(self, case: Case, gaps: dict[str, Gap]) -> None:
        for measure, gap in gaps.items():
            if measure not in self._largest or gap.size > self._largest[measure]["size"]:
                origin = {"event_id": case.event_id, "source": case.source}
                self._largest[measure] = dataclasses.asdict(gap) | origin

    def add_skipped(self, skipped: Skipped) -> None:
        self._skipped[skipped.reason].add({"source": skipped.source, "detail": skipped.detail})

    def add_warning(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": self.exit_code == 0,
            "compared": self.compared,
            "matched": self.matched,
            "different": self.different,
            "not_compared": self.not_compared,
            "largest_difference": {measure: self._largest.get(measure) for measure in MEASURES},
            "differences": {
                kind: {
                    "count": group.count,
                    "examples": group.examples,
                    "hints": [{"count": n, "text": text} for text, n in group.hints.most_common()],
                }
                for kind, group in self._differences.items()
            },
            "skipped": {
                reason: {"count": group.count, "examples": group.examples}
                for reason, group in self._skipped.items()
            },
            "warnings": self.warnings,
            "error": self.error,
        }

    def show(self) -> None:
        out = terminal.out
        for kind, group in self._differences.items():
            if group.count:
                out.print(f"Different {kind}: {group.count:,}", style="bold red")
                for example in group.examples:
                    _show_difference(example)
                for hint, count in group.hints.most_common():
                    out.print(f"  Hint for {count:,} of them: {hint}", style="yellow")
                out.print()
        for reason, group in self._skipped.items():
            if group.count:
                out.print(f"Not compared, {REASONS[reason]}: {group.count:,}", style="bold yellow")
                for example in group.examples:
                    out.print(printable(f"  {example['source']}: {example['detail']}"))
                out.print()
        self._show_largest()
        for warning in self.warnings:
            terminal.show_warning(warning, out)
        if self.error:
            terminal.show_error(self.error)
        out.print(self._verdict(), style="bold red" if self.exit_code else "bold green")

    def _show_largest(self) -> None:
        if not self._largest:
            return
        terminal.out.print("Largest difference between two numbers:", style="bold")
        for measure, option in MEASURES.items():
            if gap := self._largest.get(measure):
                size = float(_ROUNDING.create_decimal(repr(gap["size"])))
                where = f"at {gap['place']:.200} in {gap['source']}"
                line = f"  {measure} ({option}) {size:.2e}: {gap['old']} to {gap['new']}, {where}"
                terminal.out.print(printable(line))
        terminal.out.print()

    def _verdict(self) -> str:
        sentences = []
        if self.compared:
            total = counted(self.compared, "request")
            sentences.append(f"{self.matched:,} of {total} got the same reply.")
            if self.not_compared:
                sentences.append(f"{self.not_compared:,} more could not be compared.")
        if reason := self._inconclusive_reason():
            sentences.append(reason)
        return " ".join(sentences)

    def _inconclusive_reason(self) -> str | None:
        """Say why too little was compared for a pass, or return None if enough was."""
        if not self.compared:
            return "Nothing could be compared, so nothing is proved."
        if self.error:
            return "An error has left the rest untried."
        if 100 * self.not_compared > _MAX_SKIPPED_PERCENT * (self.compared + self.not_compared):
            return f"That is over {_MAX_SKIPPED_PERCENT}% of all, which is too many for a pass."
        if self._skipped["cut_short"].count:
            return "A file that is cut short may have lost any number, so this is no pass."
        return None


def _show_difference(example: dict[str, Any]) -> None:
    name, source = example["event_id"], example["source"]
    others = example["places"] - 1
    more = f", and {counted(others, 'other place')}" if others else ""
    for line in (
        f"  {name:.100} ({source})" if name else f"  {source}",
        f"    at   {example['place']:.200}{more}",
        f"    old  {example['old']}",
        f"    new  {example['new']}",
    ):
        terminal.out.print(printable(line))
