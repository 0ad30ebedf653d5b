"""When a worker that holds many requests calls its model, and on which of them."""

import math
import random

import pytest
from support.defaults import request
from support.scripted import Clock

from sageserve.config.model import automatic_delay
from sageserve.worker.batcher import BatchQueue


class Model:
    """The batcher's main thread, on the fake clock."""

    def __init__(self, size, delay_ms, seconds=0.04):
        self.clock, self.queue, self.batches = Clock(), BatchQueue(size, delay_ms), []
        self.clock.callback = self._take_turn
        self._seconds, self._free_since = seconds, self.clock.now()

    def submit(self, name, session_id=None):
        waiting = request(b"")
        waiting.session_id = session_id
        self.queue.add(waiting, name, self.clock.now())
        self.clock.call_soon()
        return waiting

    def _take_turn(self):
        now = self.clock.now()
        if self.queue.due_time(self._free_since) <= now:
            self.batches.append(list(self.queue.take().values()))
            self.queue.record_call(self._seconds)
            self._free_since = now + self._seconds
        self.clock.call_by(self.queue.due_time(self._free_since))


def test_a_full_batch_does_not_wait_for_the_delay():
    model = Model(2, 1000)
    for name in "abc":
        model.submit(name)
    model.clock.run()
    assert model.batches == [["a", "b"]]


def test_the_delay_counts_from_when_the_model_is_free():
    model = Model(2, 100)
    for name in "abc":
        model.submit(name)
    model.clock.run(0.139)
    assert len(model.batches) == 1
    model.clock.run(0.002)
    assert model.batches[1:] == [["c"]]


@pytest.mark.parametrize("is_decoding", [False, True])
def test_with_no_delay_given_only_a_request_that_is_being_decoded_is_waited_for(is_decoding):
    model = Model(4, None)
    model.queue.record_call(0.04)
    if is_decoding:
        model.queue.begin_decoding()
    model.submit("a")
    model.clock.run(automatic_delay(0.04) - 0.001)
    assert model.batches == ([] if is_decoding else [["a"]])
    model.clock.run(0.002)
    assert model.batches == [["a"]]


def test_a_cancelled_request_leaves_nothing_to_wait_for():
    model = Model(2, 100)
    cancelled = model.submit("a")
    assert model.queue.remove(cancelled)
    assert not model.queue.remove(cancelled)
    assert model.queue.due_time(0) == math.inf


@pytest.mark.parametrize("seed", range(20))
def test_every_request_runs_once_in_order_and_those_of_sessions_alone(seed):
    chance = random.Random(seed)
    size = chance.randint(1, 5)
    model = Model(size, chance.choice([None, 0, 30]))
    in_session = {number for number in range(60) if chance.random() < 0.2}
    for number in range(60):
        model.submit(number, "session" if number in in_session else None)
        model.clock.run(chance.choice([0, 0, 0.005, 0.1]))
    model.clock.run(10)

    ran = [number for batch in model.batches for number in batch]
    assert [n for n in ran if n in in_session] == sorted(in_session)
    assert [n for n in ran if n not in in_session] == sorted(set(range(60)) - in_session)
    for batch in model.batches:
        assert len(batch) <= (size if in_session.isdisjoint(batch) else 1)
