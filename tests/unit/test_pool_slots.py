"""The pool's promises for concurrency, sessions and WebSockets, with a fake clock."""

import itertools
import math
import random
import sys

import pytest
from support.scripted import Caller, Rig

from sageserve.errors import SageserveError, Unavailable
from sageserve.protocol.messages import Waited


@pytest.mark.parametrize("workers", [1, 2])
def test_a_websocket_delays_a_replacement_only_while_another_worker_serves(workers):
    rig = Rig(workers, worker_concurrency=2, response_timeout=9)
    (websocket,) = rig.submit(is_websocket=True)
    (process,) = [each for each in rig.live if each.inbox]
    process.accept()
    worker = next(each for each in rig.pool.workers if each.held)
    rig.pool.retire(worker, SageserveError("It leaks."))
    rig.clock.run(1)
    assert process.is_killed is (workers == 1)
    rig.clock.run(60)
    assert process.is_killed
    process.die()
    assert (websocket.ends, websocket.message) == ([500], "It leaks.")


@pytest.mark.parametrize("is_stuck", [False, True])
def test_a_wait_for_the_model_is_no_timeout_unless_its_call_is_stuck(is_stuck):
    rig = Rig(worker_concurrency=2, response_timeout=4)
    running, waiting = rig.submit(2)
    (process,) = rig.live
    process.begin(), process.begin()
    number = process.running[1].number
    for _ in range(24):
        rig.clock.run(0.5)
        process.report(Waited([number], 0.5))
        if running.ends and not is_stuck and len(process.running) == 2:
            process.answer()
    assert (running.ends, waiting.ends) == ([504], [504] if is_stuck else [])


@pytest.mark.parametrize("busier", [0, 1])
def test_websockets_and_sessions_keep_out_of_each_others_way(busier):
    rig = Rig(workers=2, max_sessions=9)
    sessions = [rig.pool.open_session() for _ in range(2)]
    rig.pool.close_session(sessions[1 - busier])
    rig.clock.run()
    rig.submit(is_websocket=True)
    rig.live[1 - busier].accept()
    assert rig.pool.open_session().worker is sessions[busier].worker


@pytest.mark.parametrize("seed", range(100))
def test_in_any_order_of_events_a_sessions_requests_run_in_order_in_its_worker(seed):
    chance = random.Random(seed)
    slots = chance.choice([1, 3])
    rig = Rig(
        workers=chance.randint(1, 3),
        worker_concurrency=slots,
        max_sessions=4,
        session_seconds=3,
        response_timeout=1,
        queue_timeout=2,
        startup_timeout=3,
    )
    callers, sessions, latest = [], [], {}

    def submit():
        callers.append(caller := Caller(rig.clock.now()))
        try:
            if chance.random() < 0.2:
                sessions.append(rig.pool.open_session())
            named = sessions and chance.random() < 0.6 and chance.choice(sessions[-4:])
            rig.pool.submit(caller, rig.pool.find_session(named.id) if named else None)
        except SageserveError as error:
            caller.fail(error)

    def act(process):
        if process.is_killed or chance.random() < 0.01:
            process.die()
        elif not process.is_loaded:
            process.load()
        elif process.inbox and len(process.running) < slots:
            process.begin()
            *others, job = process.running
            if job.session_id:
                (session,) = [each for each in sessions if each.id == job.session_id]
                assert session.worker.process is process
                assert all(other.session_id != session.id for other in others)
                assert job.number > latest.get(session, 0)
                latest[session] = job.number
        elif process.running:
            process.answer(index=chance.randrange(len(process.running)))

    for _ in range(500):
        event = chance.random()
        if event < 0.2:
            submit()
        elif event < 0.24 and callers:
            chance.choice(callers[-8:]).hang_up()
        elif event < 0.25 and sessions:
            rig.pool.close_session(chance.choice(sessions[-4:]))
        elif event < 0.8 and rig.live:
            act(chance.choice(rig.live))
        else:
            rig.clock.run(chance.choice([0, 0, 0, 0.001, 0.001, 0.03, 0.03, 0.6]))
    while rig.pool.jobs or any(worker.sessions for worker in rig.pool.workers):
        assert rig.clock.now() < callers[-1].arrived + 60
        rig.clock.run(0.5)
        for process in rig.live:
            if process.is_killed:
                process.die()

    assert latest
    runs = {200: [1], 400: [0], 500: [1], 503: [0], 504: [1], "hang-up": [0, 1]}
    for caller in callers:
        (end,) = caller.ends
        assert caller.runs == caller.runs_when_ended
        assert caller.runs in runs[end]


