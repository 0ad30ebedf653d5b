"""Batches that nobody has asked for, under both schedulers and with a fake clock."""

import heapq
import itertools
import random
import statistics

import pytest
from support.scripted import Caller, Rig, TorchServeRig

from sageserve.config.model import resolve
from sageserve.config.settings import Settings
from sageserve.errors import Unavailable

TOKENS = 1000  # This is 4000 bytes, or a hundred requests of the usual size.


@pytest.fixture(params=[Rig, TorchServeRig])
def make_rig(request):
    return lambda workers=1, **config: request.param(workers, batch_tokens=TOKENS, **config)


def settle(rig):
    """Let the engine act, with no time passing."""
    rig.clock.run()
    if isinstance(rig, TorchServeRig):
        for closed in [each for each in rig.jvm.connections if each.is_closed]:
            rig.jvm.replace(closed)
        while rig.jvm.tokens and rig.jvm.free:
            rig.jvm.deliver()


def submit(rig, *args, **kwargs):
    callers = rig.submit(*args, **kwargs)
    settle(rig)
    return callers


def serve(rig, worker):
    callers = worker.serve()
    settle(rig)
    return callers


def inboxes(rig):
    return sorted([len(message) for message in worker.inbox] for worker in rig.live)


@pytest.mark.parametrize(
    ("variables", "block", "yaml", "expected"),
    [
        ({}, {}, "", True),
        ({"SAGEMAKER_TS_MAX_BATCH_DELAY": "50"}, {}, "minWorkers: 2", True),
        ({"SAGEMAKER_TS_BATCH_SIZE": "1"}, {}, "", False),
        ({}, {"batchSize": 1}, "", False),
        ({}, {}, "batchSize: 1", False),
        ({"SAGESERVE_WORKER_CONCURRENCY": "2"}, {}, "", False),
        ({"SAGESERVE_STOCK_WORKER": "true"}, {}, "", False),
    ],
)
def test_any_given_size_wins(variables, block, yaml, expected, tmp_path):
    (file := tmp_path / "model-config.yaml").write_text(yaml)
    config = resolve(Settings.read(variables), block, file, cores=2, gpus=0)
    assert config.may_batch_by_default is expected


def test_a_lone_caller_never_waits_and_the_next_batch_grows_in_the_queue(make_rig):
    rig = make_rig(max_batch_delay=5000)
    (worker,), first = rig.live, submit(rig)
    assert worker.begin() == first
    later = submit(rig, 20) + submit(rig, 20)
    assert not worker.inbox
    worker.answer()
    settle(rig)
    assert serve(rig, worker) == later
    lone = submit(rig)
    assert serve(rig, worker) == lone
    sizes = rig.pool.stats.batch_size
    assert (sum(sizes.counts), sizes.sum) == (3, 42)


def test_the_budget_ends_a_batch_and_a_larger_body_goes_alone(make_rig):
    rig = make_rig()
    (worker,), _ = rig.live, submit(rig)
    for size in (1000, 1000, 2000, 1, 4001, 0, 3000, 3000):
        submit(rig, size=size)
    batches = [[caller.size for caller in serve(rig, worker)] for _ in range(6)]
    assert batches[1:] == [[1000, 1000, 2000], [1], [4001], [0, 3000], [3000]]


def test_idle_workers_share_what_waits(make_rig):
    rig = make_rig(3)
    submit(rig, 31)
    assert inboxes(rig) == [[10], [10], [11]]


def test_the_jvm_holds_a_token_for_each_busy_worker():
    rig = TorchServeRig(2, batch_tokens=TOKENS)
    submit(rig, 20)
    for _ in range(5):
        submit(rig)
    assert rig.jvm.tokens == 2


def test_the_queue_limit_leaves_out_the_running_batch_and_autoscaling_counts_it(make_rig):
    rig = make_rig(queue_size=5)
    submit(rig, 6)
    assert rig.pool.backlog == 0 and rig.pool.needs_worker
    submit(rig, 5)
    with pytest.raises(Unavailable, match="The queue is full"):
        submit(rig)


def test_a_sessions_request_runs_alone_in_its_turn():
    rig = Rig(batch_tokens=TOKENS, max_sessions=1)
    (worker,), session = rig.live, rig.pool.open_session()
    groups = [submit(rig), submit(rig, 3), submit(rig, session=session), submit(rig, 2)]
    groups.append(submit(rig, session=session))
    for group in groups:
        assert len(worker.inbox) == 1
        assert serve(rig, worker) == group


def test_a_crash_fails_only_the_request_that_crashes_alone(make_rig):
    rig = make_rig(3)
    first, second, third = rig.live
    submit(rig, 9)
    culprit, gone, innocent = first.begin()
    gone.hang_up()
    first.die()
    serve(rig, second)
    assert second.begin() == [culprit]
    second.die()
    serve(rig, third)
    assert serve(rig, third) == [innocent]
    assert (culprit.ends, innocent.ends, gone.runs) == ([500], [200], 1)


