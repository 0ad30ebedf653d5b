"""The direct engine's decisions, with a fake clock and scripted workers."""

import asyncio

import pytest
from support.scripted import Rig


def seconds_until(rig, condition):
    began = rig.clock.now()
    while not condition():
        rig.clock.run(0.001)
    return rig.clock.now() - began


def test_a_crashed_worker_is_replaced_at_once_however_often_callers_crash_it():
    rig = Rig()
    for _ in range(20):
        (worker,) = rig.live
        worker.load()
        rig.submit(2)
        worker.serve()
        worker.begin()
        worker.die()
    assert len(rig.forked) == 21


def test_workers_that_keep_dying_come_back_ever_more_slowly_until_one_lasts():
    rig, waits = Rig(), []
    for _ in range(10):
        rig.live[0].die()
        waits.append(seconds_until(rig, lambda: rig.live))
    assert waits == pytest.approx([0, 0.5, 1, 2, 4, 8, 16, 30, 30, 30], abs=0.01)
    rig.live[0].load()
    rig.clock.run(11)
    rig.live[0].die()
    assert rig.live


def test_requests_that_crash_every_worker_do_not_make_the_model_unhealthy():
    rig = Rig()
    for _ in range(12):
        rig.submit()
        rig.live[0].begin()
        rig.live[0].die()
        seconds_until(rig, lambda: rig.live)
        assert rig.pool.health.unhealthy_reason is None
        rig.live[0].load()


def test_a_trickle_goes_to_one_worker():
    rig, used = Rig(workers=3), set()
    for _ in range(10):
        rig.submit()
        (worker,) = [process for process in rig.live if process.inbox]
        worker.serve(0.1)
        used.add(worker)
    assert len(used) == 1


def test_callers_who_come_together_are_spread_over_the_workers():
    rig = Rig(workers=3)
    rig.submit(3)
    assert [len(process.inbox) for process in rig.live] == [1, 1, 1]


def test_a_given_delay_is_followed_and_a_full_batch_does_not_wait():
    rig = Rig(fuses=True, batch_size=4, max_batch_delay=50)
    (worker,) = rig.live
    early = rig.submit()
    rig.clock.run(0.03)
    late = rig.submit()
    assert seconds_until(rig, lambda: worker.inbox) == pytest.approx(0.02, abs=0.002)
    assert worker.serve() == early + late
    assert rig.submit(4) == worker.serve()


def test_with_no_delay_a_lone_caller_does_not_wait():
    rig = Rig(workers=2, fuses=True, batch_size=8)
    for _ in range(5):
        callers = rig.submit()
        (worker,) = [process for process in rig.live if process.inbox]
        assert worker.serve(0.02) == callers


def test_with_no_delay_callers_who_come_back_one_by_one_stay_in_one_batch():
    rig = Rig(fuses=True, batch_size=8)
    (worker,) = rig.live
    rig.submit(6)
    worker.serve(0.1)
    for _ in range(5):
        for _ in range(6):
            rig.clock.run(0.001)
            rig.submit()
        assert len(worker.serve(0.1)) == 6

    # When the others stay away, the last one waits for them once.
    rig.submit()
    assert 0 < seconds_until(rig, lambda: worker.inbox) <= 0.05
    worker.serve(0.1)
    assert rig.submit() == worker.serve()


def test_with_no_delay_nothing_waits_for_a_batch_that_costs_more_each():
    rig = Rig(fuses=True, batch_size=8)
    (worker,) = rig.live
    for size, seconds in ((3, 0.03), (4, 0.06)):
        rig.submit(size)
        worker.serve(seconds)
    rig.submit(2)
    assert not worker.inbox
    rig.submit()
    assert len(worker.serve(0.03)) == 3

    def is_held_back():
        rig.submit(3)
        return not (worker.inbox and worker.serve(0.03))

    assert any(is_held_back() for _ in range(100)), "The larger batch is never tried again."


def test_a_new_worker_goes_to_the_gpu_with_the_fewest_of_all_models():
    gpu_ids = (0, 1, 2)
    first = Rig(workers=2, gpu_ids=gpu_ids)
    second = Rig(workers=2, gpu_ids=gpu_ids, beside=first)
    assert [process.gpu for process in (*first.live, *second.live)] == [0, 1, 2, 0]
    asyncio.run(first.scheduler.close())
    assert Rig(gpu_ids=gpu_ids, beside=first).live[0].gpu == 1
    assert Rig(gpu_ids=(2,), beside=first).live[0].gpu == 2
