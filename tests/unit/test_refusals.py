from collections import Counter
from types import SimpleNamespace

from sageserve.errors import Unavailable
from sageserve.server.gateway import refusals


def test_each_limit_is_named_once_a_minute_with_a_count_of_the_rest(monkeypatch, caplog):
    monkeypatch.setattr(refusals, "_logged_at", {})
    monkeypatch.setattr(refusals, "_unlogged", Counter())
    full, large = Unavailable("It is full.", limit="queue"), Unavailable("Too big.", limit="size")
    stopping = Unavailable("It stops, and only its text names TS_JOB_QUEUE_SIZE.")
    for now, error in [(0, full), (1, large), (2, stopping), (3, full), (59, full), (60, full)]:
        monkeypatch.setattr(refusals, "time", SimpleNamespace(monotonic=lambda now=now: now))
        refusals.log_refusal(error, {"request_id": now})
    assert caplog.messages == [
        f"Request 0 was refused with 503: {full}",
        f"Request 1 was refused with 503: {large}",
        f"Request 60 was refused with 503: {full} Refusals like it since the last such line: 2.",
    ]
