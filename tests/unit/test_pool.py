"""The pool's promises, with a fake clock and scripted workers."""

import asyncio
import random
from types import SimpleNamespace

import pytest
from support.scripted import Caller, Rig

from sageserve.errors import SageserveError, Unavailable
from sageserve.protocol import frames, messages
from sageserve.protocol.frames import Control


def test_a_caller_who_leaves_is_taken_out_of_the_inbox():
    rig = Rig()
    (worker,) = rig.live
    first, gone, last = rig.submit(3)
    worker.begin()
    assert len(worker.inbox) == 1
    gone.hang_up()
    worker.answer()
    rig.clock.run()
    assert worker.serve() == [last]
    assert (first.ends, gone.runs, last.ends) == ([200], 0, [200])


def test_the_queue_timeout_reaches_into_the_inbox():
    rig = Rig(queue_timeout=5)
    (worker,) = rig.live
    running, ahead, queued = rig.submit(3)
    worker.begin()
    rig.clock.run(4.9)
    assert ahead.ends == queued.ends == []
    rig.clock.run(0.2)
    assert ahead.ends == queued.ends == [503]
    assert running.ends == [] and not worker.inbox


def test_a_full_queue_counts_only_what_the_workers_cannot_run():
    rig = Rig(workers=2, batch_size=3, queue_size=4)
    rig.submit(10)
    with pytest.raises(Unavailable, match="The queue is full"):
        rig.submit()


def test_a_crash_fails_only_what_had_begun():
    rig = Rig(batch_size=3, max_batch_delay=10)
    (worker,) = rig.live
    before, culprit, after = rig.submit(3)
    worker.serve()
    worker.begin()
    worker.die()
    assert (before.ends, culprit.ends, after.ends) == ([200], [500], [])
    assert "exited with code 1" in culprit.message
    rig.live[0].load()
    rig.clock.run()
    assert rig.live[0].serve() == [after]  # At once: it has had its wait for a batch.


def test_a_timeout_counts_from_the_start_of_each_request():
    rig = Rig(response_timeout=2)
    (worker,) = rig.live
    *quick, hung = rig.submit(4)
    for _ in quick:
        worker.serve(1.9)
    worker.begin()
    rig.clock.run(1.9)
    assert not worker.is_killed
    rig.clock.run(0.2)
    assert worker.is_killed
    worker.die()
    assert [caller.ends for caller in (*quick, hung)] == [[200]] * 3 + [[504]]


def test_an_answer_that_lies_unread_is_no_timeout():
    rig = Rig(response_timeout=2)
    (worker,), (caller,) = rig.live, rig.submit()
    worker.begin()
    worker.answer(is_read=False)
    rig.clock.run(3)
    assert caller.ends == [200] and not worker.is_killed


def test_a_stream_is_timed_between_pieces_and_not_while_it_waits_for_its_reader():
    rig = Rig(response_timeout=2)
    (worker,), (caller,) = rig.live, rig.submit()
    worker.begin()
    for _ in range(3):
        rig.clock.run(1.9)
        worker.chunk()
    caller.on_backpressure(True)
    rig.clock.run(60)
    caller.on_backpressure(False)
    rig.clock.run(1.9)
    assert worker.controls == [Control.PAUSE, Control.RESUME] and not worker.is_killed
    rig.clock.run(0.2)
    assert worker.is_killed


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_quick_request_does_not_wait_behind_a_slow_one_while_a_worker_idles(is_stream):
    rig = Rig(workers=2)
    callers = rig.submit(4)
    stuck, free = rig.live
    (slow,) = stuck.begin()
    while free.inbox:
        free.serve()
    assert stuck.inbox
    for _ in range(10):
        rig.clock.run(0.002)
        if is_stream:
            stuck.chunk()
    free.serve()
    assert [caller.ends for caller in callers if caller is not slow] == [[200]] * 3


def two_busy_workers_and_a_batch_in_an_inbox():
    rig = Rig(workers=2, fuses=True, batch_size=4, max_batch_delay=1)
    rig.submit(8)
    for process in rig.live:
        process.begin()
    prefetched = rig.submit(4)
    quick, slow = sorted(rig.live, key=lambda process: len(process.inbox))
    assert slow.inbox
    return rig, quick, slow, prefetched


def test_a_free_worker_takes_a_full_batch_from_another_inbox_before_a_few_newer_requests():
    rig, quick, slow, prefetched = two_busy_workers_and_a_batch_in_an_inbox()
    newer = rig.submit(3)
    rig.clock.run(0.02)
    while quick.running:
        quick.answer()
    rig.clock.run()
    assert not slow.inbox
    assert quick.serve(0.02) == prefetched
    rig.clock.run(0.002)
    assert quick.serve() == newer


def test_a_batch_stays_in_its_inbox_while_the_other_workers_have_full_ones():
    rig, quick, slow, prefetched = two_busy_workers_and_a_batch_in_an_inbox()
    newer = rig.submit(4)
    rig.clock.run(0.02)
    while quick.running:
        quick.answer()
    rig.clock.run()
    assert quick.begin() == newer
    assert [job.caller for job in slow.inbox[0]] == prefetched


