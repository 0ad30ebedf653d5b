import calendar
import re
import time
from collections import Counter

import pytest
from support.models import PUPPET, base_with
from support.server import Server, answer, until

pytestmark = pytest.mark.only_on("direct")

X = "X-Amzn-SageMaker-"
ON = {"SAGEMAKER_ENABLE_STATEFUL_SESSIONS": "true"}
VARIABLES = ON | {"SAGESERVE_MAX_SESSIONS": 6}
COUNT = "context.session['n'] = context.session.get('n', 0) + 1; reply = context.session['n']"
PID = "reply = os.getpid()"
ANNOUNCEMENT = re.compile(r"([A-Za-z0-9-]{32,}); Expires=(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ)")


def id_from(reply):
    return ANNOUNCEMENT.fullmatch(reply.headers[f"{X}New-Session-Id"])[1]


def named(id):
    return {f"{X}Session-Id": id}


class Session:
    def __init__(self, target):
        self._target = target
        self.opening = target.invoke({"requestType": "NEW_SESSION"}, headers=named("NEW_SESSION"))
        self.id = id_from(self.opening)

    def send(self, code):
        return self._target.send({"run": code}, headers=named(self.id))

    def run(self, code):
        return answer(self.send(code))

    def close(self):
        return self._target.invoke({"requestType": "CLOSE"}, headers=named(self.id))


def says_when_freed(file):
    tensor = "context.session.setdefault('t', torch.ones(9))"
    return f"import weakref; weakref.finalize({tensor}, Path('{file}').touch)"


@pytest.fixture
def puppet(endpoint, request):
    yaml = getattr(request, "param", "minWorkers: 2")
    model = endpoint.script(PUPPET, {"model-config.yaml": yaml})
    yield model
    model.unload()


def test_a_session_is_opened_used_and_closed(puppet, tmp_path):
    session = Session(puppet)
    value = session.opening.headers[f"{X}New-Session-Id"]
    assert session.opening.headers[f"{X}Session-Id"] == value
    expiry = calendar.timegm(time.strptime(ANNOUNCEMENT.fullmatch(value)[2], "%Y-%m-%dT%H:%M:%SZ"))
    assert expiry == pytest.approx(time.time() + 1200, abs=60)
    assert [session.run(COUNT).json() for _ in range(9)] == list(range(1, 10))
    assert session.run("reply = context.session_id").body.decode() == session.id
    assert puppet.invoke({"run": COUNT}, headers=named(value)).json() == 10
    assert session.run(says_when_freed(tmp_path / "freed")).status == 200
    assert puppet.metric("sageserve_sessions") == 1

    assert session.close().headers[f"{X}Closed-Session-Id"] == session.id
    until((tmp_path / "freed").exists)
    for reply in (session.run(COUNT), session.close()):
        assert (reply.status, "was closed" in reply.message) == (400, True)
    assert puppet.metric("sageserve_sessions") == 0


@pytest.mark.parametrize("puppet", ["minWorkers: 1", "workerConcurrency: 2"], indirect=True)
def test_outside_a_session_the_context_has_none(puppet):
    assert Session(puppet).run(COUNT).json() == 1
    for _ in range(3):
        assert puppet.run("reply = [context.session, context.session_id]").json() == [None, None]


def test_the_header_opens_a_session_for_an_ordinary_request(puppet):
    first = puppet.invoke({"run": COUNT}, headers=named("NEW_SESSION"))
    assert first.json() == 1
    assert puppet.invoke({"run": COUNT}, headers=named(id_from(first))).json() == 2
    streamed = puppet.invoke({"run": "reply = iter('ab')"}, headers=named("NEW_SESSION"))
    assert (streamed.body, id_from(streamed) != id_from(first)) == (b"ab", True)
    assert id_from(puppet.invoke(bytes(99_999), "a/b", headers=named("NEW_SESSION")))


def test_a_failed_first_request_leaves_no_session(puppet):
    reply = puppet.invoke({"run": "1 / 0"}, headers=named("NEW_SESSION"))
    assert (reply.status, reply.headers[f"{X}New-Session-Id"]) == (500, None)
    until(lambda: puppet.metric("sageserve_sessions") == 0)


