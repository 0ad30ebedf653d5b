"""A request to replay, or the reason why a line of a capture gives none."""

from dataclasses import dataclass

from sageserve.cli.sample import Response, Sample


@dataclass(frozen=True)
class Case:
    source: str  # The file, and the line in it.
    event_id: str | None
    sample: Sample
    recorded: Response | None = None


@dataclass(frozen=True)
class Skipped:
    source: str
    reason: str  # A key of REASONS.
    detail: str


REASONS = {
    "damaged": "damaged",
    "cut_short": "cut short",  # One such entry stands for an unknown number of requests.
    "one_sided": "one-sided",
    "both_failed": "failed on both sides",
    "all_ignored": "with every value ignored",
}
