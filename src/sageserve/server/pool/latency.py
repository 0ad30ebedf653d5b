"""How long a model's requests have been taking, which tells an engine how many to hand over."""

import math

# A round trip costs more than a small model does, so a worker is handed this much work at once.
PREFETCH_SECONDS = 0.008
# However quick they are, no more than this many requests go to a worker at once.
MAX_PREFETCH = 16


class LatencyEstimate:
    """Running means of the time that a worker spends on one message of its inbox."""

    def __init__(self) -> None:
        self.seconds_each = PREFETCH_SECONDS
        self._seconds_by_size: dict[int, float] = {}  # For each size of a fused batch.

    @property
    def prefetch(self) -> int:
        """How many requests are quick enough to hand over together when batching is off."""
        return max(1, min(int(PREFETCH_SECONDS / (self.seconds_each + 1e-9)), MAX_PREFETCH))

    def observe(self, seconds: float, fused_size: int) -> None:
        """Add a message's time. `fused_size` is 0 unless the message was a fused batch."""
        self.seconds_each += (seconds - self.seconds_each) / 8
        if fused_size:
            mean = self._seconds_by_size.get(fused_size, seconds)
            self._seconds_by_size[fused_size] = mean + (seconds - mean) / 8

    def should_wait_for(self, larger: int, size: int) -> bool:
        """Whether a larger batch may cost less for each request than a batch of `size` does.

        Matrix kernels work in steps, so it can cost more. Each "no" lowers the larger batch's mean
        a little, so that a size which was slow by chance is tried again.
        """
        seconds = self._seconds_by_size
        if larger not in seconds or seconds.get(size, math.inf) / size > seconds[larger] / larger:
            return True
        seconds[larger] *= 0.99
        return False
