"""The counts of a comparison, with a few examples of each. Its size does not grow with them."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sageserve.cli import terminal
from sageserve.cli.compare.cases import REASONS, Case, Skipped
from sageserve.cli.compare.differences import KINDS, Difference
from sageserve.cli.inputs import InputError
from sageserve.cli.terminal import counted, printable

DIFFERENT = 6


@dataclass
class _Group:
    count: int = 0
    examples: list[dict[str, Any]] = field(default_factory=list)
    hints: Counter[str] = field(default_factory=Counter)


class Tally:
    def __init__(self, examples: int) -> None:
        self.matched = 0
        self.warnings: list[str] = []
        self.error: str | None = None  # Why the run has ended early.
        self._examples = examples
        self._differences = {kind: _Group() for kind in KINDS}
        self._skipped = {reason: _Group() for reason in REASONS}

    @property
    def different(self) -> int:
        return sum(group.count for group in self._differences.values())

    @property
    def compared(self) -> int:
        return self.matched + self.different

    @property
    def exit_code(self) -> int:
        if self.different:
            return DIFFERENT
        return 0 if self.matched and not self.error else InputError.exit_code

    @contextlib.contextmanager
    def keeping_counts(self) -> Iterator[None]:
        """If the old replies give out after an hour, that hour's findings are still reported."""
        try:
            yield
        except InputError as error:
            self.error = str(error)

    def add_difference(self, case: Case, found: Difference, hint: str | None) -> None:
        group = self._differences[found.kind]
        self._add(
            group, event_id=case.event_id, source=case.source, place=found.place, old=found.old,
            new=found.new, places=found.places,
        )  # fmt: skip
        if hint:
            group.hints[hint] += 1

    def add_skipped(self, skipped: Skipped) -> None:
        self._add(self._skipped[skipped.reason], source=skipped.source, detail=skipped.detail)

    def _add(self, group: _Group, **example: Any) -> None:
        group.count += 1
        if len(group.examples) < self._examples:
            group.examples.append(example)

    def as_json(self) -> dict[str, Any]:
        return {
            "ok": self.exit_code == 0,
            "compared": self.compared,
            "matched": self.matched,
            "different": self.different,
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
        for warning in self.warnings:
            terminal.show_warning(warning, out)
        if self.error:
            terminal.show_error(self.error)
        out.print(self._verdict(), style="bold red" if self.exit_code else "bold green")

    def _verdict(self) -> str:
        if not self.compared:
            return "Nothing could be compared, so nothing is proved."
        verdict = f"{self.matched:,} of {counted(self.compared, 'request')} got the same reply."
        if skipped := sum(group.count for group in self._skipped.values()):
            verdict += f" {skipped:,} more could not be compared."
        return f"{verdict} An error has left the rest untried." if self.error else verdict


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