def test_an_error_leaves_the_state_as_it_is(puppet):
    session = Session(puppet)
    assert session.run(f"{COUNT}; 1 / 0").status == 500
    assert "in place" in session.run("context.session = {}").message
    assert session.run(COUNT).json() == 2


@pytest.mark.parametrize(
    ("body", "id", "words"),
    [
        ({}, "0" * 36, "unknown"),
        ({"requestType": "CLOSE"}, None, "name it"),
        ({"requestType": "OPEN"}, None, "NEW_SESSION"),
        ({"requestType": ["CLOSE"]}, None, "NEW_SESSION"),
        ({"requestType": "NEW_SESSION", "inputs": 1}, None, "no other key"),
    ],
)
def test_a_bad_id_or_command_is_400(puppet, body, id, words):
    reply = puppet.invoke(body, headers=named(id))
    assert (reply.status, words in reply.message) == (400, True)


def test_a_models_own_field_of_that_name_is_passed_on(puppet):
    body = {"requestType": "summary", "text": "a"}
    assert puppet.invoke(body).json() == body


def test_sessions_spread_over_the_workers_up_to_their_limit(puppet):
    until(lambda: puppet.metric("sageserve_workers") == 2)
    sessions = [Session(puppet) for _ in range(6)]
    pids = [session.run(PID).json() for session in sessions]
    assert list(Counter(pids).values()) == [3, 3]
    assert [session.run(PID).json() for session in reversed(sessions)] == pids[::-1]
    refusal = puppet.invoke({"requestType": "NEW_SESSION"})
    assert (refusal.status, "SAGESERVE_MAX_SESSIONS" in refusal.message) == (503, True)
    sessions[1].close()
    until(lambda: puppet.metric("sageserve_sessions") == 5)
    assert Session(puppet).run(PID).json() == pids[1]


@pytest.mark.parametrize(
    "puppet", ["minWorkers: 2", "workerConcurrency: 8", "{workerConcurrency: 8, batchSize: 4}"],
    indirect=True,
)  # fmt: skip
def test_a_sessions_requests_run_one_at_a_time_and_in_order(puppet, tmp_path):
    session, calls = Session(puppet), []
    for n in range(6):
        calls.append(session.send(COUNT if n else f"wait_for('{tmp_path}/go'); {COUNT}"))
        until(lambda: puppet.metric("sageserve_requests_in_flight") == len(calls))
    assert session.close().status == 200  # What was admitted still finds its state.
    (tmp_path / "go").touch()
    assert [answer(call).json() for call in calls] == [1, 2, 3, 4, 5, 6]


def test_a_busy_session_holds_up_no_other_request(puppet, tmp_path):
    until(lambda: puppet.metric("sageserve_workers") == 2)
    session = Session(puppet)
    calls = [session.send(f"wait_for('{tmp_path}/go')") for _ in range(3)]
    until(lambda: puppet.metric("sageserve_requests_in_flight") == 3)
    assert [puppet.run("reply = 1").status for _ in range(5)] == [200] * 5
    (tmp_path / "go").touch()
    assert {answer(call).status for call in calls} == {200}


def test_a_session_whose_worker_died_never_starts_empty(puppet, tmp_path):
    until(lambda: puppet.metric("sageserve_workers") == 2)
    doomed, other = Session(puppet), Session(puppet)
    assert [doomed.run(COUNT).json(), other.run(COUNT).json()] == [1, 1]
    crash = doomed.send(f"wait_for('{tmp_path}/go'); os.abort()")
    until(lambda: puppet.metric("sageserve_requests_in_flight") == 1)
    waiting = doomed.send(COUNT)
    until(lambda: puppet.metric("sageserve_requests_in_flight") == 2)
    (tmp_path / "go").touch()
    assert answer(crash).status == 500
    until(lambda: puppet.metric("sageserve_workers") == 2)
    for reply in (answer(waiting), doomed.run(COUNT)):
        assert (reply.status, "state is lost" in reply.message) == (400, True)
    assert other.run(COUNT).json() == 2