def test_what_lies_behind_a_slow_request_is_taken_back_after_50_ms():
    rig = Rig(workers=2)
    rig.submit(4)
    for process in rig.live:
        process.begin()
    rig.clock.run(0.049)
    assert not rig.pool.queue
    rig.clock.run(0.002)
    assert len(rig.pool.queue) == 2


@pytest.mark.parametrize(("batch_size", "begun"), [(1, 8), (3, 9), (16, 16)])
def test_workers_begin_before_a_burst_is_read_to_its_end_but_only_on_whole_batches(
    batch_size, begun
):
    rig = Rig(workers=8, fuses=True, batch_size=batch_size)
    for _ in range(begun + 2):
        rig.pool.submit(Caller(rig.clock.now()))
    sizes = [len(message) for process in rig.live for message in process.inbox]
    assert sizes == [batch_size] * (begun // batch_size)


def test_a_pool_polls_ten_times_a_second_while_a_model_works_and_never_while_it_idles():
    rig, turns = Rig(workers=2), []
    rig.submit()
    advance = rig.clock.callback
    rig.clock.callback = lambda: (turns.append(1), advance())
    (busy,) = [process for process in rig.live if process.inbox]
    busy.begin()
    rig.clock.run(5)
    assert 45 <= len(turns) <= 55
    busy.answer()
    rig.clock.run(1)
    turns.clear()
    rig.clock.run(5)
    assert not turns


def test_later_requests_do_not_keep_overtaking_one_that_lies_behind_a_stream():
    rig = Rig(workers=2)
    callers = rig.submit(4)
    streaming, busy = rig.live
    (stream,) = streaming.begin()
    for _ in range(10):
        streaming.chunk()
        rig.submit()
        busy.serve(0.02)
    assert [caller.ends for caller in callers if caller is not stream] == [[200]] * 3
    assert not streaming.inbox


def test_a_fused_batch_is_split_where_one_message_cannot_carry_its_files():
    rig = Rig(fuses=True, batch_size=300, max_batch_delay=10)
    for _ in range(300):
        caller = Caller(rig.clock.now())
        caller.file = 3
        rig.pool.submit(caller)
    rig.clock.run()
    assert [len(message) for message in rig.live[0].inbox] == [frames.MAX_FILES, 50]


def test_a_frozen_worker_is_passed_over_and_replaced_and_loses_no_request():
    rig = Rig(workers=2)
    frozen, healthy = rig.live
    callers = []
    while not frozen.is_killed:
        assert len(callers) < 2000
        callers += rig.submit(4)
        while rig.pool.jobs:
            rig.clock.run(0.01)
            while healthy.inbox:
                healthy.serve()
    assert {(*caller.ends, caller.runs) for caller in callers} == {(200, 1)}


def test_a_lone_request_does_not_wait_out_the_timeout_in_a_frozen_workers_inbox():
    rig = Rig()
    (frozen,), (caller,) = rig.live, rig.submit()
    rig.clock.run(19)
    assert not frozen.is_killed
    rig.clock.run(2.5)
    assert frozen.is_killed
    frozen.die()
    rig.live[0].load()
    rig.clock.run()
    assert rig.live[0].serve() == [caller]


def test_a_frozen_worker_is_noticed_though_every_caller_gives_up_first():
    rig = Rig()
    for _ in range(41):
        (caller,) = rig.submit()
        rig.clock.run(0.5)
        caller.hang_up()
    assert rig.live[0].is_killed


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_worker_whose_load_has_failed_may_run_its_exit_hooks_unlike_one_that_loads(has_failed):
    rig = Rig(loaded=False)
    (process,) = rig.live
    if has_failed:
        process.report(messages.Failed("No such file."))
    rig.pool.stop_all_workers()
    assert process.is_killed
    assert process.may_exit_by_itself == has_failed


def test_a_worker_that_cannot_be_killed_is_given_up():
    rig = Rig(response_timeout=2)
    (stuck,), (hung,) = rig.live, rig.submit()
    stuck.begin()
    rig.clock.run(11.9)
    assert stuck.is_killed and hung.ends == []
    before = len(rig.forked)
    rig.clock.run(0.2)
    assert hung.ends == [504] and len(rig.forked) == before + 1
    stuck.answer()
    stuck.die()
    assert hung.ends == [504] and rig.pool.stats.restarts == 1


def test_with_no_worker_for_twice_the_first_load_and_ten_seconds_a_model_is_unhealthy():
    rig = Rig(loaded=False)
    rig.clock.run(30)
    rig.live[0].load()
    rig.live[0].die()
    (waiting,) = rig.submit()
    rig.clock.run(69.9)
    assert (waiting.ends, rig.pool.health.unhealthy_reason) == ([], None)
    rig.clock.run(0.2)
    assert waiting.ends == [503] and "no loaded worker for over 70 s" in waiting.message
    with pytest.raises(Unavailable):
        rig.submit()
    rig.live[0].load()
    assert rig.pool.health.unhealthy_reason is None
    assert rig.submit() == rig.live[0].serve()


def test_a_model_is_lost_when_its_outage_has_lasted_as_long_again():
    lost = []
    rig = Rig(on_lost=lambda: lost.append(True))
    rig.live[0].die()
    rig.clock.run(19.9)
    assert not lost
    rig.clock.run(0.2)
    assert lost


def test_a_retired_worker_finishes_its_request_however_long_and_takes_no_other():
    rig = Rig()
    (old,), (running, behind) = rig.live, rig.submit(2)
    old.begin()
    rig.pool.retire(rig.pool.workers[0], SageserveError("It leaks."))
    rig.clock.run(100)
    assert not (old.inbox or old.is_killed or rig.pool.health.unhealthy_reason)
    old.answer()
    rig.clock.run()
    assert old.is_killed
    old.die()
    rig.live[0].load()
    rig.clock.run()
    assert (rig.live[0].serve(), running.ends) == ([behind], [200])


def test_the_rest_of_a_batch_that_broke_its_worker_runs_singly_on_the_next():
    rig = Rig(fuses=True, batch_size=4, max_batch_delay=10)
    (broken,), (gone, *rest) = rig.live, rig.submit(4)
    broken.begin()
    gone.hang_up()
    again = [job.number for job in broken.running]
    broken.report(messages.Failed("CUDA", retry=again))
    broken.die()
    newer = rig.submit(1)
    rig.live[0].load()
    rig.clock.run()
    assert [rig.live[0].serve() for _ in range(4)] == [*([caller] for caller in rest), newer]


def any_engine(rig, chance):
    """Hands any number of requests to any worker, as TorchServe may after a miscount."""
    direct = rig.scheduler.dispatch

    def dispatch(now):
        if rig.pool.ready and chance.random() < 0.5:
            worker, count = chance.choice(rig.pool.ready), chance.randrange(6)
            rig.pool.hand_over(worker, count, as_batch=chance.random() < 0.5)
        return direct(now) if chance.random() < 0.5 else now + 0.01

    return SimpleNamespace(dispatch=dispatch)


def act(process, chance):
    """One step of a worker's life. A killed one may take a few more before it dies."""
    if chance.random() < (0.5 if process.is_killed else 0.03):
        process.die()
    elif not process.is_loaded:
        process.load()
    elif process.running and chance.random() < 0.2:
        process.chunk()
    elif process.running:
        process.answer(is_read=chance.random() < 0.8)
    elif process.inbox:
        process.begin()
    else:
        process.poll()


@pytest.mark.parametrize("seed", range(150))
def test_in_any_order_of_events_each_request_ends_once_and_runs_at_most_once(seed):
    chance = random.Random(seed)
    rig = Rig(
        workers=chance.randint(1, 3),
        fuses=chance.random() < 0.5,
        batch_size=chance.choice([1, 1, 4]),
        max_batch_delay=chance.choice([None, 0, 20]),
        response_timeout=1,
        queue_timeout=2,
        startup_timeout=3,
        queue_size=8,
    )
    if seed % 2:
        rig.pool.attach(any_engine(rig, chance))
    callers = []
    for _ in range(400):
        event = chance.random()
        if event < 0.25:
            callers.append(caller := Caller(rig.clock.now()))
            try:
                rig.pool.submit(caller)
            except Unavailable as error:
                caller.fail(error)
        elif event < 0.3 and callers:
            chance.choice(callers[-8:]).hang_up()
        elif event < 0.31 and rig.pool.ready:
            rig.pool.retire(chance.choice(rig.pool.ready), SageserveError("It leaks."))
        elif event < 0.8 and rig.live:
            act(chance.choice(rig.live), chance)
        else:
            rig.clock.run(chance.choice([0, 0, 0, 0.001, 0.001, 0.03, 0.03, 0.6]))
    while rig.pool.jobs:  # Even with workers that do nothing more, every wait has its end.
        assert rig.clock.now() < callers[-1].arrived + 60
        rig.clock.run(0.5)
        for process in rig.live:
            if process.is_killed:
                process.die()

    assert any(caller.ends == [200] for caller in callers)
    for caller in callers:
        (end,) = caller.ends
        assert caller.runs == caller.runs_when_ended
        assert caller.runs in {200: [1], 500: [1], 504: [1], 503: [0], "hang-up": [0, 1]}[end]


@pytest.mark.parametrize(("least", "is_healthy"), [(1, True), (2, False)])
def test_a_model_shrinks_only_as_far_as_its_minimum(least, is_healthy):
    rig = Rig(workers=least, max_workers=2)
    rig.pool.resize(2)
    asyncio.run(rig.scheduler.resize(2))
    rig.clock.run()
    rig.live[1].load()
    for _ in range(4):
        rig.live[1].die()
        rig.clock.run(5)
    assert (rig.pool.health.unhealthy_reason is None) is is_healthy
    assert len(rig.live) == rig.pool.health.size == least
