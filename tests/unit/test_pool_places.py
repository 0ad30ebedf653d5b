"""The pool's promises for concurrency, sessions and WebSockets, with a fake clock."""

import random

import pytest
from support.scripted import Caller, Rig

from sageserve.errors import SageserveError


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
    places = chance.choice([1, 3])
    rig = Rig(
        workers=chance.randint(1, 3),
        worker_concurrency=places,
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
        elif process.inbox and len(process.running) < places:
            process.begin()
            *others, job = process.running
            if session := job.session:
                assert session.worker.process is process
                assert all(other.session is not session for other in others)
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
