from types import SimpleNamespace

from sageserve.logs import loggers
from sageserve.logs.loggers import Throttle


def test_by_default_each_key_is_allowed_once():
    throttle = Throttle()
    assert [key for key in "abab" if throttle.allow(key)] == ["a", "b"]
    assert [throttle.allow(), throttle.allow()] == [True, False]


def test_keys_beyond_the_limit_are_never_allowed():
    throttle = Throttle(max_keys=2)
    assert [key for key in "aabcdc" if throttle.allow(key)] == ["a", "b"]


def test_a_period_starts_with_its_first_line(monkeypatch):
    throttle, seen = Throttle(60, lines=2), []
    for now in (10, 20, 30, 69, 70, 200, 201):
        monkeypatch.setattr(loggers, "time", SimpleNamespace(monotonic=lambda now=now: now))
        if throttle.allow():
            seen.append((now, throttle.take_suppressed(), throttle.is_exhausted()))
    assert seen == [(10, 0, False), (20, 0, True), (70, 2, False), (200, 0, False), (201, 0, True)]
