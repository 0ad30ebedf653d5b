"""The TorchServe engine's tokens and connections, with a fake clock and a scripted JVM."""

import asyncio
import random

import pytest
from support.scripted import Caller, TorchServeRig

from sageserve.errors import Unavailable


def batching_rig():
    return TorchServeRig(fuses=True, batch_size=4, max_batch_delay=100)


def test_the_jvm_hears_of_a_loads_end_and_a_batchs_end_only_when_the_worker_is_idle():
    rig = TorchServeRig(loaded=False)
    (worker,), (connection,), (caller,) = rig.live, rig.jvm.connections, rig.submit()
    assert connection.owes_reply and rig.jvm.tokens == 0
    worker.load()
    rig.clock.run()
    assert rig.jvm.tokens == 1 and not worker.inbox
    rig.jvm.deliver()
    assert connection.owes_reply
    assert worker.serve() == [caller]
    assert not connection.owes_reply and rig.jvm.tokens == 0


def test_the_jvm_holds_at_most_two_batches_of_tokens_for_each_worker():
    rig = batching_rig()
    callers = rig.submit(30)
    assert rig.jvm.tokens == 8
    rig.jvm.deliver()
    assert rig.live[0].serve() == callers[:4]
    assert rig.jvm.tokens == 8


def test_one_token_stands_for_several_requests_once_they_have_proved_quick():
    rig = TorchServeRig()
    for _ in range(40):
        rig.submit()
        rig.jvm.deliver()
        rig.live[0].serve()
    rig.submit(16)
    assert rig.jvm.tokens == 1
    rig.jvm.deliver()
    assert len(rig.live[0].inbox) == 16


def test_lost_tokens_are_posted_again_as_a_full_batch():
    rig = batching_rig()
    callers = rig.submit(2)
    rig.jvm.tokens = 0
    rig.clock.run(0.34)
    assert (rig.jvm.tokens, rig.jvm.reconnects) == (0, 0)
    rig.clock.run(0.12)
    assert (rig.jvm.tokens, rig.jvm.reconnects) == (4, 1)
    rig.jvm.deliver()
    assert rig.live[0].serve() == callers


def test_tokens_do_not_count_as_lost_while_every_worker_is_busy():
    rig = TorchServeRig()
    rig.submit(2)
    rig.jvm.deliver()
    rig.live[0].begin()
    rig.clock.run(10)
    assert (rig.jvm.tokens, rig.jvm.reconnects) == (1, 0)


def test_tokens_that_the_socket_does_not_take_are_posted_in_the_next_turn():
    rig = batching_rig()
    rig.jvm.room = 1
    rig.submit(2)
    assert rig.jvm.tokens == 1
    rig.clock.run(0.11)
    assert rig.jvm.tokens == 2


def test_a_surplus_token_finds_nothing_to_do_and_frees_its_connection():
    rig = TorchServeRig()
    (gone,) = rig.submit()
    gone.hang_up()
    rig.jvm.deliver()
    assert not rig.live[0].inbox and rig.jvm.free
    callers = rig.submit()
    rig.jvm.deliver()
    assert rig.live[0].serve() == callers


def test_a_stop_fills_up_a_half_filled_batch():
    rig = batching_rig()
    callers = rig.submit(2)
    rig.jvm.deliver()
    assert not rig.live[0].inbox
    rig.pool.stop_admitting()
    rig.clock.run()
    rig.jvm.deliver()
    assert rig.live[0].serve() == callers


def test_a_paused_pool_posts_no_tokens():
    rig = TorchServeRig()
    rig.pool.pause(True)
    rig.submit()
    rig.clock.run(1)
    assert (rig.jvm.tokens, rig.jvm.reconnects) == (0, 0)
    rig.pool.pause(False)
    rig.clock.run()
    assert rig.jvm.tokens == 1