def slow_session_rig(sessions, **config):
    """Two workers. The first runs a request of one of its sessions, and the second is idle."""
    rig = Rig(workers=2, max_sessions=2 * sessions, **config)
    opened = [rig.pool.open_session() for _ in range(2 * sessions)]
    rig.submit(session=opened[0])
    rig.live[0].begin()
    rig.clock.run(0.1)
    return rig, opened[::2], opened[1::2]


@pytest.mark.parametrize("config", [{}, {"worker_concurrency": 4}, {"batch_size": 4}])
def test_a_sessions_backlog_gets_only_that_session_refused(config):
    rig, (hog, neighbour), (other, _) = slow_session_rig(2, queue_size=10, **config)
    rig.submit(10, hog)
    with pytest.raises(Unavailable, match="This session's queue is full"):
        rig.submit(1, hog)
    assert not rig.pool.needs_worker
    for session in (None, other):
        assert rig.submit(1, session) == rig.live[1].serve()
    rig.submit(3, neighbour)


def test_the_backlogs_of_many_sessions_are_bounded_together():
    rig, sessions, _ = slow_session_rig(200, queue_size=100)
    for session in sessions:
        with pytest.raises(Unavailable):
            rig.submit(101, session)
        assert session.queue
    assert len(rig.pool.jobs) < 200 + 100 * (2 + math.log(200))


def lines_run(work):
    """A measure of cost that no other program on the machine can disturb."""
    count, before = itertools.count(), sys.gettrace()

    def trace(*_):
        next(count)
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return next(count)


@pytest.mark.parametrize("shape", ["one session", "many sessions", "closed sessions", "no session"])
@pytest.mark.parametrize("slots", [1, 2])
def test_the_cost_of_a_backlog_is_linear(shape, slots):
    def cost(backlog):
        rig, sessions, _ = slow_session_rig(backlog, queue_size=10**6, worker_concurrency=slots)
        owners = {"one session": sessions[:1] * backlog, "no session": [None] * backlog}

        def queue_and_serve():
            for session in owners.get(shape, sessions):
                rig.submit(1, session)
                if shape == "closed sessions":
                    rig.pool.close_session(session)
            while rig.pool.jobs:
                for process in rig.live:
                    process.answer() if process.running else process.inbox and process.begin()
                rig.clock.run()

        return lines_run(queue_and_serve)

    assert cost(300) < 12 * cost(30)


def test_the_queue_timeout_holds_for_a_sessions_requests():
    rig, (session,), _ = slow_session_rig(1, queue_timeout=5)
    early = rig.submit(2, session)
    rig.clock.run(3)
    (late,) = rig.submit(1, session)
    rig.clock.run(2.2)
    assert [caller.ends for caller in (*early, late)] == [[503], [503], []]
    rig.clock.run(3)
    assert late.ends == [503]


@pytest.mark.parametrize("config", [{}, {"worker_concurrency": 2}, {"batch_size": 4}])
def test_requests_are_refused_at_once_while_websockets_fill_every_worker(config):
    rig = Rig(max_sessions=1, **config)
    session, websockets = rig.pool.open_session(), []
    for _ in range(config.get("worker_concurrency", 1)):
        websockets += rig.submit(is_websocket=True)
        rig.live[0].accept()
    for caller in rig.submit() + rig.submit(1, session):
        assert caller.ends == [503] and "WebSockets fill" in caller.message

    websockets[0].hang_up()  # Its hook is about to end, so that the wait is short.
    (caller,) = rig.submit()
    rig.live[0].answer()
    rig.clock.run()
    assert rig.live[0].begin() == [caller]


