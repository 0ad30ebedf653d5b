"""Batches as each engine forms them, through the real server."""

import json
import os

import pytest
import torch
from support.models import PUPPET, assert_predicts, base_with, write_files
from support.server import Server, answer, until

# Only a full batch, or a filled one, is answered while a test runs.
THREE = {"model-config.yaml": "{batchSize: 3, maxBatchDelay: 100000, batchMode: concat}"}
COUNTING = """
    import torch
    calls = []
    def predict_fn(data, model):
        calls.append(len(data))
        assert (data != 13).all(), "unlucky"
        return model(data)
    def output_fn(prediction, accept):
        return {"values": prediction.tolist(), "calls": calls}
"""


def rows(n, count=1):
    return [[n, i, 0, 1] for i in range(count)]


def is_held_unanswered(model):
    until(lambda: model.metric("sageserve_requests_in_flight") == 1)
    return model.metric("sageserve_requests_total") == 0


def test_concat_makes_one_call_and_splits_it_by_rows(endpoint):
    model = endpoint.script(COUNTING, THREE)
    for _ in range(2):
        calls = {n: model.send(rows(n, n)) for n in (1, 2, 3)}
        for n, call in calls.items():
            reply = answer(call).json()
            assert_predicts(reply["values"], rows(n, n))
    assert reply["calls"] == [1, 5, 6]  # In the first batch, one request runs alone.
    assert model.metric("sageserve_batch_size_sum") == 6


def test_the_layers_of_an_lstms_state_are_not_taken_for_two_callers_rows(endpoint):
    script = """
        import torch
        def model_fn(model_dir):
            torch.manual_seed(0)
            return torch.nn.LSTM(4, 3, num_layers=2, batch_first=True)
        def predict_fn(data, model): return model(data)[1][0]
    """
    yaml = "{batchSize: 2, maxBatchDelay: 100000, batchMode: concat}"
    model = endpoint.script(script, {"model-config.yaml": yaml})
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(4, 3, num_layers=2, batch_first=True)
    for inputs in torch.randn(2, 2, 1, 5, 4):  # Two batches of two requests.
        calls = [model.send(each.tolist()) for each in inputs]
        for each, call in zip(inputs, calls, strict=True):
            torch.testing.assert_close(torch.tensor(answer(call).json()), lstm(each)[1][0])


def test_each_request_has_its_own_types_and_a_bad_one_fails_alone(endpoint):
    model = endpoint.script(files=THREE)
    calls = [model.send("1,0,0,1", "text/csv", "text/csv"), model.send("[1,"), model.send(rows(2))]
    as_csv, bad, as_json = map(answer, calls)
    assert [reply.status for reply in (as_csv, bad, as_json)] == [200, 400, 200]
    assert as_csv.headers["Content-Type"] == "text/csv"
    assert_predicts([[float(cell) for cell in as_csv.body.split(b",")]], rows(1))
    assert_predicts(as_json.json(), rows(2))


def test_the_culprit_of_a_joined_call_is_found(endpoint):
    model = endpoint.script(COUNTING, THREE)
    first, culprit, last = map(answer, [model.send(rows(n)) for n in (1, 13, 2)])
    assert (culprit.status, "AssertionError" in culprit.message) == (500, True)
    assert_predicts(first.json()["values"], rows(1))
    assert_predicts(last.json()["values"], rows(2))


def test_list_mode_gives_index_i_to_input_i(endpoint):
    script = """
        def input_fn(body, kind): return body
        def predict_fn(data, model): raise AssertionError("not called")
        def batch_predict_fn(inputs, model, context):
            for i, text in enumerate(inputs):
                context.set_response_header(i, "echo", context.get_request_header(i, "n"))
            return [ValueError("b") if text == "b" else [text, len(inputs)] for text in inputs]
    """
    model = endpoint.script(script, THREE)
    a, b, c = map(answer, [model.send(text, headers={"n": text}) for text in "abc"])
    assert (a.json(), b.status, c.json()) == (["a", 3], 500, ["c", 3])
    assert [reply.headers["echo"] for reply in (a, b, c)] == ["a", "b", "c"]


def test_a_delay_of_zero_takes_what_is_waiting(endpoint):
    model = endpoint.script(files={"model-config.yaml": "{batchSize: 8, maxBatchDelay: 0}"})
    assert_predicts(model.invoke(rows(1)).json(), rows(1))
    assert "SAGESERVE_BATCH_MODE=concat" in endpoint.server.log


def test_the_timeout_does_not_count_a_batchs_delay(endpoint):
    yaml = "{batchSize: 4, maxBatchDelay: 3500, responseTimeout: 3}"
    model = endpoint.script(PUPPET, {"model-config.yaml": yaml})
    calls = [model.send({"n": n}) for n in range(3)]
    assert [answer(call).json()["n"] for call in calls] == [0, 1, 2]


