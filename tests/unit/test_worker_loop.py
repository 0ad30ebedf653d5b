"""What a worker's loop sends to its pool, for a backend that a test defines."""

import os
from types import SimpleNamespace

from sageserve.backends.interface import Backend
from sageserve.backends.loader import LoadedModel
from sageserve.config.settings import Settings
from sageserve.protocol import frames, messages
from sageserve.worker.channel import LocalEnd
from sageserve.worker.loop import WorkerLoop
from sageserve.worker.metrics import Metrics


def sent_for(make_body):
    """Run one request, whose reply has the body that this function makes with the metrics."""
    metrics, sent = Metrics("model", None), []

    class Answers(Backend):
        def decode(self, request):
            return None

        def predict(self, inputs):
            return [make_body(metrics)]

        def encode(self, request, prediction):
            return request.reply(prediction, "text/plain")

    model = LoadedModel(Answers(), SimpleNamespace(), metrics, Settings())
    loop = WorkerLoop(LocalEnd(sent.append), model, model.error_policy)
    loop.run([(1, "id", None, frames.INVOCATIONS, b"", [], b"")], [])
    return sent


def count_rows(metrics):
    for _ in range(25_000):
        metrics.add_counter("Rows", 1)
    return b""


def test_a_stream_with_no_chunk_still_has_a_head():
    head, end = sent_for(lambda _: iter([]))
    assert (head.kind, head.status, head.body) == (frames.CHUNK, 200, b"")
    assert (head.lines, end.kind) == (b"content-type: text/plain\r\n", frames.END)


def test_every_sample_of_a_large_request_is_reported_in_bounded_pieces():
    reports = [each for each in sent_for(count_rows) if isinstance(each, messages.Samples)]
    assert [len(report.samples) for report in reports] == [10_000, 10_000, 5_000]


def test_a_scripts_own_fork_reports_no_samples(monkeypatch):
    def count_in_a_fork(metrics):
        monkeypatch.setattr(os, "getpid", lambda: -1)
        count_rows(metrics)
        monkeypatch.undo()
        assert len(metrics.take_pending()) < 10_000
        return b"ok"

    (reply,) = sent_for(count_in_a_fork)
    assert reply.body == b"ok"