def test_a_session_is_refused_while_websockets_fill_its_own_worker():
    rig = Rig(workers=2, max_sessions=2)
    shut_out, free = rig.pool.open_session(), rig.pool.open_session()
    rig.submit(is_websocket=True)
    rig.live[0].accept()
    assert rig.submit(1, shut_out)[0].ends == [503]
    assert rig.submit(1, free) == rig.live[1].serve()


def test_behind_websockets_a_request_waits_briefly_for_a_model_that_may_grow():
    rig = Rig(batch_size=4, max_workers=2)
    rig.submit(is_websocket=True)
    rig.live[0].accept()
    (caller,) = rig.submit()
    rig.clock.run(1.9)
    assert rig.pool.needs_worker and not caller.ends
    rig.pool.resize(2)  # The engine starts that worker only in a later turn.
    rig.pool.wake()
    rig.clock.run()
    assert not caller.ends
    rig.clock.run(0.2)
    assert caller.ends == [503]


def draining_rig(**config):
    """One concurrent worker, which is retired while it runs a request."""
    rig = Rig(worker_concurrency=2, **config)
    rig.submit()
    rig.live[0].begin()
    (worker,) = rig.pool.workers
    rig.pool.retire(worker, SageserveError("It is stuck."))
    return rig, worker


@pytest.mark.parametrize("successor", ["none", "fails", "hangs"])
def test_callers_do_not_wait_out_a_long_drain(successor):
    rig, worker = draining_rig()
    if successor != "none":
        rig.scheduler.start_successor(worker)
    (early,) = rig.submit()
    if successor == "fails":
        rig.live[1].die()
    rig.clock.run(4.9)
    assert early.ends == []
    rig.clock.run(5.3 if successor == "hangs" else 0.3)
    assert early.ends == rig.submit()[0].ends == [503]

    rig.live[0].answer()
    rig.clock.run()
    rig.live[0].die()
    (replacement,) = rig.live
    replacement.load()
    assert rig.submit() == replacement.serve()


@pytest.mark.parametrize("first", ["the load", "the drain"])
def test_a_successor_is_the_only_replacement_whichever_ends_first(first):
    rig, worker = draining_rig()
    rig.scheduler.start_successor(worker)
    (caller,) = rig.submit()
    old, new = rig.live
    if first == "the load":
        new.load()
    old.answer()
    rig.clock.run()
    old.die()
    if first == "the drain":
        new.load()
    rig.clock.run(1e-3)
    assert new.serve() == [caller]
    rig.clock.run(60)
    assert rig.forked == [old, new]


def test_a_successor_that_dies_is_replaced_while_its_predecessor_still_drains():
    rig, worker = draining_rig()
    rig.scheduler.start_successor(worker)
    rig.clock.run()
    old, first = rig.live
    first.load()
    assert rig.submit() == first.serve()
    first.die()
    _, second = rig.live
    second.load()
    assert rig.submit() == second.serve()
    old.answer()
    rig.clock.run()
    old.die()
    rig.clock.run(60)
    assert rig.live == [second]


@pytest.mark.parametrize(("gpu_ids", "gpus"), [((0,), [0]), ((0, 1), [0, 1])])
def test_a_successor_starts_only_on_a_free_gpu(gpu_ids, gpus):
    rig, worker = draining_rig(gpu_ids=gpu_ids)
    rig.scheduler.start_successor(worker)
    rig.clock.run()
    assert [process.gpu for process in rig.live] == gpus


def test_a_session_keeps_its_turn_when_its_request_is_taken_back():
    rig = Rig(workers=2, max_sessions=3)
    busy, _, quiet = [rig.pool.open_session() for _ in range(3)]
    assert busy.worker is quiet.worker
    rig.submit(15, busy)
    (caller,) = rig.submit(1, quiet)
    served = [rig.live[0].serve(seconds=0.3) for _ in range(3)]
    assert [caller] in served


def test_no_session_is_opened_on_a_worker_that_websockets_fill():
    rig = Rig(max_sessions=1, max_workers=2)
    rig.submit(is_websocket=True)
    rig.live[0].accept()
    with pytest.raises(Unavailable, match="WebSockets fill"):
        rig.pool.open_session()
    rig.clock.run(1.9)
    assert rig.pool.needs_worker
    rig.clock.run(0.2)
    assert not rig.pool.needs_worker
