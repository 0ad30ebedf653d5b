from types import SimpleNamespace

from sageserve.errors import Unavailable
from sageserve.logs import loggers
from sageserve.server.gateway import exchange
from sageserve.testing.exchange import LocalExchange


def test_each_limit_is_named_once_a_minute_with_a_count_of_the_rest(monkeypatch, caplog):
    monkeypatch.setattr(exchange, "_refusals", loggers.Throttle(exchange._REFUSAL_LOG_SECONDS))
    full, large = Unavailable("It is full.", limit="queue"), Unavailable("Too big.", limit="size")
    stopping = Unavailable("It stops, and only its text names TS_JOB_QUEUE_SIZE.")
    for now, error in [(0, full), (1, large), (2, stopping), (3, full), (59, full), (60, full)]:
        monkeypatch.setattr(loggers, "time", SimpleNamespace(monotonic=lambda now=now: now))
        request = LocalExchange(b"", {})
        request.id = str(now)
        request.fail(error)
    assert caplog.messages == [
        f"Request 0 was refused with 503: {full}",
        f"Request 1 was refused with 503: {large}",
        f"Request 60 was refused with 503: {full} Refusals like it since the last such line: 2.",
    ]