def test_a_crash_spares_the_rest_of_its_batch(endpoint):
    yaml = "{batchSize: 3, maxBatchDelay: 100000}"
    model = endpoint.script(PUPPET, {"model-config.yaml": yaml})
    codes = ["reply = 'before'", "os._exit(7)", "reply = 'after'"]
    before, crash, after = map(answer, [model.send({"run": code}) for code in codes])
    assert (before.body, after.body) == (b"before", b"after")
    assert "exited with code 7" in crash.message


def test_a_finished_request_does_not_wait_for_the_rest_of_its_batch(endpoint, tmp_path):
    model = endpoint.script(PUPPET, {"model-config.yaml": "{batchSize: 2, maxBatchDelay: 50000}"})
    quick, slow = model.send({"n": 1}), model.send({"run": f"wait_for('{tmp_path}/go')"})
    assert answer(quick).json() == {"n": 1}
    (tmp_path / "go").touch()
    assert answer(slow).status == 200


def test_a_caller_that_has_left_keeps_no_place_in_a_batch(endpoint):
    model = endpoint.script(PUPPET, THREE)
    gone = model.send({})
    assert is_held_unanswered(model)
    gone.close()
    until(lambda: model.metric("sageserve_requests_total", status="499") == 1)
    calls = [model.send({"n": n}) for n in range(3)]
    assert [answer(call).json() for call in calls] == [{"n": n} for n in range(3)]


def test_an_unload_answers_a_half_filled_batch(endpoint):
    model = endpoint.script(PUPPET, THREE)
    call = model.send({"n": 1})
    assert is_held_unanswered(model)
    assert model.unload().status == 200
    assert answer(call).json() == {"n": 1}


def test_the_widely_copied_settings(tmp_path):
    variables = {"SAGEMAKER_TS_BATCH_SIZE": 3, "SAGEMAKER_TS_MAX_BATCH_DELAY": 100000}
    with Server(base_with(tmp_path, PUPPET), **variables) as server:
        server.ready()
        assert "a lone caller would wait" in server.log
        calls = [server.send({"n": n}) for n in range(3)]
        assert [answer(call).json()["n"] for call in calls] == [0, 1, 2]

        # A worker dies while its batch is being filled.
        calls = [server.send({"n": n}) for n in range(2)]
        until(lambda: server.metric("sageserve_requests_in_flight") == 2)
        server.workers()[0].kill()
        assert [answer(call).json()["n"] for call in calls] == [0, 1]
        calls = [server.send({"n": n}) for n in range(3)]
        assert [answer(call).json()["n"] for call in calls] == [0, 1, 2]

        lone = server.send({"n": "lone"})
        until(lambda: server.metric("sageserve_requests_in_flight") == 1)
        assert server.stop() == 0
        assert answer(lone).json() == {"n": "lone"}


@pytest.mark.parametrize("added_worker_loads", [True, False])
def test_workers_are_added_while_requests_wait(endpoint, tmp_path, added_worker_loads):
    script = f"""{PUPPET}
assert {added_worker_loads} or not os.path.exists("{tmp_path}/first"), "no second licence"
Path("{tmp_path}/first").touch()
"""
    model = endpoint.script(script, {"model-config.yaml": "{minWorkers: 1, maxWorkers: 2}"})
    code = f"wait_for('{tmp_path}/go'); reply = os.getpid()"
    calls = [model.send({"run": code}) for _ in range(4)]
    outcome = "now has 2 workers" if added_worker_loads else "stays at 1: AssertionError: no second"
    assert endpoint.server.logged(f"{model.name!r} {outcome}")
    (tmp_path / "go").touch()
    pids = {json.loads(answer(call).body) for call in calls}
    assert len(pids) == model.metric("sageserve_workers") == (2 if added_worker_loads else 1)
    assert model.invoke({}).status == endpoint.server.get("/ping").status == 200


@pytest.mark.parametrize("limit", ["cards", "memory"])
def test_growth_stops_at_what_the_machine_has(tmp_path, limit):
    tool = write_files(tmp_path, {"nvidia-smi": "#!/bin/sh\necho 'GPU 0: A'; echo 'GPU 1: B'"})
    (tool / "nvidia-smi").chmod(0o755)
    variables = {
        "cards": {"PATH": f"{tool}:{os.environ['PATH']}"},
        "memory": {"SAGESERVE_MEMORY_LIMIT_MB": 100},
    }[limit]
    with Server(base_with(tmp_path, PUPPET), SAGEMAKER_TS_MAX_WORKERS=4, **variables) as server:
        code = f"wait_for('{tmp_path}/go'); reply = [context.system_properties['gpu_id']]"
        calls = [server.ready().send({"run": code}) for _ in range(6)]
        outcome = "now has 2 workers, of at most 2" if limit == "cards" else "no worker is added"
        assert server.logged(outcome)
        (tmp_path / "go").touch()
        cards = {answer(call).json()[0] for call in calls}
        assert cards == ({0, 1} if limit == "cards" else {None})
        assert len(server.workers()) == len(cards)
