import random

import pytest

from sageserve.server.pool.stats import HOOK_SECONDS, Histogram


def test_counting_many_at_once_is_the_same_as_counting_each():
    chance = random.Random(1)
    values = [*HOOK_SECONDS, 0, 10**6, *(10 ** chance.uniform(-5, 3) for _ in range(500))]
    chance.shuffle(values)
    each, at_once = Histogram(HOOK_SECONDS), Histogram(HOOK_SECONDS)
    for value in values:
        each.observe(value)
    for part in (values[:200], [], values[200:]):
        at_once.observe_all(part)
    assert at_once.counts == each.counts
    assert at_once.sum == pytest.approx(each.sum)
