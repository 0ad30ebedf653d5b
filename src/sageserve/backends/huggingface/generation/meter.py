"""Tells the server how a request's generation goes, for its metrics."""

import math
from collections.abc import Hashable

from sageserve.backends.request import Request
from sageserve.protocol.messages import Generating

_REPORT_SECONDS = 1


class Meter:
    """Counts the sequences that are running, and times their tokens."""

    def __init__(self, request: Request | None) -> None:
        self._request = request
        self._latest: dict[Hashable, float] = {}  # When each running sequence has had a token.
        self._gaps: list[float] = []
        self._reported_at = -math.inf

    def count_token(self, sequence: Hashable, made_at: float) -> None:
        before, self._latest[sequence] = self._latest.get(sequence), made_at
        if before is not None:
            self._gaps.append(made_at - before)
        if before is None or made_at - self._reported_at > _REPORT_SECONDS:
            is_first = self._reported_at == -math.inf
            self._reported_at = made_at
            self._report(made_at if is_first else None)

    def end(self, sequence: Hashable) -> None:
        if self._latest.pop(sequence, None) is not None:
            self._report(None)

    def _report(self, first_token_at: float | None) -> None:
        gaps, self._gaps = self._gaps, []
        if self._request:
            self._request.report(Generating(len(self._latest), first_token_at, gaps))
