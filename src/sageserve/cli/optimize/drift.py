"""Measure how far a candidate's replies lie from the original's, in the model's own terms."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sageserve.cli.compare.differences import IgnoredFields, pairs, parse
from sageserve.cli.sample import Response

MAX_CLASSES = 100  # A longer vector may be an embedding, whose largest entry means nothing.
DEFAULT_AGREEMENT = 0.95
DEFAULT_ERROR_SHARE = 0.05

FieldPath = tuple[str, ...]  # The keys that lead to a field. A list's items are all one field.
Replies = tuple[str, Response, Response]  # A record's name, and its old and its new reply.


@dataclass(frozen=True)
class Bounds:
    """How much a quantized candidate may drift. With None, the replies' form decides."""

    cosine: float
    agreement: float | None
    error: float | None


@dataclass
class _FloatErrors:
    """The errors of the floats in one field."""

    count: int = 0
    largest: float = 0
    largest_error: float = 0
    total_error: float = 0
    is_standalone: bool = False  # The floats are in no vector, and are not a label's score.

    def add(self, old: float, new: float, is_standalone: bool) -> None:
        self.count += 1
        self.is_standalone |= is_standalone
        if math.isfinite(old):
            self.largest = max(self.largest, abs(old))
        if old != new and not (math.isnan(old) and math.isnan(new)):
            error = abs(new - old) if math.isfinite(new - old) else math.inf
            self.largest_error = max(self.largest_error, error)
            self.total_error += error

    def share(self, error: float) -> float:
        """Return an error as a share of the largest number."""
        if not self.largest:
            return math.inf if error else 0
        return error / self.largest

    @property
    def drift_share(self) -> float:
        """The share that the default bound applies to.

        For vectors and scores that is the mean error, since one score near a boundary may move far.
        Standalone floats have no cosine or label to guard them, so there it is the largest.
        """
        return self.share(
            self.largest_error if self.is_standalone else self.total_error / self.count
        )


