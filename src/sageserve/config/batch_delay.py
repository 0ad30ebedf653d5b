"""How long to wait for a batch to fill, when the user has given no delay."""

_SHORTEST, _LONGEST = 0.002, 0.1


def automatic_delay(batch_seconds: float) -> float:
    """To go without the latecomers costs one more call of the model, so half of one is worth it."""
    return min(max(batch_seconds / 2, _SHORTEST), _LONGEST)