def test_in_a_batch_each_request_has_its_own_session(endpoint):
    script = """
        def batch_predict_fn(inputs, model, context):
            if context.session is not None:
                context.session.setdefault("seen", []).extend(map(int, inputs))
            return [context.session and context.session["seen"]] * len(inputs)
        def output_fn(prediction, accept): return [prediction]
    """
    model = endpoint.script(script, {"model-config.yaml": "{batchSize: 4, maxBatchDelay: 200}"})
    ids = [Session(model).id, None, Session(model).id]
    calls = [model.send([n], headers=named(id)) for n, id in enumerate(ids)]
    assert [answer(call).json() for call in calls] == [[[0]], [None], [[2]]]


def test_a_script_with_a_session_of_its_own_on_the_context_is_refused(endpoint):
    refusal = endpoint.refusal("def model_fn(model_dir, context): context.session = object()")
    assert "another name" in refusal.message


def test_expiry_frees_the_state_with_no_further_call(tmp_path):
    variables = ON | {"SAGEMAKER_SESSIONS_EXPIRATION": 3, "SAGEMAKER_TS_MIN_WORKERS": 1}
    with Server(base_with(tmp_path, PUPPET), **variables) as server:
        session = Session(server.ready())
        assert session.run(says_when_freed(tmp_path / "freed")).status == 200
        until((tmp_path / "freed").exists)
        reply = session.run(COUNT)
        assert (reply.status, "expired" in reply.message) == (400, True)


def test_a_worker_that_holds_a_session_is_not_scaled_away(tmp_path):
    variables = ON | {"SAGEMAKER_TS_MIN_WORKERS": 1, "SAGEMAKER_TS_MAX_WORKERS": 3}
    with Server(
        base_with(tmp_path, PUPPET), SAGESERVE_WORKER_IDLE_SECONDS=1, **variables
    ) as server:
        server.ready()
        calls = [server.send({"run": f"wait_for('{tmp_path}/go')"}) for _ in range(12)]
        until(lambda: server.metric("sageserve_workers") == 3)
        first, second = Session(server), Session(server)
        (tmp_path / "go").touch()
        assert {answer(call).status for call in calls} == {200}
        assert [first.run(COUNT).json(), second.run(COUNT).json()] == [1, 1]
        until(lambda: server.metric("sageserve_workers") == 2)
        time.sleep(3)
        assert [first.run(COUNT).json(), second.run(COUNT).json()] == [2, 2]
        first.close()
        until(lambda: server.metric("sageserve_workers") == 1)
        assert second.run(COUNT).json() == 3


@pytest.mark.parametrize("puppet", ["{minWorkers: 2, jobQueueSize: 5}"], indirect=True)
def test_a_sessions_backlog_gets_only_that_session_refused(puppet, tmp_path):
    hog, other = Session(puppet), Session(puppet)
    calls = [hog.send(f"Path('{tmp_path}/begun').touch(); wait_for('{tmp_path}/go')")]
    until((tmp_path / "begun").exists)
    calls += [hog.send(COUNT) for _ in range(20)]
    until(lambda: puppet.metric("sageserve_requests_total", status="503") == 15)
    assert [reply.status for reply in (puppet.run(PID), other.run(PID))] == [200, 200]
    assert "This session's queue is full" in hog.run(COUNT).message
    (tmp_path / "go").touch()
    assert Counter(answer(call).status for call in calls) == {200: 6, 503: 15}


def test_output_fn_may_write_to_a_sessions_object_that_the_prediction_hands_it(endpoint):
    script = """
        import dataclasses
        Chat = dataclasses.make_dataclass("Chat", ["turns"])
        def predict_fn(data, model, context): return context.session.setdefault("chat", Chat([]))
        def output_fn(chat, accept):
            chat.turns.append("turn")
            return len(chat.turns)
    """
    model = endpoint.script(script, {"model-config.yaml": "workerConcurrency: 8\nbatchSize: 4"})
    headers = named(Session(model).id)
    assert [model.invoke([1], headers=headers).json() for _ in range(3)] == [1, 2, 3]