@pytest.mark.parametrize("how", ["obeys", "is stuck", "cannot cancel"])
def test_a_timeout_fails_only_the_request_that_times_out_alone(how):
    def run_past_the_timeout():
        (worker,) = rig.live
        callers = worker.begin()
        rig.clock.run(2.2)
        if how == "obeys":
            worker.abort()
        else:
            rig.clock.run(1.2)
            assert worker.is_killed
            worker.die()
            rig.clock.run(5)
            rig.live[0].load()
        rig.clock.run()
        return callers

    rig = Rig(batch_tokens=TOKENS, response_timeout=2, cancels=how != "cannot cancel")
    culprit, innocent = submit(rig, 2)
    assert run_past_the_timeout() == [culprit, innocent]
    assert culprit.ends == innocent.ends == []
    assert run_past_the_timeout() == [culprit]
    assert serve(rig, rig.live[0]) == [innocent]
    assert (culprit.ends, innocent.ends, rig.pool.jobs) == ([504], [200], {})


def closed_loop(rig, callers, chance, seconds=3):
    """Run callers who return at once, at 4 ms a request and 5 ms a call. Returns the sizes."""
    events, order, sizes = [], itertools.count(), []

    def later(delay, action, *args):
        heapq.heappush(events, (rig.clock.now() + delay, next(order), action, args))

    def finish(worker):
        for rank in range(len(worker.running)):
            worker.answer()
            later(0.0005 + 0.0002 * rank, rig.submit)

    for _ in range(callers):
        later(chance.uniform(0, 0.02), rig.submit)
    end = rig.clock.now() + seconds
    while rig.clock.now() < end:
        when, _, action, args = heapq.heappop(events)
        rig.clock.run(max(when - rig.clock.now(), 0))
        action(*args)
        settle(rig)
        for worker in rig.live:
            if worker.inbox:
                assert not worker.running
                sizes.append(len(worker.begin()))
                later((0.005 + 0.004 * sizes[-1]) * chance.uniform(0.9, 1.1), finish, worker)
            assert worker.running or not rig.pool.queue
    return sizes


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("workers", [1, 2, 4])
def test_batches_stay_large_under_a_closed_loop(make_rig, workers, seed):
    sizes = closed_loop(make_rig(workers), 32, random.Random(seed))[10:]
    # One group of callers waits while each worker runs another.
    assert statistics.mean(sizes) > 0.8 * 32 / (workers + 1)
    assert max(sizes) <= 32 / workers


@pytest.mark.parametrize("seed", range(30))
def test_in_any_order_of_events_each_request_ends_once(seed):
    chance, callers = random.Random(seed), []
    limits = {"response_timeout": 1, "queue_timeout": 2, "startup_timeout": 3}
    rig = Rig(chance.randint(1, 3), batch_tokens=TOKENS, cancels=seed % 2, **limits)
    for _ in range(500):
        event, worker = chance.random(), chance.choice(rig.live or [None])
        if event < 0.3:
            callers.append(caller := Caller(rig.clock.now(), size=chance.choice([40, 1500])))
            try:
                rig.pool.submit(caller)
            except Unavailable as error:
                caller.fail(error)
        elif event < 0.33 and callers:
            chance.choice(callers[-8:]).hang_up()
        elif event > 0.8 or not worker:
            rig.clock.run(chance.choice([0, 0, 0.001, 0.03, 0.6]))
        elif worker.is_killed or event < 0.35:
            worker.die()
        elif not worker.is_loaded:
            worker.load()
        elif worker.running:
            worker.answer()
        elif worker.inbox:
            worker.begin()
        assert all(len(each.inbox) + bool(each.running) <= 1 for each in rig.live)
    while rig.pool.jobs:
        assert rig.clock.now() < callers[-1].arrived + 60
        rig.clock.run(0.5)
        for worker in [each for each in rig.live if each.is_killed]:
            worker.die()
    assert any(caller.ends == [200] for caller in callers)
    for caller in callers:
        (end,) = caller.ends
        assert caller.runs == caller.runs_when_ended <= (0 if end == 503 else 2)


def test_a_batchs_run_does_not_count_as_a_wait_in_the_queue():
    rig = Rig(batch_tokens=TOKENS, response_timeout=4, queue_timeout=2, cancels=True)
    callers = submit(rig, 2)
    (worker,) = rig.live
    worker.begin()
    rig.clock.run(4.2)
    worker.abort()
    rig.clock.run()
    assert [serve(rig, worker) for _ in callers] == [[each] for each in callers]
    assert [each.ends for each in callers] == [[200], [200]]
