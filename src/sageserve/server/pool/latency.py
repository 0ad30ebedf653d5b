"""How long a model's requests have been taking."""

# A round trip costs more than a small model does, so a worker is handed this much work at once.
PREFETCH_SECONDS = 0.008
MAX_PREFETCH = 16


class LatencyEstimate:
    def __init__(self) -> None:
        self.seconds_each = PREFETCH_SECONDS  # A running mean of what a message takes.
        self.seconds_by_size: dict[int, float] = {}  # The same, for each size of a joined batch.

    @property
    def prefetch(self) -> int:
        """How many requests are quick enough to hand over together when batching is off."""
        return max(1, min(int(PREFETCH_SECONDS / (self.seconds_each + 1e-9)), MAX_PREFETCH))

    def observe(self, seconds: float, joined: int) -> None:
        self.seconds_each += (seconds - self.seconds_each) / 8
        if joined:
            known = self.seconds_by_size.get(joined, seconds)
            self.seconds_by_size[joined] = known + (seconds - known) / 8
