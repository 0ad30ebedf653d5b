from collections import Counter
from types import SimpleNamespace

from sageserve.gateway import refusals


def test_each_setting_is_named_once_a_minute_with_a_count_of_the_rest(monkeypatch, caplog):
    monkeypatch.setattr(refusals, "_logged_at", {})
    monkeypatch.setattr(refusals, "_unlogged", Counter())
    full, large, stopping = "Raise TS_JOB_QUEUE_SIZE.", "Raise TS_MAX_REQUEST_SIZE.", "It stops."
    for now, message in [(0, full), (1, large), (2, stopping), (3, full), (59, full), (60, full)]:
        monkeypatch.setattr(refusals, "time", SimpleNamespace(monotonic=lambda now=now: now))
        refusals.log_refusal(503, message, {"request_id": now})
    assert caplog.messages == [
        f"Request 0 was refused with 503: {full}",
        f"Request 1 was refused with 503: {large}",
        f"Request 60 was refused with 503: {full} Refusals like it since the last such line: 2.",
    ]