class Drift:
    """The differences between two servers' replies to the same records."""

    def __init__(self, replies: Sequence[Replies], ignored: IgnoredFields, are_embeddings: bool):
        self.records = len(replies)
        self.cosine: float | None = None  # The lowest cosine of any vector.
        self._are_embeddings = are_embeddings
        self._unequal: str | None = None  # The first record that differs in more than its floats.
        self._unreadable: str | None = None  # The first record whose drift cannot be measured.
        self._numbers: dict[FieldPath, _FloatErrors] = defaultdict(_FloatErrors)
        # Each label of a field, as whether it is the same.
        self._labels: dict[FieldPath, list[bool]] = defaultdict(list)
        self._long_vectors: set[FieldPath] = set()
        for source, old, new in replies:
            if (old.status, old.content_type) != (new.status, new.content_type):
                self._unreadable = self._unreadable or source
            elif old.ok:
                self._add_bodies(source, old, new, ignored)

    @property
    def largest_error(self) -> float:
        return max((each.largest_error for each in self._numbers.values()), default=0)

    @property
    def agreement(self) -> float | None:
        """The share of the labels that are the same, in the field where that is lowest."""
        return min(map(statistics.fmean, self._labels.values()), default=None)

    def beyond_rounding(self, tolerance: float) -> str | None:
        """Say how the replies differ, unless only by rounding."""
        if source := self._unreadable or self._unequal:
            return f"another reply to {source}"
        share = max((each.share(each.largest_error) for each in self._numbers.values()), default=0)
        if share > tolerance:
            return f"a number moves by {share:.1e} of its field's largest (--tolerance)"
        return None

    def beyond(self, bounds: Bounds) -> str | None:
        """Name the first bound that the drift breaks."""
        if self._unreadable:
            return f"another reply to {self._unreadable}, whose drift cannot be measured"
        if self.cosine is not None and self.cosine < bounds.cosine:
            return f"a cosine below {bounds.cosine:g} (--min-cosine)"
        for keys, labels in self._labels.items():
            default = 0 if keys in self._long_vectors else DEFAULT_AGREEMENT
            least = default if bounds.agreement is None else bounds.agreement
            if statistics.fmean(labels) < least:
                return f"under {100 * least:g}% the same top label (--min-agreement)"
        if bounds.error is not None:
            is_over = self.largest_error > bounds.error
            return f"an error over {bounds.error:g} (--max-error)" if is_over else None
        if any(each.drift_share > DEFAULT_ERROR_SHARE for each in self._numbers.values()):
            return f"errors over {DEFAULT_ERROR_SHARE:.0%} of the largest number (--max-error)"
        return None

    def _add_bodies(
        self, source: str, old: Response, new: Response, ignored: IgnoredFields
    ) -> None:
        try:
            before, after = parse(old.body, old.content_type), parse(new.body, new.content_type)
        except ValueError:
            if old.body != new.body:
                self._unreadable = self._unreadable or source
            return
        before.remove(ignored)
        after.remove(ignored)
        if not all(map(_may_be_rounding, pairs(before.value, after.value))):
            self._unequal = self._unequal or source
        if before.dtype != after.dtype:
            self._unreadable = self._unreadable or source
        self._add(before.value, after.value, ())

    def _add(self, old: Any, new: Any, keys: FieldPath, is_score: bool = False) -> None:
        """Walk two values together, and count each part as a float, a vector or a label."""
        if type(old) is type(new) is float:
            self._numbers[keys].add(old, new, is_standalone=not is_score)
        elif _is_vector(old) and _is_vector(new) and len(old) == len(new):
            self._add_vector(old, new, keys)
        elif _is_ranking(old) and _is_ranking(new):
            self._add_ranking(old, new, keys)
        elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            for before, after in zip(old, new, strict=True):
                self._add(before, after, keys)
        elif isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
            has_label = any(isinstance(each, str) for each in old.values())
            for key in old:
                self._add(old[key], new[key], (*keys, key), has_label and key == "score")
        elif isinstance(old, list | dict):  # A reply of another shape counts as one wrong label.
            self._labels[keys].append(False)
            return
        else:
            self._labels[keys].append(old == new)
        if isinstance(old, list) and old and isinstance(old[0], dict) and not _is_ranking(old):
            self._labels[keys].append(True)  # The entities of a text are as many as before.

    def _add_vector(self, old: list[float], new: list[float], keys: FieldPath) -> None:
        for before, after in zip(old, new, strict=True):
            self._numbers[keys].add(before, after, is_standalone=False)
        norms = math.hypot(*old) * math.hypot(*new)
        cosine = sum(a * b for a, b in zip(old, new, strict=True)) / norms if norms else math.nan
        if math.isnan(cosine):
            cosine = float(repr(old) == repr(new))
        self.cosine = min(cosine, 1 if self.cosine is None else self.cosine)
        if not self._are_embeddings:
            self._labels[keys].append(old.index(max(old)) == new.index(max(new)))
        if len(old) > MAX_CLASSES:
            self._long_vectors.add(keys)

    def _add_ranking(self, old: list[Any], new: list[Any], keys: FieldPath) -> None:
        """Compare the best of two lists of labels with scores, and the scores of equal labels."""
        before, after = (dict(_scores(side)) for side in (old, new))
        self._labels[keys].append(next(iter(before)) == next(iter(after)))
        for label in before.keys() & after.keys():
            self._numbers[(*keys, "score")].add(before[label], after[label], is_standalone=False)


def _may_be_rounding(pair: tuple[object, Any, Any]) -> bool:
    _, old, new = pair
    return type(old) is type(new) and (type(old) is float or old == new)


def _is_vector(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and all(type(each) is float for each in value)


def _is_ranking(value: Any) -> bool:
    """Whether a list has alternatives with their scores, the best first, as pipelines give them."""
    if not (isinstance(value, list) and value and all(map(_is_scored, value))):
        return False
    labels, scores = zip(*_scores(value), strict=True)
    return len(set(labels)) == len(labels) and list(scores) == sorted(scores, reverse=True)


def _is_scored(item: Any) -> bool:
    has_score = isinstance(item, dict) and type(item.get("score")) is float
    return has_score and len(item) > 1 and "start" not in item  # Entities are no alternatives.


def _scores(ranking: list[Any]) -> Iterator[tuple[str, float]]:
    for item in ranking:
        yield repr({**item, "score": None}), item["score"]