def test_a_workers_death_closes_its_connection_and_holds_tokens_back_until_the_jvm_notices():
    rig = batching_rig()
    callers, (connection,) = rig.submit(2), rig.jvm.connections
    rig.live[0].die()
    callers += rig.submit()
    assert connection.is_closed and not rig.live and rig.jvm.tokens == 2
    rig.jvm.replace(connection)
    rig.live[0].load()
    rig.clock.run()
    rig.jvm.deliver()  # The batch is full at once, since the first two have had their wait.
    assert rig.live[0].serve() == callers


def test_a_worker_that_the_jvm_gives_up_on_is_stopped():
    rig = TorchServeRig()
    (old,), (caller,) = rig.live, rig.submit()
    rig.jvm.deliver()
    old.begin()
    rig.jvm.replace(rig.jvm.connections[0])
    assert old.is_killed
    old.die()
    assert (caller.ends, caller.message) == ([500], "TorchServe gave up on the worker.")
    assert len(rig.live) == 1


def test_an_unwanted_connection_is_parked_until_the_model_grows_again():
    rig = TorchServeRig(max_workers=2)

    def grow():
        rig.pool.resize(2)
        asyncio.run(rig.scheduler.resize(2))
        rig.clock.run()

    grow()
    rig.live[1].die()
    rig.jvm.replace(rig.jvm.connections[1])
    rig.clock.run(60)
    assert len(rig.live) == len(rig.jvm.free) == 1
    grow()
    rig.live[1].load()
    rig.clock.run()
    assert len(rig.jvm.connections) == len(rig.jvm.free) == 2


def act(process):
    """Let a worker take its next step."""
    if process.is_killed:
        process.die()
    elif not process.is_loaded:
        process.load()
    elif process.running:
        process.answer()
    elif process.inbox:
        process.begin()


@pytest.mark.parametrize("seed", range(150))
def test_whatever_happens_to_tokens_each_request_runs_once_and_none_is_stranded(seed):
    chance = random.Random(seed)
    rig = TorchServeRig(
        workers=chance.randint(1, 3),
        fuses=chance.random() < 0.5,
        batch_size=chance.choice([1, 4]),
        max_batch_delay=chance.choice([0, 20]),
    )
    jvm, callers, crashed = rig.jvm, [], []
    stop_at = chance.randrange(200, 600)
    for step in range(400):
        event = chance.random()
        if step == stop_at:
            rig.pool.stop_admitting()
        elif event < 0.2:
            caller = Caller(rig.clock.now())
            try:
                rig.pool.submit(caller)
                callers.append(caller)
            except Unavailable:
                assert step > stop_at
        elif event < 0.23 and callers:
            chance.choice(callers[-8:]).hang_up()
        elif event < 0.26:
            jvm.tokens = chance.choice([0, jvm.tokens + 3])
        elif event < 0.28:
            jvm.room = chance.choice([0, 1, 99])
        elif event < 0.29 and (loaded := [each for each in rig.live if each.is_loaded]):
            victim = chance.choice(loaded)
            crashed += [job.caller for job in victim.running]
            victim.die()
        elif event < 0.35 and (closed := [each for each in jvm.connections if each.is_closed]):
            jvm.replace(chance.choice(closed))
        elif event < 0.5:
            jvm.deliver(is_delay_over=chance.random() < 0.5)
        elif event < 0.85 and rig.live:
            act(chance.choice(rig.live))
        else:
            rig.clock.run(chance.choice([0, 0, 0.001, 0.001, 0.03, 0.3]))

    # From now on all goes well, but the JVM sends only batches that are full.
    jvm.room, deadline = 99, rig.clock.now() + 10
    while rig.pool.jobs:
        assert rig.clock.now() < deadline
        for connection in [each for each in jvm.connections if each.is_closed]:
            jvm.replace(connection)
        jvm.deliver()
        for process in rig.live:
            act(process)
        rig.clock.run(0.01)

    assert any(caller.ends == [200] for caller in callers)
    for caller in callers:
        assert caller.runs == caller.runs_when_ended <= 1
        if caller.ends != ["hang-up"]:
            assert (caller.ends, caller.runs) == ([500] if caller in crashed else [200], 1)
